"""JSON Lines, a JSON array of records, or one object around them. Numbers keep the text they came in."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.formats.text import BLOCK_BYTES, TextFile
from ncf_jax.readers.table import SAMPLE_ROWS, EmptyError, Format, Row, Table, cell_text
from ncf_jax.readers.tolerant.literals import has_digit
from ncf_jax.readers.tolerant.names import TITLE, id_columns, named_for, plain

# Python writes a frame's gaps as NaN.
_CONSTANTS = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_CONSTANTS.get, strict=False)
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1e]++|(?://|```)[^\n]*+)*+")
_ARRAY_OF_RECORDS = re.compile(r"\[\s*+[\[{\]]")

Records = Callable[[], Iterator[tuple[int, Any]]]


def table(text: TextFile, key: str | None) -> Table:
    first = list(islice(_values(text), 2))
    inner = (by_id(first[0][1], key) or _unwrap(first[0][1])) if len(first) == 1 else None
    if inner is None:
        found = of_records(text.name, "line", lambda: _values(text))
    else:
        found = of_records(text.name, "record", lambda: enumerate(inner, 1))
    return dataclasses.replace(found, format=Format.JSON, description=text.describe("JSON"))


def of_records(name: str, unit: str, records: Records) -> Table:
    """A table of dictionaries, whose keys are the header, or of sequences, which have none."""
    first = [record for _, record in islice(records(), 5 * SAMPLE_ROWS)]
    if not first or (isinstance(first[0], dict | list | tuple) and not first[0]):
        raise EmptyError(name)
    keys = [key for record in first if isinstance(record, dict) for key in _flatten(record)]
    header = list(dict.fromkeys(keys)) if isinstance(first[0], dict) else None
    if header and len(first) == 5 * SAMPLE_ROWS:
        header += _late_fields(header, records)
    width = len(first[0]) if isinstance(first[0], list | tuple) else 2
    limits.check_columns(name, len(header) if header else width)

    def rows(skipped: Counter[str]) -> Iterator[Row]:
        for number, record in records():
            if header and isinstance(record, dict):
                yield number, list(map(cell_text, map(_flatten(record).get, header)))
            elif not header and isinstance(record, list | tuple) and len(record) == width:
                yield number, list(map(cell_text, record))
            else:
                wanted = "an object with named fields" if header else f"a list of {width} fields"
                raise DataError(f"{name}, {unit} {number}: this record is not {wanted}. Mend or remove it.")

    sample = [cells for _, cells in islice(rows(Counter()), SAMPLE_ROWS)]
    names = header and [key.encode(errors="replace").decode() for key in header]
    return Table(name=name, header=names, sample=sample, rows=rows, unit=unit)


def by_id(document: Any, key: str | None) -> list[dict[Any, Any]] | None:
    """The records of a dictionary whose keys, or inner keys, are the ids of items or users, as `key` says."""
    if not key or not isinstance(document, Mapping) or not document:
        return None
    outer, members = list(map(str, document)), list(document.values())
    are_nested = all(isinstance(member, Mapping) for member in members)
    if are_nested and len(outer) == 1 and all(isinstance(inner, Mapping) for inner in members[0].values()):
        return by_id(members[0], key)
    if id_columns(key, outer[:SAMPLE_ROWS]) or not (are_nested or all(map(has_digit, outer))):
        return None
    if not are_nested:
        # Columns may be called `c1` and `c2`. The first is then long, and holds ids and not a vector.
        sizes = {
            len(cells) if isinstance(cells, Sized) and not isinstance(cells, str) else 0 for cells in members
        }
        are_columns = min(sizes) > len(outer) and sizes == {len({*map(str, members[0])})}
        are_columns = are_columns and "." not in str(next(iter(members[0])))
        return None if are_columns else [{"id": owner, "value": value} for owner, value in document.items()]
    inner = list(map(str, members[0]))
    if id_columns(key, inner):
        return list(map(dict, members))
    # Ids have digits more often than names do, and there are more of them.
    if max(outer, inner, key=lambda keys: (all(map(has_digit, keys)) and len(keys) > 0, len(keys))) is inner:
        owners = dict.fromkeys(owner for member in members for owner in member)
        document = {owner: {name: cells.get(owner) for name, cells in document.items()} for owner in owners}
    # pandas numbers the rows of a frame whose first column holds the ids.
    first = next((name for record in document.values() for name in record), "")
    is_unique = len({str(record.get(first)) for record in document.values()}) == len(document)
    is_index = is_unique and all(str(owner) == str(n) for n, owner in enumerate(document))
    name = "row_id" if is_index and not TITLE.fullmatch(plain(str(first))) else "id"
    return [{**record, name: owner} for owner, record in document.items()]


def _late_fields(header: list[str], records: Records) -> list[str]:
    """A time or a value that the first records lack, as when a log began without labels."""
    lacking = [role for role in ("time", "value") if not named_for(role, header)]
    keys: set[Any] = set()
    for _, record in records() if lacking else ():
        if isinstance(record, dict) and len(keys) < limits.COLUMNS:
            keys.update(record)
    return sorted(key for key in map(str, keys) if any(named_for(role, [key]) for role in lacking))


def _flatten(record: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested objects as `outer.inner`."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _unwrap(document: Any) -> list[Any] | None:
    """The records in a file's only object, in the shapes that web services and pandas write."""
    if not isinstance(document, dict) or not document:
        return None
    members = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))
        return [
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else None
            for row in document["data"]
        ]
    holders = [rows for rows in members if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    if len(holders) == 1:  # unless this is one user's record, with a list of their events
        is_record = named_for("user", [*document]) and not named_for("user", [*_flatten(holders[0][0])])
        return None if is_record else holders[0]
    if all(isinstance(cells, list) and len(cells) == len(members[0]) for cells in members):
        return [dict(zip(document, row, strict=True)) for row in zip(*members, strict=True)]
    if all(isinstance(cells, dict) and cells.keys() == members[0].keys() for cells in members):
        if all(key.isdigit() for key in document):
            return members
        return [{name: column[key] for name, column in document.items()} for key in members[0]]
    return None


def _values(text: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value at the top of the file or of its outer array, with its line, holding few at a time.

    ijson would refuse the NaN that Python writes for a gap, respell an id such as 1e3, and give no lines.
    """
    with text.path.open(encoding="utf-8") as file:
        buffer, position, line = "", 0, 1
        in_array, ended, limit = False, False, limits.JSON_OBJECT_BYTES
        wanted = BLOCK_BYTES
        while True:
            if not ended and len(buffer) - position < wanted:
                more = file.read(2 * wanted)
                buffer, position, ended = buffer[position:] + more, 0, not more
            end = between.end() if (between := _BETWEEN.match(buffer, position)) else position
            line, position = line + buffer.count("\n", position, end), end
            if position == len(buffer):
                if ended:
                    break
            elif buffer[position] == "]" if in_array else _ARRAY_OF_RECORDS.match(buffer, position):
                position, in_array, limit = position + 1, not in_array, limits.LINE_BYTES
            else:
                try:
                    value, end = _DECODER.raw_decode(buffer, position)
                except (json.JSONDecodeError, RecursionError) as error:
                    held = len(buffer) - position
                    if ended or not _may_go_on(error, buffer):
                        raise _invalid(text.name, line, error, position) from None
                    if held >= limit:
                        raise DataError(
                            f"{text.name}, line {line}: a JSON value is longer than the limit of {limit:,} bytes. "
                            "Export JSON Lines, with a record on each line."
                        ) from None
                    wanted = held + 1
                    continue
                yield line, value
                line += buffer.count("\n", position, end)
                position, wanted, limit = end, BLOCK_BYTES, limits.LINE_BYTES
    if in_array:
        raise DataError(f"{text.name}, line {line}: the JSON array is incomplete. Export it again.")


def _may_go_on(error: Exception, buffer: str) -> bool:
    """Whether the fault may only be that the rest of the value has not been read yet."""
    return isinstance(error, json.JSONDecodeError) and (
        error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
    )


def _invalid(name: str, line: int, error: Exception, start: int) -> DataError:
    if not isinstance(error, json.JSONDecodeError):
        return DataError(f"{name}, line {line}: the JSON is nested too deeply. Export flat records.")
    last = line + error.doc.count("\n", start, error.pos)
    place = f"line {line}" if last == line else f"lines {line} to {last}"
    return DataError(
        f"{name}, {place}: not valid JSON ({error.msg.removesuffix(' at')}). Mend or remove the record."
    )
