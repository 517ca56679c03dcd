"""What a cell of a feature column holds: tags, a number, a date or a vector."""

import re
from collections.abc import Iterable

from ncf_jax.readers.table import BLANKS, MISSING
from ncf_jax.readers.tolerant.literals import DAY_FIRST, MONTH_FIRST, YEAR_FIRST, is_date, parse_date

_ORDERS = (DAY_FIRST, MONTH_FIRST, YEAR_FIRST)
_MISSING = frozenset([*MISSING, "[]", "{}", "()", "#value!", "#div/0!", "#ref!"])
# A list as Python, NumPy, JSON, DuckDB and PostgreSQL write one.
_ELEMENT = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_AROUND_NUMBERS = str.maketrans(dict.fromkeys("[]{}(),;|'\"", " "))
_SYMBOLS = str.maketrans({"\u2212": "-"} | dict.fromkeys("$€£¥%' \u2019\xa0\u202f"))
_NUMBERS = {
    point: re.compile(
        rf"[-+]?(?=[{point}]?\d)(\d*|[1-9]\d?\d?([{group}]\d\d\d)+)([{point}]\d*)?([eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}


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


def canonical(value: str) -> str:
    """A category or a tag without what writers add, such as the `.0` of a code, or the capitals of `TRUE`."""
    value = value.strip(BLANKS)
    if value.lower() in ("true", "false"):
        return value.lower()
    return "" if is_missing(value) else re.sub(r"^(-?\d+)\.0+$", r"\1", value)


def number(cell: str, point: str) -> float | None:
    """`point` is the decimal mark, and the other mark may stand between thousands."""
    bare = cell.translate(_SYMBOLS)
    if not _NUMBERS[point].fullmatch(bare):
        return None
    return float(bare.replace("," if point == "." else ".", "").replace(",", "."))


def decimal_mark(cells: Iterable[str], semicolons: bool) -> str | None:
    """The mark under which more cells are numbers. None means that a cell such as `1,234` leaves it open."""
    readings = [(cell, number(cell, "."), number(cell, ",")) for cell in cells]
    lead = sum((point is not None) - (comma is not None) for _, point, comma in readings)
    if lead:
        return "." if lead > 0 else ","
    # Where commas are decimal marks, semicolons separate the fields.
    is_open = any(point != comma and (semicolons or "," in cell) for cell, point, comma in readings)
    return None if is_open else "."


def days(cell: str) -> dict[str, float]:
    """Days since 1970, by each order under which the cell is a date. One such as `2024-12-31` suits any order."""
    found = parse_date(re.split(r"[ T]\d\d?:", cell)[0], "") if is_date(cell) else None
    if found and found.is_clear:
        return dict.fromkeys(_ORDERS, min(found.midnights.values()) / 86400)
    return {order: seconds / 86400 for order, seconds in found.midnights.items()} if found else {}


def date_order(cells: Iterable[str], earlier: str) -> str | None:
    """The order under which most cells are dates. Where they leave it open, it is the `earlier` one, or None."""
    readings = list(map(days, cells))
    counts = {order: sum(order in each for each in readings) for order in _ORDERS}
    best = [order for order in _ORDERS if counts[order] == max(counts.values())]
    if earlier in best:
        return earlier
    if any(len({each.get(order) for order in best}) > 1 for each in readings):
        return None
    return best[0] if len(best) == 1 else ""


def components(cell: str) -> list[str]:
    """The numbers of a vector, still as text."""
    return cell.translate(_AROUND_NUMBERS).split()
