"""Copies the chosen columns of every table to disk, and traces a cell back to its line.

A time or a value that is a plain number (or an ISO time) is parsed here, in the same pass. Any other stays
text, since what it means may depend on the rest of its column.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.interactions import Report
from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.table import BLANKS, MISSING, Columns, Format, NoId, Table, shown
from ncf_jax.readers.tolerant.literals import GROUPED_DIGITS
from ncf_jax.readers.workspace import QueryError, Workspace, csv_relation, literal, parquet

# Also a spreadsheet's errors, and the date that MySQL has for none.
_MISSING = literal("(?i)" + "|".join([*map(re.escape, MISSING), "#[A-Z/0]+[!?]", "0000-00-00.*"]))
# What databases and spreadsheets write where they have no id. Unlike `NA` or `null`, none could be a name.
NO_ID = ("NULL", "\\N", "<NA>", "(null)", "(not set)", "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?")
# What stands between a date and a clock, or between a year, a month and a day.
_JOINTS = {1: "", 2: " ", 3: "-"}


class Input(NamedTuple):
    """A table with its chosen columns, and its part in a ready split. All of a plain log is train."""

    part: int
    table: Table
    columns: Columns


@dataclass(frozen=True)
class Staged:
    """The rows of all inputs, on disk."""

    workspace: Workspace
    config: ReadConfig
    report: Report
    inputs: list[Input]
    # An SQL relation with the columns that `_staging_query` selects.
    rows: str

    @property
    def usable(self) -> str:
        """The relation of the rows that have both ids."""
        return f"(FROM {self.rows} WHERE fault IS NULL)"

    def error(self, role: str, cell: str | float, problem: str) -> DataError:
        """An error about a cell, at the first place where it stands."""
        text = cell if isinstance(cell, str) else f"{cell:.17g}"
        noun = f"{role} id" if role in ("user", "item") else role
        return DataError(f"{self._place(role, cell)}: the {noun} {shown(text)} {problem}")

    def _place(self, role: str, cell: str | float) -> str:
        holders = [each for each in self.inputs if role in each.columns]
        for each in holders:
            for number, cells in each.table.rows_with_partitions(Counter()):
                text = _joined(cells, each.columns[role]).strip(BLANKS)
                with suppress(ValueError):
                    if text == cell.strip(BLANKS) if isinstance(cell, str) else float(text) == cell:
                        return f"{each.table.name}, {each.table.unit} {number}"
        return holders[0].table.name


def stage(inputs: Iterable[Input], config: ReadConfig, workspace: Workspace, report: Report) -> Staged:
    """Copies the chosen columns to disk, and counts in `report` the lines that hold no data."""
    folder = workspace.new_path()
    folder.mkdir()
    targets = (folder / f"{number}.parquet" for number in itertools.count())
    done: list[Input] = []
    # The tables that Python reads share one CSV, and so one query, with all that are parsed alike.
    spools: dict[str, tuple[Input, Path]] = {}
    for each in inputs:
        done.append(each)
        if _scan(each, config, workspace, next(targets), len(done)):
            continue
        alike = _staging_query("", each, config)
        _, spool = spools.setdefault(alike, (each, workspace.new_path()))
        skipped = _spool(each.table, each.columns, spool, len(done))
        if each.part != CANDIDATES:
            report.rows += skipped.total()
            for reason, rows in skipped.items():
                report.leave_out(reason, rows)
    for each, spool in spools.values():
        source = csv_relation(spool, [*each.columns, "file"], ",", '"', "header = false, new_line = '\\n'")
        workspace.write(_staging_query(source, each, config), next(targets))
        spool.unlink()
    return Staged(workspace, config, report, done, parquet(folder, "/*"))


def _scan(each: Input, config: ReadConfig, workspace: Workspace, path: Path, file: int) -> bool:
    """Lets DuckDB read a table by itself. Where that fails, Python reads the rows or finds the faulty line."""
    if not each.table.scan:
        return False
    constants = dict(enumerate(map(literal, each.table.partitions.values()), each.table.width))
    selected = [f"{file} AS file"]
    for role, found in each.columns.items():
        cells = ", ".join(constants.get(column, f"c{column}") for column in found)
        selected.append(
            f"{cells} AS {role}"
            if len(found) == 1
            else f"concat_ws('{_JOINTS[len(found)]}', {cells}) AS {role}"
        )
    with suppress(QueryError):
        scan = each.table.scan(each.columns)
        if each.table.is_small and file > 1:
            return False
        sql = _staging_query(
            f"(SELECT {', '.join(selected)} FROM {scan.sql})", each, config, check_quotes=True
        )
        if scan.rows in (None, workspace.write(sql, path)):
            return True
    path.unlink(missing_ok=True)
    return False


def _staging_query(source: str, each: Input, config: ReadConfig, check_quotes: bool = False) -> str:
    """The query that stages the rows of `source`, a relation with a text column for each role."""
    table, columns = each.table, each.columns
    user, item = (
        _trim(role, check_quotes) if table.trims_ids else f"nullif({role}, '')" for role in ("user", "item")
    )
    time, value = (f"trim({role})" if role in columns else "NULL::VARCHAR" for role in ("time", "value"))
    event, status = (
        f"lower(coalesce({_trim(role)}, ''))" if role in columns else "NULL::VARCHAR"
        for role in ("event", "status")
    )
    basket = _trim("basket") if "basket" in columns else "NULL::VARCHAR"
    if config.is_inherited("events"):  # a further row without a type is kept
        event = f"nullif({event}, '')"
    by_pattern = "%" in (config.time_format or "")
    # DuckDB reads ISO 8601 well, but would take `01-02-03` for it too, and has its own names for zones.
    is_iso = "time LIKE '____-__-__%' AND (right(time, 1) <= '9' OR right(time, 1) = 'Z')"
    whole_hour = r"regexp_replace(time, '^(.{10}[ T]\d\d)(Z|[-+].*)?$', '\1:00:00\2')"
    ungrouped = (
        f"CASE WHEN time NOT LIKE '____-%' AND regexp_full_match(time, {literal(GROUPED_DIGITS)}) "
        "THEN regexp_replace(time, '[^0-9]', '', 'g')::DOUBLE END"
    )
    no_id = ", ".join(map(literal, NO_ID))
    return f"""
        WITH cells AS (
            SELECT {user} AS user, {item} AS item, {time} AS time, {value} AS value, {event} AS event,
                {status} AS status, {basket} AS basket, file::INTEGER AS file
            FROM {source}
        ), numbers AS (
            SELECT *,
                CASE WHEN {not by_pattern} THEN coalesce(try_cast(time AS DOUBLE), {ungrouped}) END
                    AS time_number,
                -- 1.234 may be a thousand and more.
                CASE WHEN value NOT LIKE '%.___' THEN try_cast(value AS DOUBLE) END AS value_number
            FROM cells
        ), instants AS (
            SELECT *,
                CASE WHEN {not by_pattern} AND time_number IS NULL AND {is_iso}
                    THEN epoch_us(coalesce(try_cast(time AS TIMESTAMPTZ), try_cast({whole_hour} AS TIMESTAMPTZ)))
                END AS instant
            FROM numbers
        )
        SELECT user, item, event, status, file, place() AS place, {each.part}::UTINYINT AS part, instant,
            CASE WHEN basket NOT IN ({no_id}) THEN basket END AS basket,
            CASE WHEN isfinite(time_number) THEN time_number END AS time_number,
            CASE WHEN isfinite(time_number) OR instant IS NOT NULL THEN NULL
                ELSE {_unless_missing("time")} END AS time_text,
            CASE WHEN isfinite(value_number) THEN value_number END AS value_number,
            CASE WHEN isfinite(value_number) THEN NULL ELSE {_unless_missing("value")} END AS value_text,
            CASE WHEN user IS NULL AND item IS NULL AND trim(concat(time, value), {literal(BLANKS)}) = ''
                    THEN 'blank'
                WHEN user IS NULL OR user IN ({no_id}) THEN 'no user id'
                WHEN item IS NULL OR item IN ({no_id}) THEN 'no item id'
                WHEN {_is_header(table, columns, config)} THEN 'repeated header' END AS fault
        FROM instants
    """


def _is_header(table: Table, columns: Columns, config: ReadConfig) -> str:
    """SQL that finds a header where `cat` or `sort` has left it among the rows."""
    if table.format not in (Format.DELIMITED, Format.WORKBOOK) or config.layout == "no-header":
        return "false"
    if table.header:
        user, item = (literal(table.header[columns[role][0]]) for role in ("user", "item"))
        return f"user = {user} AND item = {item}"
    is_user = "strlen(user) <= 7 AND lower(user) IN ('user', 'userid', 'user_id')"
    return f"CASE WHEN {is_user} THEN regexp_full_match(item, '(?i)(item|movie|product)_?(id)?') END"


def _unless_missing(cell: str) -> str:
    text = _trim(cell)
    return f"CASE WHEN {cell} IS NULL OR regexp_full_match({text}, {_MISSING}) THEN NULL ELSE {text} END"


def _trim(cell: str, check_quotes: bool = False) -> str:
    """SQL for a cell without blanks at its ends. Trimming is slow, so the ends are looked at first."""
    trimmed = f"nullif(trim({cell}, {literal(BLANKS)}), '')"
    plain = f"ascii({cell}) BETWEEN 33 AND 126 AND ascii(right({cell}, 1)) BETWEEN 33 AND 126"
    # DuckDB keeps the quotes of a field that has several spaces before it.
    check = f"""WHEN {cell} LIKE ' %' AND {trimmed} LIKE '"%' THEN error('quotes')""" if check_quotes else ""
    return f"CASE WHEN {plain} THEN {cell} {check} ELSE {trimmed} END"


def _joined(cells: list[str], columns: tuple[int, ...]) -> str:
    return _JOINTS[len(columns)].join([cells[column] for column in columns])


def _spool(table: Table, columns: Columns, path: Path, file: int) -> Counter[str]:
    """Writes the chosen cells of rows that Python has read as an unambiguous CSV. Returns what was skipped."""
    skipped: Counter[str] = Counter()
    (user,), (item,), *others = columns.values()
    with path.open("a", encoding="utf-8", newline="") as spool:
        write = csv.writer(spool, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow
        for number, cells in table.rows_with_partitions(skipped):
            row = [cells[user], cells[item]]
            if isinstance(cell := row[0], NoId) or isinstance(cell := row[1], NoId):
                role = "user" if cell is row[0] else "item"
                raise table.error(number, f"the {role} id {shown(cell)} {cell.reason}")
            for found in others:
                row.append(cells[found[0]] if len(found) == 1 else _joined(cells, found))
            try:
                size = write([*row, file])
            except UnicodeEncodeError:
                raise table.error(number, "the text holds half of a Unicode character. Mend it") from None
            # The exact check of ids comes later. This one keeps a row within DuckDB's own limit.
            if size > 8 * limits.ID_BYTES:
                problem = f"{shown(max(row, key=len))} is longer than the limit of {limits.ID_BYTES:,} bytes"
                raise table.error(number, f"{problem}. Check the columns and the quotes")
    return skipped
