"""Builds the arrays that the sampler draws from, in NumPy."""

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import DataError
from ncf_jax.parallel.placement import padded
from ncf_jax.training.sampler import TOTAL_MASS, Distribution, Window


def bytes_per_pair(train: Pairs, config: TrainConfig, sequences: bool, warm_only: bool = False) -> float:
    """Device memory for one training pair, with its share of what is held for each user."""
    arrays = 2 + config.weighted + bool(config.popularity_power or warm_only) + sequences
    return 4 * arrays + 8 * train.num_users / len(train)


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


def host_window(
    train: Pairs,
    users: NDArray[np.int64],
    config: TrainConfig,
    distribution: Distribution | None,
    most_users: int,
    most_pairs: int,
) -> Window:
    """The window of the given users, in NumPy."""
    part = (train if config.weighted else train.bare()).of_users(users)
    members, weights, unseen_mass = part.users(), weights_of(part, config), None
    if distribution is not None:
        running = np.concatenate([[0], np.cumsum(np.diff(distribution.cdf)[part.items], dtype=np.int64)])
        unseen_mass = distribution.cdf[part.items] - (running[:-1] - running[part.offsets[members]])
    return Window(
        users=padded(users.astype(np.int32), most_users),
        offsets=padded(part.offsets.astype(np.int32), most_users + 1, len(part)),
        members=padded(members, most_pairs),
        items=padded(part.items, most_pairs),
        weights=None if weights is None else padded(weights.astype(np.float32), most_pairs),
        distribution=distribution,
        unseen_mass=None if unseen_mass is None else padded(unseen_mass.astype(np.int32), most_pairs),
    )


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
    order = np.lexsort((-times, members))
    newer = np.ones(len(order), bool)
    newer[1:] = (np.diff(times[order]) != 0) | (np.diff(members) != 0)
    ages = np.empty(len(order), np.int64)
    ages[order] = np.maximum.accumulate(np.where(newer, np.arange(len(order)), 0)) - offsets[members]
    return ages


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
