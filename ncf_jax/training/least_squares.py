"""Implicit alternating least squares (Hu, Koren and Volinsky 2008), as one device sees it.

With `w` the confidence of a pair and `t` the `TARGET`, it minimises the squared scores of all other cells, plus
`(1 + w) (t - score)²` over the pairs, plus `ridge` times the squares of the factors. Half an iteration holds one table
fixed, with the Gramian `G`, and improves each row `x` of the other towards the solution of

    (G + ridge I + Σ w v vᵀ) x = t Σ (1 + w) v,

where `v` runs over the fixed rows that `x` has a pair with. In coordinates in which `G + ridge I` is the identity,
no step needs a `[factors, factors]` product, and two steps of conjugate gradients from the last solution are enough.

Row `r` of both tables lies on device `r % devices`, and its first columns are the factors. Half an iteration is
`whiten`, `improve` or `accumulate` for each stack of chunks, and `finish`. None of them copies a table.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, all_gather
from ncf_jax.parallel.sharded import ShardedTables
from ncf_jax.parallel.tables import rows_of
from ncf_jax.shapes import PADDING, Float, Int
from ncf_jax.training.segments import Chunk

STEPS = 2
# Scores then lie between about -4 and 4, as the logits of a trained model do, so gradient steps can go on from them.
TARGET, BIAS = 8.0, -4.0
DIVIDED = ShardedTables()  # how the rows are divided, whatever the kind of table
ROWS_AT_ONCE = 1 << 13
LEAST_RIDGE = 1e-4  # as a share of the Gramian's diagonal, below which float32 could not factorise it

T = TypeVar("T")
Rows = Float[Array, "rows factors"]
Solved = tuple[Array, Float[Array, ""]]  # a table, and the loss before its change, without the penalty


class Problem(NamedTuple):
    """`relaxation` multiplies the change of each row. Above 1 it saves iterations, once they are under way.

    A row starts from `kept` times its old factors.
    """

    ridge: float
    relaxation: float = 1.0
    kept: float = 1.0


class Fixed(NamedTuple):
    """The factors of the whole fixed table in the new coordinates, and what takes a solved row there and back."""

    vectors: Float[Array, "devices rows factors"]
    forth: Float[Array, "factors factors"]
    back: Float[Array, "factors factors"]

    def of(self, chunk: Chunk) -> Float[Array, "segments length factors"]:
        return rows_of(self.flat, self.places(chunk.others.ravel())).reshape(*chunk.others.shape, -1)

    @property
    def flat(self) -> Rows:
        return self.vectors.reshape(-1, len(self.back))

    def places(self, rows: Array) -> Array:
        """Where these rows are in `flat`."""
        devices, share, _ = self.vectors.shape
        return lax.rem(rows, devices) * share + lax.div(rows, devices)

    def filled(self, table: Array, change: Callable[[Rows, Array], Rows]) -> "Fixed":
        """With every device's rows, after `change` has been given each block of them and its first row."""

        def write(vectors: Array, block: Rows, first: Array, _: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(vectors, all_gather(change(block, first)[None]), first, 1)

        return self._replace(vectors=_over_blocks(write, self.vectors, table, len(self.back)))


@jax.default_matmul_precision("highest")
def whiten(fixed: Fixed, table: Array, ridge: float) -> Fixed:
    """Fills the memory of `fixed` anew."""

    def add(gramian: Array, block: Rows, _: Array, is_new: Array) -> Array:
        return gramian + jnp.where(is_new[:, None], block, 0).T @ block

    gramian = lax.psum(_over_blocks(add, jnp.zeros_like(fixed.back), table, len(fixed.back)), AXIS)
    ridges = jnp.maximum(ridge, LEAST_RIDGE * gramian.diagonal() + 1e-30)
    upper, inverse = _cholesky(gramian + jnp.diag(ridges))
    return Fixed(fixed.vectors, upper.T, inverse).filled(table, lambda block, _: block @ inverse.T)


@jax.default_matmul_precision("highest")
def improve(solved: Solved, fixed: Fixed, stack: Chunk, problem: Problem) -> Solved:
    def one(solved: Solved, chunk: Chunk) -> Solved:
        (table, loss), vectors, weights = solved, fixed.of(chunk), chunk.weights

        def scores(rows: Rows) -> Float[Array, "segments length"]:
            return jnp.einsum("slf,sf->sl", vectors, rows_of(rows, chunk.owners))

        def by_row(by_segment: Array) -> Array:
            return jax.ops.segment_sum(by_segment, chunk.owners, len(chunk.rows), indices_are_sorted=True)

        def sums(terms: Float[Array, "segments length"]) -> Rows:
            return by_row(jnp.einsum("sl,slf->sf", terms, vectors))

        def product(step: Rows) -> tuple[Rows, Array]:
            found = scores(step)
            return step + sums(weights * found), _dot(step, step) + by_row(_dot(weights * found, found))

        old = problem.kept * rows_of(table, chunk.rows, "fill")[:, : len(fixed.back)]
        rows, wanted = old @ fixed.forth, _wanted(weights)
        before = scores(rows)
        residual = sums(wanted - weights * before) - rows
        new = rows + problem.relaxation * _conjugate_gradients(product, residual)
        loss += (before * (weights * before - 2 * wanted)).sum() + _all_cells(rows, old, problem)
        return with_factors(table, chunk.rows, new @ fixed.back), loss

    return over_chunks(one, solved, stack)


@jax.default_matmul_precision("highest")
def accumulate(equations: Float[Array, "long factors+1 factors"], fixed: Fixed, stack: Chunk) -> Array:
    """Adds pieces of long rows to the two sides of their equations."""

    def one(equations: Array, chunk: Chunk) -> Array:
        vectors, weights = fixed.of(chunk), chunk.weights[..., None]
        terms = jnp.concatenate([weights * vectors, _wanted(weights)], axis=-1)
        rows = chunk.rows.at[chunk.owners].get(mode="fill", fill_value=PADDING)
        return equations.at[rows].add(jnp.einsum("sle,slf->sef", terms, vectors), mode="drop")

    return over_chunks(one, equations, stack)


@jax.default_matmul_precision("highest")
def finish(
    solved: Solved, fixed: Fixed, equations: Array, long_rows: Int[Array, "long"], problem: Problem
) -> Solved:
    """Solves the long rows. The loss is that of all devices, less that of factors which are all zero."""
    table, loss = solved[0], lax.psum(solved[1], AXIS)
    if not len(long_rows):
        return table, loss
    equations = lax.psum(equations, AXIS)
    times, wanted = partial(jnp.einsum, "ref,rf->re", equations[:, :-1]), equations[:, -1]

    def product(step: Rows) -> tuple[Rows, Array]:
        return step + times(step), _dot(step, step + times(step))

    old = problem.kept * DIVIDED.lookup(table, long_rows)[:, : len(fixed.back)]
    rows = old @ fixed.forth
    new = rows + problem.relaxation * _conjugate_gradients(product, wanted - times(rows) - rows)
    loss += (rows * (times(rows) - 2 * wanted)).sum() + _all_cells(rows, old, problem)
    return with_factors(table, DIVIDED.place(long_rows), new @ fixed.back), loss


def over_chunks(function: Callable[[T, Chunk], T], carry: T, stack: Chunk) -> T:
    """Empty chunks are skipped. A GPU's stack has only one, so its host never waits for their number."""
    count = (stack.rows[:, 0] != PADDING).sum() if len(stack.rows) > 1 else 1
    result: T = lax.fori_loop(
        0, count, lambda index, carry: function(carry, Chunk(*(array[index] for array in stack))), carry
    )
    return result


def with_factors(table: Array, places: Int[Array, "rows"], factors: Rows) -> Array:
    return table.at[places, : factors.shape[1]].set(factors, mode="drop")


def _over_blocks(function: Callable[[T, Rows, Array, Array], T], carry: T, table: Array, factors: int) -> T:
    """The last block may overlap the one before it, so `function` is told its first row and which rows are new."""
    count = -(-len(table) // ROWS_AT_ONCE)
    size = -(-len(table) // count)

    def one(index: Array, carry: T) -> T:
        first = jnp.minimum(index * size, len(table) - size)
        block = lax.dynamic_slice(table, (first, 0), (size, factors))
        return function(carry, block, first, first + jnp.arange(size) >= index * size)

    result: T = lax.fori_loop(0, count, one, carry)
    return result


def _wanted(weights: Array) -> Array:
    """Each pair's factor in the right-hand side."""
    return jnp.where(weights > 0, TARGET * (1 + weights), 0)


def _all_cells(whitened: Rows, rows: Rows, problem: Problem) -> Array:
    """The sum of these rows' squared scores with all fixed rows."""
    return (_dot(whitened, whitened) - problem.ridge * _dot(rows, rows)).sum()


def _dot(first: Array, second: Array) -> Float[Array, "rows 1"]:
    return jnp.einsum("rf,rf->r", first, second)[:, None]


def _conjugate_gradients(product: Callable[[Rows], tuple[Rows, Array]], residual: Rows) -> Rows:
    """Roughly the `x` for which `A x` is `residual`, for each row by itself.

    `product` gives `A x` and `xᵀ A x`. The last step needs only the second, and the compiler drops the first.
    """
    solution, direction, norm = jnp.zeros_like(residual), residual, _dot(residual, residual)
    for _ in range(STEPS):
        image, curvature = product(direction)
        rate = norm / (curvature + 1e-30)
        solution, residual = solution + rate * direction, residual - rate * image
        norm, earlier = _dot(residual, residual), norm
        direction = residual + norm / (earlier + 1e-30) * direction
    return solution


def _cholesky(matrix: Array) -> tuple[Array, Array]:
    """`Lᵀ` and the inverse of `L`, where `L Lᵀ` is the matrix. LAPACK's threads would go on to spin beside XLA's."""
    given = jnp.hstack([matrix, jnp.eye(len(matrix))])

    def add_row(k: Array, found: Array) -> Array:
        row = given[k] - found[:, k] @ found
        return found.at[k].set(row * lax.rsqrt(row[k]))

    upper, inverse = jnp.hsplit(lax.fori_loop(0, len(matrix), add_row, jnp.zeros_like(given)), 2)
    return jnp.triu(upper), inverse
