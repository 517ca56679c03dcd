"""History encoders, which compute a user's vector from the items that the user has had.

An encoder is any Flax module from a `History` to one vector for each event, `[length, width]`, which is scored
against the next item. It must be causal, and must start anew where `history.positions` is 0, since the histories
of several users are packed end to end. It may have tables of its own: see `History.rows`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.models.randomness import bits_of, dropout, mix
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
    """Moving averages of a second item table at several `decays`, mixed in each dimension.

    A decay of 1 is the plain mean, and alone it treats the history as a set.
    """

    width: int = 64
    decays: Sequence[float] = (0.0, 0.6, 0.9, 0.98)
    dropout: float = 0.0

    @property
    def tables(self) -> dict[str, tuple[str, int]]:
        return {"context": ("items", self.width)}

    @nn.compact
    def __call__(self, history: History, train: bool = False) -> Float[Array, "length width"]:
        assert history.rows is not None
        rows = history.rows["context"]
        if train and self.dropout:
            rows = dropout(rows, self.dropout, bits_of(self.make_rng("dropout")))
        powers = jnp.array(self.decays)[:, None, None] ** jnp.maximum(history.ages(), 0)[None]
        weights = jnp.where(history.mask()[None], powers, 0)
        averages = (weights / weights.sum(-1, keepdims=True)).astype(rows.dtype) @ rows
        mixture = self.param("mixture", nn.initializers.ones, (len(self.decays), 1, self.width))
        return (mixture * averages).sum(0)


class RecurrentEncoder(nn.Module):
    """Residual blocks of a gated linear recurrence and a feed-forward layer, over the item vectors.

    The recurrence is `h = a * h + (1 - a) * x`, where `a` and an output gate depend on the input `x` alone. A block
    starts out as a moving average of its inputs, with another decay in each dimension. Sparse data learns far
    better from there than from random weights.
    """

    blocks: int = 1
    dropout: float = 0.0

    @nn.compact
    def __call__(self, history: History, train: bool = False) -> Float[Array, "length width"]:
        assert history.vectors is not None
        width, continues = history.vectors.shape[-1], history.positions[:, None] > 0
        key = bits_of(self.make_rng("dropout")) if train and self.dropout else None

        def dropped(values: Array, site: int) -> Array:
            return values if key is None else dropout(values, self.dropout, mix(key, site))

        def dense(values: Array, scale: float = 0.1) -> Array:
            # The scale makes a matrix start small and learn slowly, beside tables that need a high rate.
            return scale * nn.Dense(width, use_bias=False)(values)

        def vector(name: str, start: Array) -> Array:
            return self.param(name, lambda _: start)[None]

        hidden = dropped(nn.RMSNorm(use_scale=False)(history.vectors), 0)
        for block in range(self.blocks):
            inputs = nn.RMSNorm()(hidden)
            decays = nn.sigmoid(dense(inputs) + vector(f"decay_{block}", jnp.linspace(-1, 3, width)))
            states = linear_recurrence(jnp.where(continues, decays, 0), (1 - decays) * inputs)
            gated = 2 * nn.sigmoid(dense(inputs)) * states
            hidden += dropped(
                dense(gated) + vector(f"skip_{block}", jnp.full(width, 2.0)) * gated, 2 * block + 1
            )
            hidden += dropped(dense(nn.relu(dense(nn.RMSNorm()(hidden), 0.3)), 0.3), 2 * block + 2)
        return nn.RMSNorm()(hidden)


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
