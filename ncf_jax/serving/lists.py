"""Ranked lists, and the two ways to make them on the host: from scored pairs, and by popularity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs

Rows = NDArray[Any]  # whole numbers: the rows of some users or items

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
    def best_of(cls, pairs: Pairs, scores: NDArray[np.floating], k: int, nan: float = LOWEST) -> "Lists":
        """Each user's best `k` pairs. Equal scores go to the lower row, and NaN counts as `nan`."""
        counts = pairs.counts()
        grid = cls.empty(pairs.num_users, max(int(counts.max(initial=0)), k), scores.dtype)
        filled = np.arange(grid.items.shape[1]) < counts[:, None]
        grid.items[filled] = pairs.items
        grid.scores[filled] = np.where(np.isnan(scores), nan, np.maximum(scores, LOWEST))
        order = np.argsort(-grid.scores, axis=1, kind="stable")[:, :k]
        return cls(*(np.take_along_axis(each, order, 1) for each in grid))

    def pairs(self) -> Pairs:
        users, _ = present = np.nonzero(self.items != NO_ITEM)
        return Pairs.of(users, self.items[present], len(self.items))


class Popularity:
    """Scores an item by how many users had it in training."""

    def __init__(self, num_items: int, *trained_on: Pairs) -> None:
        self.counts = np.sum([np.bincount(part.items, minlength=num_items) for part in trained_on], 0, float)
        self.order = np.argsort(-self.counts, kind="stable")

    def user_vectors(self, rows: Rows, history: Sequence[str]) -> Rows:
        return rows

    def pair_scores(self, users: Rows, pairs: Pairs) -> NDArray[np.float64]:
        return self.counts[pairs.items]

    def competitors(self, users: Rows, excluded: Pairs, k: int) -> tuple[Lists, NDArray[np.float64]]:
        return self.top_k(excluded, k), self.pair_scores(users, excluded)

    def top_k(self, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None) -> Lists:
        order = self.order if eligible is None else self.order[eligible[self.order]]
        reach = np.minimum(excluded.counts() + k, len(order))
        lines = np.repeat(np.arange(excluded.num_users), reach)
        items = order[np.arange(len(lines)) - np.repeat(np.cumsum(reach) - reach, reach)]
        kept = ~excluded.contains(lines, items)
        lines, items = lines[kept], items[kept]
        ranks = np.arange(len(lines)) - np.searchsorted(lines, lines)
        lists, listed = Lists.empty(excluded.num_users, k, float), ranks < k
        lists.items[lines[listed], ranks[listed]] = items[listed]
        lists.scores[lines[listed], ranks[listed]] = self.counts[items[listed]]
        return lists
