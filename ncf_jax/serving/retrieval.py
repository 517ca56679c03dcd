"""Exact top-K that runs the scorer only on the items that could enter a list.

One matrix product gives an upper bound of every score. The items with the highest bounds are scored, and a list is
proved if its last score exceeds the lowest of those bounds. The other users get more candidates, and in the end all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.fast_paths import Side
from ncf_jax.models.modules import Params
from ncf_jax.parallel.placement import padded
from ncf_jax.parallel.tables import rows_of
from ncf_jax.serving.lists import LOWEST, NO_ITEM, Eligible, Lists, UserVectors
from ncf_jax.serving.live import Live
from ncf_jax.serving.ranker import DEVICES, Ranker, best_of_devices
from ncf_jax.shapes import Float, Int

# Below these, the further programs and passes cost more than they save. An inner product is cheap to rank in full.
FEWEST_PAIRS, FEWEST_ITEMS = 1 << 26, 1 << 14
ITEMS_PER_CANDIDATE, ITEMS_PER_CANDIDATE_OF_A_PRODUCT = 128, 1536
ROUNDING = 1e-4
NO_SAMPLE = np.zeros((1, 1), np.float32)  # an inner product is its own bound for any user
_USERS_PER_CALL, _ITEMS_PER_TILE, _GROUP = 128, 2048, 16


@dataclass(frozen=True, eq=False)
class Retrieval:
    """Ranks one model's items for users, or for other items.

    Attributes:
        live: Ranks and scores for a single vector, if it is given.
        sample: Typical user vectors, within whose range the bounds hold. Without them no bounds are used.
        is_product: Whether a score is just an inner product.
    """

    ranker: Ranker
    network: Params
    items: Array
    live: Live | None
    sample: UserVectors | None
    is_product: bool

    def top_k(self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible) -> Lists:
        if self.sample is None or len(users) * self.ranker.num_items < FEWEST_PAIRS:
            return self._in_full(users, excluded, k, eligible)
        first = 1 << (2 * k + 30).bit_length()
        items = ITEMS_PER_CANDIDATE_OF_A_PRODUCT if self.is_product else ITEMS_PER_CANDIDATE
        most = self.ranker.num_items // max(items, _GROUP * self.ranker.placement.devices.count)
        depths = [depth for depth in (first, 8 * first) if depth <= most]
        return self.rescored(users, excluded, k, eligible, self._highest_bounds, depths)

    def rescored(
        self,
        users: UserVectors,
        excluded: Pairs,
        k: int,
        eligible: Eligible,
        search: Callable[[UserVectors, int, Eligible], tuple[Lists, Float[np.ndarray, "users"]]],
        depths: Sequence[int],
    ) -> Lists:
        """`search` gives each user's candidates, and a score that the last item of their list must exceed.

        It is tried at each of the `depths`, for the users whose excluded items leave enough candidates.
        """
        lists = Lists.empty(len(users), k := min(k, self.ranker.num_items))
        is_open, needed = np.ones(len(users), bool), 1.25 * (k + excluded.counts())
        for depth in depths:
            if (some := np.flatnonzero(is_open & (needed <= depth))).size:
                found, to_exceed = search(users[some], depth, eligible)
                pairs = found.pairs()
                pairs = pairs.where(~excluded.of_users(some).contains(pairs.users(), pairs.items))
                best = Lists.best_of(pairs, self.pair_scores(users[some], pairs), k)
                lists.items[some], lists.scores[some] = best
                is_open[some] = ~(best.scores[:, -1] > to_exceed)
        if (rest := np.flatnonzero(is_open)).size:
            lists.items[rest], lists.scores[rest] = self._in_full(
                users[rest], excluded.of_users(rest), k, eligible
            )
        return lists

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> NDArray[np.float32]:
        if self.live and len(users) == 1:
            return self.live.scores(users[0], pairs.items)
        with DEVICES:
            return self.ranker.pair_scores(self.network, self.items, users, pairs)

    def _in_full(self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible) -> Lists:
        if self.live and len(users) == 1:
            return self.live.top_k(users[0], excluded.items, k, eligible)
        with DEVICES:
            return self.ranker.top_k(self.network, self.items, users, excluded, k, eligible=eligible)[0]

    def _highest_bounds(
        self, users: UserVectors, depth: int, eligible: Eligible
    ) -> tuple[Lists, NDArray[np.float32]]:
        items, bounds = found = Lists.empty(len(users), depth)
        with DEVICES:
            program = self.ranker.program(highest_bounds, 3, own=True, ranker=self.ranker, depth=depth)
            for first in range(0, len(users), _USERS_PER_CALL):
                some = slice(first, first + _USERS_PER_CALL)
                rows = padded(users[some], _USERS_PER_CALL)
                best = program(self._keys, self.network, rows, self.sample, eligible)
                items[some], bounds[some] = (np.asarray(array)[: len(users[some])] for array in best)
        return found, bounds[:, -1] + ROUNDING * np.clip(abs(bounds[:, -1]), 1, -LOWEST)

    @cached_property
    def _keys(self) -> Array:
        devices, axis = self.ranker.placement.devices, self.ranker.placement.tables.axis
        program = devices.pmap(partial(own_keys, self.ranker), (axis, None, None), 0)
        keys: Array = program(self.items, self.network, self.sample)
        return keys


def estimates(side: Side, network: Params, sample: UserVectors) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Takes users' or items' vectors on the host, and gives those whose inner product is nearest to the score."""
    weights = jax.device_put(jax.device_get((network, sample)))

    @jax.jit
    @jax.default_matmul_precision("highest")
    def estimate(network: Params, sample: Array, vectors: Array) -> Array:
        return side(network, vectors, sample)[0]

    def of_vectors(vectors: NDArray[Any]) -> NDArray[Any]:
        rows = padded(vectors, 1 << (len(vectors) - 1).bit_length())  # which keeps the programs few
        return np.asarray(estimate(*weights, rows))[: len(vectors)]

    return of_vectors


def _own_items(ranker: Ranker) -> tuple[Int[Array, "tiles items"], Int[Array, "tiles items"]]:
    """This device's share of the catalogue: where each item lies in its table, and its row or NO_ITEM."""
    tables, size = ranker.placement.tables, _ITEMS_PER_TILE * ranker.placement.devices.hardware.serving_scale
    first, length = tables.share(ranker.num_items)
    places = first + jnp.arange(-(-length // size) * size).reshape(-1, size)
    ids = tables.ids(places)
    return places, jnp.where((places < first + length) & (ids < ranker.num_items), ids, NO_ITEM)


@jax.default_matmul_precision("highest")
def own_keys(
    ranker: Ranker, table: Array, network: Params, sample: Array
) -> Float[Array, "tiles items width"]:
    assert ranker.factors
    keys, (places, _) = ranker.factors.keys, _own_items(ranker)
    return lax.map(lambda tile: jnp.hstack(keys(network, rows_of(table, tile), sample)), places)


def highest_bounds(
    keys: Array,
    network: Params,
    users: Array,
    sample: Array,
    eligible: Array | None,
    *,
    ranker: Ranker,
    depth: int,
) -> Lists:
    """The best items lie in the groups with the highest maxima, and those likewise in groups of groups.

    Only the maxima ever leave the cache, and the bounds in the best groups are computed again.
    """
    assert ranker.factors
    queries, (_, ids) = jnp.hstack(ranker.factors.queries(network, users, sample)), _own_items(ranker)
    if eligible is not None:
        ids = jnp.where(eligible[ids], ids, NO_ITEM)

    def masked(bounds: Array, ids: Array) -> Array:
        return jnp.where((ids == NO_ITEM) | jnp.isnan(bounds), -jnp.inf, bounds)

    def maxima(tile: tuple[Array, Array]) -> Float[Array, "groups users"]:
        keys, ids = tile
        return masked(keys @ queries.T, ids[:, None]).reshape(-1, _GROUP, len(users)).max(1)

    def narrowed(groups: Array, members: Float[Array, "groups members"]) -> Lists:
        bounds, places = lax.top_k(members.ravel(), depth)
        return Lists(groups[places // _GROUP] * _GROUP + places % _GROUP, bounds)

    def best(user: Array) -> Lists:
        _, groups = lax.top_k(coarse[user], min(depth, len(fine)))
        groups, _ = narrowed(groups, fine[groups, :, user])
        bounds = keys.reshape(-1, _GROUP, keys.shape[-1])[groups] @ queries[user]
        places, bounds = narrowed(groups, masked(bounds, ids.reshape(-1, _GROUP)[groups]))
        return Lists(ids.ravel()[places], bounds)

    fine = lax.map(maxima, (keys, ids)).reshape(-1, _GROUP, len(users))
    coarse = fine.max(1).T
    return best_of_devices(lax.map(best, jnp.arange(len(users))))
