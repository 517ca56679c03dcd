"""What an epoch trains on where it is no whole pass: a fresh sample of the pairs, and in an append all new ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.pairs import Pairs, distinct
from ncf_jax.data.splits import Split
from ncf_jax.training.batching import in_whole_groups

Indices = NDArray[np.int64]  # of pairs in the training set, rising

CONTEXT = 32  # events before a user's new ones, for a history encoder


def with_new(split: Split, parts: Sequence[str] | None) -> Split:
    """With the pairs of those parts, if any are named, as the new ones."""
    return replace(split, new=split.joined(*parts).bare()) if parts else split


@dataclass(frozen=True, eq=False)
class Replay:
    """An epoch's sample follows from the seed and the epoch's number alone.

    Attributes:
        new: The pairs that the earlier run has not learnt.
        old: How many others are drawn in each epoch.
        group: As in `Batching`.
        chronology: Given where a batch consists of sequences.
    """

    train: Pairs
    new: Indices
    old: int
    seed: int
    group: int = 1
    chronology: Chronology | None = None

    @classmethod
    def of(cls, split: Split, train: Pairs, config: TrainConfig, sequences: bool) -> "Replay":
        """`train` consists of parts of the split."""
        new, old = np.zeros(0, np.int64), len(train)
        if split.new is not None:
            users = np.flatnonzero(split.new.counts())
            theirs = train.bare().of_users(users)
            new = train.indices(users)[split.new.contains(users[theirs.users()], theirs.items)]
            old = max(int(config.replay * len(new)), config.batch_size // (1 + config.negatives))
        old = min(old, config.epoch_size or old)
        if sequences:
            return cls(train, new, old, config.seed, chronology=split.chronology)
        return cls(train, new, old, config.seed, config.group_size)

    @cached_property
    def size(self) -> int:
        """The most positions that an epoch takes, with the padding of its groups."""
        return int(self._positions(self._always).sum()) + self.old

    def sample(self, epoch: int) -> Indices:
        # NumPy promises that this generator's stream never changes.
        random, room = np.random.RandomState([self.seed, epoch]), self.old
        if self.group == 1 and not self.chronology:
            return distinct(
                np.concatenate([self._always, random.randint(0, len(self.train), room, np.int64)])
            )
        # Sequences and groups consist of one user's pairs, so whole users are replayed.
        users = random.permutation(self.train.num_users)
        costs = in_whole_groups(self.train.counts(), self.group)[users]
        users, costs = users[costs <= room], costs[costs <= room]
        return distinct(np.concatenate([self._always, self.train.indices(users[np.cumsum(costs) <= room])]))

    @cached_property
    def _always(self) -> Indices:
        """The new pairs. In sequences they come with the events that they are predicted from."""
        if not self.chronology:
            return self.new
        users = np.flatnonzero(self._positions(self.new))
        histories = self.train.of_users(users)
        in_order = self.train.indices(users)[self.chronology.order(histories, users)]
        events = np.arange(len(in_order))
        upcoming = np.where(np.isin(in_order, self.new), events, len(events) + CONTEXT)
        upcoming = np.minimum.accumulate(upcoming[::-1])[::-1]
        is_same_user = upcoming < histories.offsets[1:][histories.users()]
        return np.sort(in_order[is_same_user & (upcoming - events <= CONTEXT)])

    def _positions(self, indices: Indices) -> NDArray[np.int64]:
        return in_whole_groups(np.diff(indices.searchsorted(self.train.offsets)), self.group)
