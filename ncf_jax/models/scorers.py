"""The built-in scorers.

A scorer is any Flax module from one user's vector `[user_width]` and some items' vectors `[n, item_width]` to
their scores `[n]`. Callers `vmap` it over users, so that whatever it computes from the items alone is
computed once for all users who meet the same items. `fast_paths` describes the optional methods.
"""

from collections.abc import Sequence
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.models.layers import affine
from ncf_jax.models.modules import Params
from ncf_jax.models.randomness import bits_of, dropout, mix
from ncf_jax.shapes import Float

ACTIVATIONS_AT_ONCE = 2**15
WIDER = 1 + 1e-5  # an interval's rounding error grows with its length


def gmf_weights(stored: Array, bound: bool) -> Array:
    return stored.clip(-1, 1) if bound else stored


def _interval_product(low: Array, high: Array, kernel: Array) -> tuple[Array, Array]:
    """The least and the most that `rows @ kernel` can be for rows between `low` and `high`."""
    middle, radius = (high + low) / 2 @ kernel, (high - low) / 2 @ (WIDER * abs(kernel))
    return middle - radius, middle + radius


class NeuMFScorer(nn.Module):
    """`h . [p * q, MLP(p', q')] + b`, as in He et al. 2017. A row is `p` and `p'` side by side.

    Without `layers` this is their GMF, and with no `factors` their MLP. `layers[0]` is the width of the two
    MLP embeddings together.

    `bound_gmf` departs from the paper: it keeps GMF's part of `h` within ±1, which could otherwise
    grow while the rows shrink, and so undo an L2 penalty on the rows.
    """

    factors: int
    layers: Sequence[int]
    dropout: float = 0.0
    bound_gmf: bool = False

    @property
    def user_width(self) -> int:
        return self.factors + (self.layers[0] // 2 if self.layers else 0)

    item_width = user_width

    @nn.compact
    def __call__(self, user: Array, items: Array, train: bool = False) -> Array:
        factors = self.factors
        features = factors + (self.layers[-1] if self.layers else 0)
        output = self.param("output", self._init_output, (features, 1))[:, 0]
        scores = self.param("bias", nn.initializers.zeros, ())
        user_gmf, user_mlp = jnp.split(user, [factors])
        items_gmf, items_mlp = jnp.split(items, [factors], axis=1)
        if factors:
            weights = gmf_weights(output[:factors], self.bound_gmf)
            scores += (user_gmf * weights) @ items_gmf.T
        if self.layers:
            scores += self._mlp(user_mlp, items_mlp, train) @ output[factors:]
        return scores

    @nn.nowrap
    def _init_output(self, key: Array, shape: tuple[int, int]) -> Array:
        # Under an L2 penalty, a factor whose weight starts small dies before it has learnt anything.
        output = nn.initializers.lecun_uniform()(key, shape)
        return output.at[: self.factors].set(1.0) if self.bound_gmf else output

    def _mlp(self, user: Array, items: Array, train: bool) -> Array:
        hidden = items
        key = bits_of(self.make_rng("dropout")) if train and self.dropout else None
        for depth, width in enumerate(self.layers[1:]):
            kernel = self.param(
                f"kernel_{depth}", nn.initializers.glorot_uniform(), (self.layers[depth], width)
            )
            bias = self.param(f"bias_{depth}", nn.initializers.zeros, (width,))
            if depth == 0:
                # The same as a product with [user, item], but each half is computed only once.
                bias, kernel = bias + user @ kernel[: len(user)], kernel[len(user) :]
            hidden = nn.relu(affine(hidden, kernel, bias))
            if key is not None:
                hidden = dropout(hidden, self.dropout, mix(key, depth))
        return hidden

    @nn.nowrap
    def inner_product(self, params: Params, users: Array) -> tuple[Float[Array, "users width"], Array]:
        """GMF's part of the score."""
        weights = gmf_weights(params["output"][: self.factors, 0], self.bound_gmf)
        return users * jnp.pad(weights, (0, self.user_width - self.factors))[None], params["bias"]

    @nn.nowrap
    def all_pairs(self, params: Params, users: Array, items: Array) -> Float[Array, "users items"]:
        """With the items side by side, a few hundred at a time, every layer works on long rows that stay in the
        core's own cache. That takes about half the time of keeping a pair's activations side by side.
        """
        queries, bias = self.inner_product(params, users)
        products = queries[:, : self.factors] @ items[:, : self.factors].T + bias
        if not self.layers:
            return products
        pieces = -(-len(items) * self.layers[1] // ACTIVATIONS_AT_ONCE)
        items = jnp.pad(items, [(0, -len(items) % (8 * pieces)), (0, 0)])
        user_halves, item_halves = self._user_halves(params, users), self._item_halves(params, items)
        item_halves = item_halves.reshape(pieces, -1, self.layers[1]).swapaxes(1, 2)
        # Transposed inside the loop, the kernels would be folded into products of a slower kind.
        deeper = [(kernel.T, bias) for kernel, bias in self._deeper_layers(params)]

        def mlp(piece: Float[Array, "hidden items"], user: Float[Array, "hidden"]) -> Float[Array, "items"]:
            hidden = nn.relu(user[:, None] + piece)
            for kernel, bias in deeper:
                hidden = nn.relu(kernel @ hidden + bias[:, None])
            return params["output"][self.factors :, 0] @ hidden

        scores = lax.map(lambda piece: lax.map(partial(mlp, piece), user_halves), item_halves)
        return products + scores.swapaxes(0, 1).reshape(len(users), -1)[:, : products.shape[1]]

    @nn.nowrap
    def search_queries(self, params: Params, users: Array, sample: Array) -> tuple[Array, Array]:
        """GMF's vector and a 1, with a margin of 1."""
        ones = jnp.ones((len(users), 1))
        return jnp.hstack([users[:, : self.factors], ones]), ones

    @nn.nowrap
    def search_keys(self, params: Params, items: Array, sample: Array) -> tuple[Array, Array]:
        """GMF's vector and the rest of the score at the sample's mean. The margin is the most that this rest can be
        higher within the sample's range, by interval arithmetic.
        """
        users, halves = self._user_halves(params, sample), self._item_halves(params, items)
        mean, low, high = (halves + reduce(users, axis=0)[None] for reduce in (jnp.mean, jnp.min, jnp.max))
        output = params["output"][self.factors :], params["bias"][None]
        for kernel, bias in [*self._deeper_layers(params), output]:
            low, high = (side + bias[None] for side in _interval_product(nn.relu(low), nn.relu(high), kernel))
            mean = nn.relu(mean) @ kernel + bias[None]
        gmf = self.inner_product(params, items)[0][:, : self.factors]
        return jnp.hstack([gmf, mean]), WIDER * (high - mean)

    @nn.nowrap
    def _user_halves(self, params: Params, users: Array) -> Array:
        """The users' terms of the first layer's sum."""
        return users[:, self.factors :] @ jnp.split(params["kernel_0"], 2)[0] + params["bias_0"][None]

    @nn.nowrap
    def _item_halves(self, params: Params, items: Array) -> Array:
        return items[:, self.factors :] @ jnp.split(params["kernel_0"], 2)[1]

    @nn.nowrap
    def _deeper_layers(self, params: Params) -> list[tuple[Array, Array]]:
        return [(params[f"kernel_{n}"], params[f"bias_{n}"]) for n in range(1, len(self.layers) - 1)]


class GMFPart(NeuMFScorer):
    """The same weights and vectors without the MLP, for where its output weights are all 0."""

    def _mlp(self, user: Array, items: Array, train: bool) -> Array:
        return jnp.zeros((len(items), self.layers[-1]))

    all_pairs = None  # type: ignore[assignment]


class MFScorer(nn.Module):
    """Matrix factorisation, `p . q + b`. An item's vector ends with its bias `b`, if there is a `bias`."""

    factors: int
    bias: bool = True

    @property
    def user_width(self) -> int:
        return self.factors

    @property
    def item_width(self) -> int:
        return self.factors + self.bias

    def __call__(self, user: Array, items: Array) -> Array:
        return jnp.append(user, jnp.ones(int(self.bias), user.dtype)) @ items.T

    @nn.nowrap
    def inner_product(self, params: Params, users: Array) -> tuple[Float[Array, "users width"], float]:
        return jnp.pad(users, [(0, 0), (0, int(self.bias))], constant_values=1), 0.0
