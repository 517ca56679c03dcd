"""The first item factors of least squares, by subspace iteration, as one device sees it.

With `W` the confidences and `Du` and `Di` their sums by user and by item, a round multiplies orthonormal item factors
by `(Di + mean Di)⁻¹ Wᵀ Du^-½ W`, less a shift. That costs a quarter of an iteration of least squares, and from random
factors it gains more. The mean keeps small groups of rare items from taking the leading directions.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS
from ncf_jax.shapes import Float, Int
from ncf_jax.training.least_squares import DIVIDED, Fixed, Rows, over_chunks, with_factors
from ncf_jax.training.segments import Chunk

ROUNDS, TERMS = 3, 8
SHIFT = 0.5  # of the least eigenvalue found so far, which centres the unwanted ones on zero
POPULARITY = 0.75  # the power of its degree by which an item's factors grow at the end, as solved ones do


def multiply(table: Array, fixed: Fixed, stack: Chunk) -> Array:
    """Each row's factors become the weighted sum of the fixed rows that it has a pair with."""

    def one(table: Array, chunk: Chunk) -> Array:
        return with_factors(table, chunk.rows, _weighted_sums(fixed, chunk))

    return over_chunks(one, table, stack)


def accumulate(sums: Float[Array, "long factors"], fixed: Fixed, stack: Chunk) -> Array:
    """The same for pieces of long rows."""

    def one(sums: Array, chunk: Chunk) -> Array:
        return sums.at[chunk.rows].add(_weighted_sums(fixed, chunk), mode="drop")

    return over_chunks(one, sums, stack)


def finish(table: Array, sums: Float[Array, "long factors"], long_rows: Int[Array, "long"]) -> Array:
    return with_factors(table, DIVIDED.place(long_rows), lax.psum(sums, AXIS))


def share_users(fixed: Fixed, table: Array, degrees: Float[Array, "rows"]) -> Fixed:
    def divide(block: Rows, first: Array) -> Rows:
        return block * lax.rsqrt(lax.dynamic_slice_in_dim(degrees, first, len(block))[:, None] + 1e-30)

    return fixed.filled(table, divide)


def shift_items(
    shifted: tuple[Array, Array], basis: Fixed, degrees: Float[Array, "rows"], share: float, power: float
) -> tuple[Array, Array]:
    """Ends a round that began with `basis`, whose norms say how much the round before it stretched each direction."""
    table, shift = shifted[0], share * (basis.forth.diagonal().min() + shifted[1])
    sums, degrees = table[:, : len(basis.back)], degrees[:, None]
    return _replace(table, (sums / degrees - shift * _own(basis)) * degrees**power), shift


def adopt(table: Array, basis: Fixed, ridge: float) -> Array:
    """Gives the table orthogonal factors, whose Gramian is as large as the penalty."""
    return _replace(table, jnp.sqrt(ridge) * _own(basis))


def _weighted_sums(fixed: Fixed, chunk: Chunk) -> Rows:
    """A sum that is written out term by term compiles to one pass, which never stores the rows that it gathers."""
    terms = math.gcd(chunk.others.shape[1], TERMS)
    places, weights = fixed.places(chunk.others).reshape(-1, terms), chunk.weights.reshape(-1, terms)
    places, flat = lax.optimization_barrier(places), fixed.flat
    sums = sum(
        weights[:, term, None] * flat.at[places[:, term]].get(mode="clip", wrap_negative_indices=False)
        for term in range(terms)
    )
    owners = chunk.owners.repeat(len(places) // len(chunk.owners))
    return jax.ops.segment_sum(
        lax.optimization_barrier(sums), owners, len(chunk.rows), indices_are_sorted=True
    )


def _own(fixed: Fixed) -> Rows:
    return fixed.vectors[lax.axis_index(AXIS)]


def _replace(table: Array, factors: Rows) -> Array:
    return table.at[:, : factors.shape[1]].set(factors)
