"""The user's own items, with how often and how lately they had each, and how active they are."""

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.counts import HALF_LIVES, Clock, Inputs, by_type, decayed
from ncf_jax.ranking.signals.contract import Signal, look_up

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

    def columns(self, pairs: Pairs) -> Inputs:
        users, clock = self.batch.context.users, self.batch.counts.clock
        own, events, counts = users.own, users.events, users.own.total()
        baskets = np.bincount(events.users(), events.basket_starts(), events.num_users)
        by_pair = {
            "own": np.ones(len(counts)),
            "own_count": np.log(counts),
            "own_share": counts / baskets[own.pairs.users()],
        }
        by_user = {
            "user_events": np.log1p(events.counts()),
            "user_baskets": np.log1p(baskets),
            "user_distinct": own.pairs.counts() / np.maximum(events.counts(), 1),
        }
        clocks = {"time": clock} if clock.now is not None else {}
        for unit, timer in (clocks | {"baskets": Clock()} if events.times is not None else {}).items():
            ages = timer.ages(events)
            first, last = np.zeros(len(counts), "f"), np.full(len(counts), np.inf, "f")
            np.maximum.at(first, own.index, ages)
            np.minimum.at(last, own.index, ages)
            by_pair |= {
                f"own_{unit}_{half:g}": np.log1p(own.total(decayed(ages, half))) for half in HALF_LIVES
            }
            by_pair |= {f"own_first_{unit}": np.log1p(first), f"own_last_{unit}": np.log1p(last)}
            by_pair[f"own_gap_{unit}"] = np.log1p((first - last) / np.maximum(counts - 1, 1))
            recent = np.bincount(events.users(), decayed(ages, 1.0), events.num_users)
            by_user[f"user_recent_{unit}"] = np.log1p(recent)
        for name, is_type in by_type(users.split, events):
            by_pair[f"own_type_{name}"] = np.log1p(own.total(is_type))
            by_pair[f"own_recent_{name}"] = np.log1p(own.total(is_type * decayed(clock.ages(events), 1.0)))
        owners = pairs.users()
        return look_up(by_pair, own.pairs, pairs) | {name: column[owners] for name, column in by_user.items()}
