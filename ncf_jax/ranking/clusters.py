"""Two ways to divide a catalogue for an inverted file index.

An item belongs to the cluster with the nearest centroid, and a user searches those with the highest inner products.
Keys and queries end in a spare column, which is 0 in a key and `SPARE` in a query.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.lists import Eligible, Rows
from ncf_jax.shapes import Float

SPARE = -1e-12  # which orders clusters that differ in nothing else, and changes no score
ITEMS_PER_PROBE = 350  # that are scanned in the time that it takes to probe a further cluster
_DEVIATIONS = 3

Keys = Float[np.ndarray, "items width"]
Queries = Float[np.ndarray, "users width"]


class Clusters(NamedTuple):
    centroids: Float[np.ndarray, "clusters width"]
    of_items: Rows

    @classmethod
    def by_direction(cls, faiss: Any, keys: Keys, sample: Rows) -> "Clusters":
        """By k-means on the `sample` of items. It suits users whose lists lie in different parts of the catalogue."""
        means = faiss.Kmeans(keys.shape[1], math.isqrt(len(keys)), niter=8, min_points_per_centroid=1)
        means.train(keys[sample])
        return cls(means.centroids, means.assign(keys)[1])

    @classmethod
    def by_highest_score(cls, keys: Keys, queries: Queries) -> "Clusters":
        """All users search these in one order, from the items that can score highest. It suits lists of few items."""
        deviations = queries - (mean := queries.mean(0, keepdims=True))
        variances = np.einsum("iw,iw->i", keys @ (deviations.T @ deviations / len(queries)), keys)
        highest = keys @ mean[0] + _DEVIATIONS * np.sqrt(np.maximum(variances, 0))
        of_items = (-highest).argsort(kind="stable").argsort() // (2 * math.isqrt(len(keys)))
        centroids = np.zeros((of_items.max() + 1, keys.shape[1]), np.float32)
        centroids[:, -1] = np.arange(len(centroids)) * max(keys.max(), -keys.min(), 1)
        return cls(centroids, of_items)

    def needed(self, queries: Queries, wanted: Pairs, share: float, eligible: Eligible) -> tuple[int, float]:
        """How many clusters hold this share of the `wanted` pairs, and their share of the eligible items."""
        order = np.argsort(-queries @ self.centroids.T)
        places = order.argsort()[wanted.users(), self.of_items[wanted.items]]
        count = math.ceil(np.quantile(places, share)) + 1 if len(wanted) else 1
        sizes = np.bincount(self.of_items, eligible, len(self.centroids))
        return count, float(sizes[order[:, :count]].sum(1).mean() / max(sizes.sum(), 1))
