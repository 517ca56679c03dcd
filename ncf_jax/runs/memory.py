"""What training will need of each device's memory, and how much is free."""

import ctypes
import gc
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax
import optax
import psutil

from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import TrainingError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import cgroups, processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.training.batching import Batching
from ncf_jax.training.feature_slots import batch_cost
from ncf_jax.training.segments import SLOTS_IN_A_STACK
from ncf_jax.training.state import table_of

GB = 1e9
# The share of what the model leaves free that training data may take by default.
DATA_SHARE = 0.5
SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
# What least squares needs for each pair on the host while it arranges them, and on a device for streamed stacks.
SOLVED_BYTES_BUILT, STREAMED_BYTES = 12, 20 * SLOTS_IN_A_STACK
RELEASED_FROM = 5 * GB  # below which it is cheaper to keep pages than to fault them in again
_EXHAUSTED = ("RESOURCE_EXHAUSTED", "Out of memory")


@dataclass(frozen=True)
class Estimate:
    """Bytes on each device, and what to change where a part is too large. The host needs `building` for a window."""

    parts: dict[str, float]
    remedies: dict[str, str]
    free: float
    devices: Devices
    host_free: float
    building: float = 0.0

    @classmethod
    def of(
        cls,
        net: NeuMF,
        optimizer: optax.GradientTransformation,
        config: TrainConfig,
        batching: Batching,
        placement: Placement,
        free: float,
        host_free: float = math.inf,
        features: float = 0,
    ) -> "Estimate":
        """Without the data. `features` is the bytes that those take."""
        devices, kind, shapes = placement.devices.count, placement.tables, net.shapes()
        params = net.outline()
        tables, network = _bytes((params, jax.eval_shape(optimizer.init, params)))
        gradients = _bytes(params)
        # Dense tables have a whole gradient and its average, and the others a slot for each row.
        table_rows = sum(rows for rows, _ in shapes.values())
        tables += 4 * table_rows if kind.touched_only else 2 * gradients[0]
        # Validation makes a table of whole vectors for each side that has features.
        tables += sum(4 * net.width_of(shape.of) * getattr(net, f"num_{shape.of}") for shape in net.features)

        positives, width = -(-batching.positives // devices), max(width for _, width in shapes.values())
        ids = positives * (2 + config.negatives) + config.shared_negatives
        feature_rows, feature_bytes = batch_cost(net.features, positives, config)
        rows = ids + feature_rows
        # Sparse tables update everyone's rows on each device, and sharded ones have buckets to fill.
        exchanged = {"dense": 0, "sparse": 5 * min(devices * rows, table_rows), "sharded": 7 * rows}
        per_score = 12.0 * (2 + net.hidden_units())
        own = 4 * (3 * rows + exchanged[kind.name]) * width + per_score * positives * (1 + config.negatives)
        shared = per_score * positives * config.shared_negatives
        shared /= batching.group if config.loss == "softmax" else 1
        if batching.length:  # a guess at an encoder's activations, from its weights and its mask
            own += positives * (2 * gradients[1] / width + 32 * batching.length)
        drawn = (32 * ids + 3 * feature_bytes) * batching.steps_per_call(net, config, placement)

        wide = "--factors" if net.factors >= width / 2 else "--layers"
        spread = " with --tables sharded" * (kind.axis is None)
        causes = {"--shared-negatives": shared > own, "--negatives": config.negatives > positives}
        causes["--feature-slots"] = feature_rows > ids
        parts = {
            "tables": tables / (1 if kind.axis is None else devices),
            "network": network + 3 * gradients[1],
            "batch": own + shared + drawn,
        } | ({"features": features} if features else {})
        remedies = {
            "tables": f"Lower {wide}, use --optimizer rowwise-adagrad, or use more devices{spread}.",
            "network": "Use narrower --layers, or a smaller network of your own.",
            "batch": f"Lower {' or '.join([*filter(causes.get, causes), '--batch-size'])}, or {wide}.",
            "features": "Use fewer --feature-cols, or shorter vectors.",
            "data": "Stream the data with a lower --data-memory, in a new run.",
        }
        return cls(parts, remedies, free, placement.devices, host_free)

    def for_least_squares(self, net: NeuMF, placement: Placement) -> "Estimate":
        """Without the data. A device holds its tables, all factors of both sides, and a few chunks' vectors."""
        count, tables = placement.devices.count, _bytes(net.outline())[0]
        vectors = net.num_users + net.num_items + 6 * placement.devices.hardware.pairs_per_chunk
        factors = 4.0 * net.factors * vectors
        if placement.tables.axis is None and count > 1:  # whole tables are divided, and gathered anew
            factors += tables * (1 + 1 / count)
        parts = {"tables": tables / (1 if placement.tables.axis is None else count), "factors": factors}
        remedies = dict.fromkeys(parts, "Lower --factors, or use more devices with --tables sharded.")
        remedies["data"] = (
            "Least squares holds all pairs on the host. Use --start random, which streams them from disk."
        )
        return replace(self, parts=parts, remedies=remedies)

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def host_room(self) -> float:
        return self.host_free - self.total * self.devices.local * self.devices.hardware.shares_host

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GB:.2f}" for name, size in self.parts.items())
        share = (
            ""
            if self.devices.hardware.shares_host
            else f" in JAX's share of the card, which {SHARE_VARIABLE} sets"
        )
        return (
            f"about {self.total / GB:.2f} GB per device ({parts}), with {self.free / GB:.1f} GB free{share}, and "
            f"{self.building / GB:.2f} GB on the host to arrange the data"
        )

    def pairs_that_fit(self, gigabytes: float | None, held: float, built: float) -> float:
        """What `--data-memory` allows, or by default a share of what is left on the devices and on the host."""
        if gigabytes is not None:
            return gigabytes * GB / held
        return DATA_SHARE * min((self.free - self.with_data(0).total) / held, self.host_room / built)

    def with_data(self, size: float, building: float = 0.0) -> "Estimate":
        """Refuses more than is free."""
        needs = replace(self, parts=self.parts | {"data": size}, building=building)
        if needs.total > self.free or building > needs.host_room:
            largest = max(needs.parts, key=needs.parts.__getitem__) if needs.total > self.free else "data"
            raise TrainingError(f"Training needs {needs}. {self.remedies[largest]}")
        return needs


def solved_bytes(pairs: int, net: NeuMF) -> float:
    """What the arranged pairs of least squares take on all devices together, for both sides and with padding."""
    return 20 * pairs + 48 * (net.num_users + net.num_items)


def _bytes(tree: object) -> tuple[float, float]:
    """Of the leaves that have a table's rows, and of the others."""
    sizes = [0, 0]
    for path, leaf in jax.tree.leaves_with_path(tree):
        sizes[not table_of(path, leaf)] += leaf.size * leaf.dtype.itemsize
    return sizes[0], sizes[1]


def free_bytes(devices: Devices) -> tuple[float, float]:
    """What is free on the fullest device, and on the fullest host, of any process."""
    host = min([psutil.virtual_memory().available, *cgroups.memory_room()])
    stats = [device.memory_stats() or {} for device in jax.local_devices()[: devices.local]]
    limits = [known["bytes_limit"] - known["bytes_in_use"] for known in stats if "bytes_limit" in known]
    return min(processes.exchange(min(limits, default=host / devices.local))), min(processes.exchange(host))


def release() -> None:
    """Gives back to the system what an earlier step has left behind, once the process is large.

    Models have reference cycles, and glibc keeps the gaps in its heap, which the next tables may not fit.
    """
    if psutil.Process().memory_info().rss > RELEASED_FROM:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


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
