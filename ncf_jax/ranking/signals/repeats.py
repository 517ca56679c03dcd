"""Whether one of the user's own items is due again. It needs times."""

import numpy as np

from ncf_jax.data.pairs import starts_of_runs
from ncf_jax.ranking.counts import Clock, Columns
from ncf_jax.ranking.signals.contract import Signal

LAST_BASKETS = (1, 3, 10, 30)
_GAPS = ("own_longest_gap", "own_past_usual_gap", "own_past_longest_gap")


class Repeats(Signal):
    inputs = (*_GAPS, *(f"own_in_last_{count}" for count in LAST_BASKETS), "user_last", "user_gap")

    def of_own_items(self) -> Columns:
        users = self.batch.context.users
        if (events := users.events).times is None:
            return {}
        own, later = users.own, Clock().ages(events)
        columns = {f"own_in_last_{count}": np.log1p(own.total(later < count)) for count in LAST_BASKETS}
        order = np.argsort(own.index, kind="stable")
        ages, starts = self.batch.counts.clock.ages(events)[order], starts_of_runs(own.index[order])
        gaps = np.where(starts, 0, np.roll(ages, 1) - ages)
        longest, since = np.zeros(len(own.pairs), "f"), np.empty(len(own.pairs), "f")
        np.maximum.at(longest, own.index[order], gaps)
        since[own.index[order]] = ages
        # Long gaps say the most of when the next purchase is due, so each is weighed by its length.
        squares, sums = (np.bincount(own.index[order], gaps**power, len(since)) for power in (2, 1))
        usual = squares / np.maximum(sums, 1e-9)
        overdue = [np.log((since + 0.25) / (gap + 0.25)) * (gap > 0) for gap in (usual, longest)]
        return columns | dict(zip(_GAPS, [np.log1p(longest), *overdue], strict=True))

    def of_users(self) -> Columns:
        events, clock = self.batch.context.users.events, self.batch.counts.clock
        if events.times is None or clock.now is None:
            return {}
        ages, is_active = np.pad(clock.ages(events), (0, 1)), events.counts() > 0
        first, last = (ages[ends] * is_active for ends in (events.offsets[:-1], events.offsets[1:] - 1))
        baskets = np.bincount(events.users(), events.basket_starts(), events.num_users)
        return {
            "user_last": np.log1p(last),
            "user_gap": np.log1p((first - last) / np.maximum(baskets - 1, 1)),
        }
