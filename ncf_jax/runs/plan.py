"""What a run decides by itself, and what it started from. Both are stored, because they change the mathematics."""

from dataclasses import dataclass, field
from typing import Any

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
class PhasePlan:
    """One phase of a run, as plain data.

    Attributes:
        kind: A key of `phases.KINDS`, and the `phase` of its lines in the log.
        name: Its folder in the run, if it stores anything.
        parts: The parts of the split that it learns.
        length: Its most epochs. It ends sooner once `patience` of them have brought no gain, unless that is 0.
        margin: The share by which its validation figure must exceed those of earlier phases, for it to be chosen.
        after: The phase whose result it starts from. By default that is the best result so far.
        refits: The phase that it repeats on more parts. It is not validated, and its gradient steps take no more
            epochs than validation chose there.
        catches_up: Whether it learns the held-out parts for serving alone. No evaluation uses its result.
        options: What only its kind understands.
    """

    kind: str
    name: str
    parts: tuple[str, ...] = ("train",)
    length: int = 0
    patience: int = 0
    margin: float = 0.0
    after: str | None = None
    refits: str | None = None
    catches_up: bool = False
    has_checkpoints: bool = True
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Plan:
    """The `plan` of `config.json`.

    Attributes:
        touched_only: Whether a step updates only the rows in its batch, or every row.
        data_memory: The flag as it was first given.
        encoder_rate: What the updates of the encoder's matrices are multiplied by.
        popularity_weight: Of the log popularity that is added to the scores. The phase `popularity` chooses it.
        is_finished: Whether all phases have ended.
    """

    phases: tuple[PhasePlan, ...]
    touched_only: bool = False
    data_memory: float | None = None
    validation: ValidationCaps | None = None
    encoder_rate: float = 1.0
    popularity_weight: float = 0.0
    is_finished: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        phases = (phase | {"parts": tuple(phase.get("parts", ["train"]))} for phase in stored["phases"])
        validation = stored.get("validation") and ValidationCaps(**stored["validation"])
        parsed: Any = {"phases": tuple(PhasePlan(**phase) for phase in phases), "validation": validation}
        return cls(**stored | parsed)

    def phase(self, name: str | None) -> PhasePlan | None:
        return next((phase for phase in self.phases if phase.name == name), None)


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
