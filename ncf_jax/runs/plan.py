"""What a run decides by itself, and what it started from. Both are stored, because they change the mathematics."""

from dataclasses import dataclass, field
from typing import Any

from ncf_jax.training.batching import Batching

FEWEST_TO_CHOOSE = 50


@dataclass(frozen=True)
class ValidationCaps:
    candidates: Any
    users: int
    chooses: bool = True  # whether they are enough to choose a checkpoint by

    @property
    def doubt(self) -> str | None:
        """What to warn of, if the choice rests on too few."""
        if not self.chooses or self.users >= FEWEST_TO_CHOOSE:
            return None
        return (
            f"Only {self.users} validation users choose the epoch, which is little better than chance. Hold out more, "
            "with a longer --horizon or a larger --validation-share."
        )


@dataclass(frozen=True)
class Plan:
    """The `plan` of `config.json`.

    Attributes:
        touched_only: Whether a step updates only the rows in its batch, or every row.
        schedule_epochs: The length of the learning rate's schedule, whatever `--epochs` becomes later.
        search: The batching of the training that validation chooses from, and `refit` that of the refit.
        data_memory: The flag as it was first given.
        learning_rates: The peak rate that "search" and "refit" use, unless the optimizer is the user's own.
        encoder_rate: What the updates of the encoder's matrices are multiplied by.
        popularity_weight: Of the log popularity that is added to the scores. It is chosen when the search ends.
    """

    touched_only: bool
    schedule_epochs: int
    search: Batching
    refit: Batching | None = None
    data_memory: float | None = None
    validation: ValidationCaps | None = None
    learning_rates: dict[str, float] = field(default_factory=dict)
    encoder_rate: float = 1.0
    popularity_weight: float = 0.0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        kinds = {"search": Batching, "refit": Batching, "validation": ValidationCaps}
        return cls(
            **stored | {name: kind(**stored[name]) for name, kind in kinds.items() if stored.get(name)}
        )


@dataclass(frozen=True)
class Lineage:
    """What a run started from, and what it hands down to one that starts from it.

    Attributes:
        sources: By the setting that names an earlier run, its `path`, and the id and checkpoint of its `model`.
        logs: The fingerprints of the logs that the run has taken in, from the last whole one to its own.
        learning_rate: The rate for a whole log, which an append may have lowered for itself. None is the preset's.
    """

    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    learning_rate: float | None = None
