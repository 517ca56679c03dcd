"""Exact top-K for NeuMF that runs the MLP only on the items that it could lift into a list.

A score is GMF's inner product plus the MLP's output. Interval arithmetic bounds that output for a user over all items.
If the last score in the list from GMF's best items exceeds the lowest of their products plus the bound, no other item
can enter it. The other users are ranked in full.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.network import NeuMF, Params
from ncf_jax.models.scorers import gmf_weights
from ncf_jax.parallel.devices import AXIS
from ncf_jax.parallel.placement import Placement, padded
from ncf_jax.serving.lists import Lists
from ncf_jax.serving.ranker import Ranker, tile_for
from ncf_jax.shapes import Float

# Below these, the further programs and passes cost more than they save.
FEWEST_PAIRS, ITEMS_PER_CANDIDATE = 1 << 24, 256
ROUNDING = 1e-4


def candidates_for(k: int) -> int:
    return 2 * k + 30


class PrunedRanker:
    """Its `top_k` gives what that of `Ranker` does."""

    def __init__(self, net: NeuMF, placement: Placement) -> None:
        self._net = net
        self._by_gmf = Ranker(self._gmf, net.num_items, placement, tile_for(0, placement))
        self._ceilings = placement.devices.pmap(self._ceiling, (placement.tables.axis, None, None), None)

    @staticmethod
    def pays(net: NeuMF, users: int, k: int) -> bool:
        """The bound is of use only where the MLP is the smaller part of the model."""
        is_large = (
            users * net.num_items >= FEWEST_PAIRS and net.num_items >= ITEMS_PER_CANDIDATE * candidates_for(k)
        )
        return is_large and net.scorer is None and bool(net.layers) and net.factors >= net.layers[0]

    def top_k(
        self,
        full: Ranker,
        network: Params,
        items: Array,
        users: Float[np.ndarray, "users width"],
        excluded: Pairs,
        k: int,
        eligible: NDArray[np.bool_] | None,
    ) -> Lists:
        found, _ = self._by_gmf.top_k(network, items, users, excluded, candidates_for(k), eligible=eligible)
        pairs = found.pairs()
        lists = Lists.best_of(pairs, full.pair_scores(network, items, users, pairs), k)
        rows = padded(users, 1 << (len(users) - 1).bit_length())
        ceilings = np.asarray(self._ceilings(items, network, rows))[: len(users)]
        is_sure = lists.scores[:, -1] > found.scores[:, -1] + ceilings + ROUNDING
        if (rest := np.flatnonzero(~is_sure)).size:
            exact, _ = full.top_k(network, items, users[rest], excluded.of_users(rest), k, eligible=eligible)
            lists.items[rest], lists.scores[rest] = exact
        return lists

    def _gmf(self, network: Any, users: Array, items: Array) -> Array:
        factors = self._net.factors
        weights = gmf_weights(network["output"][:factors, 0], self._net.bound_gmf)
        return (users[:, :factors] * weights[None]) @ items[:, :factors].T + network["bias"]

    def _ceiling(self, items: Array, network: Params, users: Array) -> Float[Array, "users"]:
        factors, dot = self._net.factors, partial(jnp.matmul, precision="highest")
        user_kernel, item_kernel = jnp.split(network["kernel_0"], 2)
        user_halves = dot(users[:, factors:], user_kernel) + network["bias_0"][None]
        item_halves = dot(items[:, factors:], item_kernel)
        low = user_halves + lax.pmin(item_halves.min(0, keepdims=True), AXIS)
        high = user_halves + lax.pmax(item_halves.max(0, keepdims=True), AXIS)
        layers = [
            (network[f"kernel_{n}"], network[f"bias_{n}"][None]) for n in range(1, len(self._net.layers) - 1)
        ]
        for kernel, bias in [*layers, (network["output"][factors:], 0)]:
            low, high = nn.relu(low), nn.relu(high)
            middle, radius = dot((high + low) / 2, kernel) + bias, dot((high - low) / 2, abs(kernel))
            low, high = middle - radius, middle + radius
        return high[:, 0]
