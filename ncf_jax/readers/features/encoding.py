"""Collects the cells of each column in compact arrays, and turns them into weighted values and numbers.

The rows of one id are merged: it has all of their categories and tags, and the mean of their numbers.
"""

import dataclasses
import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.features import Column, Schema
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs, starts_of_runs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.readers.features import cells
from ncf_jax.readers.table import near_duplicates
from ncf_jax.shapes import Float

# In standard deviations. One absurd price should not outweigh all else that is known of an item.
MOST_DEVIATION = 5.0
# In median deviations of a column's distinct numbers. Beyond it lie sentinels such as 99999999 or 9999-12-31.
OUTLIER = 100

Owners = NDArray[np.int32]  # the row of each line's id


class Discrete:
    """A column of categories, tags or text. It is the `index`-th of its schema."""

    def __init__(self, column: Column, index: int) -> None:
        self.column, self._prefix, self.description = column, f"{index}:", column.kind
        self._codes: dict[str, int] = defaultdict(itertools.count().__next__)
        self._entries, self._counts = array("i"), array("i")

    def add(self, cell: str) -> None:
        values = cells.split(cell, self.column)
        self._entries.extend(map(self._codes.__getitem__, values))
        self._counts.append(len(values))

    def merge(self, owners: Owners, ids: int) -> None:
        """Ends the collecting. A missing value gets an empty name, and any other that of the schema."""
        self._names = [value and self._prefix + value for value in map(cells.canonical, self._codes)]
        self._pairs = Pairs.of(np.repeat(owners, self._counts), self._entries, ids)
        del self._entries, self._counts

    def frequencies(self, least: int) -> Counter[str]:
        """How many ids have each value that gets a row."""
        counts, kept = Counter[str](), Counter[str]()
        for name, count in zip(self._names, np.bincount(self._pairs.items).tolist(), strict=True):
            counts[name] += count
        counts.pop("", None)
        for name, count in counts.items():
            kept[name if count >= least else self._prefix] += count
        rare = sum(count < least for count in counts.values())
        pooled = f" ({rare:,} pooled, which fewer than {least} ids have)" if rare else ""
        kind, noun = self.column.kind, "word" if self.column.kind == "text" else "value"
        kind = "tags" if kind == "category" and counts.total() > self._pairs.num_users else kind
        self.description = f"{kind}, {counted(len(counts), noun)}{pooled}"
        if remark := near_duplicates([name.removeprefix(self._prefix) for name in sorted(counts)], "value"):
            self.description += f"; {remark}"
        return kept

    def entries(self, schema: Schema) -> Pairs:
        """Each id's values, weighted by tf-idf to a length of 1."""
        rows = schema.values.rows(self._names)
        (rows[self._lack_rows(schema)],) = schema.values.rows([self._prefix])
        rows = rows[self._pairs.items]
        pairs = Pairs.of(self._pairs.users()[rows != UNKNOWN], rows[rows != UNKNOWN], self._pairs.num_users)
        weights, users = schema.idf[pairs.items], pairs.users()
        lengths = np.sqrt(np.bincount(users, weights**2)).astype(np.float32)
        return dataclasses.replace(pairs, values=weights / lengths[users])

    def unlisted(self, schema: Schema) -> Iterator[tuple[int, str]]:
        """The row of an id, with each of its values that the schema lacks."""
        pairs = self._pairs.where(self._lack_rows(schema)[self._pairs.items])
        return zip(pairs.users().tolist(), map(self._names.__getitem__, pairs.items), strict=True)

    def _lack_rows(self, schema: Schema) -> NDArray[np.bool_]:
        return (schema.values.rows(self._names) == UNKNOWN) & np.array(list(map(bool, self._names)), bool)


class Numeric:
    """A column of numbers, dates or vectors, with `width` numbers in each cell."""

    def __init__(self, column: Column, width: int, mark: str) -> None:
        self.column, self._width, self._mark = column, width, mark
        self.description = f"vector of {counted(width, 'number')}" if column.kind == "vector" else column.kind
        self._numbers = array("f" if column.kind == "vector" else "d")

    def add(self, cell: str) -> None:
        """Raises ValueError, with what was expected, for a cell of another kind."""
        numbers = cells.numbers(cell, self.column, self._mark) if cell else [math.nan] * self._width
        if len(numbers) != self._width or max(map(abs, numbers), default=0) > 1e38:
            raise ValueError(f"a {self.description}" + " such as 2024-12-31" * (self.column.kind == "date"))
        self._numbers.extend(numbers)

    def merge(self, owners: Owners, ids: int) -> None:
        """Ends the collecting. Sums then run in the order of the ids, whatever the order of the lines was."""
        order = np.argsort(owners)
        self._block = np.asarray(self._numbers).reshape(-1, self._width)[order]
        del self._numbers
        if len(owners) > ids:
            starts = np.flatnonzero(starts_of_runs(owners[order]))
            sums = np.add.reduceat(np.nan_to_num(self._block), starts, dtype=np.float64)
            known = np.add.reduceat(~np.isnan(self._block), starts)
            self._block = (sums / np.where(known, known, np.nan)).astype(self._block.dtype)

    def fit(self) -> None:
        """Finds the mean and spread. A vector has one spread, which keeps its shape."""
        means, variance = [], 0.0
        for numbers in self._block.T:
            known = numbers[~np.isnan(numbers)].astype(np.float64)
            known = self._without_outliers(known) if self._width == 1 and len(known) else known
            means.append(float(known.mean()) if len(known) else 0.0)
            variance += float(known.var()) if len(known) else 0.0
        self.column = dataclasses.replace(self.column, mean=tuple(means), spread=math.sqrt(variance) or 1.0)

    def standardise(self) -> Float[np.ndarray, "ids numbers"]:
        """In place, so only once."""
        numbers = self._block
        numbers -= np.array(self.column.mean, numbers.dtype)
        numbers /= self.column.spread
        return np.nan_to_num(numbers.clip(-MOST_DEVIATION, MOST_DEVIATION, out=numbers), copy=False)

    def _without_outliers(self, known: NDArray[np.float64]) -> NDArray[np.float64]:
        middle = np.median(distinct := np.unique(known))
        is_far = abs(known - middle) > OUTLIER * np.median(abs(distinct - middle))
        if is_far.any():
            self.description += f" ({counted(int(is_far.sum()), 'outlier')} left out of its mean and spread)"
        return known[~is_far]


Collector = Discrete | Numeric


def fit(id_column: str, collectors: Sequence[Collector], ids: int, least: int) -> Schema:
    """The schema of some columns. Numbers keep a mean that they have already."""
    counts = Counter[str]()
    for collector in collectors:
        if isinstance(collector, Discrete):
            counts.update(collector.frequencies(least))
        elif not collector.column.mean:
            collector.fit()
    values = Vocabulary.of(counts)
    idf = np.log1p(ids / np.array([counts[value] for value in values], float)).astype(np.float32)
    return Schema(id_column, tuple(collector.column for collector in collectors), values, idf)


def encode(
    schema: Schema, collectors: Sequence[Collector], ids: int
) -> tuple[Pairs, Float[np.ndarray, "ids numbers"]]:
    entries = [column.entries(schema) for column in collectors if isinstance(column, Discrete)]
    none = dataclasses.replace(Pairs.of([], [], ids), values=np.zeros(0, np.float32))
    numeric = [collector for collector in collectors if isinstance(collector, Numeric)]
    numbers = np.concatenate(
        [np.empty((ids, 0)), *(collector.standardise() for collector in numeric)], axis=1, dtype=np.float32
    )
    # All numbers together are about as long as one column's weights, however many columns they came in.
    numbers /= math.sqrt(len(numeric) or 1)
    return entries[0] if len(entries) == 1 else none.union(*entries), numbers


def unlisted(schema: Schema, collectors: Sequence[Collector], ids: Vocabulary) -> dict[str, set[str]]:
    """For each id, its values that the schema lacks."""
    found = defaultdict(set)
    for collector in collectors:
        for owner, value in collector.unlisted(schema) if isinstance(collector, Discrete) else ():
            found[ids[owner]].add(value)
    return dict(found)
