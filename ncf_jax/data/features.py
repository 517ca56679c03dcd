"""What is known of items or users beside their interactions, encoded for a model."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data import arrays
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.shapes import Bool, Float

DISCRETE = ("category", "tags")


class FeatureShape(NamedTuple):
    """What a model must know of some features."""

    of: str  # "users" or "items"
    values: int  # the rows of their table
    numbers: int
    longest: int  # the most values that one id has


class Categories(NamedTuple):
    """Each id's values in one column, as rows of `names`."""

    of_items: Pairs
    names: Vocabulary


@dataclass(frozen=True)
class Column:
    """How a column is encoded. Its numbers `x` become `(x - mean) / spread`, and its tags end at `separator`."""

    name: str  # or its number from 1, in a file without a header
    kind: str
    separator: str = "|"
    mean: tuple[float, ...] = ()
    spread: float = 1.0
    date_order: str = ""  # where its dates showed one, such as "day-first"
    decimal: str = ""  # the mark that --decimal settled


@dataclass(frozen=True, eq=False)
class Schema:
    """All that is needed to encode a further file in the same way.

    Attributes:
        values: The values that have a row, each as `N:value` for the N-th of `columns`. `N:` stands for all of
            that column's rare values.
        idf: The inverse document frequency of each value.
    """

    id_column: str
    columns: tuple[Column, ...]
    values: Vocabulary
    idf: Float[np.ndarray, "rows"]


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """The features of each of `ids`.

    Attributes:
        of: "users" or "items".
        entries: For each id, the rows of its values in `schema.values`, with their weights.
        numbers: Standardised, so that a missing one is 0.
        report: How the source was read, as plain values.
        unlisted: For the ids of a further file, their values that have no row of their own. It is not stored.
    """

    of: str
    ids: Vocabulary
    entries: Pairs
    numbers: Float[np.ndarray, "ids numbers"]
    schema: Schema
    report: dict[str, Any]
    unlisted: Mapping[str, set[str]] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.describe()}>"

    def shape(self) -> FeatureShape:
        longest = int(self.entries.counts().max())
        return FeatureShape(self.of, len(self.schema.values), self.numbers.shape[1], longest)

    def present(self) -> Bool[np.ndarray, "ids"]:
        """Whether each id has any feature."""
        return (self.entries.counts() > 0) | self.numbers.any(axis=1)

    def aligned(self, ids: Vocabulary) -> "Features":
        """For exactly these ids. Those that are not here have no features."""
        return self._taken(ids, self.ids.rows(ids))

    def without_blanks(self) -> "Features":
        rows = np.flatnonzero(self.present())
        return self._taken(Vocabulary.of(self.ids.ids(rows)), rows)

    def updated(self, newer: "Features") -> "Features":
        """With the ids of `newer`, which has the same schema, added or in place of the same ones here."""
        ids = self.ids.union(newer.ids)
        old, new = self.ids.rows(ids), newer.ids.rows(ids)
        kept, added = self._taken(ids, np.where(new == UNKNOWN, old, UNKNOWN)), newer._taken(ids, new)
        entries, numbers = kept.entries.union(added.entries), kept.numbers + added.numbers
        stays = newer.ids.rows(self.unlisted) == UNKNOWN
        unlisted = {**dict(itertools.compress(self.unlisted.items(), stays)), **newer.unlisted}
        return dataclasses.replace(kept, entries=entries, numbers=numbers, unlisted=unlisted)

    def categories(self, index: int) -> Categories:
        """The values of the schema's `index`-th column, without the pool, whose ids have nothing in common."""
        unlisted = [(owner, value) for owner, values in self.unlisted.items() for value in values]
        values = (value.partition(":") for value in [*self.schema.values, *(value for _, value in unlisted)])
        texts = [text * (column == str(index)) for column, _, text in values]
        names = Vocabulary.of(filter(None, texts))
        owners = np.append(self.entries.users(), self.ids.rows(owner for owner, _ in unlisted))
        rows = names.rows(texts)[
            np.append(self.entries.items, np.arange(len(self.schema.values), len(texts)))
        ]
        known = (owners != UNKNOWN) & (rows != UNKNOWN)
        return Categories(Pairs.of(owners[known], rows[known], len(self.ids)), names)

    def describe(self) -> str:
        report, noun = self.report, self.of.removesuffix("s")
        lines = [f"{report['source']}: features of {counted(report['ids'], noun)}"]
        if "matched" in report:
            lines.append(
                f"matched: {report['matched']:,} of the {counted(report['in_log'], noun)} with interactions; "
                f"{report['ids'] - report['matched']:,} more have none"
            )
        lines += [f"{name}: {use}" for name, use in report["columns"].items()]
        if report.get("merged"):
            lines.append(f"merged: {counted(report['merged'], 'row')} repeating an id")
        lines += [f"left out: {counted(rows, 'row')} ({why})" for why, rows in report["left_out"].items()]
        return "\n  ".join(lines)

    def fingerprint(self) -> str:
        """A hash of the content alone, whatever format or order of rows it came in."""
        return arrays.fingerprint(arrays.checksums(self.arrays()))

    def arrays(self) -> arrays.Arrays:
        schema, numbers = self.schema, self.numbers.ravel()
        return arrays.flatten(
            ids=self.ids, entries=self.entries, numbers=numbers, values=schema.values, idf=schema.idf
        )

    def _taken(self, ids: Vocabulary, rows: NDArray[np.integer]) -> "Features":
        blank = dataclasses.replace(self.entries, offsets=np.append(self.entries.offsets, len(self.entries)))
        numbers = np.zeros((len(rows), self.numbers.shape[1]), np.float32)
        numbers[rows != UNKNOWN] = self.numbers[rows[rows != UNKNOWN]]
        entries = blank.of_users(np.where(rows == UNKNOWN, len(self.ids), rows))
        return dataclasses.replace(self, ids=ids, entries=entries, numbers=numbers)
