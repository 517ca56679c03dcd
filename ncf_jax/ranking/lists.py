"""Ranked lists, and the two ways to make them on the host: from scored pairs, and by popularity."""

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
        best, counts = cls.empty(pairs.num_users, k, scores.dtype), pairs.counts()
        # Users are sorted together with those of about their length, so that a long one pads no others.
        _, lengths = np.frexp(counts)
        for length in np.unique(lengths[counts > 0]):
            users = np.flatnonzero(lengths == length)
            columns = np.arange(counts[users].max())
            filled = columns < counts[users, None]
            positions = np.where(filled, pairs.offsets[users, None] + columns, 0)
            padded = np.where(filled, scores[positions], -np.inf)
            order = np.argsort(-padded, axis=1, kind="stable")[:, :k]
            kept, positions = np.take_along_axis(filled, order, 1), np.take_along_axis(positions, order, 1)
            best.items[users, : order.shape[1]] = np.where(kept, pairs.items[positions], NO_ITEM)
            best.scores[users, : order.shape[1]] = np.take_along_axis(padded, order, 1)
        return best

    @classmethod
    def first_of(cls, users: int, k: int, lines: Rows, items: Rows, scores: NDArray[np.floating]) -> "Lists":
        """Each user's first `k` items, where `lines` rise and say whose each one is."""
        ranks = np.arange(len(lines)) - np.searchsorted(lines, lines)
        lists, listed = cls.empty(users, k, scores.dtype), ranks < k
        lists.items[lines[listed], ranks[listed]] = items[listed]
        lists.scores[lines[listed], ranks[listed]] = scores[listed]
        return lists

    def pairs(self) -> Pairs:
        users, _ = present = np.nonzero(self.items != NO_ITEM)
        return Pairs.of(users, self.items[present], len(self.items))


class Popularity:
    """Scores an item by a count, the same for every user."""

    def __init__(self, counts: NDArray[Any]) -> None:
        self.counts, self.order = counts, np.argsort(-counts, kind="stable")

    @classmethod
    def of(cls, num_items: int, *parts: Pairs) -> "Popularity":
        """By how many users had it in each of the parts."""
        return cls(np.sum([np.bincount(part.items, minlength=num_items) for part in parts], 0, float))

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
