"""Orders and sessions. A list of items becomes a row for each, and the rows of a named basket get one time."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from ncf_jax.config.data import COLUMNS, ReadConfig
from ncf_jax.readers.features import cells
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.table import BLANKS, Columns, NoId, Row, Table, cell_text, shown
from ncf_jax.readers.tolerant.names import named_for, plain, positions
from ncf_jax.readers.workspace import parquet

_HISTORY = re.compile(r"(item|product)(id)?s?(list|seq|sequence|history)|history|hist(ory)?(item|product)\w*")


def unnest(table: Table, config: ReadConfig) -> Table:
    """The table itself, unless its items are in lists. The fields of records in such lists become columns."""
    own = _item_columns(table.names, config) if table.header else [min(1, table.width - 1)]
    for column in own or range(table.width):
        name, sample = table.names[column], table.cells(column)
        lists = [found for cell in sample if (found := _elements(cell, name)) is not None]
        fields = list({key: 0 for record in chain(*lists) if isinstance(record, dict) for key in record})
        names = [_field_name(str(field), name, table, config) for field in fields]
        # An id may have brackets, but hardly quotes within them, and most ids of a log have no commas there.
        are_lists = len(lists) > len(sample) / 2 and any(len(found) > 1 for found in lists)
        are_lists = are_lists or any(cell.startswith(("['", '["')) and cell[-1] == "]" for cell in sample)
        has_items = table.header and _item_columns(names, config) if fields else are_lists and column in own
        if has_items and column < table.width:
            return _with_a_row_for_each(table, column, fields, names)
    return table


def warning(table: Table, chosen: Columns, config: ReadConfig) -> str | None:
    """Of lists of items that are not read as such."""
    if config.item_col is not None or not table.header:
        return None
    item, confirm = chosen["item"][0], "confirm the column of items with --item-col"
    distinct = set(table.cells(item))
    if separator := cells.list_separator(distinct, "|,;"):
        example = max(sorted(distinct), key=lambda cell: cell.count(separator))
        return (
            f"{table.name}: each cell of {shown(table.names[item])} is read as one item, even {shown(example)}. "
            f'If these are lists, write them as ["a", "b"], or give each item a row. Otherwise {confirm}.'
        )
    for column, name in enumerate(table.header):
        if _HISTORY.fullmatch(plain(name)) and re.search(r"[ ,;|]", "".join(table.cells(column))):
            return (
                f"{table.name}: {shown(name)} seems to hold each row's earlier items, and is not read. Give those "
                f"that have no row of their own a row, or else {confirm}."
            )
    return None


def with_a_time_for_each(staged: Staged, rows: str, is_return: str, has_times: bool) -> str:
    """The relation `rows`, where a basket has its first time and no two baskets of a user have the same.

    Those that would are a microsecond apart, in the order of their ids. A return keeps a time of its own.
    """
    first = f"coalesce(min(time) FILTER (basket NOTNULL) OVER (PARTITION BY user, basket, {is_return}), time)"
    if not has_times:
        staged.report.notes.append(
            "without times, baskets are in the order of their ids, or at random unless numbers"
        )
        # Below 1e14, which `are_dates` would take for a date.
        first = "(coalesce(try_cast(basket AS UBIGINT), md5_number_lower(basket)) % 10000000000000)::BIGINT"
    earlier = f"dense_rank() OVER (PARTITION BY user, start ORDER BY {is_return}, strlen(basket), basket) - 1"
    staged.workspace.write(
        f"SELECT * EXCLUDE (start) REPLACE (start + {earlier} AS time) FROM (SELECT *, {first} AS start FROM {rows})",
        path := staged.workspace.new_path(),
    )
    return parquet(path)


def _item_columns(names: list[str], config: ReadConfig) -> list[int]:
    given = positions(str(config.item_col), names) if config.item_col else []
    if given or (config.item_col and not config.is_inherited("item_col")):
        return given
    return named_for("item", names)


def _field_name(field: str, outer: str, table: Table, config: ReadConfig) -> str:
    """Its own, unless that says too little, or a flag has it as `outer.field`."""
    if field == "id":
        return f"{outer.removesuffix('s')}.id"
    is_flagged = f"{outer}.{field}" in (getattr(config, name) for name in COLUMNS)
    return f"{outer}.{field}" if is_flagged or field in table.names else field


def _elements(cell: str, name: str) -> list[Any] | None:
    """Those of a cell that is a list."""
    if isinstance(value := getattr(cell, "value", None), list):
        return value
    if re.search(r"id\w*:token_seq$", name):  # RecBole's typed header
        return cell.split()
    if re.match(r"\[\s*\{", cell):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(cell))
    is_list = cell and cells.is_list(cell) and not cells.is_dictionary(cell)
    return [value.strip(BLANKS) for value in cells.tags(cell, "")] if is_list else None


def _with_a_row_for_each(table: Table, column: int, fields: list[Any], names: list[str]) -> Table:
    name = table.names[column]

    def expand(row: list[str]) -> list[list[str]]:
        """A damaged list gives no row, and an empty one a row without an item."""
        cell = row[column] if isinstance(row[column], NoId) else row[column].strip(BLANKS)
        found = _elements(cell, name)
        if found is None:
            found = [] if cells.is_missing(cell) else [cell]
        if fields and all(isinstance(record, dict) for record in found):
            added = [["", *(cell_text(record.get(field)) for field in fields)] for record in found or [{}]]
        else:
            is_damaged = fields or (found == [cell] and cell.startswith("["))
            added = [] if is_damaged else [[cell_text(item)] for item in found or [""]]
        return [[*row[:column], item, *row[column + 1 :], *more] for item, *more in added]

    def rows(skipped: Counter[str]) -> Iterator[Row]:
        for number, row in table.rows(skipped):
            if not (expanded := expand(row)):
                raise table.error(number, f"{shown(row[column])} is not a list like the others. Mend it")
            yield from ((number, with_item) for with_item in expanded)

    header = table.header and ["" if fields and n == column else old for n, old in enumerate(table.header)]
    sample = list(chain(*map(expand, table.sample)))
    flat = replace(table, header=header and header + names, sample=sample, rows=rows, scan=None, nested=0)
    return replace(flat, notes=(*table.notes, "each item of a list is a row"))
