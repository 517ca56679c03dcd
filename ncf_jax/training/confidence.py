"""How much each pair counts: by its value, by its age and, for least squares, by how often it was repeated."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import DataError

USERS_SAMPLED, USERS_AT_ONCE = 20_000, 8192


@dataclass(frozen=True)
class Confidence:
    """Weighs the pairs of some `parts` of a split, and any other user's, so that the mean is about `--alpha`."""

    split: Split
    parts: tuple[str, ...]
    config: TrainConfig
    scale: float = 1.0

    @classmethod
    def of(cls, split: Split, parts: tuple[str, ...], config: TrainConfig) -> "Confidence":
        users = np.flatnonzero(split.has_pairs(np.arange(len(split.users)), parts))
        plain = cls(split, parts, config)
        sample = plain.of_users(users[:: len(users) // USERS_SAMPLED + 1])
        return replace(plain, scale=(config.alpha or 1.0) / float(np.mean(sample.values)))  # type: ignore[arg-type]

    def of_all(self, pool: Executor) -> Pairs:
        """The pairs, with their confidence as their values."""
        users = np.arange(len(self.split.users))
        return Pairs.concatenated(
            pool.map(self.of_users, np.split(users, users[USERS_AT_ONCE::USERS_AT_ONCE]))
        )

    def of_users(self, users: NDArray[np.integer]) -> Pairs:
        if self.split.part_events:
            return self.of_events(self.split.events(*self.parts, users=users))
        first, *others = (getattr(self.split, part).of_users(users) for part in self.parts)
        return self._weighed(first.union(*others), 1.0)

    def of_events(self, events: Events) -> Pairs:
        """A pair is as old as its last event. Repeats count unless the values, which may be counts, do."""
        pairs = events.merged(self.split.task.repeats, "last")
        if self.config.value_weights != "none" or len(pairs) == len(events):
            return self._weighed(pairs, 1.0)
        repeats = np.bincount(pairs.find(events.users(), events.items))
        return self._weighed(pairs, np.log2(1 + repeats))

    def _weighed(self, pairs: Pairs, factors: NDArray[np.floating] | float) -> Pairs:
        weights = weights_of(pairs, self.config)
        weights = self.scale * factors * (np.ones(len(pairs)) if weights is None else weights)
        return Pairs(pairs.offsets, pairs.items, values=weights.astype(np.float32))


def check_weights(train: Pairs, config: TrainConfig) -> None:
    if config.recency and train.times is None:
        raise DataError("--recency needs times, and this data has none. Name their column with --time-col.")
    if config.value_weights != "none":
        if train.values is None:
            raise DataError(
                "--value-weights needs values, and this data has none. Name them with --value-col."
            )
        if not (train.values.min() >= 0 and train.values.max() > 0):
            raise DataError("--value-weights needs values above zero. Leave the others out with --min-value.")


def weights_of(pairs: Pairs, config: TrainConfig) -> NDArray[np.floating] | None:
    weights = None
    if config.value_weights != "none" and pairs.values is not None:
        weights = np.log1p(pairs.values) if config.value_weights == "log" else pairs.values
    if config.recency and pairs.times is not None:
        decay = 1 / (1 + _ages(pairs.times, pairs.users(), pairs.offsets) / config.recency)
        weights = decay if weights is None else weights * decay
    return weights


def _ages(
    times: NDArray[np.int64], members: NDArray[np.int32], offsets: NDArray[np.int64]
) -> NDArray[np.int64]:
    """How many of the same user's pairs are strictly later than each pair."""
    order = (-times).argsort()
    order = order[
        members[order].astype(np.min_scalar_type(len(offsets))).argsort(kind="stable")
    ]  # a radix sort
    newer = np.ones(len(order), bool)
    newer[1:] = (np.diff(times[order]) != 0) | (np.diff(members) != 0)
    ages = np.empty(len(order), np.int64)
    ages[order] = np.maximum.accumulate(np.where(newer, np.arange(len(order)), 0)) - offsets[members]
    return ages
