"""How far training has come. Each checkpoint holds this beside the weights."""

from dataclasses import dataclass, field
from typing import Any

from ncf_jax import console

Epoch = dict[str, Any]  # a line of metrics.jsonl


@dataclass
class Progress:
    """`loss_sum` and `seconds` are those of the unfinished epoch. Early stopping follows from `history`."""

    step: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    history: list[Epoch] = field(default_factory=list)
    finished: bool = False

    def ranked(self) -> list[Epoch]:
        """The validated epochs from best to worst, the earlier of equals first."""
        validated = (epoch for epoch in self.history if "validation" in epoch and epoch.get("chooses", True))
        return sorted(validated, key=lambda epoch: -criterion(epoch)[1])

    def best(self) -> Epoch | None:
        return next(iter(self.ranked()), None)

    def out_of_patience(self, patience: int) -> bool:
        best = self.best()
        return bool(patience and best and len(self.history) - best["epoch"] >= patience)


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
