"""A planned run on this machine: what its phases work with."""

from dataclasses import dataclass, replace
from functools import cached_property

from ncf_jax import console
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.data.splits import Split
from ncf_jax.errors import warn
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.reports import Baselines
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.placement import Placement
from ncf_jax.ranking.model import Model
from ncf_jax.runs import memory
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.folder import Run
from ncf_jax.runs.progress import Epoch
from ncf_jax.runs.transfer import Source, Transfer
from ncf_jax.runs.warm_start import WarmStart


@dataclass(frozen=True)
class Job:
    """`needs` is the memory of its gradient steps. A new run has the runs that it starts from open already."""

    run: Run
    split: Split
    net: NeuMF
    custom: Custom
    placement: Placement
    resources: ResourceConfig
    needs: memory.Estimate
    warm_start: WarmStart | None = None

    @cached_property
    def sources(self) -> dict[str, Source]:
        """The earlier runs, by the setting that names each."""
        return (self.warm_start or WarmStart.reopen(self.run)).sources

    @cached_property
    def transfers(self) -> list[Transfer]:
        return [Transfer(source, self.split, self.net, self.placement) for source in self.sources.values()]

    def model(self, params: Params) -> Model:
        return Model(self.net, params, self.placement, self.split, self.run.config.train)

    def evaluator(self) -> Evaluator:
        """Of all validation users."""
        assert self.run.plan.validation
        config = replace(self.run.config.evaluation, candidates=self.run.plan.validation.candidates)
        return Evaluator.in_training(self.split, "validation", config)

    def validate(self, params: Params) -> Epoch:
        """What a line of the log says of validation."""
        evaluator, constant = self._validation
        return {"validation": evaluator.metrics(self.model(params))} | constant

    @cached_property
    def _validation(self) -> tuple[Evaluator, Epoch]:
        caps = self.run.plan.validation
        assert caps
        evaluator = self.evaluator().sample(caps.users)
        protocol = evaluator.protocol()
        console.note(f"Validation: {protocol['users']:,} users, ranked against {protocol['ranked_against']}")
        if not caps.chooses:
            console.note("They are too few to choose a checkpoint by, so the last epoch will be the model.")
        if caps.doubt:
            warn(caps.doubt)
        baseline = {"baseline": Baselines.of_training(self.split).best(evaluator)}
        return evaluator, baseline | ({} if caps.chooses else {"chooses": False})
