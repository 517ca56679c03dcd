"""Co-visitation: the items that often came soon after the user's latest ones. It needs times."""

from functools import cached_property

import numpy as np

from ncf_jax.data import arrays
from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs, starts_of_runs
from ncf_jax.ranking.counts import EventLog, Inputs, OwnItems
from ncf_jax.ranking.lists import Lists
from ncf_jax.ranking.signals.contract import Fitted, Signal, look_up

# It counts so many events after each, among about so many events of the log, and keeps each item's best.
WINDOW, MOST_EVENTS, NEIGHBOURS = 3, 4_000_000, 32


class Covisits(Signal):
    inputs, candidates = ("covisited", "covisited_last"), 50

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        """For each item its neighbours, with the share of its events that they followed."""
        split, count = log.split, len(log.split.items)
        stride = 1 + sum(len(getattr(split, part)) for part in log.parts) // MOST_EVENTS
        sample = np.arange(0, len(split.users) * (split.train.times is not None), stride)
        events = split.events(*log.parts, users=sample)
        pairs, sums = _count(events, count)
        best = Lists.best_of(pairs, sums, NEIGHBOURS).pairs()
        totals = np.bincount(events.items, minlength=count) + 3
        shares = sums[pairs.find(best.users(), best.items)] / totals[best.users()]
        return Fitted(
            arrays=arrays.flatten(neighbours=Pairs(best.offsets, best.items, values=shares.astype("f")))
        )

    def propose(self) -> Pairs:
        pairs, columns = self._found
        return self.best(pairs, columns["covisited"], self.batch.not_new)

    def columns(self, pairs: Pairs) -> Inputs:
        among, columns = self._found
        return look_up(columns, among, pairs)

    @cached_property
    def _found(self) -> tuple[Pairs, Inputs]:
        """The neighbours of each user's latest items. Those of an earlier item count less."""
        latest = self.batch.latest
        found = arrays.pairs_in(self.batch.counts.arrays, "neighbours").of_users(latest.items)
        grouped = OwnItems.of(Events(found.offsets[latest.offsets], found.items))
        places = latest.places_from_end()[found.users()]
        weights = {"covisited": 0.7**places, "covisited_last": places == 0}
        return grouped.pairs, {
            name: np.log1p(100 * grouped.total(weight * found.values)) for name, weight in weights.items()
        }


def _count(events: Events, count: int) -> tuple[Pairs, np.ndarray]:
    """Pairs of items with their weights. An event `d` places later counts `1 / d`, and an earlier one half as much."""
    owners, items, keys, weights = events.users(), events.items.astype(np.int64), [], []
    for distance in range(1, WINDOW + 1):
        before = np.flatnonzero(
            (owners[distance:] == owners[:-distance]) & (items[distance:] != items[:-distance])
        )
        first, second = items[before], items[before + distance]
        keys += [first << 32 | second, second << 32 | first]
        weights += [np.full(len(before), share / distance, np.float32) for share in (1, 0.5)]
    order = (joined := np.concatenate(keys)).argsort()
    starts = np.flatnonzero(starts_of_runs(joined[order]))
    joined, sums = joined[order[starts]], np.add.reduceat(np.concatenate(weights)[order], starts)
    return Pairs(joined.searchsorted(np.arange(count + 1) << 32), joined.astype(np.int32)), sums
