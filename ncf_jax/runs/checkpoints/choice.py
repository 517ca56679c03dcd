"""Which checkpoint to resume from, and which is the model of a run. A damaged one is named and passed over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ncf_jax.errors import StorageError, warn
from ncf_jax.files import DamagedError
from ncf_jax.parallel import processes
from ncf_jax.runs.checkpoints.storage import Checkpoint, Checkpoints
from ncf_jax.runs.folder import Run
from ncf_jax.runs.progress import Epoch, Progress, criterion

T = TypeVar("T")

_ATTEMPTS = 20


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint
    reason: str
    trained_on: tuple[str, ...]
    history: list[Epoch]


def to_resume(checkpoints: Checkpoints) -> Checkpoint | None:
    """The newest sound checkpoint. The primary process moves any damaged ones after it aside."""
    checkpoint = None
    with processes.together():
        if processes.is_primary():
            checkpoint = _newest_sound(checkpoints)
    with processes.together():
        if not processes.is_primary() and (steps := checkpoints.steps()):
            checkpoint = checkpoints.open(steps[0])
    processes.require_same({"step to resume from": checkpoint.progress.step if checkpoint else 0})
    return checkpoint


def _newest_sound(checkpoints: Checkpoints) -> Checkpoint | None:
    for step in checkpoints.steps():
        try:
            return checkpoints.open(step)
        except DamagedError as error:
            warn(f"{error}. Going back to the checkpoint before it, or to the start if there is none.")
            checkpoints.set_aside(step)
    return None


def load_model(run: Run, load: Callable[[Choice], T]) -> T:
    """Calls `load` on the run's model. A writer may prune that meanwhile, and then this chooses again."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        before, faults = _listing(run), list[str]()
        try:
            result = load(_choose(run, faults))
        except StorageError:
            if attempts_left and _listing(run) != before:
                continue
            raise
        if not faults or not attempts_left or _listing(run) == before:
            break
    for fault in dict.fromkeys(faults):
        warn(fault)
    return result


def final_model(run: Run) -> Choice:
    """The model that training ended with, and no earlier one in its place."""
    faults: list[str] = []
    choice, search = _choose(run, faults), run.checkpoints()
    if faults:
        raise StorageError(faults[0].removesuffix(" Using the next best checkpoint."))
    if not (choice.checkpoint.progress.finished or search.progress(search.steps()[0]).finished):
        raise StorageError(f"The training of {run.path} is not finished.")
    return choice


def _listing(run: Run) -> list[list[int]]:
    return [run.checkpoints(refit=refit).steps() for refit in (False, True)]


def _choose(run: Run, faults: list[str]) -> Choice:
    def sound(read: Callable[[int], T], step: int) -> T | None:
        try:
            return read(step)
        except DamagedError as error:
            faults.append(f"{error}. Using the next best checkpoint.")
            return None

    search, refit = run.checkpoints(), run.checkpoints(refit=True)
    steps = search.steps()
    newest = next(filter(None, (sound(search.progress, step) for step in steps)), Progress())

    if run.saved:
        return Choice(search.open(1), run.saved.reason, run.saved.trained_on, newest.history)
    for step in refit.steps()[:1]:
        if (checkpoint := sound(refit.open, step)) and checkpoint.progress.finished:
            parts = run.config.train.refit_parts
            reason = f"refit on {' + '.join(parts)} for {len(checkpoint.progress.history)} epochs"
            return Choice(checkpoint, reason, parts, newest.history + checkpoint.progress.history)
    if run.plan.refit:
        faults.append(f"The refit of {run.path} is not finished, so this is the model from before it.")

    reasons = {}
    for place, epoch in enumerate(newest.ranked()):
        if epoch["step"] in steps:
            best = "the best" if place == 0 else "the best that is left"
            reasons[epoch["step"]] = f"epoch {epoch['epoch']}, {best} by validation {criterion(epoch)[0]}"
        elif place == 0:
            faults.append(f"The best checkpoint, {search.path(epoch['step'])}, is gone. Using the next best.")
    for step in steps:
        reasons.setdefault(step, f"the last checkpoint, at step {step:,}")
    for step, reason in reasons.items():
        if checkpoint := sound(search.open, step):
            return Choice(checkpoint, reason, ("train",), newest.history)

    causes = "".join(
        f" {fault.removesuffix(' Using the next best checkpoint.')}" for fault in dict.fromkeys(faults)
    )
    raise StorageError(f"{run.path} has no usable checkpoint yet.{causes} Run its `ncf train` command again.")
