"""Implicit alternating least squares (Hu, Koren and Volinsky 2008), as one device sees it.

With `w` the confidence of a pair and `t` the `TARGET`, it minimises the squared scores of all other cells, plus
`(1 + w) (t - score)²` over the pairs, plus `ridge` times the squares of the factors. Half an iteration holds one table
fixed, with the Gramian `G`, and improves each row `x` of the other towards the solution of

    (G + ridge I + Σ w v vᵀ) x = t Σ (1 + w) v,

where `v` runs over the fixed rows that `x` has a pair with. In coordinates in which `G + ridge I` is the identity,
no step needs a `[factors, factors]` product, and two steps of conjugate gradients from the last solution are enough.

Row `r` is solved on device `r % devices`. `begin`, `solve` for each window and `finish` make half an iteration.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, all_gather
from ncf_jax.parallel.sharded import ShardedTables
from ncf_jax.parallel.tables import Tables, rows_of
from ncf_jax.shapes import Float, Int
from ncf_jax.training.segments import Chunk, Segmented

STEPS = 2
# Scores then lie between about -4 and 4, as the logits of a trained model do, so gradient steps can go on from them.
TARGET, BIAS = 8.0, -4.0
_DIVIDED = ShardedTables()  # how the rows are divided, whatever the kind of table


class Problem(NamedTuple):
    """`relaxation` multiplies the change of each row. Above 1 it saves iterations, once they are under way."""

    ridge: float
    relaxation: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Work:
    """What a device holds during half an iteration, in the new coordinates."""

    solved: Float[Array, "rows factors"]  # its own share
    fixed: Float[Array, "rows factors"]  # all, one device's share after another's
    back: Float[Array, "factors factors"]  # leads to the old coordinates
    equations: Float[Array, "long factors+1 factors"]  # the sums of each row that is too long for a chunk
    loss: Float[Array, ""]  # before the change, and without the penalty


@jax.default_matmul_precision("highest")
def begin(kind: Tables, factors: int, long_rows: int, solved: Array, fixed: Array, problem: Problem) -> Work:
    """The first `factors` columns of the two tables are the factors."""
    solved, fixed = _own_rows(kind, solved), _own_rows(kind, fixed)
    gramian = lax.psum(fixed.T @ fixed, AXIS)[:factors, :factors]
    upper, inverse = _cholesky(gramian + problem.ridge * jnp.eye(factors))
    whitened = _transform(solved, upper.T)
    all_cells = (whitened**2).sum() - problem.ridge * (solved[:, :factors] ** 2).sum()
    equations = jnp.zeros((long_rows, factors + 1, factors))
    return Work(whitened, all_gather(_transform(fixed, inverse.T)), inverse, equations, all_cells)


@jax.default_matmul_precision("highest")
def solve(work: Work, window: Segmented, problem: Problem) -> Work:
    def improve(carry: tuple[Array, Array], chunk: Chunk) -> tuple[tuple[Array, Array], None]:
        table, loss = carry
        vectors, weights = _gather(work.fixed, chunk), chunk.weights

        def scores(rows: Array) -> Float[Array, "segments length"]:
            return jnp.einsum("slf,sf->sl", vectors, rows_of(rows, chunk.owners))

        def sums(terms: Float[Array, "segments length"]) -> Float[Array, "rows factors"]:
            by_segment = jnp.einsum("sl,slf->sf", terms, vectors)
            return jax.ops.segment_sum(by_segment, chunk.owners, len(chunk.rows), indices_are_sorted=True)

        rows = rows_of(table, chunk.rows)
        before, wanted = scores(rows), _wanted(weights)
        residual = sums(wanted - weights * before) - rows
        change = _conjugate_gradients(lambda step: step + sums(weights * scores(step)), residual)
        loss += (before * (weights * before - 2 * wanted)).sum()
        return (table.at[chunk.rows].set(rows + problem.relaxation * change, mode="drop"), loss), None

    def accumulate(equations: Array, chunk: Chunk) -> tuple[Array, None]:
        vectors, weights = _gather(work.fixed, chunk), chunk.weights[..., None]
        terms = jnp.concatenate([weights * vectors, _wanted(weights)], axis=-1)
        return equations.at[chunk.owners].add(jnp.einsum("sle,slf->sef", terms, vectors), mode="drop"), None

    carry, equations = (work.solved, work.loss), work.equations
    for chunks in window.short:
        carry, _ = lax.scan(improve, carry, chunks)
    if window.long:
        equations, _ = lax.scan(accumulate, equations, window.long)
    return replace(work, solved=carry[0], loss=carry[1], equations=equations)


@jax.default_matmul_precision("highest")
def finish(
    kind: Tables, table: Array, work: Work, long_rows: Int[Array, "long"], problem: Problem
) -> tuple[Array, Array]:
    """The table with its new factors, and the loss less that of factors which are all zero."""
    solved, loss = work.solved, lax.psum(work.loss, AXIS)
    if len(long_rows):
        equations, rows = lax.psum(work.equations, AXIS), _DIVIDED.lookup(solved, long_rows)
        product, wanted = partial(jnp.einsum, "ref,rf->re", equations[:, :-1]), equations[:, -1]
        change = _conjugate_gradients(lambda step: step + product(step), wanted - product(rows) - rows)
        loss += (rows * (product(rows) - 2 * wanted)).sum()
        solved = solved.at[_DIVIDED.place(long_rows)].set(rows + problem.relaxation * change, mode="drop")
    solved = solved @ work.back
    if kind.axis is None:
        solved = all_gather(solved[:, None], axis=1).reshape(-1, solved.shape[1])[: len(table)]
    return table.at[:, : solved.shape[1]].set(solved), loss


def _own_rows(kind: Tables, table: Array) -> Array:
    is_whole = kind.axis is None and lax.axis_size(AXIS) > 1
    return rows_of(table, _DIVIDED.held(len(table)), "fill") if is_whole else table


def _transform(table: Array, matrix: Float[Array, "factors factors"]) -> Float[Array, "rows factors"]:
    """The factors times the matrix. Cutting them out of the table would copy them."""
    return table @ jnp.pad(matrix, [(0, table.shape[1] - len(matrix)), (0, 0)])


def _gather(fixed: Array, chunk: Chunk) -> Float[Array, "segments length factors"]:
    share, device = jnp.divmod(chunk.others.ravel(), lax.axis_size(AXIS))
    return rows_of(fixed, device * (len(fixed) // lax.axis_size(AXIS)) + share).reshape(
        *chunk.others.shape, -1
    )


def _wanted(weights: Array) -> Array:
    """Each pair's factor in the right-hand side."""
    return jnp.where(weights > 0, TARGET * (1 + weights), 0)


def _conjugate_gradients(
    product: Callable[[Array], Array], residual: Float[Array, "rows factors"]
) -> Float[Array, "rows factors"]:
    """Roughly the `x` for which `product(x)` is `residual`, for each row by itself."""

    def dot(first: Array, second: Array) -> Array:
        return jnp.einsum("rf,rf->r", first, second)[:, None] + 1e-30

    solution, direction, norm = jnp.zeros_like(residual), residual, dot(residual, residual)
    for _ in range(STEPS):
        image = product(direction)
        rate = norm / dot(direction, image)
        solution, residual = solution + rate * direction, residual - rate * image
        norm, earlier = dot(residual, residual), norm
        direction = residual + norm / earlier * direction
    return solution


def _cholesky(matrix: Array) -> tuple[Array, Array]:
    """`Lᵀ` and the inverse of `L`, where `L Lᵀ` is the matrix. LAPACK's threads would go on to spin beside XLA's."""
    index = jnp.arange(len(matrix))

    def eliminate(k: Array, both: Array) -> Array:
        row = both[k] * lax.rsqrt(both[k, k])
        return (both - jnp.outer(jnp.where(index > k, row[: len(matrix)], 0), row)).at[k].set(row)

    upper, inverse = jnp.hsplit(
        lax.fori_loop(0, len(matrix), eliminate, jnp.hstack([matrix, jnp.eye(len(matrix))])), 2
    )
    return jnp.triu(upper), inverse
