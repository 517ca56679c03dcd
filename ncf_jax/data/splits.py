"""Which pairs are trained on, and which are held out for validation and test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import SplitConfig
from ncf_jax.data import arrays
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.features import Features, FeatureShape
from ncf_jax.data.interactions import PARTS, TEST, TRAIN, VALIDATION, Interactions, counted, iso_time
from ncf_jax.data.pairs import Pairs, user_ranges
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError, DataError, require_extra


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Three disjoint sets of pairs over the same ids, and perhaps each test user's given negatives.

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
    # Known for a saved split. No argument, so that a changed copy cannot inherit them.
    _checksums: Mapping[str, str] | None = field(default=None, init=False)

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    @cached_property
    def chronology(self) -> Chronology:
        """The order in time that the split went by."""
        return Chronology.of(self.users, self.items, self.seed)

    def describe(self) -> str:
        sizes = f"{len(self.train):,} train, {len(self.validation):,} validation, {len(self.test):,} test"
        only_held_out = (self.train.counts() == 0) & (self.validation.counts() + self.test.counts() > 0)
        users = {
            "too short to split, and left in train": self.short_users,
            "only in the held-out files, with nothing to train on": int(np.count_nonzero(only_held_out)),
        }
        remarks = "".join(f"; {what}: {counted(number, 'user')}" for what, number in users.items() if number)
        return f"Split ({self.description}): {sizes}{remarks}"

    def joined(self, *parts: str) -> Pairs:
        """The pairs of the given parts together."""
        first, *others = (getattr(self, part) for part in parts)
        pairs: Pairs = first.union(*others) if any(map(len, others)) else first
        return pairs

    def has_pairs(self, users: NDArray[np.integer], parts: Sequence[str]) -> NDArray[np.bool_]:
        # Not public: whether each of these users has a pair in any of the parts.
        offsets = [getattr(self, part).offsets for part in parts]
        return np.any([ends[users + 1] > ends[users] for ends in offsets], axis=0)

    def matrix(self, *parts: str) -> Any:
        """The pairs of "train", or of the given parts, as a SciPy matrix of ones, users by items."""
        require_extra("scipy", "scipy")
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
    features = {**split.features, **{side: each.aligned(ids[side]) for side, each in given.items()}}
    return replace(split, **ids, **changes, features=features)


@dataclass(frozen=True)
class _Histories:
    """The pairs of a range of users, each of whom has at least one. A rule writes into `parts`."""

    counts: NDArray[np.int64]
    times: NDArray[np.int64] | None
    draws: NDArray[np.uint64]
    parts: NDArray[np.uint8]

    def per_user(self, operation: np.ufunc, column: NDArray[Any]) -> NDArray[Any]:
        return operation.reduceat(column, np.cumsum(self.counts) - self.counts)

    def per_pair(self, column: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(column, self.counts)

    def in_train(self) -> NDArray[np.int64]:
        return self.per_user(np.add, (self.parts == TRAIN).astype(np.int64))

    def highest(self, among: NDArray[np.bool_], *keys: NDArray[np.integer] | None) -> NDArray[np.bool_]:
        """Marks each user's highest pair by the first key, with ties left to the next key."""
        for key in keys:
            if key is not None:
                top = self.per_user(np.maximum, np.where(among, key, np.iinfo(key.dtype).min))
                among = among & (key == self.per_pair(top))
        return among


# Moves some pairs out of train, and returns how many users were too short for that.
_Rule = Callable[[_Histories], int]


def split(data: Interactions, config: SplitConfig) -> Split:
    """Holds out pairs by a rule that depends on the ids, the times and the config, and on nothing else."""
    method: str = config.split
    if method == "auto":
        method = "ready" if data.parts is not None else "random" if data.pairs.times is None else "last"
    if method in ("last", "time") and data.pairs.times is None:
        raise DataError(
            f"--split {method} needs times, and {data.source} has none. "
            "Name their column with --time-col, or use --split random."
        )
    parts = np.array(data.parts) if method == "ready" else np.zeros(len(data), np.uint8)
    rule, description = _RULES[method](data, config)
    short_users = _apply(rule, data, parts, config.split_seed) if rule else 0

    validation, test = data.pairs.where(parts == VALIDATION), data.pairs.where(parts == TEST)
    if method not in ("none", "ready") and not len(test if config.test_share else validation):
        raise DataError(
            f"{data.source} is too sparse to split ({description}): with {counted(len(data), 'interaction')} "
            f"among {counted(len(data.users), 'user')}, nothing can be held out. "
            "Use --split none to train on all of it, without evaluation."
        )
    train = data.pairs.where(parts == TRAIN) if parts.any() else data.pairs
    candidates = data.candidates if method == "ready" else None
    return Split(
        data.users,
        data.items,
        train,
        validation,
        test,
        candidates,
        method,
        description,
        short_users,
        config.split_seed,
    )


def _apply(rule: _Rule, data: Interactions, parts: NDArray[np.uint8], seed: int) -> int:
    pairs, short_users = data.pairs, 0
    chronology = Chronology.of(data.users, data.items, seed)
    for first, stop in user_ranges(pairs.offsets):
        span = slice(pairs.offsets[first], pairs.offsets[stop])
        counts = np.diff(pairs.offsets[first : stop + 1])
        draws = chronology.draws(np.repeat(np.arange(first, stop), counts), pairs.items[span])
        times = None if pairs.times is None else pairs.times[span]
        short_users += rule(_Histories(counts[counts > 0], times, draws, parts[span]))
    return short_users


def _latest(*held_out: int) -> _Rule:
    """Gives each user's latest pair to the first part, the one before it to the next, and keeps one."""

    def rule(histories: _Histories) -> int:
        in_train = histories.in_train()
        long_enough = in_train > len(held_out)
        eligible = histories.per_pair(long_enough)
        for part in held_out:
            among = eligible & (histories.parts == TRAIN)
            histories.parts[histories.highest(among, histories.times, histories.draws)] = part
        return int(np.count_nonzero(~long_enough & (in_train > 0)))

    return rule


def _last(data: Interactions, config: SplitConfig) -> tuple[_Rule | None, str]:
    held_out = [TEST] * bool(config.test_share) + [VALIDATION] * bool(config.validation_share)
    return _latest(*held_out), "last item per user"


def _ready(data: Interactions, config: SplitConfig) -> tuple[_Rule | None, str]:
    if not config.validation_share or np.any(data.parts == VALIDATION):
        return None, "ready-made files"
    which = "a random" if data.pairs.times is None else "the last"
    return _latest(VALIDATION), f"ready-made files, validation on {which} train item per user"


def _random(data: Interactions, config: SplitConfig) -> tuple[_Rule | None, str]:
    def rule(histories: _Histories) -> int:
        # A threshold, unlike a rank within the user, leaves a pair where it is when others arrive.
        uniform = histories.draws / 2.0**64
        histories.parts[uniform < config.test_share + config.validation_share] = VALIDATION
        histories.parts[uniform < config.test_share] = TEST
        histories.parts[histories.highest(np.ones(len(uniform), bool), histories.draws)] = TRAIN
        return int(np.count_nonzero(histories.counts == 1))

    return rule, f"random {100 * config.test_share:g}% of pairs, split seed {config.split_seed}"


def _time(data: Interactions, config: SplitConfig) -> tuple[_Rule | None, str]:
    assert data.pairs.times is not None
    shares = np.array([config.test_share + config.validation_share, config.test_share])
    positions = np.maximum(len(data) - 1 - np.round(shares * len(data)).astype(np.int64), 0)
    train_end, validation_end = np.partition(data.pairs.times, positions)[positions].tolist()

    def rule(histories: _Histories) -> int:
        assert histories.times is not None
        histories.parts[histories.times > train_end] = VALIDATION
        histories.parts[histories.times > validation_end] = TEST
        newcomers = histories.in_train() == 0
        histories.parts[histories.per_pair(newcomers)] = TRAIN
        return int(np.count_nonzero(newcomers))

    cut = iso_time(validation_end) if data.summary()["last_time"] else f"time {validation_end / 1e6:.15g}"
    return rule, f"everything after {cut}"


def _none(data: Interactions, config: SplitConfig) -> tuple[_Rule | None, str]:
    return None, "nothing held out"


_RULES = {"last": _last, "ready": _ready, "random": _random, "time": _time, "none": _none}
