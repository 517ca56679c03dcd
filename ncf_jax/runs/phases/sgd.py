"""Gradient steps. Only this phase knows of batches and of optax."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

from jax import lax

from ncf_jax import console
from ncf_jax.data.pairs import Pairs
from ncf_jax.models.losses import LOSSES
from ncf_jax.models.modules import Params
from ncf_jax.runs import memory
from ncf_jax.runs.phases.contract import Phase
from ncf_jax.training.batching import Batching
from ncf_jax.training.loader import DeviceLoader
from ncf_jax.training.loop import TrainStep
from ncf_jax.training.objective import Objective
from ncf_jax.training.optimizers import with_encoder_rate
from ncf_jax.training.replay import with_new
from ncf_jax.training.state import TrainState
from ncf_jax.training.windows import Windows

PASSES_PER_HALVING = 4
NOTABLE_WAIT = 5.0  # seconds


class Sgd(Phase):
    """Its options are the `batching`, the peak `learning_rate` unless the optimizer is the user's own, and the
    `schedule_epochs`, which stay whatever `--epochs` becomes later. With `new`, each epoch takes the pairs of those
    parts and a sample of the others.
    """

    @cached_property
    def batching(self) -> Batching:
        return Batching(**self.plan.options["batching"])

    @cached_property
    def pairs(self) -> Pairs:
        return self.job.split.joined(*self.plan.parts)

    @cached_property
    def train_step(self) -> TrainStep:
        job, config, batching = self.job, self.job.run.config.train, self.batching
        loss = job.custom.loss or LOSSES[config.loss]
        objective = Objective(
            job.net, loss, config.l2, config.precision, config.embedding_dropout, batching.group
        )
        return TrainStep(objective, lax.pmean, batching.microbatches(config, job.placement.devices))

    @cached_property
    def loader(self) -> DeviceLoader:
        job, config = self.job, self.job.run.config.train
        windows = Windows.of(
            with_new(job.split, self.plan.options.get("new")), self.pairs, config, self.batching
        )
        steps_per_call = self.batching.steps_per_call(job.net, config, job.placement)
        return DeviceLoader(windows, steps_per_call, job.placement.devices, self.train_step.microbatches)

    @property
    def steps_per_epoch(self) -> int:
        return self.batching.steps_per_epoch

    @property
    def samples(self) -> int:
        positives = self.batching.capacity if self.batching.replays else len(self.pairs)
        return positives * (1 + self.job.run.config.train.negatives)

    def estimate(self) -> memory.Estimate:
        return self.job.needs

    def begin(self, params: Params, step: int) -> TrainState:
        job, config, options = self.job, self.job.run.config.train, self.plan.options
        self._announce()
        config = replace(config, learning_rate=options["learning_rate"] or config.learning_rate)
        config = replace(config, warmup=options.get("warmup", config.warmup))
        optimizer = job.custom.optimizer_for(config, options["schedule_epochs"] * self.steps_per_epoch)
        optimizer = with_encoder_rate(optimizer, job.run.plan.encoder_rate)
        with ThreadPoolExecutor(1) as pool:  # compiling releases the interpreter's lock
            compiling = pool.submit(self.loader.compile, step)
            state = TrainState.of(params, job.placement, job.net, optimizer, config.seed, step)
            compiling.result()
        is_first = not step and not self.plan.catches_up
        if is_first and self.batching.replays and config.start == "random" and job.sources:
            state = job.transfers[0].with_moments(state, job.run)
        # Compiled now, so that epochs time training alone.
        self.train_step.compile(state, *self.loader.batches(step, state.step))
        return state

    def advance(self, state: TrainState, step: int) -> tuple[TrainState, int, float]:
        batches, count = self.loader.batches(step, state.step)
        state, loss = self.train_step.run(state, batches, count)
        return state, count, float(loss)  # the host waits for the devices here

    def close(self) -> None:
        self.loader.close()
        if self.loader.waited > NOTABLE_WAIT:
            console.note(f"Training waited {self.loader.waited:.0f} s for windows.")

    def shrinking(self) -> float:
        """What the rows of the run that this goes on from are multiplied by.

        Each further pass fits the old pairs more closely, and a chain of runs would end as overfitted as one very long
        run. Shrinking the rows by about what training will add undoes that. Where scores are cosines it only makes the
        steps longer, which a short run cannot bear.
        """
        old, new = self.job.sources["init_from"].run.config, self.job.run.config
        share = self.batching.share_of(len(self.pairs))
        if new.model.temperature and share < 1:
            return 1.0
        rate = min(new.train.learning_rate / old.train.learning_rate, 1.0)
        return float(0.5 ** min(self.length * share * rate / PASSES_PER_HALVING, 1.0))

    def _announce(self) -> None:
        job, run, batching, options = self.job, self.job.run, self.batching, self.plan.options
        name = run.custom["model"]["name"] if job.custom.model else run.config.model.model
        if job.net.user_encoder is not None:
            encoder = run.custom.get("user_encoder", {"name": run.config.model.user_encoder})["name"]
            name += f" over a history encoder ({encoder})"
        if job.split.features:
            name += f" with features of the {' and '.join(job.split.features)}"
        data = "preloaded" if batching.windows == 1 else f"streamed in {batching.windows} windows"
        if batching.replays:
            data = f"sampled, {batching.share_of(len(self.pairs)):.1%} of it in each epoch"
            data += f" at a rate of {options['learning_rate']:.3g}" if options["learning_rate"] else ""
        console.note(
            f"Training {name} on {job.placement.devices}: {job.placement.tables.name} tables, data {data}, "
            f"{batching.steps_per_epoch:,} steps an epoch"
        )
        if self.length > (scheduled := options["schedule_epochs"]) and not job.custom.optimizer:
            console.note(f"The schedule ends with epoch {scheduled}; later ones use its final rate.")
