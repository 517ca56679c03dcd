"""Exact top-K that runs the scorer only on the items that could enter a list.

One matrix product gives an upper bound of every score. The groups of items with the highest bounds are scored, and a
list is proved if its last score exceeds the lowest of those bounds. Other users get more groups, and in the end all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.fast_paths import Side
from ncf_jax.models.modules import Params
from ncf_jax.parallel.devices import AXIS
from ncf_jax.parallel.placement import padded
from ncf_jax.parallel.tables import rows_of
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Bias, Eligible, Lists, UserVectors
from ncf_jax.ranking.live import Live, top_k_of_one
from ncf_jax.ranking.products import HostScorer
from ncf_jax.ranking.ranker import DEVICES, Ranker, best_of_devices
from ncf_jax.shapes import Float, Int

# Below these, the further programs and passes cost more than they save. An inner product is cheap to rank in full.
FEWEST_PAIRS = 1 << 26
ITEMS_PER_CANDIDATE, ITEMS_PER_CANDIDATE_OF_A_PRODUCT = 384, 1536
GROUPS_PER_CANDIDATE = 3  # where a bound is not the score itself
ROUNDING = 1e-4
_GROUP, _NUMBERS_AT_ONCE = 16, 1 << 27


@dataclass(frozen=True, eq=False)
class Retrieval:
    """Ranks one model's items for users, or for other items.

    Attributes:
        live: Ranks and scores for a single vector, if it is given.
        uses_bounds: Whether the ranker's bounds are worth trying.
        is_product: Whether a score is just an inner product.
        on_host: Gives a scorer for pairs and single vectors. It copies the items, so it is made when first needed.
    """

    ranker: Ranker
    network: Params
    items: Array
    live: Live | None
    uses_bounds: bool
    is_product: bool
    on_host: Callable[[], HostScorer] | None = None

    def top_k(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible, bias: Bias = None
    ) -> Lists:
        if not self.uses_bounds or len(users) * self.ranker.num_items < FEWEST_PAIRS:
            return self._in_full(users, excluded, k, eligible, bias)
        first = int(1.5 * k) + 30
        items = ITEMS_PER_CANDIDATE_OF_A_PRODUCT if self.is_product else ITEMS_PER_CANDIDATE
        depths = [depth for depth in (first, 4 * first, 16 * first) if depth * items <= self.ranker.num_items]
        return self.rescored(users, excluded, k, eligible, partial(self._search, bias=bias), depths, bias)

    def rescored(
        self,
        users: UserVectors,
        excluded: Pairs,
        k: int,
        eligible: Eligible,
        search: Callable[[UserVectors, int, Eligible], tuple[Lists, Float[np.ndarray, "users"]]],
        depths: Sequence[int],
        bias: Bias = None,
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
                pairs = pairs.where(~excluded.of_users(some).has(pairs))
                best = Lists.best_of(pairs, self.pair_scores(users[some], pairs), k, bias=bias)
                lists.items[some], lists.scores[some] = best
                is_open[some] = ~(best.scores[:, -1] > to_exceed)
        if (rest := np.flatnonzero(is_open)).size:
            lists.items[rest], lists.scores[rest] = self._in_full(
                users[rest], excluded.of_users(rest), k, eligible, bias
            )
        return lists

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> NDArray[np.float32]:
        if self.on_host:
            return self.on_host().pair_scores(users, pairs)
        if self.live and len(users) == 1:
            return self.live.scores(users[0], pairs.items)
        with DEVICES:
            return self.ranker.pair_scores(self.network, self.items, users, pairs)

    def _in_full(self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible, bias: Bias) -> Lists:
        if self.live and len(users) == 1:
            score = partial((self.on_host() if self.on_host else self.live).scores, users[0])
            return top_k_of_one(score, self.ranker.num_items, excluded.items, k, eligible, bias)
        with DEVICES:
            return self.ranker.top_k(
                self.network, self.items, users, excluded, k, eligible=eligible, bias=bias
            )[0]

    def _search(
        self, users: UserVectors, depth: int, eligible: Eligible, bias: Bias
    ) -> tuple[Lists, NDArray[np.float32]]:
        found, others = Lists.empty(len(users), depth), np.empty(len(users), np.float32)
        groups = depth * (1 if self.is_product else GROUPS_PER_CANDIDATE)
        size, _ = self.ranker.placement.devices.hardware.bounds_tile
        with DEVICES:
            program = self.ranker.program(search_by_bounds, 3, ranker=self.ranker, depth=depth, groups=groups)
            for first in range(0, len(users), size):
                some = slice(first, first + size)
                results = program(self.items, self.network, padded(users[some], size), eligible, bias)
                found.items[some], others[some] = (np.asarray(array)[: len(users[some])] for array in results)
        return found, others + ROUNDING * np.clip(abs(others), 1, -LOWEST)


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


def search_by_bounds(
    table: Array,
    network: Params,
    users: Array,
    eligible: Array | None,
    bias: Array | None = None,
    *,
    ranker: Ranker,
    depth: int,
    groups: int,
) -> tuple[Int[Array, "users depth"], Float[Array, "users"]]:
    """The `depth` best items in the `groups` with the highest bounds, and a score that no other item exceeds.

    Each device searches its share of the catalogue. Of the bounds, only each group's maximum ever leaves the cache.
    """
    assert ranker.factors
    factors, tables, hardware = ranker.factors, ranker.placement.tables, ranker.placement.devices.hardware
    (first, length), (_, most) = tables.share(ranker.num_items), hardware.bounds_tile

    def members(groups: Array) -> Array:
        return (groups[:, None] * _GROUP + jnp.arange(_GROUP)[None]).ravel()

    def items_in(groups: Array) -> tuple[Int[Array, "items"], Float[Array, "items width"]]:
        ids = tables.ids(first + (places := members(groups)))
        is_live = (places < length) & (ids < ranker.num_items)
        if eligible is not None:
            is_live &= eligible.at[ids].get(mode="clip")
        return jnp.where(is_live, ids, NO_ITEM), rows_of(table, first + places)

    def add_bias(scores: Float[Array, "items n"], ids: Array) -> Array:
        return scores if bias is None else scores + bias.at[ids].get(mode="clip")[:, None]

    def maxima(groups: Array) -> tuple[Float[Array, "blocks users"], Float[Array, "blocks users groups"]]:
        """Of each block of groups, and of each group."""
        ids, rows = items_in(groups)
        bounds = add_bias(factors.bounds(network, users, rows), ids)
        bounds = jnp.where(ids[:, None] == NO_ITEM, -jnp.inf, jnp.where(jnp.isnan(bounds), jnp.inf, bounds))
        of_groups = bounds.reshape(-1, _GROUP, len(users)).max(1).reshape(-1, _GROUP, len(users))
        return of_groups.max(1), of_groups.swapaxes(1, 2)

    def best(user: Array) -> tuple[Lists, Array]:
        """The highest groups lie in the highest blocks."""
        _, blocks = lax.top_k(of_blocks[:, user], min(count, len(of_blocks)))
        bounds, places = lax.top_k(of_groups[blocks, user].ravel(), count)
        ids, rows = items_in(members(blocks)[places])
        scores = jnp.fmax(add_bias(ranker.score(network, users[user, None], rows).T, ids)[:, 0], LOWEST)
        scores, places = lax.top_k(jnp.where(ids == NO_ITEM, -jnp.inf, scores), min(depth, len(ids)))
        # Given `bounds[-1]`, XLA would sort all of them in place of the top K.
        return Lists(ids[places], scores), jnp.maximum(bounds.min(), scores.min())

    number = -(-length // most)
    tiles = jnp.arange(number * -(-length // (number * _GROUP**2)) * _GROUP).reshape(number, -1)
    of_blocks, of_groups = (lax.collapse(array, 0, 2) for array in lax.map(maxima, tiles))
    count = min(-(-groups // lax.axis_size(AXIS)) + _GROUP, tiles.size)  # with room for an uneven share
    at_once = 1 << (_NUMBERS_AT_ONCE // (2 * count * _GROUP * table.shape[1])).bit_length()
    lists, others = lax.map(best, jnp.arange(len(users)), batch_size=None if hardware.fits_cache else at_once)
    lists = best_of_devices(lists, depth)
    return lists.items, jnp.maximum(lax.pmax(others, AXIS), lists.scores.min(1))
