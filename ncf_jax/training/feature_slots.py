"""Looks up the features of a call's ids on the devices, in a fixed number of slots for each."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.features import Features, FeatureShape
from ncf_jax.errors import DataError
from ncf_jax.models.randomness import mix
from ncf_jax.models.towers import FeatureRows
from ncf_jax.parallel.tables import PADDING
from ncf_jax.shapes import AnyArray, Bool, Float, Int


class FeatureArrays(NamedTuple):
    """The features of all items or all users, in device memory."""

    present: Bool[AnyArray, "ids"]
    offsets: Int[AnyArray, "ids+1"]
    values: Int[AnyArray, "entries"]
    weights: Float[AnyArray, "entries"]
    numbers: Float[AnyArray, "ids numbers"]

    @classmethod
    def of(cls, features: Features) -> "FeatureArrays":
        entries, numbers = features.entries, features.numbers
        if len(entries) >= PADDING:
            raise DataError(
                f"The {features.of} have more than {PADDING:,} feature values. Use fewer columns."
            )
        values, weights = (entries.items, entries.values) if len(entries) else (None, None)
        offsets = entries.offsets.astype(np.int32)
        return cls(features.present(), offsets, values, weights, numbers if numbers.size else None)


def slots_of(shape: FeatureShape, config: TrainConfig) -> int:
    return min(shape.longest, config.feature_slots)


def ids_in_batch(side: str, positives: int, config: TrainConfig) -> int:
    return positives if side == "users" else positives * (1 + config.negatives) + config.shared_negatives


def batch_cost(shapes: tuple[FeatureShape, ...], positives: int, config: TrainConfig) -> tuple[int, int]:
    """The further rows that a batch gathers for its features, and the bytes that they add to it."""
    rows = size = 0
    for shape in shapes:
        ids, slots = ids_in_batch(shape.of, positives, config), slots_of(shape, config)
        rows, size = rows + ids * slots, size + ids * (1 + 8 * slots + 4 * shape.numbers)
    return rows, size


def bytes_held(features: Mapping[str, Features]) -> int:
    return sum(5 * len(side.ids) + 8 * len(side.entries) + side.numbers.nbytes for side in features.values())


def draw(
    arrays: FeatureArrays,
    ids: Int[Array, "steps ids"],
    keys: Int[Array, "steps 1"],
    slots: int,
    dropout: float,
) -> FeatureRows:
    """What is random follows from the step's key and the id, and so not from the device that draws it.

    An id with more values than slots gets a systematic sample, whose weights are scaled to keep the mean.
    """

    def at(array: AnyArray, index: Array) -> Array:
        return jnp.asarray(array).at[index].get(mode="clip", wrap_negative_indices=False)

    real, bits = ids != PADDING, mix(keys, ids)
    ids = jnp.where(real, ids, 0)
    # Without its row, an id that has no features would have no vector to learn from.
    has_row = (mix(bits, 0) >= jnp.uint32(dropout * 2**32)) | ~at(arrays.present, ids)
    numbers = None if arrays.numbers is None else at(arrays.numbers, ids)
    if arrays.values is None:
        return FeatureRows(has_row, None, None, numbers)

    start = at(arrays.offsets, ids)[..., None]
    count = jnp.where(real[..., None], at(arrays.offsets, ids + 1)[..., None] - start, 0)
    slot, span = jnp.arange(slots)[None, None], jnp.maximum(count, slots)
    shift = (mix(bits, 1)[..., None] % span.astype(jnp.uint32)).astype(jnp.int32)
    # This is (slot * span + shift) // slots, which would overflow.
    place = slot * (span // slots) + (slot * (span % slots) + shift) // slots
    values = jnp.where(place < count, at(arrays.values, start + place), PADDING)
    weights = jnp.where(place < count, at(arrays.weights, start + place) * (span / slots), 0)
    return FeatureRows(has_row, values, weights, numbers)
