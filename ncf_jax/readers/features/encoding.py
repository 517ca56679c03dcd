"""Collects the cells of each column in compact arrays, and turns them into weighted values and numbers."""

import dataclasses
import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.features import Column, Schema
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.readers.features import cells
from ncf_jax.shapes import Float

# In standard deviations. One absurd price should not outweigh all else that is known of an item.
MOST_DEVIATION = 5.0

Owners = NDArray[np.int32]  # the row of each line's id


class Discrete:
    """A column of categories or tags. It is the `index`-th of its schema."""

    def __init__(self, column: Column, index: int) -> None:
        self.column, self._prefix, self.description = column, f"{index}:", column.kind
        self._codes: dict[str, int] = defaultdict(itertools.count().__next__)
        self._entries, self._counts = array("i"), array("i")

    def add(self, cell: str) -> None:
        is_split = cell and self.column.kind == "tags"
        values = set(cells.tags(cell, self.column.separator)) if is_split else (cell,)
        self._entries.extend(map(self._codes.__getitem__, values))
        self._counts.append(len(values))

    def frequencies(self, least: int) -> Counter[str]:
        """How many ids have each value that gets a row."""
        counts, kept = Counter[str](), Counter[str]()
        for name, count in zip(self._names(), np.bincount(self._entries).tolist(), strict=True):
            counts[name] += count
        counts.pop("", None)
        for name, count in counts.items():
            kept[name if count >= least else self._prefix] += count
        rare = sum(count < least for count in counts.values())
        pooled = f" ({rare:,} pooled, which fewer than {least} ids have)" if rare else ""
        self.description = f"{self.column.kind}, {counted(len(counts), 'value')}{pooled}"
        return kept

    def entries(self, schema: Schema, owners: Owners) -> Pairs:
        """Each id's values, weighted by tf-idf to a length of 1."""
        names, (rare,) = self._names(), schema.values.rows([self._prefix])
        rows = schema.values.rows(names)
        rows[(rows == UNKNOWN) & np.array(list(map(bool, names)))] = rare
        rows = rows[self._entries]
        pairs = Pairs.of(np.repeat(owners, self._counts)[rows != UNKNOWN], rows[rows != UNKNOWN], len(owners))
        weights, users = schema.idf[pairs.items], pairs.users()
        lengths = np.sqrt(np.bincount(users, weights**2)).astype(np.float32)
        return dataclasses.replace(pairs, values=weights / lengths[users])

    def _names(self) -> list[str]:
        """Of each code as the schema would have it, and empty for a missing value."""
        return [value and self._prefix + value for value in map(cells.canonical, self._codes)]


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

    def fit(self, owners: Owners) -> None:
        """Finds the mean and spread. A vector has one spread, which keeps its shape."""
        # Summing in the order of the ids makes the result the same for any order of the lines.
        order, means, variance = np.argsort(owners), [], 0.0
        for numbers in self._block().T:
            known = numbers[order].astype(np.float64)
            known = known[~np.isnan(known)]
            means.append(float(known.mean()) if len(known) else 0.0)
            variance += float(known.var()) if len(known) else 0.0
        self.column = dataclasses.replace(self.column, mean=tuple(means), spread=math.sqrt(variance) or 1.0)

    def standardise(self) -> Float[np.ndarray, "lines numbers"]:
        numbers = self._block() - np.array(self.column.mean, self._numbers.typecode)
        numbers /= self.column.spread
        return np.nan_to_num(numbers.clip(-MOST_DEVIATION, MOST_DEVIATION, out=numbers), copy=False)

    def _block(self) -> Float[np.ndarray, "lines numbers"]:
        return np.asarray(self._numbers).reshape(-1, self._width)


Collector = Discrete | Numeric


def fit(id_column: str, collectors: Sequence[Collector], owners: Owners, least: int) -> Schema:
    """The schema of some columns. Numbers keep a mean that they have already."""
    counts = Counter[str]()
    for collector in collectors:
        if isinstance(collector, Discrete):
            counts.update(collector.frequencies(least))
        elif not collector.column.mean:
            collector.fit(owners)
    values = Vocabulary.of(counts)
    idf = np.log1p(len(owners) / np.array([counts[value] for value in values], float)).astype(np.float32)
    return Schema(id_column, tuple(collector.column for collector in collectors), values, idf)


def encode(
    schema: Schema, collectors: Sequence[Collector], owners: Owners
) -> tuple[Pairs, Float[np.ndarray, "ids numbers"]]:
    entries = [each.entries(schema, owners) for each in collectors if isinstance(each, Discrete)]
    none = dataclasses.replace(Pairs.of([], [], len(owners)), values=np.zeros(0, np.float32))
    numeric = [collector for collector in collectors if isinstance(collector, Numeric)]
    ends = [0, *itertools.accumulate(len(collector.column.mean) for collector in numeric)]
    numbers = np.empty((len(owners), ends[-1]), np.float32)
    for collector, (first, stop) in zip(numeric, itertools.pairwise(ends), strict=True):
        numbers[owners, first:stop] = collector.standardise()
    # All numbers together are about as long as one column's weights, however many columns they came in.
    numbers /= math.sqrt(len(numeric) or 1)
    return entries[0] if len(entries) == 1 else none.union(*entries), numbers
