"""A scorer's optional methods for ranking faster. Each is used only if it agrees with `__call__` on a probe.

    all_pairs(params, users, items)        the scores [users, items], in a layout that suits a CPU
    inner_product(params, users)           queries and a bias, such that a score is about `query @ item + bias`
    remainder_bound(params, users, items)  for each user, the most by which a score can exceed that inner product

For a single item, the bound must be the remainder itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax import console
from ncf_jax.models.modules import Params, probe_values
from ncf_jax.models.network import NeuMF

Method = Callable[..., Any]


class FastPaths(NamedTuple):
    """Those that hold. Without a `remainder_bound`, the `inner_product` is the score itself."""

    all_pairs: Method | None = None
    inner_product: Method | None = None
    remainder_bound: Method | None = None

    @classmethod
    def of(cls, net: NeuMF) -> "FastPaths":
        offered = cls(*(getattr(net.module(), name, None) for name in cls._fields))
        all_pairs = offered.all_pairs if offered.all_pairs and _agrees(net, offered.all_pairs) else None
        if offered.inner_product and _agrees(net, offered.products):
            return cls(all_pairs, offered.inner_product)
        if offered.inner_product and offered.remainder_bound and _agrees(net, offered._bounds):
            return offered._replace(all_pairs=all_pairs)
        if any(offered):
            console.note("The scorer's fast paths disagree with its __call__, which is used in their place.")
        return cls(all_pairs)

    @property
    def is_inner_product(self) -> bool:
        return bool(self.inner_product and not self.remainder_bound)

    def products(self, params: Params, users: Array, items: Array) -> Array:
        assert self.inner_product
        queries, bias = self.inner_product(params, users)
        return queries @ items.T + bias

    def _bounds(self, params: Params, users: Array, items: Array) -> Array:
        assert self.remainder_bound
        remainders = jax.vmap(partial(self.remainder_bound, params, users), out_axes=1)(items[:, None])
        return self.products(params, users, items) + remainders


@jax.default_matmul_precision("highest")
def _agrees(net: NeuMF, method: Method) -> bool:
    """With small, middling and large numbers, since two activation functions may differ only in one range."""
    outline, (user_width, item_width) = net.outline()["network"], net.widths()
    both = jax.jit(lambda *arguments: jnp.stack([net.score(*arguments), method(*arguments)]))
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
