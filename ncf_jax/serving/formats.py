"""Streams tables into an open file as Parquet, CSV, JSON or JSON Lines. Each writer gives the number of rows.

There must be a table, if only an empty one, and nothing is written before the first is made.
"""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ncf_jax.errors import warn
from ncf_jax.frame import Frame

# A formula needs a bracket to call a function, and a bar or an exclamation mark to reach a program or a sheet.
FORMULA = r"(?s)^(=|[+\-@].*[(|!])"
# A spreadsheet also takes `-Mhf_b` for a formula. That does no harm, but it shows an error in place of the id.
LIKE_FORMULA = r"(?s)^([\s\pZ]*([=@]|[+-].*[^\d.])|[\t\r])"
_GROUP_ROWS = 1 << 20
_PARQUET_TYPES = {"rank": pa.int32(), "score": pa.float32()}


def encoded(text: object) -> bytes | None:
    """As Arrow takes text. What came from a command line can hold bytes that are no UTF-8."""
    return None if text is None else str(text).encode(errors="backslashreplace")


def write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> int:
    rows, first = 0, next(tables)
    schema = pa.schema({name: _PARQUET_TYPES.get(name, pa.string()) for name in first.column_names})
    repeating = [name for name in schema.names if name != "score"]
    with pq.ParquetWriter(file, schema, use_dictionary=repeating, store_schema=False) as writer:
        group = first.cast(schema)
        for table in tables:
            if len(group) + len(table) > _GROUP_ROWS:  # each write starts a row group
                writer.write_table(group)
                rows, group = rows + len(group), schema.empty_table()
            group = pa.concat_tables([group, table.cast(schema)])
        writer.write_table(group)
    return rows + len(group)


def write_csv(tables: Iterable[pa.Table], file: IO[str], escaped: str | None = FORMULA) -> int:
    """A text that matches `escaped` gets a `'` before it, so that a spreadsheet shows it and does not compute it."""
    rows, example = 0, None

    def escape(column: pa.Array) -> pa.Array:
        nonlocal example
        if pa.types.is_dictionary(column.type):
            return escape(column.dictionary).take(column.indices)
        if escaped is None or pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            return column
        text = column.cast(pa.string())
        if not pc.any(matches := pc.match_substring_regex(text, escaped)).as_py():
            return text
        example = example or text.filter(matches)[0].as_py()
        return pc.if_else(matches, pc.binary_join_element_wise("'", text, ""), text)

    for number, table in enumerate(tables):
        cells = pa.table([escape(column.combine_chunks()) for column in table.columns], table.column_names)
        options = pyarrow.csv.WriteOptions(include_header=not number)
        pyarrow.csv.write_csv(cells, lines := io.BytesIO(), options)
        file.write(lines.getvalue().decode())
        rows += len(table)
    if example and escaped == FORMULA:
        warn(
            f"Cells such as {example!r} were written with a ' before them, since a spreadsheet would compute them. "
            "To write all cells exactly, add --no-escape-formulas."
        )
    return rows


def write_json(frames: Iterator[Frame], file: IO[str], key: str) -> int:
    """One JSON object with the rows under `key`."""
    rows, first = 0, next(frames)
    file.write(f'{{"{key}": [')
    for frame in filter(len, chain([first], frames)):
        file.write(", " * bool(rows) + json.dumps(list(frame))[1:-1])
        rows += len(frame)
    file.write("]}\n")
    return rows


def write_json_lines(frames: Iterable[Frame], file: IO[str]) -> int:
    rows = 0
    for frame in frames:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in frame)
        rows += len(frame)
    return rows


def columns_of(path: Path) -> list[str]:
    """Those of a file in the format that its name says, or none."""
    with suppress(ValueError, TypeError, csv.Error), path.open("rb") as file:
        if path.suffix.lower() == ".parquet":
            return list(pq.read_schema(file).names)
        line = file.readline(1 << 16).decode("utf-8-sig").strip()
        return next(csv.reader([line])) if path.suffix.lower() == ".csv" else list(json.loads(line))
    return []
