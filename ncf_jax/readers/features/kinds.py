"""Which column of a feature table holds the ids, and what kind of feature each of the others is."""

import re
from collections import Counter
from collections.abc import Sequence

from ncf_jax.data.features import DISCRETE, NUMERIC, Column
from ncf_jax.errors import DataError, warn
from ncf_jax.readers.features import cells
from ncf_jax.readers.table import Table, shown
from ncf_jax.readers.tolerant.literals import decimal_mark, is_number, parse_number
from ncf_jax.readers.tolerant.names import called, id_columns

ID = "id"
# A column is judged by its first distinct cells, counted over the whole table.
SURVEYED = 1000
MOST_CODES = 32
_CODE_NAME = re.compile(
    r"(?i:(^|[\W_])(token|id|code|zip|zipcode|postcode|sku|ean|upc|gtin|isbn|barcode)\d*)$|[a-z]I[dD]$"
)


def name_and_kind(entry: str) -> tuple[str, str | None]:
    name, colon, kind = entry.rpartition(":")
    return (name, kind) if colon and kind in (ID, *DISCRETE, *NUMERIC) else (entry, None)


def id_position(table: Table, names: Sequence[str], key: str, known_as: str | None) -> int:
    """The column with the name that the ids have elsewhere, or the one with a usual name, or the first."""
    if known_as and not known_as.isdigit() and (found := called(known_as, names)):
        return found[0]
    usual = [column for column, name in enumerate(names) if id_columns(key, [name])]
    distinct = [each for each in usual if len({row[each] for row in table.sample}) == len(table.sample)]
    if len(distinct) > 1:
        raise DataError(
            f"{table.name}: the {key} ids could be in {' or '.join(shown(names[each]) for each in distinct)}. "
            "Say which with --feature-cols NAME:id."
        )
    return (distinct or id_columns(key, names) or [0])[0]


def column_of(table: Table, name: str, kind: str | None, seen: Counter[str], rows: int) -> Column | str:
    """How a column is used, or why it is not. `seen` counts its first distinct cells, none of them missing."""
    if not seen:
        return "it is empty"
    if kind is None and list(seen.values()) == [rows]:
        return "it is the same in every row"
    if name.endswith(":token_seq") and kind in (None, "tags"):  # RecBole's typed header
        return Column(name, "tags", " ")
    has_lists = sum("|" in cell or cells.is_list(cell) for cell in seen) > len(seen) / 100
    if kind == "tags" and not has_lists:
        return Column(name, kind, max("|,;", key="".join(seen).count))
    return Column(name, kind or _guess_kind(table, name, seen, has_lists))


def is_free_text(column: Column, seen: Counter[str]) -> bool:
    """Titles are free text even where some have a bar or brackets."""
    lists = sum(column.separator in cell or cells.is_list(cell) for cell in seen)
    is_text = column.kind == "category" or (column.kind == "tags" and lists < len(seen) / 2)
    return is_text and sum(count == 1 for count in seen.values()) > 0.9 * seen.total()


def _guess_kind(table: Table, name: str, seen: Counter[str], has_lists: bool) -> str:
    mark, _ = decimal_mark(seen, table.separator == ";")
    numbers = {cell: parse_number(cell, mark) for cell in seen}
    words = [cell for cell, number in numbers.items() if number is None]
    is_code = _CODE_NAME.search(name) or any(re.fullmatch(r"0\d+", cell) for cell in seen)
    if not words:
        are_few = 2 < len(seen) <= min(MOST_CODES, seen.total() / 10)
        are_whole = all(number is not None and number % 1 == 0 for number in numbers.values())
        return "category" if is_code or (are_few and are_whole) else "number"
    if not (undated := [cell for cell in seen if not cells.day(cell)]):
        return "date"
    if _are_vectors(list(seen)[:20]):
        return "vector"
    if has_lists:
        return "tags"
    for noun, odd in (("number", words), ("date", undated)):
        if len(odd) < len(seen) / 10 and not is_code:
            warn(
                f"{table.name}: {shown(name)} is not read as {noun}s, because of {shown(odd[0])}. If that stands "
                f"for no {noun}, leave such cells empty. Otherwise confirm with --feature-cols {name}:category."
            )
    return "category"


def _are_vectors(some: list[str]) -> bool:
    """Lists of whole numbers are tags. A damaged component should be reported, and not change the kind."""
    lists = list(map(cells.components, some))
    numbers = [each for parts in lists for each in parts if is_number(each)]
    has_fractions = any(not each.lstrip("-").isdigit() for each in numbers)
    return has_fractions and min(map(len, lists)) > 1 and len(numbers) > 0.8 * sum(map(len, lists))
