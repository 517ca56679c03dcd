"""Builds the arrays that the sampler draws from, in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.features import Features
from ncf_jax.data.pairs import Pairs, distinct
from ncf_jax.data.splits import Split
from ncf_jax.parallel.placement import padded
from ncf_jax.shapes import AnyArray
from ncf_jax.training.batching import Batching, in_whole_groups
from ncf_jax.training.confidence import weights_of
from ncf_jax.training.feature_slots import slots_of
from ncf_jax.training.replay import Replay
from ncf_jax.training.sampler import TOTAL_MASS, Distribution, Sampler, Window

PAIRS_PER_BLOCK = 1 << 14


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows of a training set, numbered over all epochs: the whole set, a part of its users, or a replay."""

    train: Pairs
    num_items: int
    config: TrainConfig
    batching: Batching
    chronology: Chronology | None = None  # where a batch consists of sequences
    features: Mapping[str, Features] = field(default_factory=dict)
    replay: Replay | None = None

    @classmethod
    def of(cls, split: Split, train: Pairs, config: TrainConfig, batching: Batching) -> "Windows":
        """`train` consists of parts of the split."""
        chronology = split.chronology if batching.length else None
        replay = Replay.of(split, train, config, bool(chronology)) if batching.replays else None
        return cls(train, len(split.items), config, batching, chronology, split.features, replay)

    def __getitem__(self, index: int) -> Window:
        users, capacity = self._members(*divmod(index, self.batching.windows)), self.batching.capacity
        sample = self.replay.sample(index) if self.replay else None
        train = self.train if sample is None else self.train.at(sample)
        sizes = self._most_users(), capacity
        window = host_window(train, users, self.config, self._distribution, *sizes, self.chronology)
        if sample is not None and window.weights is not None:
            window = window._replace(weights=padded(self._weights(sample), capacity))
        return window

    def whole(self) -> Window | None:
        """All pairs, where they stay beside a replay for its negatives to avoid."""
        if not self.batching.holds_whole:
            return None
        train, users = self.train.bare(), self._active
        window = host_window(train, users, self.config, self._distribution, len(users), len(train))
        return window._replace(members=window.members[:1])

    def sampler(self, microbatches: int) -> Sampler:
        config, lengths = self.config, (int(self._counts.max()), longest_guide_gap(self._distribution))
        slots = {side: slots_of(features.shape(), config) for side, features in self.features.items()}
        negatives = config.negatives, config.shared_negatives
        return Sampler(self.num_items, *negatives, *lengths, slots, config.id_dropout, microbatches)

    @cached_property
    def _counts(self) -> NDArray[np.int64]:
        return in_whole_groups(self.train.counts(), self.batching.group)

    @cached_property
    def _active(self) -> NDArray[np.int64]:
        return np.flatnonzero(self._counts)

    @cached_property
    def _distribution(self) -> Distribution | None:
        power = self.config.popularity_power
        return distribution_of(self.train, self.num_items, power, warm_only="items" in self.features)

    def _weights(self, sample: NDArray[np.int64]) -> NDArray[np.float32]:
        """From the whole histories of the sample's users, since a pair's recency cannot be told from a sample."""
        users = distinct(self.train.offsets.searchsorted(sample, "right") - 1)
        weights = np.asarray(weights_of(self.train.of_users(users), self.config), np.float32)
        return weights[self.train.indices(users).searchsorted(sample)]

    def _members(self, epoch: int, window: int) -> NDArray[np.int64]:
        """The users of one window: each epoch shuffles all users, and cuts them into windows evenly by pairs."""
        if self.batching.windows == 1:
            return self._active
        # NumPy promises that this generator's stream never changes.
        order = np.random.RandomState([self.config.seed, epoch]).permutation(self._active)
        ends = np.cumsum(self._counts[order])
        share = -(-int(ends[-1]) // self.batching.windows)
        first, stop = np.searchsorted(ends, [window * share, (window + 1) * share], "right")
        return np.sort(order[first:stop])

    def _most_users(self) -> int:
        """As many users as a window could hold if it got the shortest histories."""
        if self.batching.windows == 1:
            return len(self._active)
        having = np.bincount(self._counts[self._active])
        lengths = np.arange(len(having))
        room = self.batching.capacity - (np.cumsum(having * lengths) - having * lengths)
        return int(np.clip(room // np.maximum(lengths, 1), 0, having).sum())


def bytes_per_pair(
    train: Pairs, config: TrainConfig, sequences: bool, warm_only: bool
) -> tuple[float, float]:
    """On a device, with the pair's share of what is held for each user, and on the host while a window is built."""
    by_popularity = bool(config.popularity_power or warm_only)
    held = 4 * (2 + config.weighted + by_popularity + sequences) + 8 * train.num_users / len(train)
    return held, held + 2 + 24 * train.num_users / len(train)


def host_window(
    train: Pairs,
    users: NDArray[np.int64],
    config: TrainConfig,
    distribution: Distribution | None,
    most_users: int,
    most_pairs: int,
    chronology: Chronology | None = None,
) -> Window:
    """The window of the given users, in NumPy. It is built from blocks of them that stay in the cache."""
    train = train if config.weighted or chronology else train.bare()
    offsets = np.concatenate([[0], np.cumsum(train.offsets[users + 1] - train.offsets[users])])
    cuts = offsets.searchsorted(np.arange(PAIRS_PER_BLOCK, offsets[-1], PAIRS_PER_BLOCK))
    columns: dict[str, Any] = {"weights": None, "unseen_mass": None}
    for first, stop in pairwise([0, *sorted({*cuts.tolist(), len(users)})]):
        block = train.of_users(users[first:stop])
        found: dict[str, Any] = {"members": first + block.users(), "items": block.items}
        if (weights := weights_of(block, config)) is not None:
            found["weights"] = weights
        if distribution:
            found["unseen_mass"] = _unseen_mass(block, distribution.cdf)
        if chronology and block.times is not None:
            found["order"] = offsets[first] + chronology.order(block, users[first:stop])
        for name, values in found.items():
            if not first:
                columns[name] = np.zeros(most_pairs, np.float32 if name == "weights" else np.int32)
            columns[name][offsets[first] : offsets[stop]] = values
    return Window(
        users=padded(users.astype(np.int32), most_users),
        offsets=padded(offsets.astype(np.int32), most_users + 1, offsets[-1]),
        distribution=distribution,
        **columns,
    )


def _unseen_mass(pairs: Pairs, cdf: AnyArray) -> NDArray[np.int64]:
    """For each pair, of the items before it that its user lacks."""
    before = cdf[pairs.items]
    seen = np.concatenate([[0], np.cumsum(cdf[pairs.items + 1] - before, dtype=np.int64)])
    return np.asarray(before - (seen[:-1] - seen[pairs.offsets[:-1]].repeat(pairs.counts())))


def distribution_of(
    train: Pairs, num_items: int, power: float, *, warm_only: bool = False
) -> Distribution | None:
    """Popularity to a power. Whole numbers keep the draw exact, and every item has a mass of at least 1.

    With `warm_only`, an item without pairs has none. As a negative it would teach the features that new is bad.
    """
    if not power and not warm_only:
        return None
    counts = np.bincount(train.items, minlength=num_items)
    drawn = (counts > 0) | (not warm_only)
    share = drawn * (counts + 1.0) ** power
    mass = drawn + (share * ((TOTAL_MASS - num_items) / share.sum())).astype(np.int64)
    cdf = np.concatenate([[0], np.cumsum(mass)]).astype(np.int32)
    stride = max(TOTAL_MASS >> (2 * num_items).bit_length(), 1)  # two to four entries an item
    guide = np.searchsorted(cdf[1:], np.arange(0, TOTAL_MASS + 1, stride, dtype=np.int32), "right")
    return Distribution(cdf, guide.astype(np.int32))


def longest_guide_gap(distribution: Distribution | None) -> int:
    return 0 if distribution is None else int(np.diff(distribution.guide).max())
