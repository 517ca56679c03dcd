"""A scorer's optional methods for ranking faster. Each is used only if it agrees with `__call__` on a probe.

    all_pairs(params, users, items)        the scores [users, items], in a layout that suits a CPU
    inner_product(params, users)           queries and a bias, if a score is just `query @ item + bias`
    search_queries(params, users, sample)  otherwise, the two sides of an inner product that is near the score
    search_keys(params, items, sample)

`sample` holds user vectors. Each side is an estimate and a margin, such that no score of a user in the sample exceeds
the product of the estimates plus that of the margins. For a user who is the whole sample, that sum must be the score.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax import console
from ncf_jax.models.modules import Params, probe_values
from ncf_jax.models.network import NeuMF
from ncf_jax.shapes import Float

Method = Callable[..., Any]
Side = Callable[[Params, Array, Array], tuple[Float[Array, "rows estimate"], Float[Array, "rows margin"]]]


class Factors(NamedTuple):
    """A score as an inner product."""

    queries: Side
    keys: Side

    @classmethod
    def exact(cls, queries: Method, keys: Method) -> "Factors":
        """From functions of the weights and the vectors, whose product needs no margin."""

        def side(vectors_of: Method) -> Side:
            return lambda params, vectors, _: (vectors_of(params, vectors), vectors[:, :0])

        return cls(side(queries), side(keys))

    def bounds(self, params: Params, users: Array, items: Array) -> Float[Array, "items users"]:
        """Upper bounds of the scores. They are the tighter, the more alike the users are."""
        # One broken vector must spoil no other's bounds.
        sample = jnp.where(jnp.isfinite(users), users, 0)
        queries, keys = self.queries(params, users, sample), self.keys(params, items, sample)
        return jnp.hstack(keys) @ jnp.hstack(queries).T


class FastPaths(NamedTuple):
    """Those that hold."""

    all_pairs: Method | None = None
    inner_product: Method | None = None
    factors: Factors | None = None

    @classmethod
    def of(cls, net: NeuMF) -> "FastPaths":
        all_pairs, inner_product, queries, keys = offered = [
            getattr(net.module(), name, None)
            for name in ("all_pairs", "inner_product", "search_queries", "search_keys")
        ]
        all_pairs = all_pairs if all_pairs and _agrees(net, all_pairs) else None
        if inner_product and _bounds_hold(net, factors := _with_bias(inner_product)):
            return cls(all_pairs, inner_product, factors)
        if queries and keys and _bounds_hold(net, factors := Factors(queries, keys)):
            return cls(all_pairs, None, factors)
        if any(offered):
            console.note("The scorer's fast paths disagree with its __call__, which is used in their place.")
        return cls(all_pairs)

    @property
    def is_inner_product(self) -> bool:
        return bool(self.inner_product)


def _with_bias(inner_product: Method) -> Factors:
    def append(vectors: Array, number: Array | float) -> Array:
        return jnp.pad(vectors, [(0, 0), (0, 1)], constant_values=number)

    return Factors.exact(
        lambda params, users: append(*inner_product(params, users)), lambda _, items: append(items, 1)
    )


def _bounds_hold(net: NeuMF, factors: Factors) -> bool:
    def scores_less_violations(params: Params, users: Array, items: Array) -> Array:
        alone = jax.vmap(lambda user: factors.bounds(params, user, items)[:, 0])(users[:, None])
        return alone + jnp.minimum(factors.bounds(params, users, items).T - alone, 0)

    return _agrees(net, scores_less_violations)


@jax.default_matmul_precision("highest")
def _agrees(net: NeuMF, method: Method) -> bool:
    """With small, middling and large numbers, since two activation functions may differ only in one range."""
    outline, (user_width, item_width) = net.outline()["network"], net.widths()
    both = jax.jit(
        lambda *arguments: jnp.stack([net.score(*arguments), method(*arguments)]),
        compiler_options={"xla_backend_optimization_level": 0},  # compiling is all that the probe costs
    )
    for phase, size in enumerate((0.1, 1.0, 10.0)):
        params = jax.tree.map(lambda leaf, phase=phase: 1.5 * probe_values(leaf.shape, phase), outline)
        users, items = size * probe_values((8, user_width), 3), size * probe_values((16, item_width), 4)
        try:
            expected, found = np.asarray(both(params, users, items))
        except (KeyError, TypeError, ValueError):  # it was written for weights with other names or shapes
            return False
        if not np.allclose(found, expected, rtol=0, atol=2e-5 * abs(expected).max()):
            return False
    return True
