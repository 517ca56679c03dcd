"""What baskets say of items: how much each is in demand, and which go together."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse

from ncf_jax.data import arrays
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.ranking.carts.baskets import Baskets
from ncf_jax.ranking.lists import Popularity
from ncf_jax.ranking.neighbours import nearest
from ncf_jax.shapes import Float, Int

# As shares of the baskets, or of so many if there are fewer, since a small log has none to spare. The first is that
# of the neighbours and of EASE.
HALF_LIVES, FEWEST_DECAYED = (0.2, 0.03, 0.005, np.inf), 10_000
NEIGHBOURS, MOST_SOLVED, RIDGE = 64, 3000, 1.0


@dataclass(frozen=True, eq=False)
class BasketCounts:
    """A basket counts less the older and the longer it is, and the newest ones of the usual length count about 1.

    Attributes:
        demand: Each item's baskets, for each of `HALF_LIVES`.
        neighbours: For each item, those with the highest cosine, with the baskets that hold both as `values`.
        solved: The rising rows of the items that are most in demand.
        ease: Among those, the weights of EASE (Steck 2019): a ridge regression of each item on the rest of its basket.
    """

    demand: Float[np.ndarray, "half_lives items"]
    neighbours: Pairs
    solved: Int[np.ndarray, "solved"]
    ease: Float[np.ndarray, "solved solved"]

    @classmethod
    def of(cls, baskets: Baskets, split: Split) -> "BasketCounts":
        items, count = baskets.items, len(split.items)
        ages = np.arange(len(baskets)) / max(len(baskets), FEWEST_DECAYED) * split.has_dates
        lengths = np.sqrt(items.counts() * len(baskets) / max(len(items), 1))
        weights = np.array([np.exp2(-ages / half) / lengths for half in HALF_LIVES], np.float32)
        demand = weights @ as_matrix(items, count)
        best = np.argsort(-demand[0], kind="stable")[:MOST_SOLVED]
        solved = np.sort(best[: max(np.count_nonzero(demand[0]), 1)]).astype(np.int32)
        weighted = replace(items, values=weights[0, items.users()])
        ease = _ease(as_matrix(weighted, count)[:, solved].sqrt())
        return cls(demand, nearest(weighted, count, NEIGHBOURS), solved, ease)

    @classmethod
    def of_arrays(cls, named: arrays.Arrays) -> "BasketCounts":
        demand, solved = named["demand"].reshape(len(HALF_LIVES), -1), named["solved"]
        ease = named["ease"].reshape(len(solved), len(solved)).astype(np.float32)
        return cls(demand, arrays.pairs_in(named, "neighbours"), solved, ease)

    def arrays(self) -> arrays.Arrays:
        demand, ease = self.demand.ravel(), self.ease.astype(np.float16).ravel()
        return arrays.flatten(demand=demand, neighbours=self.neighbours, solved=self.solved, ease=ease)

    @cached_property
    def popular(self) -> Popularity:
        return Popularity(self.demand[1])

    @cached_property
    def shares(self) -> Float[np.ndarray, "half_lives items"]:
        """The logarithm of each item's share of the demand."""
        shares: Any = np.log((self.demand + 0.2) / (self.demand.sum(1, keepdims=True) + 1))
        return shares

    @cached_property
    def places(self) -> Int[np.ndarray, "items"]:
        """Of each item in `solved`, or -1."""
        places = np.full(self.demand.shape[1], -1, np.int32)
        places[self.solved] = np.arange(len(self.solved))
        return places


def as_matrix(pairs: Pairs, columns: int) -> Any:
    values = np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values
    return sparse.csr_array((values, pairs.items, pairs.offsets), (pairs.num_users, columns))


def _ease(matrix: Any) -> Any:
    """Rounded as it is stored, so that a model gives the same lists after it has been loaded."""
    gram = (matrix.T @ matrix).toarray()
    gram[np.diag_indices_from(gram)] += RIDGE * gram.trace() / len(gram) or 1
    inverse = linalg.inv(gram, overwrite_a=True)
    return (np.eye(len(gram), dtype=np.float32) - inverse / inverse.diagonal()).astype(np.float16).astype("f")
