"""The host's loop: train, validate, log, save, and stop when it is time."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from ncf_jax import console
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.errors import TrainingError
from ncf_jax.models.network import Params
from ncf_jax.parallel import processes
from ncf_jax.runs import signals
from ncf_jax.runs.progress import Epoch, Progress
from ncf_jax.runs.saver import NotFiniteError, Saver
from ncf_jax.training.state import TrainState
from ncf_jax.training.trainer import Trainer


@dataclass
class Epochs:
    """Runs until there are `count` epochs in `progress`, or `patience` of them have brought no gain."""

    trainer: Trainer
    saver: Saver
    state: TrainState
    progress: Progress
    count: int
    patience: int
    resources: ResourceConfig
    validate: Callable[[Params], dict[str, float]] | None
    log: Callable[[Epoch], None]
    on_epoch: Callable[[Epoch], object]
    refit: bool

    def run(self) -> None:
        try:
            with signals.deferred() as received:
                while not is_over(self.progress, self.count, self.patience):
                    self._train(received)
                    self._close_epoch()
                self.saver.wait()
                self._stop_if(processes.anyone(bool(received))[0], received)
        except NotFiniteError:
            self.saver.wait()
            raise TrainingError(
                f"Training diverged in epoch {len(self.progress.history) + 1}: the loss or the weights are no "
                "longer finite. Earlier checkpoints are kept. Train with a lower --learning-rate, or a --warmup, "
                "into another --out or with --overwrite."
            ) from None
        finally:
            self.saver.close()
            self.trainer.loader.close()

    def _train(self, received: list[int]) -> None:
        trainer, progress, steps = self.trainer, self.progress, self.trainer.plan.steps_per_epoch
        first, saved = len(progress.history) * steps, time.monotonic()
        progress.finished = False
        with console.progress(self._label(), self.count * steps, progress.step) as advance:
            while progress.step < first + steps:
                overdue = time.monotonic() - saved > 60 * self.resources.checkpoint_minutes
                stop, overdue = processes.anyone(bool(received), overdue)
                self._stop_if(stop, received)
                if overdue:
                    self.saver.save(self.state, progress)
                    saved = time.monotonic()

                started = time.monotonic()
                self.state, loss = trainer.advance(self.state, trainer.loader.window(progress.step))
                progress.loss_sum += float(loss)  # the host waits for the devices here
                progress.seconds += time.monotonic() - started
                progress.step += trainer.steps_from(progress.step)
                if not math.isfinite(progress.loss_sum):
                    raise NotFiniteError
                samples = trainer.samples_per_epoch * (progress.step - first) / steps
                advance(progress.step, _rate(samples / progress.seconds))

    def _close_epoch(self) -> None:
        progress, placement = self.progress, self.state.placement
        epoch: Epoch = {
            "epoch": len(progress.history) + 1,
            "step": progress.step,
            "loss": progress.loss_sum / self.trainer.plan.steps_per_epoch,
            "samples": self.trainer.samples_per_epoch,
            "devices": placement.devices.count,
            "tables": placement.tables.name,
            "train_seconds": progress.seconds,
        }
        if self.refit:
            epoch["refit"] = True
        if self.validate:
            started = time.monotonic()
            epoch["validation"] = self.validate(self.state.params)
            epoch["validation_seconds"] = time.monotonic() - started
        label = self._label()
        progress.history.append(epoch)
        progress.loss_sum = progress.seconds = 0.0
        progress.finished = is_over(progress, self.count, self.patience)
        try:
            self.saver.save(self.state, progress)
        except NotFiniteError:
            progress.history.pop()
            raise
        with processes.together():
            if processes.is_primary():
                self.log(epoch)
                console.note(_line(label, epoch, self.count))
                self.on_epoch(copy.deepcopy(epoch))

    def _stop_if(self, stop: bool, received: list[int]) -> None:
        if stop:
            self.saver.save(self.state, self.progress)
            self.saver.wait()
            console.note(f"Stopped and saved at step {self.progress.step:,}.")
            raise signals.ending(received)

    def _label(self) -> str:
        return f"{'refit' if self.refit else 'epoch'} {len(self.progress.history) + 1}/{self.count}"


def is_over(progress: Progress, count: int, patience: int) -> bool:
    return len(progress.history) >= count or progress.out_of_patience(patience)


def _rate(samples_per_second: float) -> str:
    if samples_per_second < 1e6:
        return f"{samples_per_second / 1e3:,.0f}k samples/s"
    return f"{samples_per_second / 1e6:.2f}M samples/s"


def _line(label: str, epoch: Epoch, count: int) -> str:
    seconds = epoch["train_seconds"] + epoch.get("validation_seconds", 0)
    validation = " ".join(
        f"{name} {value:.4f}" for name, value in list(epoch.get("validation", {}).items())[:2]
    )
    cells = [
        label,
        f"loss {epoch['loss']:.4f}",
        validation and f"validation {validation}",
        _rate(epoch["samples"] / epoch["train_seconds"]),
        f"{console.duration(seconds * (count - epoch['epoch']))} left" if epoch["epoch"] < count else "",
    ]
    return "  ".join(filter(None, cells))
