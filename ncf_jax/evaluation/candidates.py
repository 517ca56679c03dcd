"""Sampled candidates for evaluation: a function of the user and the data alone, so every model meets the same."""

import itertools

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.hashing import mix
from ncf_jax.data.pairs import Pairs


def sample_users(users: NDArray[np.int64], count: int | None) -> NDArray[np.int64]:
    if count is None or len(users) <= count:
        return users
    return np.sort(users[np.argpartition(mix(users.astype(np.uint64) + np.uint64(1)), count)[:count]])


def sample_unseen(users: NDArray[np.int64], seen: Pairs, num_items: int, count: int, salt: int) -> Pairs:
    """For each of `users`, `count` distinct items outside their line of `seen`, or all that there are."""
    count = min(count, num_items)
    keys = mix(users.astype(np.uint64) * np.uint64(2) + np.uint64(salt + 1))[:, None]
    free = (num_items - seen.counts())[:, None]
    ranks = np.empty((len(users), count), np.int64)
    crowded = free[:, 0] < 4 * count
    ranks[crowded] = _by_shuffling(keys[crowded], free[crowded], count)
    ranks[~crowded] = _by_redrawing(keys[~crowded], free[~crowded], count)

    # The r-th unseen item is r plus the number of seen items that have at most r unseen ones before them.
    owners = seen.users().astype(np.int64)
    unseen_before = owners << 32 | seen.items - (np.arange(len(seen)) - seen.offsets[owners])
    lines, _ = present = np.nonzero(ranks < free)
    passed = np.searchsorted(unseen_before, lines << 32 | ranks[present], "right") - seen.offsets[lines]
    return Pairs.of(lines, ranks[present] + passed, len(users))


def _by_shuffling(keys: NDArray[np.uint64], free: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    ranks = np.arange(max(free.max(initial=0), count))
    order = np.where(ranks < free, mix(keys + ranks.astype(np.uint64)), np.iinfo(np.uint64).max)
    return np.argsort(order, axis=1, kind="stable")[:, :count]


def _by_redrawing(keys: NDArray[np.uint64], free: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    ranks, wanted = np.zeros((len(keys), count), np.int64), np.ones((len(keys), count), bool)
    for attempt in itertools.count():
        lines, columns = np.nonzero(wanted)
        if not len(lines):
            break
        bits = mix(keys[lines, 0] + (attempt * count + columns).astype(np.uint64))
        ranks[lines, columns] = bits % free[lines, 0].astype(np.uint64)
        ranks.sort(axis=1)
        wanted = np.diff(ranks, axis=1, prepend=-1) == 0
    return ranks
