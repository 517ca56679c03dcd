"""Random numbers that are a pure function of a key and a position.

Any device can so draw its own part of any step, and resuming needs nothing but the step's number. The
integer hash costs a few multiplications where `jax.random` runs twenty rounds of Threefry, and it stays the
same from one JAX release to the next.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax, random

_ROUNDS = 6


@jax.jit  # here and below, so that the many uses in a program are traced only once
def mix(key: Array, number: Array | int) -> Array:
    """32 well-stirred bits, which can be the key of a further `mix`. The constants are MurmurHash3's."""
    bits = jnp.asarray(number).astype(jnp.uint32) * jnp.uint32(0x9E3779B9) + jnp.uint32(0x7F4A7C15)
    bits = (bits ^ (bits >> 15)) + key
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def bits_of(key: Array) -> Array:
    """A key for `mix`, from one of `jax.random`."""
    words = random.key_data(key)
    return mix(words[0], words[1])


def dropout(values: Array, rate: float, key: Array) -> Array:
    bits = mix(key, jnp.arange(values.size).reshape(values.shape))
    return jnp.where(bits >= jnp.uint32(rate * 2**32), values / (1 - rate), 0)


@jax.jit
def _high(a: Array, b: Array) -> Array:
    """The upper half of a 64-bit product. `lax.mulhi` does not compile under `pmap` in JAX 0.10."""
    (a_high, a_low), (b_high, b_low) = (a >> 16, a & 0xFFFF), (b >> 16, b & 0xFFFF)
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


@jax.jit
def below(limit: Array, key: Array, number: Array) -> Array:
    """Uniform on `[0, limit)`: the top of a 64-bit fraction times `limit`, so with no bias to speak of."""
    high, low = mix(mix(key, 0), number), mix(mix(key, 1), number)
    limit = limit.astype(jnp.uint32)
    middle = high * limit
    carry = middle + _high(low, limit) < middle
    return (_high(high, limit) + carry.astype(jnp.uint32)).astype(jnp.int32)


@jax.jit
def normal(key: Array, number: Array) -> Array:
    """Standard normal, by the inverse of its distribution function."""
    uniform = ((mix(key, number) >> 9).astype(jnp.float32) + 0.5) / 2**22 - 1
    return math.sqrt(2) * lax.erf_inv(uniform)


@partial(jax.jit, static_argnums=1)
def shuffle(positions: Array, size: int, key: Array) -> Array:
    """Where a random permutation of `range(size)` sends `positions`, without building it.

    A Feistel network permutes a grid just large enough, and a position that lands beyond `size` is permuted
    again until it is back inside (cycle walking). Those few walks are made in advance by pointer doubling, so
    that no loop's length depends on the data.
    """
    height = math.isqrt(size - 1) + 1
    sides = (jnp.uint32(height), jnp.uint32(-(-size // height)))

    def two_rounds(index: Array, point: list[Array]) -> list[Array]:
        point = list(point)
        for half, side in enumerate(sides):
            moved = point[half] + _high(mix(mix(key, 2 * index + half), point[1 - half]), side)
            point[half] = jnp.where(moved >= side, moved - side, moved)
        return point

    def permute(cells: Array) -> Array:
        # Unrolled, the rounds are fused into whatever uses them, and LLVM may never finish with that.
        point = lax.fori_loop(0, _ROUNDS // 2, two_rounds, list(jnp.divmod(cells, sides[1])))
        return point[0] * sides[1] + point[1]

    def walked(cells: Array, ends: Array) -> Array:
        return jnp.where(cells >= size, ends.at[cells - size].get(mode="clip"), cells)

    spare = -size % height
    ends = permute(size + jnp.arange(max(spare, 1), dtype=jnp.uint32))
    ends = lax.fori_loop(0, spare.bit_length(), lambda _, ends: walked(ends, ends), ends)
    return walked(permute(positions.astype(jnp.uint32)), ends).astype(jnp.int32)


def shuffle_each(positions: Array, sizes: Array, keys: Array) -> Array:
    """Like `shuffle`, with a size and a key for each position. This is the swap-or-not shuffle, which fits any size."""

    def swap_or_not(turn: Array, positions: Array) -> Array:
        key = mix(keys, turn)
        partners = (_high(key, sizes.astype(jnp.uint32)).astype(jnp.int32) - positions) % sizes
        return jnp.where(mix(key, jnp.maximum(positions, partners)) & 1, partners, positions)

    return lax.fori_loop(0, 2 * _ROUNDS, swap_or_not, positions)
