"""Limits on how many items of one category a list may have."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.features import DISCRETE
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, warn
from ncf_jax.serving.categories import categories
from ncf_jax.serving.lists import NO_ITEM, Lists
from ncf_jax.shapes import Bool

# Ranks one user's items again, among those that are marked.
RankAgain = Callable[[int, Bool[np.ndarray, "items"]], Lists]


@dataclass(frozen=True)
class Caps:
    """Walks down a ranking, and passes over each item that has a value of which the list is full."""

    limits: Sequence[tuple[Pairs, int]]

    @classmethod
    def of(
        cls, wanted: Mapping[str, int], split: Split, pooled_below: int, source: Any, encoding: str | None
    ) -> "Caps":
        """An item's values are those of the item file `source`, if it is there, and otherwise the model's."""
        limits, stored = [], split.features.get("items")
        for name, most in wanted.items():
            known = categories(name, split, source, encoding)
            if known and pooled_below - 1 > most and source is None:
                warn(
                    f"The run pooled the values that fewer than {pooled_below} items have, and --cap does not "
                    "limit those. Give the item file again, as --item-features."
                )
            if known is None:
                columns = (
                    [each.name for each in stored.schema.columns if each.kind in DISCRETE] if stored else []
                )
                raise ConfigError(
                    f"--cap needs categories or tags, and the model has no such item feature {name!r}. Name "
                    f"{f'one of {columns}, or ' * bool(columns)}a file that has it with --item-features."
                )
            limits.append((known.of_items, most))
        return cls(limits)

    def applied(self, ranked: Lists, k: int, eligible: Bool[np.ndarray, "items"], again: RankAgain) -> Lists:
        """The capped lists. A user whose `ranked` items run out is ranked again, without the full categories."""
        capped = Lists.empty(len(ranked.items), k)
        for user in range(len(ranked.items)):
            candidates, length = Lists(ranked.items[user], ranked.scores[user]), 0
            counts = [Counter[int]() for _ in self.limits]
            while True:
                for item, score in zip(candidates.items.tolist(), candidates.scores.tolist(), strict=True):
                    if item == NO_ITEM or length == k:
                        break
                    if self._admits(item, counts):
                        capped.items[user, length], capped.scores[user, length] = item, score
                        length += 1
                if length == k or candidates.items[-1] == NO_ITEM:
                    break
                remaining = eligible & ~self._full(counts)
                remaining[capped.items[user, :length]] = False
                candidates = Lists(*(each[0] for each in again(user, remaining)))
        return capped

    def _admits(self, item: int, counts: list[Counter[int]]) -> bool:
        """Whether the item fits, in which case it is counted."""
        values = [
            pairs.items[pairs.offsets[item] : pairs.offsets[item + 1]].tolist() for pairs, _ in self.limits
        ]
        columns = list(zip(values, counts, self.limits, strict=True))
        if any(count[value] >= most for some, count, (_, most) in columns for value in some):
            return False
        for some, count, _ in columns:
            count.update(some)
        return True

    def _full(self, counts: list[Counter[int]]) -> NDArray[np.bool_]:
        full = np.zeros(self.limits[0][0].num_users, bool)
        for (pairs, most), count in zip(self.limits, counts, strict=True):
            full[pairs.users()[np.isin(pairs.items, [each for each in count if count[each] >= most])]] = True
        return full
