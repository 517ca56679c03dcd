"""The items that are popular now, and each item's share of the demand at several decays."""

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.counts import HALF_LIVES, EventLog
from ncf_jax.ranking.signals.contract import Fitted, Signal


class Demand(Signal):
    costly = "candidates"
    inputs, candidates = tuple(f"demand_{half:g}" for half in (*HALF_LIVES, np.inf)), 50

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        half_lives = (*HALF_LIVES * (log.split.train.times is not None), np.inf)
        recent, *counts = log.demand((half_life, *half_lives))
        shares = {
            f"demand_{half:g}": np.log((row + 0.5) / (row.sum() + 1))
            for half, row in zip(half_lives, counts, strict=True)
        }
        return Fitted(shares, {"recent": recent.astype(np.float32)})

    def propose(self) -> Pairs:
        return self.batch.counts.popular.top_k(self.batch.not_new, self.depth, self.batch.eligible).pairs()
