"""How far each phase has come, and which of their results validation chose."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ncf_jax import console
from ncf_jax.runs.plan import PhasePlan

Epoch = dict[str, Any]  # a line of metrics.jsonl


@dataclass
class Progress:
    """Of one phase, as each of its checkpoints holds it. `loss_sum` and `seconds` are those of the unfinished epoch."""

    step: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    history: list[Epoch] = field(default_factory=list)

    def best(self) -> Epoch | None:
        """The validated epoch with the best figure, the earlier of equals."""
        validated = (epoch for epoch in self.history if "validation" in epoch and epoch.get("chooses", True))
        return max(validated, key=lambda epoch: criterion(epoch)[1], default=None)

    def is_over(self, length: int, patience: int) -> bool:
        best, done = self.best(), len(self.history)
        return done >= length or bool(patience and best and done - best["epoch"] >= patience)


class Result(NamedTuple):
    """A checkpoint of a phase. `line` is the one by which validation chose it."""

    phase: PhasePlan
    step: int
    epochs: int
    line: Epoch | None = None


class Results:
    """Those of the phases that have checkpoints, which are added in the order of the run."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[PhasePlan, Progress]] = {}

    def add(self, phase: PhasePlan, progress: Progress) -> None:
        self._found[phase.name] = phase, progress

    def history(self) -> list[Epoch]:
        return [epoch for _, progress in self._judged() for epoch in progress.history]

    def of(self, name: str) -> Result:
        """A phase's best checkpoint, or its last one where validation chose none."""
        phase, progress = self._found[name]
        if best := progress.best():
            return Result(phase, best["step"], best["epoch"], best)
        return Result(phase, progress.step, len(progress.history))

    def best(self) -> Result:
        """Of all phases before any refit, so that one which harms loses to its start."""
        results = [self.of(name) for name, (phase, _) in self._found.items() if not phase.refits]
        figures = {
            criterion(result.line)[1] / (1 + result.phase.margin): result
            for result in reversed(results)
            if result.line
        }
        return figures[max(figures)] if figures else results[-1]

    def final(self) -> Result:
        """The model that is evaluated."""
        last = self.of(self._judged()[-1][0].name)
        return last if last.phase.refits else self.best()

    def served(self) -> Result:
        last = self.of(list(self._found)[-1])
        return last if last.phase.catches_up else self.final()

    def length(self, phase: PhasePlan) -> int:
        if not phase.refits or phase.kind != "sgd":
            return phase.length
        chosen = self.best().epochs if self.best().phase.name == phase.refits else 0
        return min(chosen, phase.length or chosen)

    def _judged(self) -> list[tuple[PhasePlan, Progress]]:
        return [(phase, progress) for phase, progress in self._found.values() if not phase.catches_up]

    def skips(self, phase: PhasePlan) -> bool:
        """Whether a phase would only store again the result that it starts from."""
        return not self.length(phase) and (phase.after in self._found or phase.catches_up)


def criterion(epoch: Epoch) -> tuple[str, float]:
    """The name and value of the validation metric that chooses the checkpoint."""
    return next((name, value) for name, value in epoch["validation"].items() if name.startswith("ndcg@"))


def rate(samples_per_second: float) -> str:
    if samples_per_second < 1e6:
        return f"{samples_per_second / 1e3:,.0f}k samples/s"
    return f"{samples_per_second / 1e6:.2f}M samples/s"


def epoch_line(label: str, epoch: Epoch, epochs: int) -> str:
    """Short enough for 80 columns."""
    left = (epoch["train_seconds"] + epoch.get("validation_seconds", 0)) * (epochs - epoch["epoch"])
    cells = [
        label,
        f"loss {epoch['loss']:.4f}",
        "val {} {:.4f}".format(*criterion(epoch)) if "validation" in epoch else "",
        rate(epoch["samples"] / epoch["train_seconds"]),
        f"{console.duration(left)} left" if left else "",
    ]
    return "  ".join(filter(None, cells))
