"""Carries a run through its phases. It owns resuming, signals, the log, validation and checkpoints."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import closing

from ncf_jax import console, files
from ncf_jax.errors import TrainingError
from ncf_jax.models.modules import Params
from ncf_jax.parallel import processes
from ncf_jax.runs import memory, phases, signals
from ncf_jax.runs.checkpoints import choice
from ncf_jax.runs.checkpoints.saver import NotFiniteError, Saver
from ncf_jax.runs.checkpoints.state import load_params, with_optimizer
from ncf_jax.runs.job import Job
from ncf_jax.runs.phases.contract import Phase, State
from ncf_jax.runs.plan import PhasePlan
from ncf_jax.runs.progress import Epoch, Progress, Results, epoch_line, rate

NOTABLE_WAIT = 5.0  # seconds


class Driver:
    """`on_epoch` is called with each new line of the log."""

    def __init__(self, job: Job, on_epoch: Callable[[Epoch], object] = lambda epoch: None) -> None:
        self._job, self._on_epoch, self._results = job, on_epoch, Results()
        self._held: dict[tuple[str, int], Params] = {}  # the weights that a phase has just ended with

    def phase(self, plan: PhasePlan) -> Phase:
        return phases.KINDS[plan.kind](self._job, plan, self._results)

    def train(self) -> None:
        for plan in self._job.run.plan.phases:
            memory.release()
            phase = self.phase(plan)
            if plan.has_checkpoints and not self._results.skips(plan):
                self._results.add(plan, self._resume(phase))
            elif phase.is_due():
                phase.begin(self._first_weights(plan) if phase.needs_weights else {}, 0)
        self._record([], is_finished=True)
        self._held.clear()
        memory.release()

    def _record(self, unfinished: list[Epoch], is_finished: bool) -> None:
        """Makes the config and the log agree with the checkpoints."""
        run = self._job.run
        run.plan.is_finished = is_finished
        with processes.together():
            if processes.is_primary():
                run.rewrite_log(self._results.history() + unfinished, self._job.resources.tensorboard)
                run.save()

    def _discard_catch_up(self) -> None:
        """It went on from a model that is about to change."""
        run = self._job.run
        with processes.together():
            for plan in run.plan.phases:
                if plan.catches_up and processes.is_primary():
                    files.discard(run.path / plan.name)

    def _first_weights(self, plan: PhasePlan) -> Params:
        job, earlier = self._job, self._job.run.plan.phase(plan.after)
        if earlier and not earlier.has_checkpoints:
            self._held.clear()
            params: Params = self.phase(earlier).begin({}, 0).params
            return params
        result = self._results.of(earlier.name) if earlier else self._results.best()
        held = self._held.pop((result.phase.name, result.step), {})
        self._held.clear()
        memory.release()
        with processes.together():
            checkpoint = None if held else job.run.checkpoints(result.phase.name).open(result.step)
        return load_params(checkpoint, job.net, job.placement) if checkpoint else held

    def _resume(self, phase: Phase) -> Progress:
        job, plan, checkpoints = self._job, phase.plan, self._job.run.checkpoints(phase.plan.name)
        checkpoint = choice.to_resume(checkpoints)
        progress = checkpoint.progress if checkpoint else Progress()
        with processes.together():
            if processes.is_primary():
                checkpoints.prune(job.resources.keep_checkpoints, progress)
        if checkpoint and progress.is_over(phase.length, plan.patience):
            console.note(f"{job.run.path / plan.name} is finished already.")
            return progress

        self._record([] if plan.catches_up else progress.history, is_finished=False)
        if not plan.catches_up:
            self._discard_catch_up()
        if checkpoint:
            console.note(f"Resuming in {phase.label} {len(progress.history) + 1}, at step {progress.step:,}.")
        params = load_params(checkpoint, job.net, job.placement) if checkpoint else self._first_weights(plan)
        saver = Saver(checkpoints, job.net, job.placement, job.resources.keep_checkpoints, checkpoint)
        with closing(phase), closing(saver):
            state = phase.begin(params, progress.step)
            if checkpoint:
                state = with_optimizer(state, checkpoint, job.net, job.placement)
            try:
                self._train(phase, progress, state, saver)
            except NotFiniteError:
                saver.wait()
                raise TrainingError(
                    f"Training diverged in {phase.label} {-(-progress.step // phase.steps_per_epoch)}: the loss or "
                    "the weights are no longer finite. Earlier checkpoints are kept. Train with a lower "
                    "--learning-rate, or a --warmup, into another --out or with --overwrite."
                ) from None
        if len(progress.history) < phase.length:
            console.note(f"Stopped early: no gain on validation for {plan.patience} epochs (see --patience).")
        if saver.waited > NOTABLE_WAIT:
            console.note(f"Training waited {saver.waited:.0f} s for saves.")
        return progress

    def _train(self, phase: Phase, progress: Progress, state: State, saver: Saver) -> None:
        """The host's loop. Each turn is a bounded piece of work, and then logs, saves or stops if it is time to."""
        steps, length = phase.steps_per_epoch, phase.length

        def stop_or_save(received: list[int]) -> None:
            is_overdue = saver.age() > 60 * self._job.resources.checkpoint_minutes
            stop, overdue = processes.anyone(bool(received), is_overdue)
            if (stop or overdue) and progress.step:
                saver.save(state, progress)
            if stop:
                saver.wait()
                console.note(f"Stopped and saved at step {progress.step:,}.")
                raise signals.ending(received)

        with signals.deferred() as received:
            while not progress.is_over(length, phase.plan.patience):
                done = len(progress.history)
                label = f"{phase.label} {done + 1}/{length}"
                with console.progress(label, length * steps, progress.step) as show:
                    while progress.step < (done + 1) * steps:
                        stop_or_save(received)
                        started = time.monotonic()
                        state, count, loss = phase.advance(state, progress.step)
                        progress.seconds += time.monotonic() - started
                        progress.step += count
                        progress.loss_sum += loss
                        if not math.isfinite(progress.loss_sum):
                            raise NotFiniteError
                        show(
                            progress.step,
                            rate(phase.samples * (progress.step / steps - done) / progress.seconds),
                        )

                epoch = self._close_epoch(phase, progress, state)
                is_needed = epoch is progress.best() or progress.is_over(length, phase.plan.patience)
                if is_needed or processes.anyone(saver.is_worthwhile())[0]:
                    saver.save(state, progress)
                with processes.together():
                    if processes.is_primary():
                        console.note(epoch_line(label, epoch, length))
                    if processes.is_primary() and not phase.plan.catches_up:
                        self._job.run.log(epoch)
                        self._on_epoch(copy.deepcopy(epoch))
            saver.save(state, progress)  # which is new only at length 0
            saver.wait()
            stop_or_save(received)
        self._held = {(phase.plan.name, progress.step): state.params}

    def _close_epoch(self, phase: Phase, progress: Progress, state: State) -> Epoch:
        job = self._job
        epoch: Epoch = {
            "phase": phase.plan.kind,
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "loss": progress.loss_sum / phase.steps_per_epoch,
            "samples": phase.samples,
            "devices": job.placement.devices.count,
            "tables": job.placement.tables.name,
            "train_seconds": progress.seconds,
        }
        if phase.plan.refits:
            epoch["refit"] = True
        elif job.run.plan.validation and phase.is_validated():
            started = time.monotonic()
            epoch |= job.validate(state.params) | {"validation_seconds": time.monotonic() - started}
        progress.history.append(epoch)
        progress.loss_sum = progress.seconds = 0.0
        return epoch
