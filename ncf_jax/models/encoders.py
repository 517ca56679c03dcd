"""History encoders, which compute a user's vector from the items that the user has had.

An encoder is any Flax module from a `History` to one vector for each event, `[length, width]`, which is scored
against the next item. It must be causal, and must start anew where `history.positions` is 0, since the histories
of several users are packed end to end. It may have tables of its own: see `History.rows`.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.models.layers import affine, normalise
from ncf_jax.models.randomness import bits_of, dropout
from ncf_jax.shapes import Bool, Float, Int


class History(NamedTuple):
    """What a user encoder is called with: a sequence of events, oldest first, of one user after another.

    Attributes:
        users: The row of each event's user. That of a new user, or of padding, lies beyond all tables.
        items: The row of each event's item.
        positions: How many of the same user's events precede each one in this sequence.
        vectors: Each item's vector, cut or padded with zeros to the width of a user's vector.
        rows: The rows of the encoder's own tables, by name. An encoder declares them as an attribute such as
            `tables = {"context": ("items", 64)}`, with a row for each of the "users" or the "items". For a table
            of any other size, `(rows, width)`, its method `lookups(history)` gives `{name: ids [length, ...]}`.
    """

    users: Int[Array, "length"]
    items: Int[Array, "length"]
    positions: Int[Array, "length"]
    vectors: Float[Array, "length width"] | None = None
    rows: dict[str, Float[Array, "length *ids width"]] | None = None

    def mask(self) -> Bool[Array, "length length"]:
        """True at `[t, s]` where event `s` is `t` itself or an earlier one of the same user."""
        return (self.ages() >= 0) & (self.ages() <= self.positions[:, None])

    def ages(self) -> Int[Array, "length length"]:
        """`t - s` at `[t, s]`."""
        events = jnp.arange(len(self.positions))
        return events[:, None] - events[None]


class PoolEncoder(nn.Module):
    """Moving averages of the item vectors at several `decays`, mixed in each dimension.

    A decay of 1 is the plain mean, and alone it treats the history as a set. `dropout` applies to the item vectors.
    """

    decays: Sequence[float] = (0.0, 0.6, 0.9, 0.98)
    dropout: float = 0.0

    @nn.compact
    def __call__(self, history: History, train: bool = False) -> Float[Array, "length width"]:
        assert history.vectors is not None
        vectors = _dropped(self, history.vectors, self.dropout * train)
        powers = jnp.array(self.decays)[:, None, None] ** jnp.maximum(history.ages(), 0)[None]
        weights = jnp.where(history.mask()[None], powers, 0)
        averages = (weights / weights.sum(-1, keepdims=True)).astype(vectors.dtype) @ vectors
        mixture = self.param("mixture", nn.initializers.ones, (len(self.decays), 1, vectors.shape[-1]))
        return (mixture * averages).sum(0)


class RecurrentEncoder(nn.Module):
    """Residual blocks of a gated linear recurrence and a feed-forward layer, over the item vectors.

    The recurrence is `h = a * h + (1 - a) * x`, where `a` and an output gate depend on the input `x` alone. A block
    starts out as a moving average of its inputs, with another decay in each dimension. Sparse data learns far
    better from there than from random weights. `dropout` applies to the item vectors. The matrices learn at `rate`
    times the optimizer's rate, since the tables need a higher one than they can bear.
    """

    blocks: int = 2
    dropout: float = 0.0
    rate: float = 0.2

    @nn.compact
    def __call__(self, history: History, train: bool = False) -> Float[Array, "length width"]:
        assert history.vectors is not None
        width, continues = history.vectors.shape[-1], history.positions[:, None] > 0

        def dense(name: str, values: Array, outputs: int = width, size: float = 0.1) -> Array:
            """The weights start at `size` times the usual spread."""
            start = nn.initializers.variance_scaling((size / self.rate) ** 2, "fan_in", "uniform")
            kernel = self.param(name, start, (values.shape[-1], outputs))
            return affine(values, self.rate * kernel, jnp.zeros(outputs, values.dtype))

        def scaled(name: str, values: Array, start: float = 1.0) -> Array:
            return self.param(name, nn.initializers.constant(start), (1, width)) * values

        rms_norm = partial(normalise, length=width**0.5)
        hidden = _dropped(self, rms_norm(history.vectors), self.dropout * train)
        for block in range(self.blocks):
            inputs = scaled(f"scale_{block}", rms_norm(hidden))
            bias = self.param(f"decay_bias_{block}", lambda _: jnp.linspace(-0.7, 2, width)[None])
            decays = nn.sigmoid(dense(f"decay_{block}", inputs) + bias)
            states = linear_recurrence(jnp.where(continues, decays, 0), (1 - decays) * inputs)
            gated = 2 * nn.sigmoid(dense(f"gate_{block}", inputs)) * states
            hidden += dense(f"mix_{block}", gated) + scaled(f"skip_{block}", gated, 2.0)
            inner = nn.relu(dense(f"inner_{block}", rms_norm(hidden), 2 * width, size=1))
            hidden += dense(f"outer_{block}", inner)
        return scaled("scale", rms_norm(hidden))


def _dropped(module: nn.Module, values: Array, rate: float) -> Array:
    return dropout(values, rate, bits_of(module.make_rng("dropout"))) if rate else values


def linear_recurrence(
    decays: Float[Array, "length width"], inputs: Float[Array, "length width"]
) -> Float[Array, "length width"]:
    """`h[t] = decays[t] * h[t - 1] + inputs[t]`, from zero. A CPU does least work in order, and a GPU in parallel."""

    def in_order(decays: Array, inputs: Array) -> Array:
        def step(state: Array, event: tuple[Array, Array]) -> tuple[Array, Array]:
            return (state := event[0] * state + event[1]), state

        return lax.scan(step, jnp.zeros_like(inputs[0]), (decays, inputs))[1]

    def in_parallel(decays: Array, inputs: Array) -> Array:
        return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decays, inputs))[1]

    return lax.platform_dependent(decays, inputs, cpu=in_order, default=in_parallel)
