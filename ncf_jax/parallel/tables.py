"""The kinds of embedding table: where the rows live, and how a batch reaches them.

Everything here runs inside `pmap`. A step is given a `Route`, along which it gathers the rows of all tables and
sends their gradients back. It never learns which kind of table it works on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, Average, all_gather, local_slice, mean
from ncf_jax.shapes import PADDING, Bool, Float, Int

T = TypeVar("T")
U = TypeVar("U")
ByTable = dict[str, Array]


def rows_of(table: Array, ids: Int[Array, "ids"], mode: str = "clip") -> Float[Array, "ids width"]:
    """`table[ids]`. XLA's CPU back end copies a row number by number, unless it comes in blocks of eight."""
    blocks = table.reshape(len(table), -1, 8) if table.shape[-1] % 8 == 0 and table.ndim > 1 else table
    rows = blocks.at[ids].get(mode=mode, fill_value=0, wrap_negative_indices=False)
    return lax.optimization_barrier(rows).reshape(len(ids), *table.shape[1:])


class Touched(NamedTuple):
    """The rows that this device must update, and its part of the sums that `Tables.average` completes."""

    rows: Int[Array, "ids"]  # distinct, or PADDING
    gradients: Float[Array, "ids width"]
    slots: Int[Array, "rows"]

    def take(self, table: Array) -> Array:
        return rows_of(table, self.rows, "fill")

    def put(self, table: Array, values: Array) -> Array:
        return table.at[self.rows].set(values, mode="drop")

    def add(self, table: Array, values: Array) -> Array:
        return table.at[self.rows].add(values, mode="drop")


class Masked(NamedTuple):
    """Like `Touched`, but as one pass over the whole table. That is cheaper for no more rows than ids."""

    mask: Bool[Array, "rows"] | None  # None updates every row
    gradients: Float[Array, "rows width"]
    slots: Int[Array, "rows"]

    @classmethod
    def of(cls, ids: Int[Array, "ids"], gradients: Array, slots: Array) -> "Masked":
        return cls(jnp.zeros(len(gradients), bool).at[ids].set(True, mode="drop"), gradients, slots)

    def take(self, table: Array) -> Array:
        return table

    def put(self, table: Array, values: Array) -> Array:
        if self.mask is None:
            return values
        return jnp.where(self.mask.reshape(-1, *[1] * (table.ndim - 1)), values, table)

    def add(self, table: Array, values: Array) -> Array:
        return self.put(table, table + values)


TableGradients = dict[str, Touched | Masked]


class Gathered(NamedTuple):
    rows: ByTable  # of each table, at least those that this device's ids need
    places: ByTable  # where each id's row is among them, or PADDING
    reduce: Callable[[ByTable], TableGradients]  # takes the gradients by `rows` back to the tables


class Route(Protocol):
    """The way from one device's ids to their rows and back, in one step."""

    def gather(self, tables: ByTable, slots: ByTable) -> Gathered:
        """`slots` is scratch space, one integer a row."""


def unique(ids: Int[Array, "ids"], slots: Int[Array, "rows"]) -> tuple[Array, Array, Array]:
    """Picks one position for each distinct id, without sorting.

    Every position writes itself into its row's slot, and reads back the one that won. Stale slots are never
    read, so they are never cleared. Gives the picked position of each id, the ids with all other positions
    turned into PADDING, and the slots.
    """
    positions = jnp.arange(len(ids))
    slots = slots.at[ids].set(positions, mode="drop")
    if lax.axis_size(AXIS) > 1:
        # On a GPU any of the writes may win, and all devices must agree.
        slots = slots.at[ids].min(positions, mode="drop")
    inverse = slots.at[ids].get(mode="fill", fill_value=PADDING)
    return inverse, jnp.where(inverse == positions, ids, PADDING), slots


class DenseRoute(NamedTuple):
    ids: ByTable

    def gather(self, tables: ByTable, slots: ByTable) -> Gathered:
        def reduce(gradients: ByTable) -> TableGradients:
            return {name: Masked(None, sums, slots[name]) for name, sums in gradients.items()}

        return Gathered({name: tables[name] for name in self.ids}, self.ids, reduce)


class SparseRoute(DenseRoute):
    def gather(self, tables: ByTable, slots: ByTable) -> Gathered:
        rows, places, updates = {}, {}, dict[str, Callable[[Array], Touched | Masked]]()
        for name, ids in self.ids.items():
            if len(tables[name]) <= len(all_ids := all_gather(ids)):
                rows[name], places[name] = tables[name], ids
                updates[name] = partial(Masked.of, all_ids, slots=slots[name])
            else:
                inverse, distinct, used = unique(all_ids, slots[name])
                rows[name], places[name] = rows_of(tables[name], distinct), local_slice(inverse)
                updates[name] = partial(Touched, distinct, slots=used)

        # Each device sums only its own gradients, and the all-reduce hands all of them the same bits. Had
        # each summed everyone's, a GPU's unordered scatter-add would let the replicas drift apart.
        def reduce(gradients: ByTable) -> TableGradients:
            return {name: updates[name](sums) for name, sums in gradients.items()}

        return Gathered(rows, places, reduce)


@dataclass(frozen=True)
class Tables:
    """`dense` tables, and what all kinds offer: every device holds every row, and every row is updated."""

    name: ClassVar[str] = "dense"
    axis: ClassVar[int | None] = None  # the tables' axis in `pmap`
    touched_only: ClassVar[bool] = False

    def route(self, ids: ByTable, places: ByTable, buckets: dict[str, int]) -> Route:
        """The routes of ids `[steps, ids]`, stacked. Only sharded tables have `places` and `buckets`."""
        return DenseRoute(ids)

    def average(self, sums: T, rest: U, average: Average) -> tuple[T, U]:
        """The means over the devices of the touched rows' gradients and of `rest`."""
        return mean((sums, rest), average)

    def held(self, count: int) -> Array:
        """Which of a table's `count` rows this device holds, in order. The last may lie beyond it."""
        return jnp.arange(count)

    def ids(self, places: Array) -> Array:
        """The inverse of `place`."""
        return places

    def share(self, count: int) -> tuple[Array, int]:
        """Where in its rows this device's part starts, and how long it is, when all read a table together."""
        length = -(-count // lax.axis_size(AXIS))
        return lax.axis_index(AXIS) * length, length

    def place(self, ids: Array) -> Array:
        """Where this device holds each id, or PADDING."""
        return ids

    def gather(self, table: Array, ids: Int[Array, "ids"]) -> Float[Array, "ids width"]:
        """The rows of this device's own ids, outside training."""
        return rows_of(table, ids)

    def lookup(self, table: Array, ids: Int[Array, "ids"]) -> Float[Array, "ids width"]:
        """The rows of `ids`, for which every device asks alike."""
        return table.at[ids].get(mode="clip")


class SparseTables(Tables):
    """Every device holds every row. Only the rows that a batch touches are exchanged and updated."""

    name = "sparse"
    touched_only = True

    def route(self, ids: ByTable, places: ByTable, buckets: dict[str, int]) -> Route:
        return SparseRoute(ids)
