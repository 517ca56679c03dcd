"""The table that a run ends with: the whole model, its first stage and the baselines, on data that none has learnt."""

from dataclasses import replace

from ncf_jax.errors import DataError
from ncf_jax.evaluation.evaluator import FEWEST_USERS, Evaluator
from ncf_jax.evaluation.reports import Baselines, report
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.ranking.model import Model
from ncf_jax.runs import loading, reranker_fit
from ncf_jax.runs.protocol import BEFORE_REFIT


def evaluate(model: Model, info: loading.RunInfo) -> Evaluation | None:
    """On the test or, where the model has learnt that or there is none, on validation."""
    split, config, reason = model.split, info.config.evaluation, info.checkpoint
    if len(split.test) and "test" not in model.tested.trained_on:
        model, evaluator = model.tested, Evaluator.in_training(split, "test", config)
    elif len(split.validation):
        model, reason = model.before("validation"), BEFORE_REFIT
        evaluator = Evaluator.in_training(split, "validation", config)
        if model.reranker:
            model, evaluator = _apart(model, evaluator)
            reason += ", with a re-ranker that was fitted to other users"
    else:
        return None
    baselines = Baselines(split, evaluator.history, model.popularity)
    first_stage = model if model.reranker else None
    origin = {"data": info.source, "checkpoint": reason}
    evaluator = evaluator.capped(is_reranked=bool(model.reranker))
    evaluation = report(evaluator, model.second_stage or model, baselines, first_stage, **origin)
    evaluation._warn_of_shortfall(is_reranked=bool(model.reranker))
    return evaluation


def _apart(model: Model, validation: Evaluator) -> tuple[Model, Evaluator]:
    """A re-ranker, and the users that it was not fitted to. If those would be few, a new one is fitted to half."""
    assert model.reranker
    fitted_to = reranker_fit.sample(validation)
    if len(validation.queries) - len(fitted_to.queries) < FEWEST_USERS:
        fitted_to = validation.sample(len(validation.queries) // 2)
        if not (fitted := reranker_fit.fit(replace(model, reranker=None), fitted_to, model.reranker.module)):
            raise DataError("there are too few validation users to judge the re-ranker by.")
        model = replace(model, reranker=fitted, counts={})
    return model, validation.without(fitted_to)
