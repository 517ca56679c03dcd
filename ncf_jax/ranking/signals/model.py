"""The first stage's best new items, and its probabilities normalised over those."""

from functools import cached_property

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.counts import Inputs
from ncf_jax.ranking.lists import Lists
from ncf_jax.ranking.signals.contract import Signal

_LOWEST = -1e4


class ModelScore(Signal):
    inputs, candidates = ("model", "user_certainty"), 100

    def propose(self) -> Pairs:
        return self._lists.pairs()

    def columns(self, pairs: Pairs) -> Inputs:
        scores = np.fmax(self.batch.search.pair_scores(self.batch.context.vectors, pairs), _LOWEST)
        best, owners = np.maximum(self._lists.scores, _LOWEST), pairs.users()
        total = best[:, 0] + np.log(np.exp(best[:, : self.least] - best[:, :1]).sum(1))
        return {
            "model": np.clip(scores - total[owners], -20, 10),
            "user_certainty": (best[:, 0] - total)[owners],
        }

    @cached_property
    def _lists(self) -> Lists:
        batch, depth = self.batch, min(self.depth, self.batch.search.vectors.net.num_items)
        return batch.context.first_stage(batch.search, batch.not_new, depth, batch.eligible)
