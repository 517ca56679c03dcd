"""What every form is turned into: rows of text, with or without names for the columns."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax.config.data import ReadConfig
from ncf_jax.config.settings import flag
from ncf_jax.errors import ConfigError, DataError

SAMPLE_ROWS = 200
# What is trimmed from the ends of a cell: blanks of any width, stray byte-order marks and NUL padding.
BLANKS = " \t\r\n\0\xa0\u2007\u2009\u200b\u202f\u3000\ufeff"
# These mean "nothing" as a time or a value, in any letter case. As ids they are ids.
MISSING = ("", "-", "--", "?", "na", "n/a", "nan", "nat", "nil", "none", "null", "<na>", "\\n", "#n/a")
# A Unix time that a spreadsheet has formatted as a large number.
GROUPED_DIGITS = "[0-9]{1,3}([,.' \xa0\u202f][0-9]{3}){3,}"

# The number of a line, row or record, and its cells.
Row = tuple[int, list[str]]
# The columns that hold each of "user", "item", "time" and "value". Only a time can take two.
Columns = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class File:
    """The bytes at `path`, which may be an unpacked copy of what the user knows as `name`."""

    name: str
    path: Path


@dataclass(frozen=True)
class Scan:
    """A query with a text column for each role, and the count that shows it has merged no rows."""

    sql: str
    rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class Table:
    """At least one of `scan` and `rows` is there. With both, `rows` is the slower and more patient one."""

    name: str
    form: str
    header: list[str] | None
    sample: list[list[str]]
    scan: Callable[[Columns], Scan] | None = None
    # Counts what it passes over, by reason, in the counter that it is given.
    rows: Callable[[Counter[str]], Iterator[Row]] | None = None
    # Set by a form that has its own fixed columns.
    columns: Columns | None = None
    unit: str = "row"
    # Whether people or spreadsheets made it, so that blanks around an id are no part of the id.
    loose: bool = False
    notes: tuple[str, ...] = ()


class EmptyError(DataError):
    """A file without rows, which is no fault in one of many parts."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty: it has no rows of data. Check that the export finished.")


class NoId(str):
    """A cell that cannot serve as an id. That matters only if its column is chosen for ids."""

    reason: str

    @classmethod
    def because(cls, text: str, reason: str) -> "NoId":
        cell = cls(text)
        cell.reason = reason
        return cell


ROUNDED = "is a floating-point number too large to have kept all its digits. Export the ids as text"
NESTED = "is a list or another compound value. Give each user and item a row of their own"
DATED = "is a date. Choose another column, or export the ids as text"


def cell_text(value: Any, exact_below: float = 2.0**53) -> str:
    """A Python or NumPy value as text. Whole floats lose their `.0`: they are integers with gaps."""
    if isinstance(value, str):
        return value
    if isinstance(value, float | np.floating):
        if not math.isfinite(value) or value != int(value):
            return "" if math.isnan(value) else str(value)
        return str(int(value)) if abs(int(value)) < exact_below else NoId.because(str(int(value)), ROUNDED)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, date | np.datetime64):
        return NoId.because(str(value), DATED)
    if isinstance(value, list | tuple | dict | set | np.ndarray):
        return NoId.because(str(value), NESTED)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def by_role(columns: Columns) -> str:
    """The select list of a scan, over text columns called `c0`, `c1` and so on."""
    selected = []
    for role, found in columns.items():
        cells = ", ".join(f"c{column}" for column in found)
        selected.append(f"{cells} AS {role}" if len(found) == 1 else f"concat_ws(' ', {cells}) AS {role}")
    return ", ".join(selected)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d++([.,]\d++)*+\.?|\.\d++)([eE][-+]?\d+)?", cell))


def is_date(cell: str) -> bool:
    numeric = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)"
    month = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
    named = rf"([a-z]+,? )?(\d\d?[a-z]{{0,2}}[-/ ]{month}|{month} +\d\d?[a-z]{{0,2}}),?[-/ ]\d\d(\d\d)?"
    return bool(re.match(rf"({numeric}|{named})($|[ T,:])", cell, re.IGNORECASE))


def is_unix_time(cell: str) -> bool:
    """Between 1980 and 2040, in seconds or any finer unit."""
    if re.fullmatch(GROUPED_DIGITS, cell):
        cell = re.sub(r"\D", "", cell)
    if not re.fullmatch(r"\d{9,19}(\.\d*)?|\d\.\d+[eE]\+?\d\d?", cell):
        return False
    return any(3.15e8 < float(cell) / 1000**power < 2.21e9 for power in range(4))


def shown(text: str) -> str:
    """Quoted for a message, without control characters, and not too long."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def refuse_flags(config: ReadConfig, what: str, *names: str) -> None:
    for name in names:
        if getattr(config, name) != getattr(ReadConfig(), name):
            raise ConfigError(f"{flag(name)} does not apply to {what}. Leave it out.")
