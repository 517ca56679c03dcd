"""Ranking metrics for each user."""

import numpy as np
from numpy.typing import NDArray

from ncf_jax.serving.ranked import LOWEST, Lists


def interleave(targets: Lists, rivals: Lists) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """The lists that the held-out items and their rivals make together, and where the hits are.

    A rival wins a tie, and a held-out item without a usable score is never a hit.
    """
    k = rivals.items.shape[1]
    scores = np.hstack([rivals.scores, targets.scores])
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    hits = (order >= k) & (np.take_along_axis(scores, order, 1) > LOWEST)
    return np.take_along_axis(np.hstack([rivals.items, targets.items]), order, 1), hits


def per_user(
    hits: NDArray[np.bool_], relevant: NDArray[np.integer], k: int
) -> dict[str, NDArray[np.float64]]:
    """From `hits [users, at most k]` and each user's number of held-out items.

    NDCG and MAP are divided by what a perfect list of length `k` would get.
    """
    ranks = np.arange(1, hits.shape[1] + 1)
    gains, found, possible = 1 / np.log2(ranks + 1), hits.sum(1), np.minimum(relevant, k)
    return {
        f"hr@{k}": (found > 0).astype(np.float64),
        f"ndcg@{k}": hits @ gains / np.cumsum(gains)[possible - 1],
        f"recall@{k}": found / relevant,
        f"precision@{k}": found / k,
        f"mrr@{k}": (hits / ranks).max(1),
        f"map@{k}": (hits * np.cumsum(hits, 1) / ranks).sum(1) / possible,
    }
