"""Runs a tower over many ids, on all devices: to add their features to their rows, or to encode their histories."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.data.events import Events
from ncf_jax.data.features import Features
from ncf_jax.models.encoders import History
from ncf_jax.models.modules import Params
from ncf_jax.models.towers import DENSE, ITEMS, FeatureRows, Inputs, Tower
from ncf_jax.parallel.devices import all_gather, local_slice
from ncf_jax.parallel.placement import Placement, padded
from ncf_jax.ranking.lists import Rows
from ncf_jax.shapes import PADDING, Bool, Float, Int

# Few sizes of call, so that few programs are compiled: one sequence a device, or this many events or ids.
IDS_PER_DEVICE = 1 << 12
IDS_AT_ONCE, MOST_SLOTS = 1 << 16, 8


def lookups(tower: Tower, inputs: Inputs) -> dict[str, Array]:
    """The rows that `vectors_of` needs: the tower's, and the vectors of the items in the histories."""
    return tower.lookups(inputs) | ({ITEMS: inputs.histories.items.ravel()} if inputs.histories else {})


@jax.default_matmul_precision("highest")
def vectors_of(tower: Tower, params: Params, inputs: Inputs) -> Float[Array, "ids width"]:
    """`params` holds the rows that `lookups` asked for. An encoded history is scaled too."""
    for name, ids in lookups(tower, inputs).items():
        params = params | {name: jnp.where(ids[:, None] == PADDING, 0, params[name])}
    if inputs.histories is None:
        return tower.vectors(params, inputs)[0]
    histories = inputs.histories._replace(vectors=params[ITEMS].reshape(*inputs.histories.items.shape, -1))
    return tower.scale(tower.vectors(params, inputs._replace(histories=histories))[0])


class TowerProgram:
    """The weights come with each call, as training changes them."""

    def __init__(self, tower: Tower, placement: Placement) -> None:
        self._tower, self._placement, devices = tower, placement, placement.devices
        self.size = devices.count * (IDS_PER_DEVICE * devices.hardware.serving_scale)
        self.program = devices.pmap(self._on_device, (None, placement.tables.axis, None), None)

    def with_features(self, params: Params, features: Features, has_row: Bool[np.ndarray, "ids"]) -> Array:
        """A table of each id's row plus all its features. An id with many values takes several lines of slots."""
        count, slots = len(features.ids), min(max(features.shape().longest, 1), MOST_SLOTS)
        table = self._placement.zeros(count, self._tower.width)
        for first in range(0, count, IDS_AT_ONCE):
            ids = np.arange(first, min(first + IDS_AT_ONCE, count), dtype=np.int32)
            entries = features.entries.of_users(ids)
            lines = np.maximum(-(-entries.counts() // slots), 1)
            owners, starts = ids.repeat(lines), np.cumsum(lines) - lines
            cells = np.arange(len(entries)) + (starts * slots - entries.offsets[:-1])[entries.users()]
            values = np.full((len(owners), slots), PADDING, np.int32)
            weights = np.zeros((len(owners), slots), "f")
            values.flat[cells], weights.flat[cells] = entries.items, entries.values if len(entries) else []
            is_first = np.diff(owners, prepend=-1) > 0
            numbers = features.numbers[owners] * is_first[:, None] if features.numbers.size else None
            inputs = Inputs(owners, FeatureRows(is_first & has_row[owners], values, weights, numbers))
            vectors = np.concatenate(
                [self._run(params, _piece(inputs, at, self.size)) for at in range(0, len(owners), self.size)]
            )
            table = self._placement.write(table, ids, np.add.reduceat(vectors[: len(owners)], starts))
        return table

    def encode(
        self, params: Params, histories: Events, users: Rows, length: int
    ) -> Float[np.ndarray, "users _"]:
        """The vector after each user's last `length` items. The row of a new user is PADDING."""
        packed, ends = pack(histories, users, length)
        count = self._placement.devices.count
        size = count * (1 if len(packed.items) <= count else -(-self.size // count // length))
        vectors = np.empty((len(users), self._tower.width), np.float32)
        for first in range(0, len(packed.items), size):
            piece = _piece(packed, first, size)
            here = np.flatnonzero(ends // (size * length) == first // size)
            encoded = self._run(params, Inputs(piece.users.ravel(), histories=piece))
            vectors[here] = encoded[ends[here] - first * length]
        return vectors

    def _run(self, params: Params, inputs: Inputs) -> Float[np.ndarray, "ids width"]:
        dense = {name: weights for name, weights in params.items() if name in DENSE}
        tables = {name: table for name, table in params.items() if name not in DENSE}
        return np.asarray(self.program(dense, tables, inputs))

    def _on_device(self, dense: Params, tables: Params, inputs: Inputs) -> Array:
        inputs, gather = jax.tree.map(local_slice, inputs), self._placement.tables.gather
        rows = {name: gather(tables[name], ids) for name, ids in lookups(self._tower, inputs).items()}
        return all_gather(vectors_of(self._tower, dense | rows, inputs))


def _piece(tree: Any, first: int, size: int) -> Any:
    return jax.tree.map(lambda array: padded(array[first : first + size], size), tree)


def pack(histories: Events, users: Rows, length: int) -> tuple[Any, Int[np.ndarray, "users"]]:
    """A `History` of sequences, and where in it each user's last event is. An empty history takes one of padding."""
    counts = np.minimum(histories.counts(), length)
    sizes, starts, sequences = np.maximum(counts, 1), np.zeros(len(counts), np.int64), 0
    for size in np.unique(sizes).tolist():  # histories of equal length share a sequence
        members = np.flatnonzero(sizes == size)
        sequence, place = np.divmod(np.arange(len(members)), length // size)
        starts[members] = (sequences + sequence) * length + place * size
        sequences += int(sequence[-1]) + 1

    owners = np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
    latest = histories.items[(histories.offsets[1:] - counts)[owners] + positions]
    packed = np.full((3, sequences * length), [[PADDING], [PADDING], [0]], np.int32)
    packed[0, starts] = users
    packed[:, starts[owners] + positions] = users[owners], latest, positions
    return History(*packed.reshape(3, sequences, length)), starts + sizes - 1
