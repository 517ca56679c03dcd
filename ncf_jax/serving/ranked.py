"""Ranked lists, and picking them from scored pairs on the host."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs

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
