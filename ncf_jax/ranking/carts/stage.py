"""Ranks the items that may complete a cart. It takes the place of the second stage for users who come with one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.modules import Params
from ncf_jax.models.rerankers import Reranker, Scaling
from ncf_jax.parallel.placement import padded
from ncf_jax.ranking.carts.baskets import countable, share_of_repeats, targets
from ncf_jax.ranking.carts.candidates import CARTS_AT_ONCE, MOST_EVENTS, Candidates, Columns
from ncf_jax.ranking.carts.counts import BasketCounts
from ncf_jax.ranking.lists import NO_ITEM, Eligible, Rows
from ncf_jax.ranking.programs import once
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.vectors import Vectors
from ncf_jax.shapes import Float

# The weights of the inputs, for a model that has no network for carts. Those of a user's own items count less in a
# log with a smaller share of repeats.
WEIGHTS = {"ease": 0.8, "cosine": 0.3, "chance": 0.4, "demand_0.005": 0.3}
OWN_WEIGHTS, USUAL_REPEATS = {"own_recent": 0.6, "own_share": 0.4}, 0.15
_ROWS_PER_CALL = 512


class CartNetwork(NamedTuple):
    """A fitted `Reranker`, and the names of its inputs."""

    names: tuple[str, ...]
    scaling: Scaling
    params: Params

    def scores(self, columns: Columns) -> NDArray[np.float32]:
        inputs = np.stack([columns[name] for name in self.names], 1, dtype=np.float32)
        pieces = [
            _score(self.params, self.scaling, padded(inputs[first : first + _ROWS_PER_CALL], _ROWS_PER_CALL))
            for first in range(0, len(inputs), _ROWS_PER_CALL)
        ]
        return np.concatenate([np.zeros(0, np.float32), *pieces])[: len(inputs)]


@jax.jit
@jax.default_matmul_precision("highest")
def _score(params: Params, scaling: Scaling, inputs: jax.Array) -> Any:
    return Reranker().apply({"params": params}, scaling.standardise(inputs))


class Completion(NamedTuple):
    """What a run has stored for carts. Counts that are missing are made for the first cart."""

    network: CartNetwork | None = None
    counts: BasketCounts | None = None
    parts: tuple[str, ...] = ()  # of the split, that were counted


@dataclass(frozen=True, eq=False)
class CartStage:
    """Its methods are those of `SecondStage`, for users who have a `cart`."""

    vectors: Vectors
    network: CartNetwork | None
    baskets: BasketCounts

    def scored(
        self, context: Context, excluded: Pairs, k: int, eligible: Eligible, also: Pairs | None = None
    ) -> Pairs:
        """The candidates and any that are `also` wanted, with their scores as `values`."""
        pieces = []
        for some, found in self._batches(context):
            pairs = found.propose(excluded.of_users(some), k, eligible)
            pairs = pairs.union(also.of_users(some)) if also else pairs
            pieces.append(Pairs(pairs.offsets, pairs.items, values=self._scores(found.columns(pairs))))
        return Pairs.concatenated(pieces)

    def pair_scores(self, context: Context, pairs: Pairs) -> NDArray[np.float32]:
        columns = (found.columns(pairs.of_users(some)) for some, found in self._batches(context))
        return np.concatenate(list(map(self._scores, columns)))

    def closest(self, context: Context, pairs: Pairs) -> Rows:
        """For each pair, the item of the cart that it is most often bought with, or NO_ITEM if it is no neighbour."""
        items = np.concatenate(
            [found.closest(pairs.of_users(some)) for some, found in self._batches(context)]
        )
        carts: Any = context.users.cart
        return np.where(carts.contains(pairs.users(), items), items, NO_ITEM)

    def _scores(self, columns: Columns) -> NDArray[np.float32]:
        if self.network:
            return self.network.scores(columns)
        return np.sum([weight * columns[name] for name, weight in self._weights.items()], 0, np.float32)

    @once
    def _weights(self) -> dict[str, float]:
        repeats = share_of_repeats(self.vectors.split, countable(self.vectors.trained_on))
        return WEIGHTS | {name: full * min(repeats / USUAL_REPEATS, 1) for name, full in OWN_WEIGHTS.items()}

    def _batches(self, context: Context) -> Iterator[tuple[Rows, Candidates]]:
        count = len(context.users)
        for some in np.split(np.arange(count), range(CARTS_AT_ONCE, count, CARTS_AT_ONCE)):
            users: Any = context.users.take(some)
            history = targets(users.split, users.events).latest(MOST_EVENTS)
            yield some, Candidates(self.baskets, self._with_stand_ins(users.cart), history)

    def _with_stand_ins(self, carts: Pairs) -> Pairs:
        """A cart with no item from a counted basket gains the solved item whose vector is nearest to its first."""
        owners = carts.users()
        is_linked = np.bincount(owners, self.baskets.demand[0, carts.items], carts.num_users) > 0
        usable = ~is_linked[owners] & self.vectors.trained_items[carts.items]
        lines, firsts = np.unique(owners[usable], return_index=True)
        if not len(lines):
            return carts
        vectors = self.vectors.of_items(carts.items[usable][firsts])[:, : self.vectors.net.factors or None]
        nearest = self.baskets.solved[(vectors @ self._directions.T).argmax(1)]
        return carts.union(Pairs.of(lines, nearest, carts.num_users))

    @once
    def _directions(self) -> Float[np.ndarray, "solved width"]:
        solved = self.baskets.solved
        vectors = self.vectors.of_items(solved)[:, : self.vectors.net.factors or None]
        lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        directions: NDArray[Any] = vectors / lengths * self.vectors.trained_items[solved, None]
        return directions
