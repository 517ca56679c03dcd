"""What one step learns from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.data.features import FeatureShape
from ncf_jax.errors import DataError
from ncf_jax.models.towers import FeatureRows
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.tables import PADDING
from ncf_jax.shapes import AnyArray, Float, Int


class Sequences(NamedTuple):
    """Says that a batch's positives are sequences of consecutive events, and describes the event before each."""

    first: Int[
        AnyArray, "sequences"
    ]  # the item before each sequence; the others are the batch's own positives
    users: Int[AnyArray, "sequences length"]
    positions: Int[AnyArray, "sequences length"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Sizes:
    """How many users, items and feature values there are, in a model or in the split that a batch was drawn from."""

    users: int
    items: int
    features: tuple[FeatureShape, ...]

    def by_name(self) -> dict[str, int]:
        values = {f"feature values of {shape.of}": shape.values for shape in self.features}
        return {"users": self.users, "items": self.items} | values


class Batch(NamedTuple):
    """Positives with their negatives, as rows of the tables, in NumPy or JAX arrays.

    Attributes:
        users: `[positives]`.
        items: `[positives, 1 + negatives]`, the positive first.
        weights: `[positives]`, 1 if not given.
        shared: `[shared]`, further negatives that every positive is scored against.
        log_q: `[positives, 1 + negatives]`, taken off the scores of `items` before the loss: the logarithm
            of how likely each is to be drawn as a negative.
        shared_log_q: `[shared]`, the same for the shared negatives.
        sequences: For a model with a user encoder. `Loader` fills it in.
        features: For a model with features, of its "items" and "users". `Loader` fills it in.
        sizes: Of the `Loader`'s split, so that a step can check the rows without reading them from the devices.
    """

    users: Int[AnyArray, "positives"]
    items: Int[AnyArray, "positives 1+negatives"]
    weights: Float[AnyArray, "positives"] = None
    shared: Int[AnyArray, "shared"] = None
    log_q: Float[AnyArray, "positives 1+negatives"] = None
    shared_log_q: Float[AnyArray, "shared"] = None
    sequences: Sequences | None = None
    features: dict[str, FeatureRows] | None = None
    sizes: Sizes | None = None


def all_items(batch: Batch) -> Int[Array, "ids"]:
    """Every item of a batch, in one flat array."""
    groups = batch.items.ravel(), batch.shared, batch.sequences and batch.sequences.first
    return jnp.concatenate([group for group in groups if group is not None])


def split_items(batch: Batch, vectors: Float[Array, "ids width"]) -> tuple[Array, Array | None, Array]:
    """Divides the vectors of `all_items` into the positives' own, the shared ones, and the sequences' first."""
    shared = 0 if batch.shared is None else len(batch.shared)
    own, others, first = jnp.split(vectors, [batch.items.size, batch.items.size + shared])
    return own.reshape(*batch.items.shape, -1), others if shared else None, first


def shard(batch: Batch, devices: int | None = None) -> Batch:
    """Pads a batch and reshapes it to `[devices, per_device, ...]`. Padding has no weight and touches no row."""
    if batch.sequences is not None or batch.features is not None:
        raise DataError("A batch with sequences or features comes from a Loader, and is sharded already.")
    count = Devices.take(devices).local
    users, items = _ids("users", batch.users), _ids("items", batch.items)
    if users.ndim != 1 or items.ndim != 2 or len(items) != len(users) or not items.size:
        raise DataError(
            f"A batch needs users [n] and items [n, 1 + negatives], not {users.shape} and {items.shape}."
        )

    def divided(values: np.ndarray, padding: int) -> np.ndarray:
        widths = [(0, -len(users) % count)] + [(0, 0)] * (values.ndim - 1)
        return np.pad(values, widths, constant_values=padding).reshape(count, -1, *values.shape[1:])

    def copied(values: np.ndarray) -> np.ndarray:
        return np.stack([values] * count)

    weights = np.ones(len(users)) if batch.weights is None else batch.weights
    shared = None if batch.shared is None else _ids("shared", batch.shared).ravel()
    return Batch(
        divided(users, PADDING),
        divided(items, PADDING),
        divided(_numbers("weights", weights, users.shape), 0),
        None if shared is None else copied(shared),
        None if batch.log_q is None else divided(_numbers("log_q", batch.log_q, items.shape), 0),
        None
        if batch.shared_log_q is None
        else copied(_numbers("shared_log_q", batch.shared_log_q, (np.size(batch.shared),))),
    )


def check_rows(name: str, ids: Any, count: int) -> None:
    """JAX never raises on an index out of range, so ids that are still on the host are checked there."""
    if isinstance(ids, np.ndarray) and (beyond := ids[(ids >= count) & (ids != PADDING)]).size:
        raise DataError(f"The batch's {name} hold row {beyond[0]}, but the model's rows end at {count - 1}.")


def _ids(name: str, values: Any) -> np.ndarray:
    values = np.asarray(values)
    if values.size and (values.dtype.kind not in "iu" or values.min() < 0 or values.max() > PADDING):
        raise DataError(f"A batch's {name} must be rows of a table: whole numbers from 0.")
    return values.astype(np.int32)


def _numbers(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(values) != shape:
        raise DataError(f"This batch's {name} must have shape {shape}, not {np.shape(values)}.")
    return np.asarray(values, np.float32)
