"""`sharded` tables: row `r` and its optimizer state live only on device `r % devices`.

A device sorts its ids into a bucket for each owner. The ids of all steps of a call are exchanged at once, so a
step takes one all-to-all for the rows of all tables and one for their gradients, or on a CPU two for each table.
"""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, Average, all_gather, mean
from ncf_jax.parallel.tables import (
    PADDING,
    ByTable,
    Gathered,
    Masked,
    Route,
    SparseTables,
    T,
    TableGradients,
    Tables,
    Touched,
    U,
    rows_of,
    unique,
)
from ncf_jax.shapes import Int


def bucket_places(ids: Int[Array, "ids"]) -> Int[Array, "ids"]:
    """Each id's place in the bucket for its owner, or -1 for padding. Repeats of an id mostly share one."""
    # A slot for every row would be a whole table's length, so ids are hashed into a few. One that loses
    # its slot to another id is sent with all its repeats, so the call may need larger buckets.
    positions, size, devices = jnp.arange(len(ids)), 4 * len(ids) + 1, lax.axis_size(AXIS)
    slots = jnp.where(ids == PADDING, size, ids % size)
    winner = jnp.zeros(size, jnp.int32).at[slots].set(positions, mode="drop").at[slots].get(mode="clip")
    first = jnp.where(ids[winner] == ids, winner, positions)

    sent = (first == positions) & (ids != PADDING)
    by_owner = sent[:, None] & ((ids % devices)[:, None] == jnp.arange(devices)[None])
    places = jnp.cumsum(by_owner, axis=0, dtype=jnp.int32)[positions, ids % devices] - 1
    return jnp.where(ids == PADDING, -1, places[first])


def bucket_size(ids: int, rows: int, devices: int, fullest: int | None = None) -> int:
    """Room for the fullest bucket, or else for an even share of distinct ids, and for chance on top."""
    needed = -(-min(ids, rows) // devices) if fullest is None else fullest
    size = math.ceil(needed + 4 * needed**0.5) or 1
    size += -size % (1 << max(size.bit_length() - 5, 0))  # few sizes, so that programs are used again
    return min(size, max(-(-rows // devices), needed), ids)


def _exchange(buckets: ByTable) -> ByTable:
    """Sends the d-th of each array's equal buckets to device d, and gives what was sent here."""

    def apart(buckets: ByTable) -> ByTable:
        return lax.all_to_all(buckets, AXIS, 0, 0, tiled=True)

    def packed(buckets: ByTable) -> ByTable:
        flat = [rows.reshape(lax.axis_size(AXIS), -1) for rows in buckets.values()]
        ends = np.cumsum([rows.shape[1] for rows in flat])
        pieces = jnp.split(lax.all_to_all(jnp.hstack(flat), AXIS, 0, 0, tiled=True), ends[:-1], axis=1)
        return {name: piece.reshape(buckets[name].shape) for name, piece in zip(buckets, pieces, strict=True)}

    if lax.axis_size(AXIS) == 1:
        return buckets
    # On a CPU, copying the tables' rows into one array costs more than a further exchange.
    return lax.platform_dependent(buckets, cpu=apart, default=packed)


def _exchange_rows(buckets: ByTable, precision: str) -> ByTable:
    if precision == "float32" or lax.axis_size(AXIS) == 1:
        return _exchange(buckets)
    # XLA's CPU back end would widen bfloat16 again before sending it, but leaves integers alone.
    bits = _exchange({name: rows.astype(precision).view(jnp.uint16) for name, rows in buckets.items()})
    return {name: rows.view(precision).astype(jnp.float32) for name, rows in bits.items()}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardedRoute:
    places: ByTable  # where each of this device's ids is in its buckets
    requested: ByTable  # the rows of this device that the others need
    precision: str = field(metadata={"static": True})

    def gather(self, tables: ByTable, slots: ByTable) -> Gathered:
        def summed(name: str, received: Array) -> Touched | Masked:
            ids = self.requested[name]
            # The buckets' size must not decide this, or a resumed run might round differently.
            if len(tables[name]) <= len(self.places[name]):
                sums = jnp.zeros_like(tables[name]).at[ids].add(received, mode="drop")
                return Masked.of(ids, sums, slots[name])
            inverse, rows, used = unique(ids, slots[name])
            return Touched(rows, jnp.zeros_like(received).at[inverse].add(received, mode="drop"), used)

        def reduce(gradients: ByTable) -> TableGradients:
            received = _exchange_rows(gradients, self.precision)
            return {name: summed(name, rows) for name, rows in received.items()}

        sent = {name: rows_of(tables[name], rows) for name, rows in self.requested.items()}
        return Gathered(_exchange_rows(sent, self.precision), self.places, reduce)


@dataclass(frozen=True)
class ShardedTables(Tables):
    precision: str = "float32"  # in which rows and gradients are sent in training

    name = "sharded"
    axis = 0
    touched_only = True

    def route(self, ids: ByTable, places: ByTable, buckets: dict[str, int]) -> Route:
        devices = lax.axis_size(AXIS)

        def one_step(ids: ByTable, places: ByTable) -> Route:
            places, wanted = dict(places), {}
            for name, size in buckets.items():
                places[name] = jnp.where(places[name] < 0, PADDING, ids[name] % devices * size + places[name])
                empty = jnp.full(devices * size, PADDING)
                wanted[name] = empty.at[places[name]].set(ids[name] // devices, mode="drop")
            return ShardedRoute(places, _exchange(wanted), self.precision)

        return jax.vmap(one_step)(ids, places)

    def average(self, sums: T, rest: U, average: Average) -> tuple[T, U]:
        # A row's owner has been sent every device's gradient already.
        return jax.tree.map(lambda total: total / lax.axis_size(AXIS), sums), mean(rest, average)

    def held(self, count: int) -> Array:
        return self.ids(jnp.arange(self.share(count)[1]))

    def ids(self, places: Array) -> Array:
        return places * lax.axis_size(AXIS) + lax.axis_index(AXIS)

    def share(self, count: int) -> tuple[Array, int]:
        return jnp.int32(0), super().share(count)[1]

    def place(self, ids: Array) -> Array:
        devices = lax.axis_size(AXIS)
        return jnp.where((ids % devices == lax.axis_index(AXIS)) & (ids != PADDING), ids // devices, PADDING)

    def gather(self, table: Array, ids: Array) -> Array:
        # This sends more than buckets would, but it cannot overflow.
        return lax.psum_scatter(rows_of(table, self.place(all_gather(ids)), "fill"), AXIS, tiled=True)

    def lookup(self, table: Array, ids: Array) -> Array:
        return lax.psum(table.at[self.place(ids)].get(mode="fill", fill_value=0), AXIS)


KINDS = {kind.name: kind for kind in (Tables(), SparseTables(), ShardedTables())}
