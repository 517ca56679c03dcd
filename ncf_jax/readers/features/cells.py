"""What a cell of a feature column holds: tags, a number, a date or a vector."""

import re
from collections.abc import Collection

from ncf_jax.data.features import Column
from ncf_jax.readers.features.words import words
from ncf_jax.readers.table import BLANKS, MISSING
from ncf_jax.readers.tolerant.dates import YEAR_FIRST, Day, parse_date
from ncf_jax.readers.tolerant.literals import is_date, parse_number

_MISSING = frozenset([*MISSING, "[]", "{}", "()", "#value!", "#div/0!", "#ref!"])
# A list as Python, NumPy, JSON, DuckDB and PostgreSQL write one.
_ELEMENT = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_AROUND_NUMBERS = str.maketrans(dict.fromkeys("[]{}(),;|'\"", " "))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_list(cell: str) -> bool:
    return cell[0] + cell[-1] in ("[]", "{}") or cell[:2] + cell[-1] in ("(')", '(")')


def tags(cell: str, separator: str) -> list[str]:
    if not is_list(cell):
        return cell.split(separator)
    if re.fullmatch(r"[\d\s]*", cell[1:-1]):
        return cell[1:-1].split()
    return [re.sub(r"\\(['\"\\])", r"\1", "".join(found)) for found in _ELEMENT.findall(cell[1:-1])]


def split(cell: str, column: Column) -> set[str]:
    """The values of a cell of categories or tags, as they are written, or the words of one of text."""
    if column.kind == "text":
        return words(cell)
    return set(tags(cell, column.separator)) if cell and column.kind == "tags" else {cell}


def list_separator(distinct: Collection[str], among: str) -> str | None:
    """The one between values that recur in any place. Those of `Portland, OR` keep theirs, and are no list."""
    for separator in among:
        lists = [[value.strip() for value in cell.split(separator)] for cell in distinct]
        mixed = {values[0] for values in lists} & {value for values in lists for value in values[1:] if value}
        if sum(value in mixed for values in lists for value in values) > sum(map(len, lists)) / 5:
            return separator
    return None


def is_dictionary(cell: str) -> bool:
    return bool(re.match(r"""\{\s*('[^']*'|"[^"]*"|\d+)\s*:|\{[^,="]+=""", cell))


def canonical(value: str) -> str:
    """A category or a tag without what writers add, such as the `.0` of a code, or the capitals of `TRUE`."""
    value = value.strip(BLANKS)
    if value.lower() in ("true", "false"):
        return value.lower()
    return "" if is_missing(value) else re.sub(r"^(-?\d+)\.0+$", r"\1", value)


def day(cell: str) -> Day:
    """The date without its clock."""
    return parse_date(re.split(r"[ T]\d\d?:", cell)[0]) if is_date(cell) else {}


def numbers(cell: str, column: Column, mark: str) -> list[float]:
    """Those of a vector, or a date as days since 1970, or one number. A cell of another kind has none."""
    if column.kind == "date":
        found, order = day(cell), column.date_order or YEAR_FIRST
        return [found[order] / 86400] if order in found else []
    if column.kind == "number":
        return [] if (number := parse_number(cell, mark)) is None else [number]
    try:
        return list(map(float, components(cell)))
    except ValueError:
        return []


def components(cell: str) -> list[str]:
    """The numbers of a vector, still as text."""
    return cell.lower().replace("true", "1").replace("false", "0").translate(_AROUND_NUMBERS).split()
