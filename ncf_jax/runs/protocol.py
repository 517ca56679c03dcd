"""The arguments of an evaluation, and how runs are evaluated under them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ncf_jax.config.data import ReadConfig
from ncf_jax.config.serving import ProtocolConfig
from ncf_jax.config.settings import flag, refuse_unknown
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data import merging
from ncf_jax.data.interactions import PARTS, Interactions
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.evaluation import later
from ncf_jax.evaluation.evaluator import Evaluator, cutoffs_of
from ncf_jax.evaluation.reports import Baselines, report
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.ranking.model import Model
from ncf_jax.readers import reading
from ncf_jax.runs.loading import RunInfo

BEFORE_REFIT = "as it was before it learnt the validation data"


@dataclass(frozen=True)
class Protocol:
    """As `Recommender.evaluate` takes them."""

    k: int | Iterable[int] | None = None
    candidates: str | int | None = None
    on: Any = "test"
    quick: bool = False
    items: str | None = None
    data: Any = None
    keep_seen: bool = False
    successive: int | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        refuse_unknown(self.reading, ReadConfig)
        if self.data is None and self.reading:
            raise ConfigError(
                f"{flag(min(self.reading))} applies to a later log. Name one with --data, or leave it out."
            )
        if self.data is not None and self.on != "test":
            raise ConfigError("--data takes the place of the held-out items. Leave out --on.")

    def evaluate(self, runs: Sequence[tuple[Model, RunInfo]]) -> list[Evaluation]:
        """On a later log the first run sets the defaults, and all are evaluated on the same queries."""
        is_reranked = any(model.reranker for model, _ in runs)
        if self.data is None:
            return [self._on_split(*run, is_reranked) for run in runs]
        return self._on_later_log(runs, is_reranked)

    def _on_split(self, model: Model, info: RunInfo, is_reranked: bool) -> Evaluation:
        reason = BEFORE_REFIT if model.unrefit and self.on == "validation" else info.checkpoint
        model = model.before(self.on)
        if self.on in model.trained_on[1:]:
            raise DataError(
                f"This model was refit on the {self.on} data, so it cannot be evaluated there. "
                "Evaluate it on a later log, with --data. Its validation metrics from before the refit are in "
                "metrics.jsonl."
            )
        if self.on == "validation" and model.reranker:
            warn(
                "The re-ranker was fitted to the validation data, so its figures there are too high. Use the test."
            )
        evaluator = Evaluator.of(
            model.split, self.on, self._config(info.config.evaluation), **self._targets()
        )
        baselines = Baselines(model.split, evaluator.history, model.popularity)
        origin: dict[str, Any] = {"data": info.source, "checkpoint": reason}
        return report(self._fitted(evaluator, is_reranked), model.second_stage or model, baselines, **origin)

    def _on_later_log(self, runs: Sequence[tuple[Model, RunInfo]], is_reranked: bool) -> list[Evaluation]:
        stored = runs[0][1].config
        config = self._config(EvaluationConfig(k=stored.evaluation.k, candidates="all"))
        log = reading.read(
            self.data, stored.read.further(self.reading), has_targets=bool(stored.split.target)
        )
        log.verify()
        runs = [(_for_log(model, log), info) for model, info in runs]
        evaluator, translations = later.protocol([model for model, _ in runs], log, config, **self._targets())
        evaluator, evaluations = self._fitted(evaluator, is_reranked), []
        for (model, info), translation in zip(runs, translations, strict=True):
            translate = partial(later.Translated, translation=translation)
            baselines = Baselines(model.split, translation.parts, model.popularity, translate)
            scoring = translate(model.second_stage or model, is_personal=True)
            evaluations.append(
                report(evaluator, scoring, baselines, data=log.source, checkpoint=info.describe(model))
            )
        return evaluations

    def _config(self, defaults: EvaluationConfig) -> EvaluationConfig:
        given: dict[str, Any] = {"candidates": self.candidates, "items": self.items}
        return replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def _targets(self) -> dict[str, Any]:
        config = ProtocolConfig(keep_seen=self.keep_seen, successive=self.successive)
        return {"keep_seen": config.keep_seen, "successive": config.successive or 0}

    def _fitted(self, evaluator: Evaluator, is_reranked: bool) -> Evaluator:
        """To `quick` and `k`."""
        evaluator = evaluator.capped(is_reranked) if self.quick else evaluator
        return evaluator if self.k is None else evaluator.at(cutoffs_of(self.k))


def _for_log(model: Model, log: Interactions) -> Model:
    """The model that is served, unless the log holds events that it has learnt in catching up."""
    if not model.earlier:
        return model
    split, caught_up = model.split, PARTS[len(model.config.refit_parts) :]
    rows = split.users.rows(log.users), split.items.rows(log.items)
    return model.tested if merging.found_in(split, caught_up, log.events(), *rows).not_later.any() else model
