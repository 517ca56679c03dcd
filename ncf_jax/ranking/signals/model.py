"""The first stage's best new items, and its probabilities normalised over those."""

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking.counts import Columns
from ncf_jax.ranking.lists import NO_ITEM, Lists
from ncf_jax.ranking.signals.contract import Signal
from ncf_jax.shapes import Float

_LOWEST = -1e4


class ModelScore(Signal):
    inputs, candidates = ("model", "user_certainty"), 100

    def propose(self) -> Pairs:
        return self._lists.pairs()

    def columns(self, pairs: Pairs) -> Columns:
        batch, lists, owners = self.batch, self._lists, pairs.users()
        order = lists.items.argsort()
        listed = np.take_along_axis(lists.scores, order, 1)[
            np.take_along_axis(lists.items, order, 1) != NO_ITEM
        ]
        places = self.propose().places_of(pairs)
        scores, is_open = np.append(listed, np.float32(0))[places], places < 0
        scores[is_open] = batch.search.pair_scores(batch.context.vectors, pairs.where(is_open))
        return {"model": np.clip(np.fmax(scores, _LOWEST) - self._total[owners], -20, 10)}

    def of_users(self) -> Columns:
        return {"user_certainty": np.maximum(self._lists.scores[:, 0], _LOWEST) - self._total}

    @cached
    def _total(self) -> Float[np.ndarray, "users"]:
        best = np.maximum(self._lists.scores[:, : self.least], _LOWEST)
        return best[:, 0] + np.log(np.exp(best - best[:, :1]).sum(1))

    @cached
    def _lists(self) -> Lists:
        batch, depth = self.batch, min(self.depth, self.batch.search.vectors.net.num_items)
        return batch.context.first_stage(batch.search, batch.not_new, depth, batch.eligible)
