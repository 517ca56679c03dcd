"""Moves rows between the host and a table on the devices, a bounded piece at a time, whatever its kind."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.tables import PADDING, Tables

# Few sizes, so that few programs are compiled.
_PIECES = (1 << 12, 1 << 16)


@dataclass(frozen=True)
class Placement:
    """With several processes, all of them must make the same calls."""

    devices: Devices
    tables: Tables

    def zeros(self, count: int, width: int) -> Array:
        def make() -> Array:
            return jnp.zeros((len(self.tables.held(count)), width))

        return self.devices.pmap(make, (), self.tables.axis)()

    def row_shape(self, table: Array) -> tuple[int, ...]:
        return table.shape[1 if self.tables.axis is None else 2 :]

    def read(self, table: Array, rows: NDArray[np.integer]) -> NDArray[Any]:
        result = np.empty((len(rows), *self.row_shape(table)), table.dtype)
        size = _PIECES[len(rows) > 4 * _PIECES[0]]
        for start in range(0, len(rows), size):
            piece = rows[start : start + size].astype(np.int32)
            values = _reader(self)(table, padded(piece, size))
            result[start : start + size] = np.asarray(values)[: len(piece)]
        return result

    def write(self, table: Array, rows: NDArray[np.integer], values: NDArray[Any], column: int = 0) -> Array:
        """Consumes `table`, and gives it back with `values` in those rows, from `column` on."""
        size = _PIECES[len(rows) > 4 * _PIECES[0]]
        for start in range(0, len(rows), size):
            piece = padded(rows[start : start + size].astype(np.int32), size, PADDING)
            table = _writer(self, column)(table, piece, padded(values[start : start + size], size))
            table.block_until_ready()  # or the pieces would pile up in the queue
        return table


def padded(array: NDArray[Any], size: int, filler: int = 0) -> NDArray[Any]:
    """`np.pad` would take a good part of a live request's time."""
    return np.concatenate([array, np.full((size - len(array), *array.shape[1:]), filler, array.dtype)])


@cache
def _reader(placement: Placement) -> Any:
    return placement.devices.pmap(placement.tables.lookup, (placement.tables.axis, None), None)


@cache
def _writer(placement: Placement, column: int) -> Any:
    def write(table: Array, rows: Array, values: Array) -> Array:
        columns = [slice(column, column + width) for width in values.shape[1:2]]
        return table.at[placement.tables.place(rows), *columns].set(values, mode="drop")

    axis = placement.tables.axis
    return placement.devices.pmap(write, (axis, None, None), axis, donate=True)
