"""Ranked lists, and the two ways to make them on the host: from scored pairs, and by popularity."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.shapes import Bool, Float

Rows = NDArray[Any]  # whole numbers: the rows of some users or items
UserVectors = Float[np.ndarray, "users width"]
Eligible = Bool[np.ndarray, "items"] | None
Bias = Float[np.ndarray, "items"] | None  # added to every user's scores before they are ranked

NO_ITEM = -1
USUAL_LENGTH = 100  # up to which the start of a list does not depend on its length
# Stands for NaN and minus infinity, which leaves minus infinity itself to mean that there is no item.
LOWEST = float(np.finfo(np.float32).min)


class Lists(NamedTuple):
    """`[users, k]` each, best first. A short list ends in `NO_ITEM`, with the score minus infinity."""

    items: Any
    scores: Any

    @classmethod
    def empty(cls, users: int, k: int, dtype: Any = np.float32) -> "Lists":
        return cls(np.full((users, k), NO_ITEM, np.int32), np.full((users, k), -np.inf, dtype))

    @classmethod
    def best_of(
        cls, pairs: Pairs, scores: NDArray[np.floating], k: int, nan: float = LOWEST, bias: Bias = None
    ) -> "Lists":
        """Each user's best `k` pairs. Equal scores go to the lower row, and NaN counts as `nan`."""
        scores = scores if bias is None else scores + bias[pairs.items]
        scores = np.where(np.isnan(scores), nan, np.maximum(scores, LOWEST)).astype(scores.dtype)
        order, columns = ranked(pairs, scores), np.arange(k)
        is_filled = columns < pairs.counts()[:, None]
        best = order[(pairs.offsets[:-1, None] + columns)[is_filled]]
        lists = cls.empty(pairs.num_users, k, scores.dtype)
        lists.items[is_filled], lists.scores[is_filled] = pairs.items[best], scores[best]
        return lists

    @classmethod
    def first_of(cls, users: int, k: int, lines: Rows, items: Rows, scores: NDArray[np.floating]) -> "Lists":
        """Each user's first `k` items, where `lines` rise and say whose each one is."""
        ranks = np.arange(len(lines)) - np.searchsorted(lines, lines)
        lists, listed = cls.empty(users, k, scores.dtype), ranks < k
        lists.items[lines[listed], ranks[listed]] = items[listed]
        lists.scores[lines[listed], ranks[listed]] = scores[listed]
        return lists

    def pairs(self) -> Pairs:
        items = np.sort(self.items, axis=1)
        is_item = items != NO_ITEM
        return Pairs(np.append(0, is_item.sum(1).cumsum()), items[is_item].astype(np.int32, copy=False))


def ranked(pairs: Pairs, scores: NDArray[np.floating]) -> NDArray[np.int64]:
    """The indices of each user's pairs, by falling score. Equal scores go to the lower row."""
    bits = (scores + 0).view(f"i{scores.itemsize}")  # the sum has no negative zero
    return pairs.order_by(
        np.where(bits < 0, bits, np.iinfo(bits.dtype).max - bits).view(f"u{scores.itemsize}")
    )


def best_pairs(pairs: Pairs, scores: NDArray[np.floating], k: int) -> Pairs:
    """Each user's best `k`, with their columns."""
    if pairs.counts().max(initial=0) <= k:
        return pairs
    is_best = np.zeros(len(pairs), bool)
    is_best[ranked(pairs, scores)] = np.arange(len(pairs)) < (pairs.offsets[:-1] + k).repeat(pairs.counts())
    return pairs.at(np.flatnonzero(is_best))


class Popularity:
    """Scores an item by a count, the same for every user."""

    def __init__(self, counts: NDArray[Any]) -> None:
        self.counts = counts

    @classmethod
    def of(cls, num_items: int, *parts: Pairs) -> "Popularity":
        """By how many users had it in each of the parts."""
        return cls(np.sum([np.bincount(part.items, minlength=num_items) for part in parts], 0, float))

    @cached_property
    def order(self) -> Rows:
        return np.argsort(-self.counts, kind="stable")

    @cached_property
    def log_ratios(self) -> Float[np.ndarray, "items"]:
        """Of the counts to their mean. Those far below it differ little, so that rarity alone wins nothing."""
        return np.log1p(self.counts / self.counts.mean()).astype(np.float32)

    def user_vectors(self, users: Any) -> Rows:
        return users.rows

    def pair_scores(self, users: Rows, pairs: Pairs) -> NDArray[np.float64]:
        return self.counts[pairs.items]

    def competitors(
        self, users: Rows, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None
    ) -> tuple[Lists, NDArray[np.float64]]:
        return self.top_k(excluded, k, eligible), self.pair_scores(users, excluded)

    def top_k(self, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None) -> Lists:
        order = self.order if eligible is None or eligible.all() else self.order[eligible[self.order]]
        reach = np.minimum(excluded.counts() + k, len(order))
        lines = np.repeat(np.arange(excluded.num_users), reach)
        items = order[np.arange(len(lines)) - np.repeat(np.cumsum(reach) - reach, reach)]
        kept = ~excluded.contains(lines, items)
        lines, items = lines[kept], items[kept]
        return Lists.first_of(excluded.num_users, k, lines, items, self.counts[items])
