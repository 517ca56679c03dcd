"""Gathers the chosen columns of every table into one view, `staged`, and traces a cell back to its line.

A time or a value that is a plain number (or an ISO time) is parsed here, in the same pass. Any other stays
text, since what it means may depend on the rest of its column.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.interactions import Report
from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.formats.table import BLANKS, GROUPED_DIGITS, MISSING, Columns, NoId, Scan, Table, shown
from ncf_jax.readers.workspace import QueryError, Workspace, literal, parquet, path_literal

# Also a spreadsheet's errors, and the date that MySQL has for none.
_MISSING = literal("(?i)" + "|".join([*map(re.escape, MISSING), "#[A-Z/0]+[!?]", "0000-00-00.*"]))


@dataclass
class Staging:
    workspace: Workspace
    config: ReadConfig
    report: Report
    tables: list[tuple[int, Table, Columns]] = field(default_factory=list)

    def add(self, part: int, table: Table, columns: Columns, report: Report) -> None:
        """Stages a table, and counts in `report` the rows that never got that far."""
        folder = self.workspace.folder / "staged"
        folder.mkdir(exist_ok=True)
        path = folder / f"{len(self.tables)}.parquet"
        self.tables.append((part, table, columns))

        def write(scan: Scan, wary: bool) -> int:
            return self.workspace.write(_parsed(scan, part, table, columns, self.config, wary), path)

        try:
            if table.scan:
                scan = table.scan(columns)
                if scan.rows in (None, write(scan, wary=True)):
                    return
        except QueryError as error:
            if not table.rows:
                raise DataError(
                    f"{table.name} is damaged or cannot be read ({error}). Export it again."
                ) from error

        skipped: Counter[str] = Counter()
        spool = self.workspace.new_path()
        write(_spooled(table, columns, spool, skipped), wary=False)
        self.workspace.discard(spool)
        report.rows += skipped.total()
        for reason, rows in skipped.items():
            report.leave_out(reason, rows)

    def finish(self) -> None:
        """Defines `staged`, and `usable` as those of its rows that have both ids."""
        self.workspace.query(f"CREATE VIEW staged AS FROM {parquet(self.workspace.folder / 'staged', '/*')}")
        self.workspace.query("CREATE VIEW usable AS FROM staged WHERE fault IS NULL")

    def error(self, role: str, cell: str | float, problem: str) -> DataError:
        """An error about a cell, at the first place where it stands."""
        text = cell if isinstance(cell, str) else f"{cell:.17g}"
        noun = f"{role} id" if role in ("user", "item") else role
        return DataError(f"{self._place(role, cell)}: the {noun} {shown(text)} {problem}")

    def _place(self, role: str, cell: str | float) -> str:
        def matches(text: str) -> bool:
            try:
                return (
                    text.strip(BLANKS) == cell.strip(BLANKS) if isinstance(cell, str) else float(text) == cell
                )
            except ValueError:
                return False

        holders = [(table, columns) for _, table, columns in self.tables if role in columns]
        for table, columns in holders:
            if table.rows:
                for number, cells in table.rows(Counter()):
                    if matches(" ".join([cells[column] for column in columns[role]])):
                        return f"{table.name}, {table.unit} {number}"
            elif table.scan:
                self.workspace.query("SET preserve_insertion_order = true")
                numbered = f"SELECT row_number() OVER () AS number, * FROM ({table.scan(columns).sql})"
                same = (
                    f"trim({role}) = trim($1)"
                    if isinstance(cell, str)
                    else f"try_cast({role} AS DOUBLE) = $1"
                )
                if number := self.workspace.one(f"SELECT min(number) FROM ({numbered}) WHERE {same}", cell):
                    return f"{table.name}, {table.unit} {number}"
        return holders[0][0].name


def _parsed(scan: Scan, part: int, table: Table, columns: Columns, config: ReadConfig, wary: bool) -> str:
    """The query that gives a scan's rows as they are staged."""
    user, item = (_trimmed(role, wary) if table.loose else f"nullif({role}, '')" for role in ("user", "item"))
    time, value = (f"trim({role})" if role in columns else "NULL::VARCHAR" for role in ("time", "value"))
    by_pattern = "%" in (config.time_format or "")
    # DuckDB reads ISO 8601 well, but would take `01-02-03` for it too, and has its own names for zones.
    is_iso = "time LIKE '____-__-__%' AND (right(time, 1) <= '9' OR right(time, 1) = 'Z')"
    ungrouped = (
        f"CASE WHEN time NOT LIKE '____-%' AND regexp_full_match(time, {literal(GROUPED_DIGITS)}) "
        "THEN regexp_replace(time, '[^0-9]', '', 'g')::DOUBLE END"
    )
    return f"""
        WITH cells AS (
            SELECT {user} AS user, {item} AS item, {time} AS time, {value} AS value FROM ({scan.sql})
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
                    THEN epoch_us(try_cast(time AS TIMESTAMPTZ)) END AS instant
            FROM numbers
        )
        SELECT user, item, {part}::UTINYINT AS part, instant,
            CASE WHEN isfinite(time_number) THEN time_number END AS time_number,
            CASE WHEN isfinite(time_number) OR instant IS NOT NULL THEN NULL
                ELSE {_unless_missing("time")} END AS time_text,
            CASE WHEN isfinite(value_number) THEN value_number END AS value_number,
            CASE WHEN isfinite(value_number) THEN NULL ELSE {_unless_missing("value")} END AS value_text,
            CASE WHEN user IS NULL AND item IS NULL AND trim(concat(time, value), {literal(BLANKS)}) = ''
                    THEN 'blank'
                WHEN user IS NULL THEN 'no user id'
                WHEN item IS NULL THEN 'no item id'
                WHEN {_is_header(table, columns, config)} THEN 'repeated header' END AS fault
        FROM instants
    """


def _is_header(table: Table, columns: Columns, config: ReadConfig) -> str:
    """SQL that finds a header where `cat` or `sort` has left it among the rows."""
    if not table.loose or table.columns or config.layout == "no-header":
        return "false"
    if table.header:
        user, item = (literal(table.header[columns[role][0]]) for role in ("user", "item"))
        return f"user = {user} AND item = {item}"
    is_user = "strlen(user) <= 7 AND lower(user) IN ('user', 'userid', 'user_id')"
    return f"CASE WHEN {is_user} THEN regexp_full_match(item, '(?i)(item|movie|product)_?(id)?') END"


def _unless_missing(cell: str) -> str:
    trimmed = _trimmed(cell, wary=False)
    return (
        f"CASE WHEN {cell} IS NULL OR regexp_full_match({trimmed}, {_MISSING}) THEN NULL ELSE {trimmed} END"
    )


def _trimmed(cell: str, wary: bool) -> str:
    """SQL for a cell without blanks at its ends. Trimming is slow, so the ends are looked at first."""
    trimmed = f"nullif(trim({cell}, {literal(BLANKS)}), '')"
    plain = f"ascii({cell}) BETWEEN 33 AND 126 AND ascii(right({cell}, 1)) BETWEEN 33 AND 126"
    # DuckDB keeps the quotes of a field that has several spaces before it.
    check = f"""WHEN {cell} LIKE ' %' AND {trimmed} LIKE '"%' THEN error('quotes')""" if wary else ""
    return f"CASE WHEN {plain} THEN {cell} {check} ELSE {trimmed} END"


def _spooled(table: Table, columns: Columns, path: Path, skipped: Counter[str]) -> Scan:
    """Writes the chosen cells of rows that Python has read as a CSV that leaves no room for doubt."""
    assert table.rows is not None

    def error(number: int, problem: str) -> DataError:
        return DataError(f"{table.name}, {table.unit} {number}: {problem}.")

    (user,), (item,), *others = columns.values()
    with path.open("w", encoding="utf-8", newline="") as file:
        write = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow
        for number, cells in table.rows(skipped):
            row = [cells[user], cells[item]]
            if isinstance(cell := row[0], NoId) or isinstance(cell := row[1], NoId):
                role = "user" if cell is row[0] else "item"
                raise error(number, f"the {role} id {shown(cell)} {cell.reason}")
            for found in others:
                row.append(cells[found[0]] if len(found) == 1 else f"{cells[found[0]]} {cells[found[1]]}")
            try:
                size = write(row)
            except UnicodeEncodeError:
                raise error(number, "the text holds half of a Unicode character. Mend it") from None
            # The exact check of ids comes later. This one keeps a row within DuckDB's own limit.
            if size > 8 * limits.ID_BYTES:
                problem = f"{shown(max(row, key=len))} is longer than the limit of {limits.ID_BYTES:,} bytes"
                raise error(number, f"{problem}. Check the columns and the quotes")
    types = ", ".join(f"{role}: 'VARCHAR'" for role in columns)
    return Scan(
        f"FROM read_csv({path_literal(path)}, auto_detect = false, hive_partitioning = false, "
        f"""header = false, delim = ',', quote = '"', escape = '"', new_line = '\\n', """
        f"columns = {{{types}}})"
    )
