"""What training will need of each device's memory, and what follows from that."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import optax
import psutil

from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import TrainingError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.training.state import table_of

GB = 1e9


@dataclass(frozen=True)
class Estimate:
    """Bytes on each device."""

    tables: float
    batch: float

    @classmethod
    def of(
        cls,
        net: NeuMF,
        optimizer: optax.GradientTransformation,
        config: TrainConfig,
        positives: int,
        place: Placement,
    ) -> "Estimate":
        params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in net.shapes().items()}
        whole = params | {"network": jax.eval_shape(net.init_scorer, jax.random.key(0))}
        # Dense tables have a whole gradient, and the others a slot for each row.
        scratch = 4 * (net.num_users + net.num_items) if place.tables.touched_only else _row_bytes(params)
        tables = _row_bytes((whole, jax.eval_shape(optimizer.init, whole))) + scratch

        width = max(shape[1] for shape in net.shapes().values())
        rows = positives * (2 + config.negatives) + config.shared_negatives * place.devices.count
        scores = positives * (1 + config.negatives + config.shared_negatives)
        activations = 3 * scores * (2 + net.hidden_units()) / place.devices.count
        copies = 8 if place.tables.touched_only else 3 / place.devices.count
        spread = 1 if place.tables.axis is None else place.devices.count
        return cls(tables / spread, 4 * (copies * rows * width + activations))

    @property
    def model(self) -> float:
        return self.tables + self.batch

    def require(self, data: float, free: float, placement: Placement) -> str:
        """The estimate in words, or a refusal if it is more than is free."""
        shares = f"tables {self.tables / GB:.2f}, batch {self.batch / GB:.2f}, data {data / GB:.2f}"
        words = f"about {(self.model + data) / GB:.2f} GB per device ({shares}), with {free / GB:.1f} GB free"
        if self.model + data <= free:
            return words
        remedies = {
            self.tables: "Use fewer --factors, --optimizer rmsprop, or more devices"
            + (" with --tables sharded." if placement.tables.axis is None else "."),
            self.batch: "Lower --batch-size.",
            data: "Stream the data with a lower --data-memory, in a new run.",
        }
        raise TrainingError(f"Training needs {words}. {remedies[max(remedies)]}")


def _row_bytes(tree: object) -> int:
    leaves = jax.tree.leaves_with_path(tree)
    return sum(leaf.size * leaf.dtype.itemsize for path, leaf in leaves if table_of(path, leaf))


def free_bytes(devices: Devices) -> float:
    """What is free on the fullest device of any process."""
    stats = [device.memory_stats() or {} for device in jax.local_devices()[: devices.local]]
    if all("bytes_limit" in each for each in stats):
        free = min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
    else:
        free = psutil.virtual_memory().available
        free = min([free, *_group_limits()]) / devices.local
    return float(min(processes.exchange(free)))


def _group_limits() -> Iterator[int]:
    """A container or a batch job may be allowed less than its host has."""
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().split("::")[-1].strip().lstrip("/"))
        for each in (group, *group.parents):
            with suppress(OSError, ValueError):
                yield int(Path("/sys/fs/cgroup", each, "memory.max").read_text())


@contextmanager
def explained() -> Iterator[None]:
    """Gives exhausted memory a message that says what to do."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in _EXHAUSTED):
            raise
        raise TrainingError(
            "Memory ran out. Whatever was saved is intact. Free some and run the same command again, or use more "
            "devices with --tables sharded; a new run can also take a lower --batch-size or --data-memory."
        ) from error


_EXHAUSTED = ("RESOURCE_EXHAUSTED", "Out of memory")
