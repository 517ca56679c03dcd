"""The built-in scorers.

A scorer is any Flax module from one user's vector `[user_width]` and some items' vectors `[n, item_width]` to
their scores `[n]`. Callers `vmap` it over users, so that whatever it computes from the items alone is
computed once for all users who meet the same items.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.models.layers import affine
from ncf_jax.models.randomness import bits_of, dropout, mix


def gmf_weights(stored: Array, bound: bool) -> Array:
    return stored.clip(-1, 1) if bound else stored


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


@dataclass(frozen=True)
class DotProduct:
    """A scorer in the form `vectors(user rows) @ item_rows.T + bias`."""

    vectors: Callable[[np.ndarray], np.ndarray]
    bias: float

    @classmethod
    def of(cls, scorer: nn.Module, network: dict[str, Array]) -> "DotProduct | None":
        if type(scorer) is MFScorer:
            return cls(lambda users: np.pad(users, [(0, 0), (0, int(scorer.bias))], constant_values=1), 0.0)
        if type(scorer) is NeuMFScorer and not scorer.layers:
            weights = np.asarray(gmf_weights(network["output"][:, 0], scorer.bound_gmf))
            return cls(lambda users: users * weights, float(network["bias"]))
        return None
