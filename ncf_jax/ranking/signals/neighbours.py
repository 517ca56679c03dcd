"""Item-to-item scores over whole histories, with or without times.

With `X` the users-by-items matrix, and `Du` and `Di` its degrees, a user `x` gets `x Di^-b Xᵀ Du^-1 X Di^-a`. Of the
matrix in the middle, each item keeps only its nearest neighbours.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ncf_jax.data import arrays
from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking import neighbours
from ncf_jax.ranking.counts import Columns, EventLog, OwnItems
from ncf_jax.ranking.lists import best_pairs
from ncf_jax.ranking.signals.contract import Fitted, Signal, look_up
from ncf_jax.shapes import Float

LONGEST_HISTORY, MOST_PRODUCTS = 200, 150_000_000
# Longer histories need more neighbours, since an item's score is a sum over many weak ones.
NEIGHBOURS_PER_HISTORY_ITEM, FEWEST_NEIGHBOURS, MOST_NEIGHBOURS, MOST_KEPT = 6, 32, 400, 8_000_000
OF_THE_HISTORY, OF_THE_CHOICE = 0.6, 0.25  # `b`, and the power of popularity by which neighbours are kept
POWERS = {"neighbours": 0.5, "neighbours_popular": 0.25}  # `a`, by input
LEAST_PROPOSED = 0.1  # of a user's best score


class Neighbours(Signal):
    costly = "signal"
    inputs, candidates = (*POWERS, *(f"{name}_share" for name in POWERS)), 50

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        split, count = log.split, len(log.split.items)
        lengths = np.minimum(
            np.sum([getattr(split, part).counts() for part in log.parts], 0), LONGEST_HISTORY
        )
        users = np.flatnonzero(lengths)[:: 1 + int(np.square(lengths).sum()) // MOST_PRODUCTS]
        histories = _histories(
            OwnItems.of(split.events(*log.parts, users=users).bare()), split.train.times is not None
        )
        weights = (1 / np.maximum(histories.counts(), 1)).astype("f").repeat(histories.counts())
        wanted = int(NEIGHBOURS_PER_HISTORY_ITEM * len(histories) / max(len(users), 1))
        most = max(min(wanted, MOST_NEIGHBOURS, MOST_KEPT // count), FEWEST_NEIGHBOURS)
        nearest = neighbours.nearest(replace(histories, values=weights), count, most, OF_THE_CHOICE)
        degrees = np.maximum(np.bincount(histories.items, None, count), 1).astype("f")
        values = nearest.values * degrees[nearest.users()] ** -OF_THE_HISTORY
        values *= degrees[nearest.items] ** -POWERS["neighbours"]
        nearest = Pairs(nearest.offsets.astype(np.int32), nearest.items, values=values)  # as SciPy takes it
        return Fitted(arrays=arrays.flatten(nearest=nearest, degrees=degrees))

    def propose(self) -> Pairs:
        scores: Any = self._scores
        high = scores.at(
            np.flatnonzero(scores.values > (LEAST_PROPOSED * self._best).repeat(scores.counts()))
        )
        return self.best(high, high.values, self.batch.not_new)

    def columns(self, pairs: Pairs) -> Columns:
        scores = look_up({"scores": np.asarray(self._scores.values)}, self._scores, pairs)["scores"]
        degrees, best = self.batch.counts.arrays["degrees"][pairs.items], self._best[pairs.users()] + 1e-12
        columns: Columns = {}
        for name, power in POWERS.items():
            weighted = scores * degrees ** (POWERS["neighbours"] - power)
            columns |= {name: np.log1p(1000 * weighted), f"{name}_share": weighted / best}
        return columns

    @cached
    def _scores(self) -> Pairs:
        users, counts = self.batch.context.users, self.batch.counts
        histories = _histories(users.own, users.split.train.times is not None)
        return neighbours.sums(histories, arrays.pairs_in(counts.arrays, "nearest"), len(counts.columns))

    @cached
    def _best(self) -> Float[np.ndarray, "users"]:
        """That of a user without scores means nothing."""
        return np.maximum.reduceat(
            np.append(np.asarray(self._scores.values), np.float32(0)), self._scores.offsets[:-1]
        )


def _histories(own: OwnItems, has_times: bool) -> Pairs:
    """Each user's latest items, or without times a sample."""
    if len(own.pairs) <= LONGEST_HISTORY:
        return own.pairs
    keys = (own.pairs.items * 0.6180339887 % 1).astype("f")
    if has_times:
        keys[own.index] = -own.events.places_from_end()  # of several events, the last is written last
    return best_pairs(own.pairs, keys, LONGEST_HISTORY)
