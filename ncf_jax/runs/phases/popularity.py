"""Adds a multiple of log popularity to the item biases of an MF model that validation finds overconfident.

Cosine scores have no bias and a fixed range, so where taste explains little, their noise outweighs what is popular.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from ncf_jax import console
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.models.modules import Params
from ncf_jax.models.scorers import MFScorer
from ncf_jax.models.towers import FEATURES, ITEMS, feature_table
from ncf_jax.ranking.model import Model
from ncf_jax.runs.phases.contract import Phase

WEIGHTS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0)
# It is tried only on a model with less than so many times popularity's NDCG, and kept for so many times its own.
CLEAR_LEAD, CLEAR_GAIN = 1.5, 1.05
FEWEST_USERS = 300


class Popularity(Phase):
    """It puts the multiple into the plan, and whoever loads the run calls `add`."""

    def is_due(self) -> bool:
        return bool((caps := self.job.run.plan.validation) and caps.chooses)

    def begin(self, params: Params, step: int) -> None:
        job, plan = self.job, self.job.run.plan
        assert plan.validation
        plan.popularity_weight = _choose(job.model(params), job.evaluator().sample(plan.validation.users))


def _choose(model: Model, validation: Evaluator) -> float:
    """The weight with the best NDCG on validation, or 0."""
    if type(model.net.scorer) is not MFScorer or len(validation.queries) < FEWEST_USERS:
        return 0.0
    plain, popularity = validation.ndcgs(model, model.popularity)
    if plain > CLEAR_LEAD * popularity:
        return 0.0
    ndcg, weight = max((validation.ndcgs(add(model, weight))[0], weight) for weight in WEIGHTS)
    if ndcg < CLEAR_GAIN * plain:
        return 0.0
    console.note(
        f"Adding {weight:g} times log popularity to the scores: validation NDCG {plain:.4f} to {ndcg:.4f}"
    )
    return weight


def add(model: Model, weight: float) -> Model:
    """An ordinary MF model with biases. Item vectors that had none become one number longer."""
    scorer = model.net.scorer
    assert isinstance(scorer, MFScorer)
    params, placement, rows = dict(model.params), model.placement, np.arange(model.net.num_items)

    def widened(array: jnp.ndarray) -> jnp.ndarray:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, int(not scorer.bias))])

    params |= {name: widened(params[name]) for name in (ITEMS, feature_table("items")) if name in params}
    if "items" in params.get(FEATURES, {}):
        params[FEATURES] = params[FEATURES] | {"items": widened(params[FEATURES]["items"])}
    biases = placement.read(params[ITEMS], rows)[:, -1] + weight * np.log1p(model.popularity.counts)
    params[ITEMS] = placement.write(params[ITEMS], rows, biases[:, None].astype(np.float32), scorer.factors)
    return replace(model, net=model.net.clone(scorer=scorer.clone(bias=True)), params=params)
