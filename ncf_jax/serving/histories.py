"""Computes users' vectors from their histories, with a model's user encoder."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.encoders import History
from ncf_jax.models.network import ENCODER, ITEMS, NeuMF, Params
from ncf_jax.parallel.devices import all_gather, local_slice
from ncf_jax.parallel.placement import Placement, padded
from ncf_jax.parallel.tables import PADDING
from ncf_jax.shapes import Float, Int

# Few sizes of call, so that few programs are compiled: one sequence a device, or this many events.
EVENTS_PER_DEVICE_ON_CPU, EVENTS_PER_DEVICE_ON_ACCELERATOR = 1 << 12, 1 << 17


class HistoryEncoder:
    """The compiled encoder of one model's shape. The weights come with each call, as training changes them."""

    def __init__(self, net: NeuMF, placement: Placement) -> None:
        self._net, self._placement, self._length = net, placement, net.max_history
        axis = placement.tables.axis
        self.program = placement.devices.pmap(self._on_device, (None, axis, axis, None), None)

    def __call__(
        self, params: Params, items: Array, histories: Pairs, users: NDArray[np.integer]
    ) -> Float[np.ndarray, "users width"]:
        """The vector after each user's last `max_history` items, which must stand oldest first. No items give zeros.

        `items` is the table of item vectors, and `users` has each history's row, or PADDING for a new user.
        """
        devices, counts = self._placement.devices, np.minimum(histories.counts(), self._length)
        starts, sequences = _packed(counts, self._length)
        members = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(members)) - np.repeat(np.cumsum(counts) - counts, counts)
        latest = histories.items[(histories.offsets[1:] - counts)[members] + positions]
        packed = np.full((3, sequences * self._length), [[PADDING], [PADDING], [0]], np.int32)
        packed[:, starts[members] + positions] = users[members], latest, positions

        events = EVENTS_PER_DEVICE_ON_CPU if devices.on_cpu else EVENTS_PER_DEVICE_ON_ACCELERATOR
        size = (
            devices.count * self._length * (1 if sequences <= devices.count else -(-events // self._length))
        )
        tables = {name: params[name] for name in self._net.tables() if name != ITEMS}
        call = partial(self.program, params[ENCODER], items, tables)
        vectors, ends = np.zeros((len(counts), self._net.widths()[0]), np.float32), starts + counts - 1
        for first in range(0, packed.shape[1], size):
            piece: Any = (
                padded(each[first : first + size], size).reshape(-1, self._length) for each in packed
            )
            here = np.flatnonzero((ends >= first) & (ends < first + size) & (counts > 0))
            vectors[here] = np.asarray(call(History(*piece))).reshape(size, -1)[ends[here] - first]
        return vectors

    @jax.default_matmul_precision("highest")
    def _on_device(
        self, encoder: Params, items: Array, tables: Params, histories: History
    ) -> Float[Array, "sequences length width"]:
        histories, gather = jax.tree.map(local_slice, histories), self._placement.tables.gather
        lookups = jax.vmap(self._net.lookups)(histories)
        rows = {name: gather(tables[name], ids.ravel()) for name, ids in lookups.items()}
        vectors = gather(items, histories.items.ravel()).reshape(*histories.items.shape, -1)
        encoded, _ = self._net.encode(rows | {ENCODER: encoder}, histories._replace(vectors=vectors))
        # The user's features are added before the vector is scaled.
        return all_gather(encoded if self._net.has_features("users") else self._net.scaled_users(encoded))


def _packed(counts: Int[np.ndarray, "users"], length: int) -> tuple[Int[np.ndarray, "users"], int]:
    """Where each history starts, and the number of sequences. Histories of equal length share one."""
    starts, sequences = np.zeros(len(counts), np.int64), 0
    for count in np.unique(counts[counts > 0]).tolist():
        users = np.flatnonzero(counts == count)
        sequence, place = np.divmod(np.arange(len(users)), length // count)
        starts[users] = (sequences + sequence) * length + place * count
        sequences += int(sequence[-1]) + 1
    return starts, sequences
