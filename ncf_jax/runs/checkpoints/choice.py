"""Which checkpoint a phase resumes from, and which is the model of a run. Only resuming passes over a damaged one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ncf_jax.errors import ConfigError, StorageError, warn
from ncf_jax.files import DamagedError
from ncf_jax.parallel import processes
from ncf_jax.runs.checkpoints.storage import Checkpoint, Checkpoints
from ncf_jax.runs.folder import Run
from ncf_jax.runs.progress import Epoch, Result, Results, criterion


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint
    reason: str
    trained_on: tuple[str, ...]
    history: list[Epoch]


def known_history(checkpoints: Checkpoints) -> list[Epoch]:
    """That of the newest checkpoint. It is empty if there is none, or if that one is damaged."""
    with suppress(DamagedError, IndexError):
        return checkpoints.progress(checkpoints.steps()[0]).history
    return []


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
    """One whose best epoch is lost will not do either, since training must pass that epoch again."""
    for step in checkpoints.steps():
        try:
            checkpoint = checkpoints.open(step)
            if (best := checkpoint.progress.best()) and best["step"] != step:
                checkpoints.open(best["step"])
            return checkpoint
        except DamagedError as error:
            warn(f"{error}. Going back to the checkpoint before it, or to the start if there is none.")
            checkpoints.set_aside(step)
    return None


def model_of(run: Run, name: str | None = None, *, served: bool = False) -> Choice:
    """The model that training ended with and no other in its place, or else the checkpoint with that name.

    Of a run that has caught up, it is the one that is evaluated, unless the `served` one is asked for.
    """
    if name is not None:
        return _named(run, name)
    try:
        if run.saved:  # whose history is that of another folder
            phase = run.plan.phases[-1 if served else 0]
            checkpoints = run.checkpoints(phase.name)
            checkpoint = checkpoints.open(max(checkpoints.steps(), default=0))
            return Choice(checkpoint, run.saved, phase.parts, checkpoint.progress.history)
        results = _results(run)
        result = results.served() if served else results.final()
        checkpoint = run.checkpoints(result.phase.name).open(result.step)
    except DamagedError as error:
        raise DamagedError(f"{error}. Run its `ncf train` command again to mend it.{_offer(run)}") from error
    return Choice(checkpoint, _reason(results.final(), results), result.phase.parts, results.history())


def validated(run: Run) -> str:
    """The name of the checkpoint that validation chose."""
    best = _results(run).best()
    return next(name for name, place in _names(run).items() if place == (best.phase.name, best.step))


def _results(run: Run) -> Results:
    results = Results()
    for phase in run.plan.phases:
        if not phase.has_checkpoints or results.skips(phase):
            continue
        checkpoints = run.checkpoints(phase.name)
        progress = checkpoints.progress(steps[0]) if (steps := checkpoints.steps()) else None
        if not (
            run.plan.is_finished and progress and progress.is_over(results.length(phase), phase.patience)
        ):
            raise StorageError(
                f"The training of {run.path} is not finished. Wait for it, or run its `ncf train` command again."
                + _offer(run)
            )
        results.add(phase, progress)
    return results


def _reason(result: Result, results: Results) -> str:
    if result.phase.refits:
        return f"refit on {' + '.join(result.phase.parts)} from {_reason(results.best(), results)}"
    which = f"epoch {result.epochs}" if result.phase.kind == "sgd" else result.phase.kind.replace("-", " ")
    if result.line:
        return f"{which}, the best by validation {criterion(result.line)[0]}"
    return f"{which}, the last checkpoint"


def _names(run: Run) -> dict[str, tuple[str, int]]:
    """Each checkpoint's folder within the run, with its phase and its step. The newest is the last."""
    phases = {phase.name: run.checkpoints(phase.name) for phase in run.plan.phases if phase.has_checkpoints}
    return {
        f"{name}/{checkpoints.path(step).name}": (name, step)
        for name, checkpoints in phases.items()
        for step in checkpoints.steps()[::-1]
    }


def _offer(run: Run) -> str:
    names = ", ".join(_names(run))
    return f" To use one of its checkpoints as it is, name it with --checkpoint: {names}" * bool(names)


def _named(run: Run, name: str) -> Choice:
    if not (found := _names(run).get(name := "/".join(Path(name).parts[-2:]))):
        raise ConfigError(
            f"{run.path} has no checkpoint {name}. It has {', '.join(_names(run)) or 'none yet'}."
        )
    history: list[Epoch] = []
    for phase in run.plan.phases:
        checkpoints = run.checkpoints(phase.name)
        if phase.name == found[0]:
            break
        history += known_history(checkpoints)
    checkpoint = checkpoints.open(found[1])
    return Choice(checkpoint, f"{name}, as asked", phase.parts, history + checkpoint.progress.history)
