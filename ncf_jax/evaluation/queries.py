"""Whom an evaluation asks, what may be known of them, and which held-out items they should get."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import DataError
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.users import Users

# Validation is not told the test items, not even to leave them out.
HISTORY = {"validation": ("train",), "test": ("train", "validation")}
_USERS_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class Queries:
    """One for each user with held-out items or, in a successive evaluation, one for each held-out event.

    Attributes:
        rows: The user of each query.
        targets: Its items, with the `values` 1 for one that the user has had before and 0 for a new one.
        events: In a successive evaluation, all held-out events, of which a query knows the first `before`.
        rejections: What each user of the split has rejected, where the split itself does not say.
    """

    rows: Rows
    targets: Pairs
    events: Events | None = None
    before: NDArray[np.int64] | None = None
    rejections: Pairs | None = None

    @classmethod
    def of(cls, split: Split, part: str, successive: int = 0) -> "Queries":
        """`successive` is the least number of events that must come before a target, or 0."""
        if successive:
            return cls._successive(split, part, successive)
        targets = getattr(split, part).bare()
        if split.part_events:
            events = split.events(part)
            targets = events.bare().where(split.task.is_target(events, split.event_types)).merged()
        rows = np.flatnonzero(targets.counts())
        targets = targets.of_users(rows)
        return cls(rows, replace(targets, values=_were_seen(split, part, rows, targets)))

    @classmethod
    def _successive(cls, split: Split, part: str, least: int) -> "Queries":
        events = split.events(part)
        if events.times is None:
            raise DataError(
                "--successive needs times, and this data has none. Name their column with --time-col."
            )
        owners, is_target = events.users(), split.task.is_target(events, split.event_types)
        basket = np.maximum.accumulate(np.where(events.basket_starts(), np.arange(len(events)), 0))
        before = basket - events.offsets[owners]
        stored = np.sum([split.entries(name).counts() for name in HISTORY[part]], axis=0)
        asked = np.flatnonzero(is_target & (before + stored[owners] >= least))
        targets = Pairs(np.arange(len(asked) + 1), events.items[asked])
        firsts = events.where(is_target).merged(repeat_time="first")
        is_repeat = firsts.times[firsts.find(owners[asked], targets.items)] < events.times[asked]  # type: ignore[index]
        is_repeat = np.maximum(is_repeat, _were_seen(split, part, owners[asked], targets))
        return cls(
            owners[asked].astype(np.int64),
            replace(targets, values=is_repeat.astype(np.float32)),
            events,
            before[asked],
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_repeat(self) -> NDArray[np.bool_]:
        return np.asarray(self.targets.values) > 0

    def take(self, which: Rows) -> "Queries":
        before = None if self.before is None else self.before[which]
        return replace(self, rows=self.rows[which], targets=self.targets.of_users(which), before=before)

    def where(self, keep: NDArray[np.bool_]) -> "Queries":
        """With the marked targets, and without the queries that then have none."""
        targets = self.targets.where(keep)
        return replace(self, targets=targets).take(np.flatnonzero(targets.counts()))

    def users(self, split: Split, part: str, keep_seen: bool) -> Users:
        given = None
        if self.events is not None and self.before is not None:
            offsets = np.cumsum(np.append(0, self.before))
            places = np.arange(offsets[-1]) + (self.events.offsets[self.rows] - offsets[:-1]).repeat(
                self.before
            )
            given = self.events._picked(offsets, places)
        rejections = None if self.rejections is None else self.rejections.of_users(self.rows)
        known = split, self.rows, HISTORY[part], given
        return Users(*known, keep_seen=keep_seen, repeats=split.task.repeats, rejections=rejections)


def _were_seen(split: Split, part: str, rows: Rows, targets: Pairs) -> NDArray[np.float32]:
    found = np.zeros(len(targets), np.float32)
    if not split.part_events or not (split.task.by_events or split.method == "ready"):
        return found  # whole pairs were held out
    for first in range(0, len(rows), _USERS_AT_ONCE):
        some = np.arange(first, min(first + _USERS_AT_ONCE, len(rows)))
        (distinct, lines), theirs = np.unique(rows[some], return_inverse=True), targets.of_users(some)
        seen = Users(split, distinct, HISTORY[part]).seen
        found[targets.indices(some)] = seen.contains(lines[theirs.users()], theirs.items)
    return found
