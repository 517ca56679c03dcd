"""The re-ranker's candidates and inputs. A run stores its signals by name, each with its least number of candidates."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking.counts import Columns, EventLog, ItemCounts
from ncf_jax.ranking.inputs import PairInputs, Shared
from ncf_jax.ranking.signals import (
    categories,
    covisits,
    demand,
    history,
    items,
    model,
    neighbours,
    repeats,
    similarity,
)
from ncf_jax.ranking.signals.contract import Batch, Signal

SIGNALS: dict[str, type[Signal]] = {
    "model": model.ModelScore,
    "history": history.OwnEvents,
    "repeats": repeats.Repeats,
    "categories": categories.Categories,
    "covisits": covisits.Covisits,
    "neighbours": neighbours.Neighbours,
    "demand": demand.Demand,
    "items": items.ItemStatistics,
    "similarity": similarity.Similarity,
}


def defaults() -> dict[str, int]:
    """Those of a new re-ranker."""
    return {name: kind.candidates for name, kind in SIGNALS.items()}


def unknown(signals: Mapping[str, int], inputs: Sequence[str]) -> list[str]:
    """The signals that this release lacks, or else the inputs that none of them gives."""
    if lacking := [name for name in signals if name not in SIGNALS]:
        return lacking
    patterns = [pattern for name in signals for pattern in SIGNALS[name].inputs]
    return [name for name in inputs if not any(fnmatchcase(name, pattern) for pattern in patterns)]


def count(signals: Mapping[str, int], log: EventLog, half_life: float) -> ItemCounts:
    fitted = [SIGNALS[name].fit(log, half_life) for name in signals]
    columns = {name: column for part in fitted for name, column in part.item_columns.items()}
    arrays = {name: array for part in fitted for name, array in part.arrays.items()}
    return ItemCounts(
        log.clock, tuple(columns), np.stack(list(columns.values()), 1, dtype=np.float32), arrays
    )


class Candidates:
    """What all the signals propose to a batch of users, and the inputs of any of those users' pairs."""

    def __init__(self, signals: Mapping[str, int], batch: Batch) -> None:
        self._batch = batch
        self._signals = [SIGNALS[name](batch, least) for name, least in signals.items()]

    @cached
    def proposals(self) -> list[Pairs]:
        """Each signal's."""
        nothing = Pairs.empty(self._batch.excluded.num_users)
        return [signal.propose() if signal.least else nothing for signal in self._signals]

    def pairs(self) -> Pairs:
        return self.proposals[0].union(*self.proposals[1:])

    def inputs(self, pairs: Pairs, with_all: bool = False) -> PairInputs:
        """Those of own items are left out where no pair has one, unless it is `with_all`."""
        counts, owners = self._batch.counts, pairs.users()
        places = self._batch.context.users.own.pairs.places_of(pairs)
        of_users: Columns = {}
        of_own: Columns = {}
        of_pairs: Columns = {}
        for signal in self._signals:
            of_users |= signal.of_users()
            of_own |= signal.of_own_items() if with_all or places.max(initial=-1) >= 0 else {}
            of_pairs |= signal.columns(pairs)
        of_items = Shared(counts.names, counts.columns, pairs.items)
        return PairInputs(of_items, Shared.of(of_users, owners), Shared.of(of_own, places), of_pairs)
