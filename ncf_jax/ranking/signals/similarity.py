"""The cosines of a candidate's vector with those of the user's latest items."""

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.counts import Columns
from ncf_jax.ranking.lists import NO_ITEM
from ncf_jax.ranking.products import products
from ncf_jax.ranking.signals.contract import LATEST_ITEMS, Signal


class Similarity(Signal):
    costly = "signal"
    inputs = ("similar_last", "similar_most", "similar_mean")

    def columns(self, pairs: Pairs) -> Columns:
        directions, latest = self.batch.search.vectors.directions, self.batch.latest
        history = np.full((pairs.num_users, LATEST_ITEMS), NO_ITEM)
        history[latest.users(), latest.places_from_end()] = latest.items
        vectors = directions[history] * (history != NO_ITEM)[..., None]
        cosines = np.ascontiguousarray(products(directions, vectors.swapaxes(1, 2), pairs).T)
        itself = pairs.find(latest.users(), latest.items)
        cosines[latest.places_from_end()[itself >= 0], itself[itself >= 0]] = 0
        mean = 0.7 ** np.arange(LATEST_ITEMS, dtype="f") @ cosines
        return dict(zip(self.inputs, (cosines[0], cosines.max(0), mean), strict=True))
