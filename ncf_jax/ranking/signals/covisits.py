"""Co-visitation: the items that often came soon after the user's latest ones. It needs times."""

from dataclasses import replace

import numpy as np

from ncf_jax.data import arrays
from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs, starts_of_runs
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking.counts import Columns, EventLog, OwnItems
from ncf_jax.ranking.lists import best_pairs
from ncf_jax.ranking.signals.contract import LATEST_ITEMS, Fitted, Signal, look_up

# It counts so many events after each, among about so many events of the log, and keeps each item's best.
WINDOW, MOST_EVENTS, NEIGHBOURS = 3, 4_000_000, 32


class Covisits(Signal):
    costly = "signal"
    inputs, candidates = ("covisited", "covisited_last", "covisited_before"), 50

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        """For each item its neighbours, with the share of its users for whom they followed it."""
        split, count = log.split, len(log.split.items)
        stride = 1 + sum(len(getattr(split, part)) for part in log.parts) // MOST_EVENTS
        sample = np.arange(0, len(split.users) if split.train.times is not None else 0, stride)
        events = split.events(*log.parts, users=sample).bare()
        counted = _count(own := OwnItems.of(events), count)
        best = best_pairs(counted, np.asarray(counted.values), NEIGHBOURS)
        shares = np.asarray(best.values) / (np.bincount(own.pairs.items, None, count)[best.users()] + 3)
        return Fitted(arrays=arrays.flatten(neighbours=replace(best, values=shares.astype("f"))))

    def propose(self) -> Pairs:
        pairs, columns = self._found
        return self.best(pairs, columns["covisited"], self.batch.not_new)

    def columns(self, pairs: Pairs) -> Columns:
        among, columns = self._found
        return {name: np.log1p(100 * column) for name, column in look_up(columns, among, pairs).items()}

    @cached
    def _found(self) -> tuple[Pairs, Columns]:
        """The neighbours of each user's latest items. Those of an earlier item count less."""
        latest = self.batch.latest
        found = arrays.pairs_in(self.batch.counts.arrays, "neighbours").of_users(latest.items)
        grouped = OwnItems.of(Events(found.offsets[latest.offsets], found.items))
        places = latest.places_from_end().repeat(found.counts())
        weights = {
            "covisited": (0.7 ** np.arange(LATEST_ITEMS))[places],
            "covisited_last": places == 0,
            "covisited_before": places == 1,
        }
        return grouped.pairs, {name: grouped.total(weight * found.values) for name, weight in weights.items()}


def _count(own: OwnItems, count: int) -> Pairs:
    """Pairs of items with their weights. An event `d` places later counts `1 / d`, and an earlier one half as much.

    A user counts once for a pair, with their highest weight. The sorted numbers end in the weight's inverse.
    """
    owners, items, pieces = own.events.users(), own.events.items, []
    for distance in range(1, WINDOW + 1):
        is_pair = (owners[distance:] == owners[:-distance]) & (items[distance:] != items[:-distance])
        before = np.flatnonzero(is_pair)
        for first, second, inverse in (
            (before, before + distance, distance),
            (before + distance, before, 2 * distance),
        ):
            pieces.append((own.index[first] * count + items[second]) * 8 + inverse)
    keys = np.sort(np.concatenate(pieces))
    firsts, rest = np.divmod(keys[starts_of_runs(keys >> 3)], 8 * count)
    keys = np.sort(own.pairs.items[firsts] * np.int64(8 * count) + rest)
    starts = np.flatnonzero(starts_of_runs(keys >> 3))
    firsts, seconds = np.divmod(keys[starts] >> 3, count)
    sums = np.add.reduceat(1 / (keys & 7).astype(np.float32), starts)
    return Pairs(firsts.searchsorted(np.arange(count + 1)), seconds.astype(np.int32), values=sums)
