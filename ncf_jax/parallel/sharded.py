"""`sharded` tables: row `r` and its optimizer state live only on device `r % devices`.

A device sorts its ids into a bucket for each owner. The ids of all steps of a call are exchanged at once, so a
step takes one all-to-all for the rows of all tables and one for their gradients.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, Average, all_gather, mean
from ncf_jax.parallel.tables import (
    PADDING,
    ByTable,
    Gathered,
    Route,
    SparseTables,
    T,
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
    # its slot to another id keeps its repeats, which costs room and nothing else.
    positions, size, devices = jnp.arange(len(ids)), 4 * len(ids) + 1, lax.axis_size(AXIS)
    slots = jnp.where(ids == PADDING, size, ids % size)
    winner = jnp.zeros(size, jnp.int32).at[slots].set(positions, mode="drop").at[slots].get(mode="clip")
    first = jnp.where(ids[winner] == ids, winner, positions)

    sent = (first == positions) & (ids != PADDING)
    by_owner = sent[:, None] & ((ids % devices)[:, None] == jnp.arange(devices)[None])
    places = jnp.cumsum(by_owner, axis=0, dtype=jnp.int32)[positions, ids % devices] - 1
    return jnp.where(ids == PADDING, -1, places[first])


def bucket_size(ids: int, rows: int, devices: int, needed: int) -> int:
    """A quarter above the even share, with room for chance when that is small, and doubled until it is enough."""
    share = ids / devices
    size = min(math.ceil(max(1.25 * share, share + 4 * share**0.5)), -(-rows // devices))
    while size < needed:
        size *= 2
    return min(size, ids)


def _exchange(buckets: ByTable) -> ByTable:
    """Sends the d-th of each array's equal buckets to device d, all in one, and gives what was sent here."""
    flat = [each.reshape(lax.axis_size(AXIS), -1) for each in buckets.values()]
    received = lax.all_to_all(jnp.hstack(flat), AXIS, 0, 0, tiled=True)
    pieces = jnp.split(received, np.cumsum([each.shape[1] for each in flat])[:-1], axis=1)
    return {name: piece.reshape(buckets[name].shape) for name, piece in zip(buckets, pieces, strict=True)}


class ShardedRoute(NamedTuple):
    places: ByTable  # where each of this device's ids is in its buckets
    requested: ByTable  # the rows of this device that the others need

    def gather(self, tables: ByTable, slots: ByTable) -> Gathered:
        def reduce(gradients: ByTable) -> dict[str, Touched]:
            touched = {}
            for name, received in _exchange(gradients).items():
                inverse, rows, used = unique(self.requested[name], slots[name])
                sums = jnp.zeros_like(received).at[inverse].add(received, mode="drop")
                touched[name] = Touched(rows, sums, used)
            return touched

        sent = {name: rows_of(tables[name], rows) for name, rows in self.requested.items()}
        return Gathered(_exchange(sent), self.places, reduce)


class ShardedTables(Tables):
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
            return ShardedRoute(places, _exchange(wanted))

        return jax.vmap(one_step)(ids, places)

    def average(self, sums: T, rest: U, average: Average) -> tuple[T, U]:
        # A row's owner has been sent every device's gradient already.
        return jax.tree.map(lambda each: each / lax.axis_size(AXIS), sums), mean(rest, average)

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
