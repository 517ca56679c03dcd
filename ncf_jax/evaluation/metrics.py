"""Ranking metrics for each user, and metrics of pairs that are labelled 0 or 1."""

import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.ranking.lists import LOWEST, Lists
from ncf_jax.shapes import Bool, Int

PerUser = dict[str, NDArray[np.float64]]


def interleave(
    targets: Lists, competitors: Lists
) -> tuple[Int[np.ndarray, "users k"], Bool[np.ndarray, "users k"]]:
    """The lists that the held-out items and their competitors make together, and where the hits are.

    A competitor wins a tie, and a held-out item without a usable score is never a hit.
    """
    k = competitors.items.shape[1]
    scores = np.hstack([competitors.scores, targets.scores])
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    hits = (order >= k) & (np.take_along_axis(scores, order, 1) > LOWEST)
    return np.take_along_axis(np.hstack([competitors.items, targets.items]), order, 1), hits


def per_user(
    hits: Bool[np.ndarray, "users k"], relevant: Int[np.ndarray, "users"], cutoffs: Sequence[int]
) -> PerUser:
    """`relevant` counts each user's held-out items. `hits` is shorter than a cutoff only if the catalogue is."""
    return {name: values for k in cutoffs for name, values in _at(hits[:, :k], relevant, k).items()}


def _at(hits: Bool[np.ndarray, "users k"], relevant: Int[np.ndarray, "users"], k: int) -> PerUser:
    """NDCG and MAP are divided by what a perfect list of length `k` would get."""
    ranks = np.arange(1, hits.shape[1] + 1)
    gains, found, possible = 1 / np.log2(ranks + 1), hits.sum(1), np.minimum(relevant, len(ranks))
    return {
        f"hr@{k}": (found > 0).astype(np.float64),
        f"ndcg@{k}": hits @ gains / np.cumsum(gains)[possible - 1],
        f"recall@{k}": found / relevant,
        f"precision@{k}": found / min(k, sys.float_info.max),
        f"mrr@{k}": (hits / ranks).max(1),
        f"map@{k}": (hits * np.cumsum(hits, 1) / ranks).sum(1) / possible,
    }


def of_labelled_pairs(logits: NDArray[np.floating], labels: ArrayLike, threshold: float) -> dict[str, float]:
    """A pair is predicted as 1 where the sigmoid of its logit reaches `threshold`. Ties count half in AUC."""
    labels, logits = np.asarray(labels), logits.astype(np.float64)
    if labels.shape != logits.shape:
        raise DataError(f"{len(logits)} pairs need as many labels, not an array of shape {labels.shape}.")
    if set(labels.tolist()) != {0, 1}:
        raise DataError("The labels must be 0 and 1, with at least one of each.")
    if not 0 < threshold < 1:
        raise ConfigError(f"threshold must lie between 0 and 1, not {threshold}.")

    labels = labels.astype(bool)
    logits = np.where(np.isnan(logits), np.where(labels, -np.inf, np.inf), logits)  # against the model
    positives, negatives = logits[labels], np.sort(logits[~labels])
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    predicted = logits >= math.log(threshold / (1 - threshold))
    found = np.count_nonzero(predicted & labels)
    return {
        "auc": float(beaten.mean() / 2 / len(negatives)),
        "log_loss": float(np.logaddexp(0, np.where(labels, -logits, logits)).mean()),
        "accuracy": float((predicted == labels).mean()),
        "precision": float(found / max(predicted.sum(), 1)),
        "recall": float(found / len(positives)),
        "f1": float(2 * found / (predicted.sum() + len(positives))),
    }
