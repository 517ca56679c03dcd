"""Events that hold a list of items, such as orders and sessions. Each item becomes a row."""

import ast
import dataclasses
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ncf_jax.config.data import COLUMNS, ReadConfig
from ncf_jax.readers.features import cells
from ncf_jax.readers.table import BLANKS, SAMPLE_ROWS, Columns, Row, Table, cell_text, shown
from ncf_jax.readers.tolerant.names import named_for, plain, positions

CORRECTION = "each item of a list is a row"
_HISTORY = re.compile(r"(item|product)(id)?s?(list|seq|sequence|history)|history|hist(ory)?(item|product)\w*")


def unnest(table: Table, config: ReadConfig) -> Table:
    """The table itself, unless its items are in lists. The fields of records in such lists become columns."""
    own = _item_columns(table.names, config) if table.header else [min(1, table.width - 1)]
    for column in own or range(table.width):
        name, sample = table.names[column], table.cells(column)
        lists = [found for cell in sample if (found := _elements(cell, name)) is not None]
        fields = [
            *{key: 0 for found in lists for record in found if isinstance(record, dict) for key in record}
        ]
        names = [_field_name(str(field), name, table, config) for field in fields]
        # An id may have brackets, but hardly quotes or commas within them.
        are_lists = any(len(found) > 1 for found in lists) or any(cell[1:2] in ("'", '"') for cell in sample)
        has_items = _item_columns(names, config) and table.header if fields else column in own
        if has_items and are_lists | bool(fields) and len(lists) > len(sample) / 2 and column < table.width:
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
        if _HISTORY.fullmatch(plain(name)) and any(
            re.search(r"[ ,;|]", cell) for cell in table.cells(column)
        ):
            return (
                f"{table.name}: {shown(name)} seems to hold each row's earlier items, and is not read. Give those "
                f"that have no row of their own a row, or else {confirm}."
            )
    return None


def _item_columns(names: list[str], config: ReadConfig) -> list[int]:
    given = positions(str(config.item_col), names) if config.item_col else []
    if given or (config.item_col and not config.is_inherited("item_col")):
        return given
    return named_for("item", names) or named_for("item", names, further=True)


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

    def expand(row: list[str]) -> Iterator[list[str]]:
        found = _elements(row[column] if hasattr(row[column], "value") else row[column].strip(BLANKS), name)
        for element in [row[column]] if found is None else found or [""]:
            record = element if isinstance(element, dict) else {}
            if fields and element and not record:
                raise ValueError(element)
            added = [cell_text(record.get(field)) for field in fields]
            yield [*row[:column], "" if fields else cell_text(element), *row[column + 1 :], *added]

    def rows(skipped: Counter[str]) -> Iterator[Row]:
        for number, row in table.rows(skipped):
            try:
                yield from ((number, expanded) for expanded in expand(row))
            except ValueError:
                raise table.error(number, f"{shown(row[column])} is not a list of records. Mend it") from None

    header = table.header and [
        *table.header[:column],
        "" if fields else name,
        *table.header[column + 1 :],
        *names,
    ]
    sample = [row for _, row in itertools.islice(rows(Counter()), SAMPLE_ROWS)]
    notes, corrections = (*table.notes, CORRECTION), {**table.corrections, None: CORRECTION}
    return dataclasses.replace(
        table,
        header=header,
        sample=sample,
        rows=rows,
        scan=None,
        nested=0,
        notes=notes,
        corrections=corrections,
    )
