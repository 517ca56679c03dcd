"""Each item's nearest neighbours by the users, or baskets, that it shares with them."""

from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel import threads
from ncf_jax.ranking.lists import best_pairs

PRODUCTS_AT_ONCE = 1 << 20


def matrix(pairs: Pairs, num_items: int) -> csr_array:
    """Of their `values`, or of ones."""
    values = np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values
    offsets = pairs.offsets.astype(np.int32, copy=False)
    return csr_array((values, pairs.items, offsets), (pairs.num_users, num_items))


def pairs_of(matrix: csr_array) -> Pairs:
    """In the matrix's order. After a product, only `by_item` makes each user's items rise."""
    return Pairs(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), values=matrix.data
    )


def sums(sets: Pairs, nearest: Pairs, num_items: int) -> Pairs:
    """For each set, the sum of its items' rows of `nearest`."""
    if sets.num_users != 1:
        return pairs_of(matrix(sets, num_items) @ matrix(nearest, num_items)).by_item()
    # SciPy's checks would take longer than this, which adds in the same order.
    places, totals = nearest.indices(sets.items), np.zeros(num_items, np.float32)
    np.add.at(totals, nearest.items.take(places), np.asarray(nearest.values).take(places))
    items = (totals != 0).nonzero()[0]
    return Pairs(np.array([0, len(items)]), items.astype(np.int32), values=totals[items])


def nearest(sets: Pairs, num_items: int, count: int, power: float = 0.5) -> Pairs:
    """For each item, the `count` others with the highest cosines, and as `values` what they share.

    A `power` of their popularity below the cosine's favours popular neighbours.

    What two items share is the sum, over the sets that hold both, of the set's `values` of the second, or of 1. That
    takes the sum of the squares of the sets' sizes in time, and never more memory than the result and a few blocks.
    """
    weighted, by_item = matrix(sets, num_items), matrix(sets.bare(), num_items).T.tocsr()
    inverse_lengths = np.maximum(np.diff(by_item.indptr), 1).astype(np.float32) ** -power

    def best_of(bounds: tuple[int, int]) -> Pairs:
        first, stop = bounds
        found = pairs_of(by_item[first:stop] @ weighted)
        cosines = found.values * inverse_lengths[found.items]
        cosines[found.items == first + found.users()] = -1
        best = best_pairs(found, cosines, count)
        return best.where(best.items != first + best.users()).by_item()

    products = np.cumsum(by_item @ sets.counts().astype(float)) // PRODUCTS_AT_ONCE
    cuts = [0, *(np.flatnonzero(np.diff(products)) + 1).tolist(), num_items]
    return Pairs.concatenated(threads.in_order(best_of, list(pairwise(cuts))))
