"""What a run decides by itself. It is decided once and stored, because it changes the mathematics."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import optax

from ncf_jax.config.run import START_ANEW
from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import ConfigError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS, ShardedTables
from ncf_jax.training import optimizers
from ncf_jax.training.batching import Batching

# Updating a row through its id costs about as much as updating this many in a sweep over the table.
ROWS_SWEPT_PER_ID = 3


@dataclass(frozen=True)
class Origin:
    """An earlier run that this one started from, and the id and checkpoint of its model at that time."""

    path: str
    model: str


@dataclass(frozen=True)
class ValidationCaps:
    candidates: Any
    users: int
    chooses: bool = True  # whether they are enough to choose a checkpoint by


@dataclass(frozen=True)
class Plan:
    """The `plan` of `config.json`.

    Attributes:
        touched_only: Whether a step updates only the rows in its batch, or every row.
        schedule_epochs: The length of the learning rate's schedule, whatever `--epochs` becomes later.
        search: The batching of the training that validation chooses from, and `refit` that of the refit.
        data_memory: The flag as it was first given.
    """

    touched_only: bool
    schedule_epochs: int
    search: Batching
    refit: Batching | None = None
    data_memory: float | None = None
    validation: ValidationCaps | None = None
    sources: dict[str, Origin] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        def batching(phase: dict[str, Any]) -> Batching:
            return Batching(
                **{each.name: phase[each.name] for each in fields(Batching) if each.name in phase}
            )

        return cls(
            stored["touched_only"],
            stored["search"]["schedule_epochs"],
            batching(stored["search"]),
            stored.get("refit") and batching(stored["refit"]),
            stored["data_memory"],
            stored.get("validation") and ValidationCaps(**stored["validation"]),
            {name: Origin(**origin) for name, origin in stored["sources"].items()},
        )

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        schedule = {"schedule_epochs": stored.pop("schedule_epochs")}
        return stored | {phase: stored[phase] | schedule for phase in ("search", "refit") if stored[phase]}


def updates_touched_rows(
    net: NeuMF, optimizer: optax.GradientTransformation, config: TrainConfig, positives: int
) -> bool:
    """The update rule of a new run. It must not depend on the hardware."""
    if config.tables != "auto":
        return KINDS[config.tables].touched_only
    rows = sum(count for count, _ in net.shapes().values())
    large = rows > ROWS_SWEPT_PER_ID * positives * (2 + config.negatives)
    return large and optimizers.fits(optimizer, KINDS["sparse"], net)


def place_tables(
    net: NeuMF,
    optimizer: optax.GradientTransformation,
    config: TrainConfig,
    touched_only: bool,
    devices: Devices,
) -> Placement:
    """The update rule is the run's for ever, but where touched rows live follows the hardware."""
    if (wanted := config.tables) == "auto":
        wanted = "sparse" if touched_only else "dense"
        if touched_only and devices.count > 1 and optimizers.fits(optimizer, KINDS["sharded"], net):
            wanted = "sharded"
    if KINDS[wanted].touched_only != touched_only:
        rule = "only the rows in each batch" if touched_only else "every row at each step"
        raise ConfigError(f"This run updates {rule}, and --tables {wanted} does not. {START_ANEW}")
    optimizers.require_fit(optimizer, KINDS[wanted], net)
    return Placement(
        devices, ShardedTables(config.exchange_precision) if wanted == "sharded" else KINDS[wanted]
    )
