"""Each item's users, repeat buyers, conversion rate and age. A user counts once in each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.ranking.counts import Columns, EventLog, OwnItems, by_type
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.signals.contract import Fitted, Signal

_RATES = {"item_repeat": ("repeating", "users"), "item_conversion": ("converted", "viewing")}


class ItemStatistics(Signal):
    inputs = (*_RATES, "item_type_*", "item_users", "item_first", "item_last")

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        count, columns = len(log.split.items), {}

        def of_range(events: Events, is_target: NDArray[np.bool_]) -> tuple[Columns, Rows, NDArray[Any]]:
            own = OwnItems.of(events)
            targets, others = own.total(is_target), own.total(~is_target)
            marks = {"users": targets > 0, "repeating": targets > 1}
            marks |= {"viewing": others > 0, "converted": targets * others > 0}
            marks |= {
                f"item_type_{name}": own.total(is_type) > 0 for name, is_type in by_type(log.split, events)
            }
            users = {name: np.bincount(own.pairs.items[mark], None, count) for name, mark in marks.items()}
            return users, events.items, log.clock.ages(events)

        sums: Columns = {}
        oldest, newest = np.zeros(count, "f"), np.full(count, 1e3, "f")
        for users, items, ages in log.by_ranges(of_range):
            sums = {name: sums.get(name, 0) + row for name, row in users.items()}
            np.maximum.at(oldest, items, ages)
            np.minimum.at(newest, items, ages)
        for name, (some, among) in _RATES.items():
            # The rate of an item with few users is drawn to the usual one.
            usual = (sums[some].sum() + 1) / (sums[among].sum() + 1)
            columns[name] = np.log((sums[some] + 5 * usual) / (sums[among] + 5))
        columns |= {name: np.log1p(row) for name, row in sums.items() if name.startswith("item_")}
        columns["item_users"] = np.log1p(sums["users"])
        if log.clock.now is not None:
            columns |= {"item_first": np.log(oldest + 0.05), "item_last": np.log(newest + 0.05)}
        return Fitted(columns)
