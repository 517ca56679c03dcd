"""What every format is turned into: rows of text, with or without names for the columns."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.interactions import counted
from ncf_jax.errors import DataError, warn
from ncf_jax.readers.workspace import Workspace

SAMPLE_ROWS = 200
SMALL_ROWS = 2000
# What is trimmed from the ends of a cell: blanks of any width, stray byte-order marks and NUL padding.
BLANKS = " \t\r\n\0\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"
# These mean "nothing" as a time or a value, in any letter case. As ids they are ids.
MISSING = ("", "-", "--", "?", "na", "n/a", "nan", "nat", "nil", "none", "null", "<na>", "\\n", "#n/a")

# The number of a line, row or record, and its cells.
Row = tuple[int, list[str]]
# The columns that hold each of "user", "item", "time", "value" and "event". Only a time can take two.
Columns = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class File:
    """The bytes at `path`, which may be an unpacked copy of what the user knows as `name`."""

    name: str
    path: Path
    # What its folders say of all its rows, as in `date=2024-01-01/`.
    partitions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ReadRequest:
    """What a table is opened with, and what kind of table is expected."""

    config: ReadConfig
    workspace: Workspace
    # "item" or "user" for a table with one row for each of them, and None for a log.
    key: str | None = None
    # Whether rows of the wrong width are cut or padded instead of refused.
    ragged: bool = False
    _warned: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        """A log in thousands of files gets one warning on a topic, and not one for each file."""
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)


class Format(Enum):
    DELIMITED = "delimited text"
    LISTS = "lists of items"
    JSON = "JSON"
    PARQUET = "Parquet"
    WORKBOOK = "a workbook"
    MEMORY = "data in memory"


class Scan(NamedTuple):
    """An SQL relation with the text columns `c0`, `c1` and so on."""

    sql: str
    # How many rows it must give. Fewer mean that stray quotes have merged some.
    rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class Table:
    """Rows of text, all of one width. `sample` holds the first of them."""

    name: str
    format: Format = Format.MEMORY
    header: list[str] | None = None
    sample: Sequence[list[str]] = ()
    # Gives every row, and counts the lines that it skips, by reason, in the counter that it is given.
    rows: Callable[[Counter[str]], Iterator[Row]]
    # A faster way to the chosen columns, where DuckDB can read the source by itself.
    scan: Callable[[Columns], Scan] | None = None
    separator: str | None = None
    # Whether Python reads the rows in less time than DuckDB takes to start a query.
    is_small: bool = False
    # How many of the last columns are fields of structs.
    nested: int = 0
    # Constant columns from the path. They are numbered after the table's own.
    partitions: Mapping[str, str] = field(default_factory=dict)
    # The rest is only shown to the user.
    description: str = ""
    unit: str = "row"
    notes: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.header or self.sample[0])

    @property
    def names(self) -> list[str]:
        return [*(self.header or [""] * self.width), *self.partitions]

    def cells(self, column: int) -> list[str]:
        """Those of the sample that are not empty."""
        if column >= self.width:
            return list(filter(None, [self.partitions[self.names[column]]]))
        return [row[column] for row in self.sample if row[column]]

    def error(self, number: int, problem: str) -> DataError:
        return DataError(f"{self.name}, {self.unit} {number}: {problem}.")

    def rows_with_partitions(self, skipped: Counter[str]) -> Iterator[Row]:
        rows, constants = self.rows(skipped), list(self.partitions.values())
        return ((number, cells + constants) for number, cells in rows) if constants else rows

    @property
    def trims_ids(self) -> bool:
        """People and spreadsheets leave blanks around an id that are no part of it."""
        return self.format in (Format.DELIMITED, Format.LISTS, Format.WORKBOOK)


class EmptyError(DataError):
    """A file without rows, which is no fault in one of many parts."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty: it has no rows of data. Check that the export finished.")


class NoId(str):
    """A cell that cannot serve as an id. That matters only if its column is chosen for ids."""

    reason: str
    value: Any  # what the text stands for

    @classmethod
    def because(cls, value: Any, reason: str) -> "NoId":
        cell = cls(value)
        cell.reason, cell.value = reason, value
        return cell


ROUNDED = "is a floating-point number too large to have kept all its digits. Export the ids as text"
NESTED = "is a list or another compound value. Give each user and item a row of their own"
DATED = "is a date. Choose another column, or export the ids as text"


def cell_text(value: Any, exact_below: float = 2.0**53) -> str:
    """A Python or NumPy value as text. Whole numbers lose their `.0`, since they stand for integers."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        if not math.isfinite(value) or value != int(value):
            return "" if math.isnan(value) else str(value)
        return str(int(value)) if abs(int(value)) < exact_below else NoId.because(int(value), ROUNDED)
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return str(int(value))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, date | np.datetime64):
        return NoId.because(value, DATED)
    if isinstance(value, np.ndarray):  # whose own text leaves out the middle of a long one
        value = value.ravel().tolist()
    elif isinstance(value, list | tuple | set):
        value = [cell.item() if isinstance(cell, np.generic) else cell for cell in value]
    if isinstance(value, list | dict):
        return NoId.because(value, NESTED)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def shown(text: str) -> str:
    """Quoted for a message, without control characters, and not too long."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listed(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def near_duplicates(texts: Sequence[str], noun: str) -> str | None:
    """A remark on texts that differ only in letter case, spaces, Unicode's variants, or a last `.` or `.0`."""
    firsts: dict[str, str] = {}
    similar = []
    for text in texts:
        folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
        if (first := firsts.setdefault(folded.removesuffix(".0").removesuffix("."), text)) != text:
            similar.append(f"{shown(first)} and {shown(text)}")
    if not similar:
        return None
    return f"{counted(len(similar), noun)} kept apart from a near-duplicate, such as {similar[0]}"
