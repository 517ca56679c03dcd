"""`sharded` tables: row `r` and its optimizer state live only on device `r % devices`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, Average, mean
from ncf_jax.parallel.tables import (
    PADDING,
    Route,
    SparseTables,
    T,
    Tables,
    Touched,
    U,
    leaders,
    rows_of,
    sum_into,
)
from ncf_jax.parallel.traffic import RARELY


def _swap(buckets: Array) -> Array:
    """Sends the d-th of equal buckets to device d, and gives what the others sent here."""
    return lax.all_to_all(buckets, AXIS, 0, 0, tiled=True)


class Queue(NamedTuple):
    """This device's ids, lined up before their owners. Repeats of an id mostly share one turn."""

    ids: Array
    turns: Array

    @classmethod
    def of(cls, ids: Array) -> "Queue":
        # A slot for every row would be a whole table's length, so ids are hashed into a few. One that loses
        # its slot to another id keeps its repeats, which costs room and nothing else.
        positions, size = jnp.arange(len(ids)), 4 * len(ids) + 1
        winner = jnp.zeros(size, jnp.int32).at[ids % size].set(positions)[ids % size]
        leader = jnp.where(ids[winner] == ids, winner, positions)

        devices = lax.axis_size(AXIS)
        waiting = (leader == positions) & (ids != PADDING)
        lines = waiting[:, None] & ((ids % devices)[:, None] == jnp.arange(devices)[None])
        turns = jnp.cumsum(lines, axis=0, dtype=jnp.int32)[positions, ids % devices] - 1
        return cls(ids, jnp.where(ids == PADDING, -1, turns[leader]))

    def usual_bucket(self) -> int:
        """A quarter above the even share, and room for chance when that is small."""
        share = len(self.ids) / lax.axis_size(AXIS)
        return min(len(self.ids), math.ceil(max(1.25 * share, share + 4 * share**0.5)))

    def route(self, bucket: int) -> "ShardedRoute":
        devices = lax.axis_size(AXIS)
        seats = jnp.where(self.turns < 0, PADDING, self.ids % devices * bucket + self.turns)
        wanted = jnp.full(devices * bucket, PADDING).at[seats].set(self.ids // devices, mode="drop")
        return ShardedRoute(seats, _swap(wanted))


class ShardedRoute(NamedTuple):
    seats: Array  # where each of this device's ids sits in the buckets
    asked: Array  # the rows of this device that the others want

    def gather(self, table: Array) -> Array:
        return rows_of(_swap(rows_of(table, self.asked)), self.seats)

    def reduce(self, table: Array, gradients: Array, slots: Array) -> Touched:
        received = _swap(sum_into(len(self.asked), self.seats, gradients))
        leader, rows, slots = leaders(self.asked, slots)
        return Touched(rows, sum_into(len(rows), leader, received), slots)


class ShardedTables(Tables):
    name = "sharded"
    axis = 0
    touched_only = True

    def visit(self, ids: dict[str, Array], body: Callable[[dict[str, Route], T], T], carry: T) -> T:
        queues = {name: Queue.of(each) for name, each in ids.items()}

        def usual(_: Array, carry: T) -> T:
            return body({name: queue.route(queue.usual_bucket()) for name, queue in queues.items()}, carry)

        @jax.named_scope(RARELY)
        def skewed(_: Array, carry: T) -> T:
            return body({name: queue.route(len(queue.ids)) for name, queue in queues.items()}, carry)

        # When a bucket overflows anywhere, all devices take this step with buckets that hold everything.
        overflows = jnp.array([queue.turns.max() >= queue.usual_bucket() for queue in queues.values()])
        overflow = lax.pmax(overflows.any().astype(jnp.int32), AXIS)
        # Loops of one turn or none update the tables in place, where `lax.cond` would copy them.
        return lax.fori_loop(0, overflow, skewed, lax.fori_loop(overflow, 1, usual, carry))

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

    def lookup(self, table: Array, ids: Array) -> Array:
        return lax.psum(table.at[self.place(ids)].get(mode="fill", fill_value=0), AXIS)


KINDS = {kind.name: kind for kind in (Tables(), SparseTables(), ShardedTables())}
