"""The user's own items, with how often and how lately they had each, and how active they are."""

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking.counts import HALF_LIVES, Clock, Columns, by_type, decayed
from ncf_jax.ranking.signals.contract import Signal
from ncf_jax.shapes import Float

_UNITS = ("time", "baskets")


class OwnEvents(Signal):
    candidates = 120
    inputs = (
        *("own", "own_count", "own_share", "own_type_*", "own_recent_*"),
        *(f"own_{unit}_{half:g}" for unit in _UNITS for half in HALF_LIVES),
        *(
            f"{name}_{unit}"
            for name in ("own_first", "own_last", "own_gap", "user_recent")
            for unit in _UNITS
        ),
        *("user_events", "user_baskets", "user_distinct"),
    )

    def propose(self) -> Pairs:
        own, clock = self.batch.context.users.own, self.batch.counts.clock
        return self.best(own.pairs, own.total(decayed(clock.ages(own.events), 8.0)), self.batch.excluded)

    def of_own_items(self) -> Columns:
        users, clock = self.batch.context.users, self.batch.counts.clock
        own, counts = users.own, users.own.total()
        columns = {
            "own": np.ones(len(counts)),
            "own_count": np.log(counts),
            "own_share": counts / self._baskets[own.pairs.users()],
        }
        for unit, ages in self._ages.items():
            first, last = np.zeros(len(counts), "f"), np.full(len(counts), np.inf, "f")
            np.maximum.at(first, own.index, ages)
            np.minimum.at(last, own.index, ages)
            columns |= {
                f"own_{unit}_{half:g}": np.log1p(own.total(decayed(ages, half))) for half in HALF_LIVES
            }
            columns |= {f"own_first_{unit}": np.log1p(first), f"own_last_{unit}": np.log1p(last)}
            columns[f"own_gap_{unit}"] = np.log1p((first - last) / np.maximum(counts - 1, 1))
        for name, is_type in by_type(users.split, users.events):
            columns[f"own_type_{name}"] = np.log1p(own.total(is_type))
            columns[f"own_recent_{name}"] = np.log1p(
                own.total(is_type * decayed(clock.ages(users.events), 1.0))
            )
        return columns

    def of_users(self) -> Columns:
        own, events = self.batch.context.users.own, self.batch.context.users.events
        columns = {
            "user_events": np.log1p(events.counts()),
            "user_baskets": np.log1p(self._baskets),
            "user_distinct": own.pairs.counts() / np.maximum(events.counts(), 1),
        }
        for unit, ages in self._ages.items():
            columns[f"user_recent_{unit}"] = np.log1p(
                np.bincount(events.users(), decayed(ages, 1.0), events.num_users)
            )
        return columns

    @cached
    def _baskets(self) -> Float[np.ndarray, "users"]:
        events = self.batch.context.users.events
        return np.bincount(events.users(), events.basket_starts(), events.num_users)

    @cached
    def _ages(self) -> Columns:
        """Of the events, in each unit that the log has."""
        events, clock = self.batch.context.users.events, self.batch.counts.clock
        clocks = {"time": clock, "baskets": Clock()} if clock.now is not None else {"baskets": Clock()}
        return {unit: timer.ages(events) for unit, timer in clocks.items() if events.times is not None}
