"""Limits on how many items of one category a list may have."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import FeatureConfig
from ncf_jax.data.features import DISCRETE, Features
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, warn
from ncf_jax.readers.features import cells, reading
from ncf_jax.readers.tolerant.names import positions
from ncf_jax.serving.lists import NO_ITEM, Lists
from ncf_jax.shapes import Bool

# Ranks one user's items again, among those that are marked.
RankAgain = Callable[[int, Bool[np.ndarray, "items"]], Lists]


class Categories(NamedTuple):
    """Each item's values in one column, as rows of `names`."""

    of_items: Pairs
    names: Vocabulary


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
            known = _categories(stored, name) if stored else None
            if known and pooled_below - 1 > most and source is None:
                warn(
                    f"The run pooled the values that fewer than {pooled_below} items have, and --cap does not "
                    "limit those. Give the item file again, as --item-features."
                )
            if source is not None:
                known = _overridden(known, _read(source, name, encoding, stored), split.items)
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


@lru_cache(8)
def _categories(features: Features, name: str) -> Categories | None:
    """Without the pool of rare values, whose items have nothing in common."""
    columns, entries = features.schema.columns, features.entries.bare()
    index = next(iter(positions(name, [each.name for each in columns])), None)
    if index is None or columns[index].kind not in DISCRETE:
        return None
    values = [value.partition(":") for value in features.schema.values]
    texts = [text * (column == str(index)) for column, _, text in values]
    names = Vocabulary.of(filter(None, texts))
    rows = names.rows(texts)[entries.items]
    return Categories(Pairs(entries.offsets, rows).where(rows != UNKNOWN), names)


def _read(
    source: Any, name: str, encoding: str | None, stored: Features | None
) -> tuple[Vocabulary, Categories]:
    """The ids of an item file with their values. A column of numbers is taken as codes."""
    id_name = stored.schema.id_column if stored else None

    def read(entry: str) -> tuple[Features, set[str]]:
        config = FeatureConfig(feature_cols=(entry,), min_feature_count=1)
        return reading.read(source, "items", config, encoding, id_name)

    features, found = read(f"{name}:category")
    if not found:
        columns = ", ".join(map(repr, features.report["columns"]))
        raise ConfigError(
            f"--cap names {name!r}, but the columns of {features.report['source']} are {columns}."
        )
    if any("|" in value or cells.is_list(value.partition(":")[2]) for value in features.schema.values):
        features, _ = read(f"{name}:tags")
    categories = _categories.__wrapped__(features, "1")
    assert categories is not None
    return features.ids, categories


def _overridden(
    old: Categories | None, given: tuple[Vocabulary, Categories], items: Vocabulary
) -> Categories:
    ids, new = given
    names, rows = new.names.union(old.names) if old else new.names, items.rows(ids)
    if (rows == UNKNOWN).all():
        raise ConfigError(
            f"No item of --item-features is one of the model's, which are such as {items[0]!r}."
        )
    owners, values = rows[new.of_items.users()], names.rows(new.names)[new.of_items.items]
    pairs = Pairs.of(owners[owners != UNKNOWN], values[owners != UNKNOWN], len(items))
    if old:
        kept = old.of_items.where(ids.rows(items)[old.of_items.users()] == UNKNOWN)
        pairs = pairs.union(Pairs(kept.offsets, names.rows(old.names)[kept.items]))
    return Categories(pairs, names)
