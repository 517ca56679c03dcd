"""The items that may complete some carts, and what is known of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.carts.counts import HALF_LIVES, BasketCounts, as_matrix
from ncf_jax.ranking.counts import OwnItems
from ncf_jax.ranking.lists import NO_ITEM, Eligible, Rows, best_pairs
from ncf_jax.shapes import Float

Columns = dict[str, NDArray[Any]]

DEPTH = 100  # each source proposes so many, whatever shorter list is asked for
MOST_EVENTS = 1000  # of a user's history
CARTS_AT_ONCE = 256
SHRINK = 3  # baskets that are added to those of an item, so that a chance meeting of rare ones counts little


@dataclass(frozen=True, eq=False)
class Candidates:
    """Cart `n` belongs to user `n` of `history`, which holds target events. Nothing depends on the other carts."""

    counts: BasketCounts
    carts: Pairs
    history: Events

    def propose(self, excluded: Pairs, k: int, eligible: Eligible) -> Pairs:
        """The best by EASE, by neighbours, by the user's own baskets and by demand. The rules apply before the cut."""
        depth, found = max(k, DEPTH), []
        for (pairs, columns), name in ((self._linked, "cosine"), (self._own, "own_recent")):
            keep = ~excluded.contains(pairs.users(), pairs.items)
            keep &= True if eligible is None else eligible[pairs.items]
            found.append(best_pairs(pairs.where(keep), columns[name][keep], depth))
        popular = self.counts.popular.top_k(excluded, depth, eligible).pairs()
        return popular.union(*found, self._best_solved(excluded, depth, eligible))

    def columns(self, pairs: Pairs) -> Columns:
        counts, owners, sizes = self.counts, pairs.users(), self.carts.counts()
        places = counts.places[pairs.items]
        ease = self._ease[owners, places]
        columns = {
            "size": np.log1p(sizes)[owners],
            "cart_demand": _mean(self.carts, counts.shares[0, self.carts.items])[owners],
            "user_baskets": np.log1p(self._baskets)[owners],
            "is_solved": places >= 0,
            "ease": np.arcsinh(100 * ease),
            "ease_to_best": ease / (self._ease.max(1) + 0.01)[owners],
        }
        columns |= {
            f"demand_{half:g}": row
            for half, row in zip(HALF_LIVES, counts.shares[:, pairs.items], strict=True)
        }
        for among, found in (self._linked, self._own):
            places = among.find(owners, pairs.items)
            columns |= {name: np.log1p(100 * np.pad(row, (0, 1))[places]) for name, row in found.items()}
        return columns

    def closest(self, pairs: Pairs) -> Rows:
        """For each pair, the item of the cart that it has the highest cosine with, or NO_ITEM."""
        links, sources, cosines = self._links
        order = np.argsort(cosines, kind="stable")
        places, closest = pairs.find(links.users(), links.items), np.full(len(pairs) + 1, NO_ITEM)
        closest[places[order]] = sources[order]  # of which the last stays
        return closest[:-1]

    @cached_property
    def _ease(self) -> Float[np.ndarray, "carts solved"]:
        """With a last column of zeros, for all other items."""
        places = self.counts.places[self.carts.items]
        solved = Pairs(self.carts.offsets, places).where(places >= 0)
        return np.pad(as_matrix(solved, len(self.counts.solved)) @ self.counts.ease, ((0, 0), (0, 1)))

    def _best_solved(self, excluded: Pairs, depth: int, eligible: Eligible) -> Pairs:
        solved, scores = self.counts.solved, self._ease.copy()
        scores[excluded.users(), self.counts.places[excluded.items]] = 0
        if eligible is not None:
            scores[:, :-1] *= eligible[solved]
        least = np.partition(scores, -(depth := min(depth, scores.shape[1])))[:, -depth, None]
        lines, places = np.nonzero((scores >= least) & (scores > 0))
        return Pairs.of(lines, solved[places], len(scores))

    @cached_property
    def _links(self) -> tuple[Events, Rows, NDArray[Any]]:
        """The neighbours of each cart's items, with the item that each is a neighbour of, and their cosine."""
        found, demand = self.counts.neighbours.of_users(self.carts.items), self.counts.demand[0]
        links = Events(found.offsets[self.carts.offsets], found.items, values=found.values)
        sources = self.carts.items[found.users()]
        return (
            links,
            sources,
            found.values / np.sqrt((demand[sources] + SHRINK) * (demand[found.items] + SHRINK)),
        )

    @cached_property
    def _linked(self) -> tuple[Pairs, Columns]:
        """`chance` is the share of a cart item's baskets that hold the neighbour."""
        links, sources, cosines = self._links
        linked = OwnItems.of(links)
        chances = links.values / (self.counts.demand[0, sources] + SHRINK)
        sizes = self.carts.counts()[linked.pairs.users()]
        return linked.pairs, {
            "cosine": linked.total(cosines),
            "cosine_max": _highest(linked, cosines),
            "chance": linked.total(chances) / sizes,
            "chance_max": _highest(linked, chances),
            "linked": linked.total() / sizes,
        }

    @cached_property
    def _baskets(self) -> NDArray[Any]:
        return np.bincount(self.history.users(), self.history.basket_starts(), self.history.num_users)

    @cached_property
    def _own(self) -> tuple[Pairs, Columns]:
        """`own_alike` weighs each of the user's baskets by its cosine with the cart."""
        events, own = self.history, OwnItems.of(self.history)
        later, baskets = events.later_baskets(), np.cumsum(events.basket_starts()) - 1
        shared = np.bincount(baskets, self.carts.contains(events.users(), events.items))
        alike = (
            shared[baskets] ** 2 / np.bincount(baskets)[baskets] / self.carts.counts().clip(1)[events.users()]
        )
        return own.pairs, {
            "own_share": own.total() / self._baskets[own.pairs.users()],
            "own_recent": own.total(0.9**later) / 10,
            "own_last": _highest(own, 1 / (1 + later)),
            "own_alike": own.total(alike),
        }


def _highest(grouped: OwnItems, values: NDArray[Any]) -> NDArray[Any]:
    highest = np.zeros(len(grouped.pairs), values.dtype)
    np.maximum.at(highest, grouped.index, values)
    return highest


def _mean(pairs: Pairs, values: NDArray[Any]) -> NDArray[Any]:
    return np.bincount(pairs.users(), values, pairs.num_users) / pairs.counts().clip(1)
