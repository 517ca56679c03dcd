"""Metrics of pairs that are labelled 0 or 1."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax.errors import ConfigError, DataError


def metrics(logits: NDArray[np.floating], labels: ArrayLike, threshold: float) -> dict[str, float]:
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
