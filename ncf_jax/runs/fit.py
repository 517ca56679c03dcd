"""Carries a run through its phases on this machine: the search for the best epoch, and then any refit."""

import copy
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from jax import lax

from ncf_jax import console, files
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, TrainingError, warn
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.reports import Baselines
from ncf_jax.models.losses import LOSSES
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.parallel.placement import Placement
from ncf_jax.ranking.counts import ItemCounts
from ncf_jax.ranking.model import Model
from ncf_jax.runs import item_bias, memory, reranker, signals
from ncf_jax.runs.checkpoints import choice
from ncf_jax.runs.checkpoints.saver import NotFiniteError, Saver
from ncf_jax.runs.checkpoints.state import load_params, restore
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.folder import NO_RERANKER, RERANKER, Run
from ncf_jax.runs.progress import Epoch, Progress, epoch_line, rate
from ncf_jax.runs.transfer import Transfer
from ncf_jax.runs.warm_start import WarmStart
from ncf_jax.training.batching import Batching
from ncf_jax.training.loader import DeviceLoader
from ncf_jax.training.loop import TrainStep
from ncf_jax.training.objective import Objective
from ncf_jax.training.optimizers import with_encoder_rate
from ncf_jax.training.state import TrainState
from ncf_jax.training.windows import Windows

OnEpoch = Callable[[Epoch], object]
Validate = Callable[[Params], Epoch]

NOTABLE_WAIT = 5.0  # seconds


@dataclass(frozen=True)
class Phase:
    """Training from the first weights, for `epochs` epochs or until `patience` of them bring no gain."""

    train: Pairs
    batching: Batching
    epochs: int
    patience: int
    samples: int  # in an epoch
    learning_rate: float | None  # None under an optimizer of the user's own
    is_refit: bool

    def is_over(self, progress: Progress) -> bool:
        return len(progress.history) >= self.epochs or progress.out_of_patience(self.patience)

    def label(self, epoch: int) -> str:
        return f"{'refit' if self.is_refit else 'epoch'} {epoch}/{self.epochs}"


@dataclass(frozen=True)
class Job:
    """A planned run on this machine. A new one has the runs that it starts from open already."""

    run: Run
    split: Split
    net: NeuMF
    custom: Custom
    placement: Placement
    resources: ResourceConfig
    needs: memory.Estimate
    warm_start: WarmStart | None = None

    def train(self, on_epoch: OnEpoch) -> None:
        config = self.run.config.train
        search = self._fit(self.search(), [], on_epoch)
        if search.out_of_patience(config.patience) and len(search.history) < config.epochs:
            console.note(
                f"Stopped early: no gain on validation for {config.patience} epochs (see --patience)."
            )
        best, job = search.best() or search.history[-1], self
        if config.rerank:
            self._fit_reranker(best["step"])
        elif (caps := self.run.plan.validation) and caps.chooses and config.preset in ("best", "next"):
            weight = item_bias.choose(self._model_at(best["step"]), self._validation().sample(caps.users))
            job = replace(self, run=replace(self.run, plan=replace(self.run.plan, popularity_weight=weight)))
            with processes.together():
                if processes.is_primary():
                    job.run.save()
        if batching := self.run.plan.refit:
            refit = self._phase("refit", config.refit_parts, batching, best["epoch"], patience=0)
            job._fit(refit, search.history, on_epoch)

    def search(self) -> Phase:
        config = self.run.config.train
        return self._phase("search", ("train",), self.run.plan.search, config.epochs, config.patience)

    def _phase(
        self, name: str, parts: tuple[str, ...], batching: Batching, epochs: int, patience: int
    ) -> Phase:
        train, peak = self.split.joined(*parts), self.run.plan.learning_rates.get(name)
        samples = (batching.capacity if batching.replays else len(train)) * (
            1 + self.run.config.train.negatives
        )
        return Phase(train, batching, epochs, patience, samples, peak, is_refit=name == "refit")

    def start(self, phase: Phase, first_step: int = 0) -> tuple[TrainStep, TrainState, DeviceLoader]:
        """What training needs, with a fresh state."""
        config, net, placement = self.run.config.train, self.net, self.placement
        steps = self.run.plan.schedule_epochs * phase.batching.steps_per_epoch
        config = replace(config, learning_rate=phase.learning_rate or config.learning_rate)
        loss, group = self.custom.loss or LOSSES[config.loss], phase.batching.group
        objective = Objective(net, loss, config.l2, config.precision, config.embedding_dropout, group)
        step = TrainStep(objective, lax.pmean, phase.batching.microbatches(config, placement.devices))
        steps_per_call = phase.batching.steps_per_call(net, config, placement)
        windows = Windows.of(self.split, phase.train, config, phase.batching)
        loader = DeviceLoader(windows, steps_per_call, placement.devices, step.microbatches)
        with ThreadPoolExecutor(1) as pool:  # compiling releases the interpreter's lock
            compiling = pool.submit(loader.compile, first_step)
            optimizer = with_encoder_rate(
                self.custom.optimizer_for(config, steps), self.run.plan.encoder_rate
            )
            state = TrainState.on(placement, net, optimizer, config.seed)
            compiling.result()
        return step, state, loader

    def validator(self) -> Validate | None:
        """Gives what an epoch's line of the log says of validation."""
        if not (caps := self.run.plan.validation):
            return None
        evaluator = self._validation().sample(caps.users)
        protocol, baselines = evaluator.protocol(), Baselines.of_training(self.split)
        console.note(f"Validation: {protocol['users']:,} users, ranked against {protocol['ranked_against']}")
        if not caps.chooses:
            console.note("They are too few to choose a checkpoint by, so the last epoch will be the model.")
        if caps.doubt:
            warn(caps.doubt)
        constant = {"baseline": baselines.best(evaluator)} | ({} if caps.chooses else {"chooses": False})
        return lambda params: {"validation": evaluator.metrics(self._model(params))} | constant

    def _validation(self) -> Evaluator:
        assert self.run.plan.validation
        config = replace(self.run.config.evaluation, candidates=self.run.plan.validation.candidates)
        return Evaluator.in_training(self.split, "validation", config)

    def _model(self, params: Params) -> Model:
        return Model(self.net, params, self.placement, self.split, self.run.config.train)

    def _model_at(self, step: int) -> Model:
        """From that checkpoint of the search, or from its last if that one is gone."""
        checkpoints = self.run.checkpoints()
        checkpoint = checkpoints.open(step if step in checkpoints.steps() else checkpoints.steps()[0])
        return self._model(load_params(checkpoint, self.net, self.placement))

    def _fit_reranker(self, step: int) -> None:
        """To the model of that step. A run that goes on from another keeps that one's, if it has too little to fit."""
        folder, origin, caps = self.run.path / RERANKER, f"{self.run.id} {step}", self.run.plan.validation
        if not processes.anyone(reranker.origin(folder) != origin)[0]:
            return
        fitted, earlier = None, (self.warm_start or WarmStart.reopen(self.run)).sources.get("init_from")
        has_earlier = earlier and (earlier.run.path / RERANKER).exists()
        if caps and (not has_earlier or (caps.chooses and not self.run.config.train.append)):
            fitted = reranker.fit(self._model_at(step), self._validation(), self.custom.reranker)
        if earlier and has_earlier and not fitted:
            fitted, _ = reranker.load(earlier.run.path / RERANKER, self.custom.reranker)
            console.note(f"Keeping the re-ranker of {earlier.run.path}.")
        if not fitted:
            warn(
                "There is too little validation data to fit a re-ranker, so the lists will be the model's own."
            )
            with files.writing(self.run.path):
                (self.run.path / NO_RERANKER).touch()
            return
        with processes.together():
            if processes.is_primary():
                reranker.save(folder, fitted, ItemCounts.of(self.split, PARTS, fitted.half_life), origin)

    def _fit(self, phase: Phase, earlier: list[Epoch], on_epoch: OnEpoch) -> Progress:
        checkpoints = self.run.checkpoints(refit=phase.is_refit)
        checkpoint = choice.to_resume(checkpoints)
        progress = checkpoint.progress if checkpoint else Progress()
        done = len(progress.history)
        if done > phase.epochs and not phase.is_refit:
            raise ConfigError(f"This run has {done} epochs already, more than --epochs {phase.epochs}.")
        with processes.together():
            if processes.is_primary():
                self.run.save()
                self.run.rewrite_log(earlier + progress.history, self.resources.tensorboard)
                checkpoints.prune(self.resources.keep_checkpoints, progress)
        if phase.is_over(progress):
            what = "The refit" if phase.is_refit else "Training"
            console.note(f"{what} is finished already, at epoch {done}.")
            return progress

        self._announce(phase, progress)
        step, state, loader = self.start(phase, progress.step)
        saver = Saver(checkpoints, self.net, self.resources.keep_checkpoints, progress.step)
        with closing(loader), closing(saver):
            state = restore(state, checkpoint, self.net) if checkpoint else self._start_warm(state, phase)
            # Compiled now, so that epochs time training alone.
            step.compile(state, *loader.batches(progress.step, state.step))
            try:
                self._epochs(phase, progress, step, state, loader, saver, on_epoch)
            except NotFiniteError:
                saver.wait()
                raise TrainingError(
                    f"Training diverged in epoch {-(-progress.step // phase.batching.steps_per_epoch)}: the loss or "
                    "the weights are no longer finite. Earlier checkpoints are kept. Train with a lower "
                    "--learning-rate, or a --warmup, into another --out or with --overwrite."
                ) from None
        return progress

    def _start_warm(self, state: TrainState, phase: Phase) -> TrainState:
        """Consumes a fresh state, and gives it the weights of any earlier runs."""
        sources, batching = (self.warm_start or WarmStart.reopen(self.run)).sources, phase.batching
        match [Transfer(source, self.split, self.net, self.placement) for source in sources.values()]:
            case [old]:
                return old.go_on(
                    state, self.run, phase.epochs, batching.share_of(len(phase.train)), batching.replays
                )
            case [gmf, mlp]:
                return replace(state, params=gmf.fuse(mlp, state.params))
        return state

    def _epochs(
        self,
        phase: Phase,
        progress: Progress,
        step: TrainStep,
        state: TrainState,
        loader: DeviceLoader,
        saver: Saver,
        on_epoch: OnEpoch,
    ) -> None:
        """The host's loop. Each turn is one call of many steps, and then logs, saves or stops if it is time to."""
        steps, validate = phase.batching.steps_per_epoch, None if phase.is_refit else self.validator()

        def stop_or_save(received: list[int]) -> None:
            stop, overdue = processes.anyone(
                bool(received), saver.age() > 60 * self.resources.checkpoint_minutes
            )
            if stop or overdue:
                saver.save(state, progress)
            if stop:
                saver.wait()
                console.note(f"Stopped and saved at step {progress.step:,}.")
                raise signals.ending(received)

        with signals.deferred() as received:
            while not phase.is_over(progress):
                done, progress.finished = len(progress.history), False
                with console.progress(phase.label(done + 1), phase.epochs * steps, progress.step) as advance:
                    while progress.step < (done + 1) * steps:
                        stop_or_save(received)
                        started = time.monotonic()
                        batches, count = loader.batches(progress.step, state.step)
                        state, loss = step.run(state, batches, count)
                        progress.loss_sum += float(loss)  # the host waits for the devices here
                        progress.seconds += time.monotonic() - started
                        progress.step += count
                        if not math.isfinite(progress.loss_sum):
                            raise NotFiniteError
                        advance(
                            progress.step,
                            rate(phase.samples * (progress.step / steps - done) / progress.seconds),
                        )

                epoch = self._close_epoch(phase, progress, state, validate)
                if (
                    progress.finished
                    or epoch is progress.best()
                    or processes.anyone(saver.is_worthwhile())[0]
                ):
                    saver.save(state, progress)
                with processes.together():
                    if processes.is_primary():
                        self.run.log(epoch)
                        console.note(epoch_line(phase.label(done + 1), epoch, phase.epochs))
                        on_epoch(copy.deepcopy(epoch))
            saver.wait()
            stop_or_save(received)
        if saver.waited + loader.waited > NOTABLE_WAIT:
            console.note(
                f"Training waited {saver.waited:.0f} s for saves and {loader.waited:.0f} s for windows."
            )

    def _close_epoch(
        self, phase: Phase, progress: Progress, state: TrainState, validate: Validate | None
    ) -> Epoch:
        epoch: Epoch = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "loss": progress.loss_sum / phase.batching.steps_per_epoch,
            "samples": phase.samples,
            "devices": self.placement.devices.count,
            "tables": self.placement.tables.name,
            "train_seconds": progress.seconds,
        }
        if phase.is_refit:
            epoch["refit"] = True
        if validate:
            started = time.monotonic()
            epoch |= validate(state.params) | {"validation_seconds": time.monotonic() - started}
        progress.history.append(epoch)
        progress.loss_sum = progress.seconds = 0.0
        progress.finished = phase.is_over(progress)
        return epoch

    def _announce(self, phase: Phase, progress: Progress) -> None:
        run, batching, placement = self.run, phase.batching, self.placement
        name = run.custom["model"]["name"] if self.custom.model else run.config.model.model
        if self.net.user_encoder is not None:
            encoder = run.custom.get("user_encoder", {"name": run.config.model.user_encoder})["name"]
            name += f" over a history encoder ({encoder})"
        if self.split.features:
            name += f" with features of the {' and '.join(self.split.features)}"
        data = "preloaded" if batching.windows == 1 else f"streamed in {batching.windows} windows"
        if batching.replays:
            data = f"replayed, {batching.share_of(len(phase.train)):.1%} of it in each epoch"
            data += f" at a rate of {phase.learning_rate:.3g}" if phase.learning_rate else ""
        console.note(
            f"Training {name} on {placement.devices}: {placement.tables.name} tables, data {data}, "
            f"{batching.steps_per_epoch:,} steps an epoch\nMemory: {self.needs}"
        )
        if progress.step:
            console.note(f"Resuming in epoch {len(progress.history) + 1}, at step {progress.step:,}.")
        if phase.epochs > run.plan.schedule_epochs and not self.custom.optimizer:
            console.note(
                f"The schedule ends with epoch {run.plan.schedule_epochs}; later ones use its final rate."
            )
