"""Co-visitation: the items that often came soon after the user's latest ones. It needs times."""

from dataclasses import replace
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
        """For each item its neighbours, with the share of its users for whom they followed it."""
        split, count = log.split, len(log.split.items)
        stride = 1 + sum(len(getattr(split, part)) for part in log.parts) // MOST_EVENTS
        sample = np.arange(0, len(split.users) if split.train.times is not None else 0, stride)
        events = split.events(*log.parts, users=sample).bare()
        pairs, sums = _count(events, count)
        best = Lists.best_of(pairs, sums, NEIGHBOURS).pairs()
        users = np.bincount(events.merged().items, None, count)
        shares = sums[pairs.find(best.users(), best.items)] / (users[best.users()] + 3)
        return Fitted(arrays=arrays.flatten(neighbours=replace(best, values=shares.astype("f"))))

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
    """Pairs of items with their weights. An event `d` places later counts `1 / d`, and an earlier one half as much.

    A user counts once for a pair, with their highest weight.
    """
    owners, items, pieces = events.users(), events.items.astype(np.int64), []
    for distance in range(1, WINDOW + 1):
        before = np.flatnonzero(
            (owners[distance:] == owners[:-distance]) & (items[distance:] != items[:-distance])
        )
        first, second = items[before], items[before + distance]
        for keys, share in ((first << 32 | second, 1), (second << 32 | first, 0.5)):
            pieces.append((keys, owners[before], np.full(len(keys), share / distance, np.float32)))
    keys, owners, weights = map(np.concatenate, zip(*pieces, strict=True))
    order = np.lexsort((owners, keys))
    of_users = np.flatnonzero(starts_of_runs(keys[order]) | starts_of_runs(owners[order]))
    keys, weights = keys[order[of_users]], np.maximum.reduceat(weights[order], of_users)
    starts = np.flatnonzero(starts_of_runs(keys))
    return Pairs.of_keys(count, keys[starts]), np.add.reduceat(weights, starts)
