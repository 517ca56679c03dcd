"""The data of a run: what is trained on, and what is held out for validation and test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data import arrays, negatives
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.events import NO_TYPE, Events, are_dates, usual_range
from ncf_jax.data.features import Features, FeatureShape
from ncf_jax.data.interactions import PARTS, counted
from ncf_jax.data.negatives import NegativeEvents
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import NO_IDS, UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError


class Task(NamedTuple):
    """What is predicted, and how events become pairs.

    Attributes:
        horizon: As `--horizon` gives it.
        targets: The event types that are predicted and count as seen. None stands for all.
        by_events: Whether single events were held out, so that a pair may be in several parts.
    """

    horizon: str | None = None
    targets: tuple[str, ...] = ()
    by_events: bool = False
    repeats: str = "max"
    repeat_time: str = "first"

    def is_target(self, events: Events, types: Vocabulary) -> NDArray[np.bool_]:
        """An event without a type is one."""
        if not self.targets or events.types is None:
            return np.ones(len(events), bool)
        return (events.types[:, None] == [NO_TYPE, *types.rows(self.targets)]).any(1)

    def pairs(self, events: Events) -> Pairs:
        return events.merged(self.repeats, self.repeat_time)


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Three sets of pairs over the same ids, and perhaps each test user's given negatives.

    They are disjoint, unless events were split by a horizon, a time or a target. Then a pair that is repeated can
    be in several, and `validation` and `test` hold only the pairs of the target events.

    `features` holds those of the "items" and of the "users", where any were given. In a run that
    appended to another, `new` holds the pairs of any part that the other had not learnt as they are now.
    """

    users: Vocabulary
    items: Vocabulary
    train: Pairs
    validation: Pairs
    test: Pairs
    candidates: Pairs | None
    method: str
    description: str
    short_users: int = 0
    seed: int = 0
    features: Mapping[str, Features] = field(default_factory=dict)
    new: Pairs | None = None
    event_types: Vocabulary = NO_IDS
    # By part, where they say more than the pairs.
    part_events: Mapping[str, Events] = field(default_factory=dict)
    task: Task = Task()  # noqa: RUF009
    negative_events: NegativeEvents | None = None
    # Known for a saved split. No argument, so that a changed copy cannot inherit them.
    _checksums: Mapping[str, str] | None = field(default=None, init=False)
    _counts: Mapping[str, NDArray[np.int32]] = field(default_factory=dict, init=False)
    _time_ranges: dict[tuple[str, ...], tuple[int, int]] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    @cached_property
    def chronology(self) -> Chronology:
        """The order in time that the split went by."""
        return Chronology.of(self.users, self.items, self.seed)

    @cached_property
    def has_dates(self) -> bool:
        return are_dates(self.train.times)

    def events(self, *parts: str, users: NDArray[np.integer] | None = None) -> Events:
        """The events of "train" or of the given parts, oldest first, for all users or for those with these rows."""
        found = [self.entries(part) for part in parts or ("train",)]
        found = found if users is None else [entries.of_users(users) for entries in found]
        filled = [
            Events(entries.offsets, **entries.columns()) for entries in [*filter(len, found)] or found[:1]
        ]
        events = reduce(Events.followed_by, filled)
        is_in_order = self.part_events and (len(filled) == 1 or self.method in ("horizon", "time"))
        return events if is_in_order else events.by_time()

    def time_range(self, *parts: str) -> tuple[int, int]:
        """The first and the last time of these parts, in microseconds. A few stray rows move neither."""
        if parts not in self._time_ranges:
            self._time_ranges[parts] = usual_range(*(self.entries(part).times for part in parts))
        return self._time_ranges[parts]

    def rejected(self, users: NDArray[np.integer] | list[str], parts: Sequence[str] = PARTS) -> Pairs:
        """What these users have disliked or wholly returned, and not taken again, as far as `parts` know.

        `users` are rows, which may be UNKNOWN, or ids. Only an id finds a user who has no positive event.
        """
        if (log := self.negative_events) is None:
            return Pairs.empty(len(users))
        rows: NDArray[np.integer]
        if isinstance(users, list):
            rows, lines = self.users.rows(users), log.users.rows(users)
        else:
            rows, lines = users, np.where(users == UNKNOWN, UNKNOWN, self._negative_users[users])
        events = log.events.of_users(np.maximum(lines, 0))
        events = events.where((lines[events.users()] != UNKNOWN) & self._are_known(events, rows, parts))
        if not len(events):
            return Pairs.empty(len(users))
        pairs = negatives.rejected(events, self.event_types)
        items = self._negative_items[pairs.items]
        return Pairs(pairs.offsets, items).where(items != UNKNOWN)

    def _are_known(self, events: Events, users: NDArray[np.integer], parts: Sequence[str]) -> Any:
        """Those that precede the end of these parts and all that the user has in others, and are in their files."""
        known = np.ones(len(events), bool)
        if self.method == "ready":
            known = np.isin(np.asarray(events.parts), list(map(PARTS.index, parts)))
        held_out = [self.entries(part) for part in PARTS if part not in parts and len(self.entries(part))]
        if held_out and events.times is not None:
            ends = np.full(len(users), self.time_range(*parts)[1] + 1)
            for entries in (entries.of_users(np.maximum(users, 0)) for entries in held_out):
                np.minimum.at(ends, entries.users(), entries.times)
            known &= events.times < ends[events.users()]
        return known

    @cached_property
    def _negative_users(self) -> NDArray[np.int32]:
        return (self.negative_events.users if self.negative_events else NO_IDS).rows(self.users)

    @cached_property
    def _negative_items(self) -> NDArray[np.int32]:
        return self.items.rows(self.negative_events.items if self.negative_events else NO_IDS)

    def describe(self) -> str:
        sizes = f"{len(self.train):,} train, {len(self.validation):,} validation, {len(self.test):,} test"
        only_held_out = (self.train.counts() == 0) & (self.validation.counts() + self.test.counts() > 0)
        users = {
            "too short to split, and left in train": self.short_users,
            "only held out, with nothing to train on": int(np.count_nonzero(only_held_out)),
        }
        remarks = "".join(f"; {what}: {counted(number, 'user')}" for what, number in users.items() if number)
        return f"Split ({self.description}): {sizes}{remarks}"

    def joined(self, *parts: str) -> Pairs:
        """The pairs of the given parts together."""
        if self.task.by_events and self.part_events and parts != ("train",):
            return self.task.pairs(self.events(*parts))
        first, *others = (getattr(self, part) for part in parts)
        pairs: Pairs = first.union(*others) if any(map(len, others)) else first
        return pairs

    def entries(self, part: str) -> Any:
        """Its events or, where each pair is one, its pairs."""
        return self.part_events[part] if self.part_events else getattr(self, part)

    def item_counts(self, part: str) -> NDArray[np.int32]:
        """How many users have each item there."""
        if part in self._counts:
            return self._counts[part]
        return np.bincount(getattr(self, part).items, minlength=len(self.items)).astype(np.int32)

    def has_pairs(self, users: NDArray[np.integer], parts: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each of these users has a pair in any of the parts."""
        offsets = [getattr(self, part).offsets for part in parts]
        return np.any([ends[users + 1] > ends[users] for ends in offsets], axis=0)

    def matrix(self, *parts: str) -> Any:
        """The pairs of "train", or of the given parts, as a SciPy matrix of ones, users by items."""
        from scipy.sparse import csr_matrix

        if unknown := set(parts) - set(PARTS):
            raise ConfigError(f"A split's parts are {', '.join(PARTS)}, and not {min(unknown)!r}.")
        first, *others = (getattr(self, part).bare() for part in parts or ("train",))
        pairs = first.union(*others)
        content = np.ones(len(pairs), np.float32), pairs.items, pairs.offsets
        return csr_matrix(content, (len(self.users), len(self.items)))

    def fingerprint(self) -> str:
        """A hash of the ids and of the pairs on each side."""
        return arrays.fingerprint(self._checksums or arrays.checksums(self.arrays()))

    def feature_shapes(self) -> tuple[FeatureShape, ...]:
        """The `features` argument of a `NeuMF` for this split."""
        return tuple(self.features[side].shape() for side in sorted(self.features))

    def arrays(self) -> arrays.Arrays:
        names = ("users", "items", "train", "validation", "test", "candidates")
        return arrays.flatten(**{name: getattr(self, name) for name in names})


def with_features(split: Split, given: Mapping[str, Features]) -> Split:
    """With these features in place of any of the same side. Ids that occur only in them join the split."""
    if not given:
        return split
    ids = {side: getattr(split, side).union(each.ids) for side, each in given.items()}
    changes: dict[str, Any] = {}
    if any(new is not getattr(split, side) for side, new in ids.items()):
        users, items = ids.get("users", split.users), ids.get("items", split.items)
        places = users.rows(split.users), items.rows(split.items), len(users)
        parts = {name: getattr(split, name) for name in (*PARTS, "candidates", "new")}
        changes = {name: pairs.renumbered(*places) for name, pairs in parts.items() if pairs is not None}
        changes["part_events"] = {
            part: events.renumbered(*places) for part, events in split.part_events.items()
        }
    features = {**split.features, **{side: each.aligned(ids[side]) for side, each in given.items()}}
    return replace(split, **ids, **changes, features=features)
