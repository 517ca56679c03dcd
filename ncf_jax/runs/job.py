"""Carries a run through its phases on this machine: the search for the best epoch, then any refit."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import optax

from ncf_jax import console
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.config.run import START_ANEW
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.models import network
from ncf_jax.models.network import NeuMF, Params
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.runs import choice, memory, snapshots, warm_start
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.epochs import Epochs, is_over
from ncf_jax.runs.folder import Run
from ncf_jax.runs.progress import Epoch, Progress
from ncf_jax.runs.saver import Saver
from ncf_jax.serving.model import Model
from ncf_jax.training import optimizers
from ncf_jax.training.loader import bytes_per_pair
from ncf_jax.training.plan import Plan, positives_per_batch
from ncf_jax.training.state import TrainState
from ncf_jax.training.step import make_train_step
from ncf_jax.training.trainer import Trainer

# Updating a row through its id costs about as much as updating this many in a sweep over the table.
ROWS_SWEPT_PER_ID = 3
# Replicated tables may take this share of a device's memory before `auto` shards them.
MOST_REPLICATED = 0.6
# The share of what the model leaves free that training data may take by default.
DATA_SHARE = 0.5


@dataclass
class Job:
    run: Run
    split: Split
    custom: Custom
    devices: Devices
    resources: ResourceConfig

    @cached_property
    def net(self) -> NeuMF:
        return network.build(
            self.run.config.model, len(self.split.users), len(self.split.items), self.custom.model
        )

    @cached_property
    def free(self) -> float:
        return memory.free_bytes(self.devices)

    @cached_property
    def placement(self) -> Placement:
        """The update rule is the run's for ever. Where touched rows live may follow the hardware."""
        wanted, net, optimizer = self.run.config.train.tables, self.net, self._optimizer(1)
        if "touched_only" not in self.run.plan:
            ids = self._positives * (2 + self.run.config.train.negatives)
            large = net.num_users + net.num_items > ROWS_SWEPT_PER_ID * ids
            automatic = wanted == "auto" and large and optimizers.fits(optimizer, KINDS["sparse"], net)
            self.run.plan["touched_only"] = automatic or wanted in ("sparse", "sharded")
        touched_only = self.run.plan["touched_only"]
        if wanted == "auto":
            wanted = "sparse" if touched_only else "dense"
            crowded = (
                self._estimate(Placement(self.devices, KINDS[wanted])).tables > MOST_REPLICATED * self.free
            )
            if touched_only and crowded and self.devices.count > 1:
                wanted = "sharded"
        if KINDS[wanted].touched_only != touched_only:
            rule = "only the rows in each batch" if touched_only else "every row at each step"
            raise ConfigError(f"This run updates {rule}, and --tables {wanted} does not. {START_ANEW}")
        optimizers.require_fit(optimizer, KINDS[wanted], net)
        return Placement(self.devices, KINDS[wanted])

    def plan(self, phase: str, train: Pairs) -> Plan:
        """The stored plan, or a new one for the run to keep. Either must fit this machine."""
        config, estimate = self.run.config.train, self._estimate(self.placement)
        pair = bytes_per_pair(train, config)
        if phase not in self.run.plan:
            budget = self.resources.data_memory
            if budget is None:
                estimate.require(0, self.free, self.placement)
            room = DATA_SHARE * (self.free - estimate.model) if budget is None else budget * memory.GB
            plan = Plan.make(train, config, int(room / pair))
            epochs = self.run.plan.get("search", vars(plan))["schedule_epochs"]
            self.run.plan[phase] = vars(dataclasses.replace(plan, schedule_epochs=epochs))
        plan = Plan(**self.run.plan[phase])
        self.needs = estimate.require(pair * plan.capacity * min(plan.windows, 2), self.free, self.placement)
        return plan

    def save_config(self) -> None:
        with processes.together():
            if processes.is_primary():
                self.run.save()

    def train(self, on_epoch: Callable[[Epoch], object]) -> None:
        config, split = self.run.config.train, self.split
        search = self._phase("search", split.train, config.epochs, config.patience, [], on_epoch)
        if search.out_of_patience(config.patience) and len(search.history) < config.epochs:
            console.note(
                f"Stopped early: no gain on validation for {config.patience} epochs (see --patience)."
            )
        more = [split.validation, split.test][: ("none", "validation", "all").index(config.refit)]
        if any(map(len, more)):
            best = search.best() or search.history[-1]
            self._phase("refit", split.train.union(*more), best["epoch"], 0, search.history, on_epoch)

    def trainer(self, train: Pairs, plan: Plan) -> tuple[Trainer, TrainState]:
        """With a fresh state."""
        config, optimizer = (
            self.run.config.train,
            self._optimizer(plan.schedule_epochs * plan.steps_per_epoch),
        )
        tables, devices = self.placement.tables.name, self.devices.local
        state = TrainState.create(self.net, optimizer, config.seed, tables=tables, devices=devices)
        loss = self.custom.loss or config.loss
        step = make_train_step(self.net, loss=loss, l2=config.l2, precision=config.precision)
        return Trainer(step, state, train, config, plan), state

    def validator(self) -> Callable[[Params], dict[str, float]] | None:
        if not (caps := self.run.plan.get("validation")):
            return None
        config = EvaluationConfig(k=self.run.config.evaluation.k, candidates=caps["candidates"])
        evaluator = Evaluator.of(self.split, "validation", config, caps["users"])
        console.note(
            "Validation: {users:,} users, ranked against {ranked_against}".format(**evaluator.protocol())
        )
        return lambda params: evaluator.metrics(
            Model(self.net, params, self.placement, self.split, self.run.config.train)
        )

    def _phase(
        self, phase: str, train: Pairs, count: int, patience: int, before: list[Epoch], on_epoch: Any
    ) -> Progress:
        refit = phase == "refit"
        checkpoints = self.run.checkpoints(refit=refit)
        checkpoint = None
        with processes.together():
            if processes.is_primary():
                checkpoint = choice.latest(checkpoints)
        with processes.together():
            if not processes.is_primary() and checkpoints.steps():
                checkpoint = checkpoints.open(checkpoints.steps()[0])
        progress = checkpoint.progress if checkpoint else Progress()
        processes.require_same({"step to resume from": progress.step})
        if len(progress.history) > count and not refit:
            raise ConfigError(
                f"This run has {len(progress.history)} epochs already, more than --epochs {count}."
            )

        plan = self.plan(phase, train)
        self.save_config()
        with processes.together():
            if processes.is_primary():
                self.run.rewrite_log(before + progress.history, self.resources.tensorboard)
                checkpoints.prune(self.resources.keep_checkpoints, progress)
        if is_over(progress, count, patience):
            console.note(
                f"{'The refit' if refit else 'Training'} is finished already, at epoch {len(progress.history)}."
            )
            return progress

        self._announce(plan, progress, count)
        trainer, state = self.trainer(train, plan)
        if checkpoint:
            state = snapshots.restore(state, checkpoint, self.net)
        elif earlier := warm_start.sources_of(self.run):
            state = warm_start.apply(state, self.split, earlier, self.net.factors)
        state = trainer.warm_up(state, trainer.loader.window(progress.step))
        saver = Saver(checkpoints, self.net, self.resources.keep_checkpoints, progress.step)
        validate, log = None if refit else self.validator(), self.run.log
        Epochs(
            trainer, saver, state, progress, count, patience, self.resources, validate, log, on_epoch, refit
        ).run()
        return progress

    def _announce(self, plan: Plan, progress: Progress, count: int) -> None:
        name = self.run.custom["model"]["name"] if self.custom.model else self.run.config.model.model
        data = "preloaded" if plan.windows == 1 else f"streamed in {plan.windows} windows"
        console.note(
            f"Training {name} on {self.devices}: {self.placement.tables.name} tables, data {data}, "
            f"{plan.steps_per_epoch:,} steps an epoch\nMemory: {self.needs}"
        )
        if progress.step:
            console.note(f"Resuming in epoch {len(progress.history) + 1}, at step {progress.step:,}.")
        if count > plan.schedule_epochs and not self.custom.optimizer:
            console.note(
                f"The schedule ends with epoch {plan.schedule_epochs}; later ones use its final rate."
            )

    @property
    def _positives(self) -> int:
        return positives_per_batch(self.split.train, self.run.config.train)

    def _optimizer(self, steps: int) -> optax.GradientTransformation:
        return self.custom.optimizer or optimizers.named(self.run.config.train, steps)

    def _estimate(self, placement: Placement) -> memory.Estimate:
        return memory.Estimate.of(
            self.net, self._optimizer(1), self.run.config.train, self._positives, placement
        )
