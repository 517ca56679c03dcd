"""Runs a protocol on a model and on the baselines that stand beside it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ncf_jax.config.data import ReadConfig, SplitConfig
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data import splitting
from ncf_jax.data.interactions import Interactions, Report
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.evaluation.baselines import Decays
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.evaluation.scoring import Scoring
from ncf_jax.ranking.lists import Popularity


@dataclass(frozen=True)
class Baselines:
    """Those that count the events of some `parts` of a split. `translate` adapts each to a later log."""

    split: Split
    parts: tuple[str, ...]
    popularity: Popularity
    translate: Callable[[Scoring], Scoring] = lambda scoring: scoring

    @classmethod
    def of_training(cls, split: Split) -> "Baselines":
        return cls(split, ("train",), Popularity.of(len(split.items), split.train))

    def best(self, validation: Evaluator) -> dict[str, float]:
        """The name of the best with its NDCG."""
        found = self.of(validation, Decays.choose(validation))
        ndcgs = dict(zip(found, validation.ndcgs(*(scoring for scoring, _ in found.values())), strict=True))
        return {name: ndcgs[name] for name in [max(ndcgs, key=ndcgs.__getitem__)]}

    def decays(self, like: Evaluator) -> Decays:
        """Chosen on validation, under the same protocol as far as that can be had there."""
        candidates = like.candidates if isinstance(like.candidates, int) else "all"
        config = EvaluationConfig(k=like.cutoffs[0], candidates=candidates, items=like.items)  # type: ignore[arg-type]
        for successive in (like.facts["successive"], 1):
            with suppress(ConfigError, DataError):
                settings: dict[str, Any] = {"keep_seen": like.keep_seen, "successive": successive}
                return Decays.choose(Evaluator.of(self._validated, "validation", config, **settings))
        return Decays()

    def of(self, evaluator: Evaluator, decays: Decays) -> dict[str, tuple[Scoring, str]]:
        """Each by name, with its decay in words."""
        found = {
            "popularity": (self.popularity, ""),
            **decays.baselines(self.split, self.parts, evaluator.ranks_own_items),
        }
        return {name: (self.translate(scoring), decay) for name, (scoring, decay) in found.items()}

    @cached_property
    def _validated(self) -> Split:
        """A split that holds nothing out gives up its last horizon, or each user's last basket."""
        split, task = self.split, self.split.task
        if len(split.validation) or split.train.times is None:
            return split
        data = Interactions(split.users, split.items, split.train, "", ReadConfig(), Report())
        data = replace(data, kept_events=split.part_events.get("train"), event_types=split.event_types)
        return splitting.split(
            data, SplitConfig(horizon=task.horizon or "next", target=task.targets or None, test_share=0)
        )


def report(
    evaluator: Evaluator,
    model: Scoring,
    baselines: Baselines,
    first_stage: Scoring | None = None,
    **origin: Any,
) -> Evaluation:
    """`origin` names the `data` and the `checkpoint` in the protocol."""

    def one(evaluator: Evaluator, decays: Decays, breakdown: dict[str, Evaluation]) -> Evaluation:
        others = baselines.of(evaluator, decays)
        own, *figures = evaluator.figures(model, *(scoring for scoring, _ in others.values()))
        facts = {"data": None, "split_fingerprint": evaluator.split.fingerprint(), "checkpoint": None}
        described = {name: decay for name, (_, decay) in others.items() if decay}
        protocol: dict[str, Any] = {**facts, **origin, **evaluator.protocol(), "decays": described}
        popularity, *means = (found.means for found in figures)
        return Evaluation(
            *(own.means, popularity, protocol, evaluator.split.users, evaluator.queries.rows, own.per_user),
            _baseline_values={name: found.per_user for name, found in zip(others, figures, strict=True)},
            baselines=dict(zip(list(others)[1:], means, strict=True)),
            breakdown=breakdown,
            first_stage=evaluator.metrics(first_stage) if first_stage else None,
            _lists=own.lists,
        )

    decays, kinds = baselines.decays(evaluator), evaluator.breakdown()
    breakdown = {
        name: one(kind, decays if kind.keep_seen else baselines.decays(kind), {})
        for name, kind in kinds.items()
    }
    return one(evaluator, decays, breakdown)
