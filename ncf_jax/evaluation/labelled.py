"""Pairs that are labelled 0 or 1."""

import numpy as np
from numpy.typing import ArrayLike

from ncf_jax.data.pairs import Pairs
from ncf_jax.evaluation import metrics
from ncf_jax.evaluation.later import earlier_parts
from ncf_jax.ranking.model import Model
from ncf_jax.serving import scores
from ncf_jax.serving.ids import Ids


def evaluate(model: Model, users: Ids, items: Ids, labels: ArrayLike, threshold: float) -> dict[str, float]:
    """As `Recommender.evaluate_pairs` describes it."""
    rows, labels = scores.paired(model, users, items), np.asarray(labels)
    if labels.shape == (is_trained := (rows >= 0).all(0)).shape:
        rows, labels = rows[:, is_trained], labels[is_trained]
    pairs = Pairs(np.arange(len(rows[0]) + 1), rows[1])
    parts = earlier_parts(model, pairs, rows[0], np.arange(len(model.split.items), dtype=np.int32))
    return metrics.of_labelled_pairs(scores.scores(model, rows[0], rows[1], parts), labels, threshold)
