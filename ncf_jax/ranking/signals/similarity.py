"""The cosines of a candidate's vector with those of the user's latest items."""

import numpy as np

from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.counts import Inputs
from ncf_jax.ranking.lists import NO_ITEM
from ncf_jax.ranking.signals.contract import LATEST_ITEMS, Signal
from ncf_jax.ranking.vectors import Vectors
from ncf_jax.shapes import Float


class Similarity(Signal):
    inputs = ("similar_last", "similar_most", "similar_mean")

    def columns(self, pairs: Pairs) -> Inputs:
        cosines = similarities(self.batch.search.vectors, self.batch.latest, pairs)
        mean = cosines @ 0.7 ** np.arange(LATEST_ITEMS, dtype="f")
        return {"similar_last": cosines[:, 0], "similar_most": cosines.max(1), "similar_mean": mean}


def similarities(
    vectors: Vectors, latest: Events, pairs: Pairs, length: int = LATEST_ITEMS, absent: float = 0
) -> Float[np.ndarray, "pairs latest"]:
    """The cosine of each pair's item with each of the user's `latest`, the last first, or else `absent`."""
    history = np.full((latest.num_users, length), NO_ITEM)
    history[latest.users(), latest.places_from_end()] = latest.items
    owners, places = pairs.users(), pairs.places_from_end()
    listed = np.zeros((pairs.num_users, int(pairs.counts().max(initial=0))), np.int32)
    listed[owners, places] = pairs.items
    cosines = (vectors.directions[listed] @ vectors.directions[history].swapaxes(1, 2))[owners, places]
    return np.where((history[owners] == NO_ITEM) | (history[owners] == pairs.items[:, None]), absent, cosines)
