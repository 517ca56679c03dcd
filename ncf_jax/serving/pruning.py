"""Exact top-K that runs the whole scorer only on the items that could enter a list.

A score is an inner product plus a remainder, which the scorer bounds for each user over all items. If the last
score in the list from the best products exceeds the lowest of those products plus the bound, no other item can
enter it. The other users are ranked in full.
"""

import jax
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.fast_paths import FastPaths
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import AXIS
from ncf_jax.parallel.placement import padded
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

    def __init__(self, full: Ranker, paths: FastPaths) -> None:
        self._full, self._paths, placement = full, paths, full.placement
        self._by_products = Ranker(paths.products, full.num_items, placement, tile_for(0, placement))
        self._bounds = placement.devices.pmap(self._upper_bounds, (placement.tables.axis, None, None), None)

    def pays(self, net: NeuMF, users: int, k: int) -> bool:
        """The bound is of use only where the MLP is the smaller part of the model."""
        is_large = (
            users * net.num_items >= FEWEST_PAIRS and net.num_items >= ITEMS_PER_CANDIDATE * candidates_for(k)
        )
        return is_large and bool(self._paths.remainder_bound) and net.factors >= net.hidden_units()

    def top_k(
        self,
        network: Params,
        items: Array,
        users: Float[np.ndarray, "users width"],
        excluded: Pairs,
        k: int,
        eligible: NDArray[np.bool_] | None,
    ) -> Lists:
        found, _ = self._by_products.top_k(
            network, items, users, excluded, candidates_for(k), eligible=eligible
        )
        pairs = found.pairs()
        lists = Lists.best_of(pairs, self._full.pair_scores(network, items, users, pairs), k)
        rows = padded(users, 1 << (len(users) - 1).bit_length())
        bounds = np.asarray(self._bounds(items, network, rows))[: len(users)]
        is_sure = lists.scores[:, -1] > found.scores[:, -1] + bounds + ROUNDING
        if (rest := np.flatnonzero(~is_sure)).size:
            exact, _ = self._full.top_k(
                network, items, users[rest], excluded.of_users(rest), k, eligible=eligible
            )
            lists.items[rest], lists.scores[rest] = exact
        return lists

    @jax.default_matmul_precision("highest")
    def _upper_bounds(self, items: Array, network: Params, users: Array) -> Float[Array, "users"]:
        assert self._paths.remainder_bound
        return lax.pmax(self._paths.remainder_bound(network, users, items), AXIS)
