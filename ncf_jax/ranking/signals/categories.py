"""How often and how lately the user had anything of a candidate's category. It needs item features."""

from dataclasses import replace

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.counts import Columns, EventLog, OwnItems, decayed
from ncf_jax.ranking.signals.contract import Fitted, Signal

FEWEST_ITEMS = 5  # in the average category


class Categories(Signal):
    inputs = ("category_events", "category_repeats", "category_recent", "category_last")

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        """It takes the finest column of categories. An item without one is a category of its own."""
        count, features = len(log.split.items), log.split.features.get("items")
        kinds = [column.kind for column in features.schema.columns] if features else []
        columns = [
            features.categories(index) for index, kind in enumerate(kinds) if features and kind == "category"
        ]
        columns = [column for column in columns if 1 < len(column.names) <= count / FEWEST_ITEMS]
        if not columns:
            return Fitted()
        values = max(columns, key=lambda column: len(column.names)).of_items
        categories = np.arange(count, dtype=np.int32)
        categories[values.users()] = count + values.items
        return Fitted(arrays={"categories": categories})

    def columns(self, pairs: Pairs) -> Columns:
        if (categories := self.batch.counts.arrays.get("categories")) is None:
            return {}
        users = self.batch.context.users
        ages = self.batch.counts.clock.ages(users.events)
        had = OwnItems.of(replace(users.events, items=categories[users.events.items]))
        is_repeat, last = np.ones(len(ages)), np.empty(len(had.pairs), "f")
        is_repeat[np.unique(users.own.index, return_index=True)[1]] = 0
        last[had.index] = ages
        sums = had.total(), had.total(is_repeat), had.total(decayed(ages, 4.0)), last
        places = had.pairs.find(pairs.users(), categories[pairs.items])
        return {
            name: np.log1p(np.pad(column, (0, 1))[places])
            for name, column in zip(self.inputs, sums, strict=True)
        }
