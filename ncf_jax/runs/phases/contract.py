"""What a phase offers. The driver does everything else: resuming, signals, the log, validation and checkpoints."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ncf_jax.models.modules import Params
from ncf_jax.runs import memory
from ncf_jax.runs.job import Job
from ncf_jax.runs.plan import PhasePlan
from ncf_jax.runs.progress import Results

State = Any  # a dataclass with `params` and `opt_state`, which are all that a checkpoint holds of it


@dataclass(frozen=True)
class Weights:
    """The state of a phase that needs nothing else."""

    params: Params
    opt_state: Any = ()


@dataclass(eq=False)
class Phase:
    """Making one costs nothing. `results` holds those of the phases before it.

    A phase with checkpoints works in `advance`, and its result is its best or last checkpoint. One without does all
    its work in `begin`, which is called when it `is_due`, and whenever a later phase starts from it.
    """

    needs_weights: ClassVar[bool] = True

    job: Job
    plan: PhasePlan
    results: Results

    @property
    def label(self) -> str:
        """Stands before an epoch's number."""
        return "catch-up" if self.plan.catches_up else "refit" if self.plan.refits else "epoch"

    @property
    def length(self) -> int:
        return self.results.length(self.plan)

    @property
    def steps_per_epoch(self) -> int:
        return 1

    @property
    def samples(self) -> int:
        """In an epoch."""
        return self.steps_per_epoch * sum(len(getattr(self.job.split, part)) for part in self.plan.parts)

    def estimate(self) -> memory.Estimate | None:
        """Is called before anything is written, and refuses what does not fit."""
        return None

    def is_due(self) -> bool:
        return False

    def is_validated(self) -> bool:
        return True

    def begin(self, params: Params, step: int) -> State:
        """Consumes the weights that it starts from, or after a restart those of its checkpoint at `step`."""
        return Weights(params)

    def advance(self, state: State, step: int) -> tuple[State, int, float]:
        """A bounded piece of an epoch, which depends only on the data, the settings and the step.

        It consumes the state, and gives the next one, the number of steps taken and the sum of their losses.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Is called after `begin`, however the phase ends."""
