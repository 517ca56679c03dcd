"""Each item's nearest neighbours by the users, or baskets, that it shares with them."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.lists import best_pairs

PRODUCTS_AT_ONCE = 1 << 20


def nearest(sets: Pairs, num_items: int, count: int) -> Pairs:
    """For each item, the `count` others with the highest cosines, and as `values` what they share.

    What two items share is the sum, over the sets that hold both, of the set's `values` of the second, or of 1. That
    takes the sum of the squares of the sets' sizes in time, and never more memory than the result and one block.
    """
    offsets, ones = sets.offsets.astype(np.int32), np.ones(len(sets), np.float32)
    shape = sets.num_users, num_items
    weighted = csr_array((ones if sets.values is None else sets.values, sets.items, offsets), shape)
    by_item = csr_array((ones, sets.items, offsets), shape).T.tocsr()
    inverse_lengths = np.maximum(np.diff(by_item.indptr), 1).astype(np.float32) ** -0.5

    def best_of(first: int, stop: int) -> Pairs:
        shared = by_item[first:stop] @ weighted
        found = Pairs(shared.indptr.astype(np.int64), shared.indices.astype(np.int32), values=shared.data)
        cosines = shared.data * inverse_lengths[found.items]
        cosines[found.items == first + found.users()] = -1
        best = best_pairs(found, cosines, count)
        best = best.where(best.items != first + best.users())
        order = best.order_by(best.items.view(np.uint32))
        return replace(best, items=best.items[order], values=np.asarray(best.values)[order])

    products = np.cumsum(by_item @ sets.counts().astype(float)) // PRODUCTS_AT_ONCE
    cuts = [0, *(np.flatnonzero(np.diff(products)) + 1).tolist(), num_items]
    return Pairs.concatenated(map(best_of, cuts[:-1], cuts[1:]))
