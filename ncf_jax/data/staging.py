"""Gathers the chosen columns of every table into one view, `staged`, and traces a cell back to its line.

A time or a value that is a plain number (or an ISO time) is parsed here, in the same pass. Any other stays
text, since what it means may depend on the rest of its column.
"""

import csv
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ncf_jax.config.data import ReadConfig
from ncf_jax.data import limits
from ncf_jax.data.forms.table import BLANKS, MISSING, Columns, NoId, Scan, Table, shown
from ncf_jax.data.interactions import Report
from ncf_jax.data.workspace import QueryError, Workspace, literal, parquet, path_literal
from ncf_jax.errors import DataError

_NOTHING = f"({', '.join(map(literal, MISSING))})"
_SPREADSHEET_ERROR = literal(r"#[A-Z/0]+[!?]")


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
        try:
            if table.scan:
                scan = table.scan(columns)
                written = self.workspace.write(self._parsed(scan, part, table, columns, wary=True), path)
                if scan.rows in (None, written):
                    return
        except QueryError as error:
            if not table.rows:
                raise DataError(
                    f"{table.name} is damaged or cannot be read ({error}). Export it again."
                ) from error

        skipped: Counter[str] = Counter()
        spool = self.workspace.new_path()
        scan = _spooled(table, columns, spool, skipped)
        self.workspace.write(self._parsed(scan, part, table, columns, wary=False), path)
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

    def _parsed(self, scan: Scan, part: int, table: Table, columns: Columns, *, wary: bool) -> str:
        cells = {role: _trimmed(role) if role in columns else "NULL::VARCHAR" for role in ("time", "value")}
        for role in ("user", "item"):
            cells[role] = _trimmed(role, wary=wary) if table.loose else f"nullif({role}, '')"
        is_header = "false"
        if table.loose and table.header:
            names = {role: literal(table.header[columns[role][0]]) for role in ("user", "item")}
            is_header = f"user = {names['user']} AND item = {names['item']}"
        by_pattern = "%" in (self.config.time_format or "")
        return f"""
            WITH cells AS NOT MATERIALIZED (
                SELECT {", ".join(f"{sql} AS {role}" for role, sql in cells.items())} FROM ({scan.sql})
            ), parsed AS NOT MATERIALIZED (
                SELECT *,
                    CASE WHEN {not by_pattern} AND time LIKE '____-__-__%' AND right(time, 1) <= 'Z'
                        AND (right(time, 1) <= '9' OR right(time, 1) = 'Z')
                        THEN epoch_us(try_cast(time AS TIMESTAMPTZ)) END AS instant,
                    CASE WHEN {not by_pattern} THEN try_cast(time AS DOUBLE) END AS time_number,
                    CASE WHEN value NOT LIKE '%.___' THEN try_cast(value AS DOUBLE) END AS value_number
                FROM cells
            )
            SELECT user, item, {part}::UTINYINT AS part, instant,
                CASE WHEN isfinite(time_number) THEN time_number END AS time_number,
                CASE WHEN isfinite(time_number) OR instant IS NOT NULL OR time IS NULL THEN NULL
                    WHEN lower(time) NOT IN {_NOTHING} AND time NOT LIKE '0000-00-00%' THEN time END AS time_text,
                CASE WHEN isfinite(value_number) THEN value_number END AS value_number,
                CASE WHEN isfinite(value_number) OR value IS NULL OR lower(value) IN {_NOTHING} THEN NULL
                    WHEN NOT regexp_full_match(value, {_SPREADSHEET_ERROR}) THEN value END AS value_text,
                CASE WHEN user IS NULL THEN
                        CASE WHEN coalesce(item, time, value) IS NULL THEN 'blank' ELSE 'no user id' END
                    WHEN item IS NULL THEN 'no item id'
                    WHEN {is_header} THEN 'repeated header' END AS fault
            FROM parsed
        """


def _trimmed(cell: str, *, wary: bool = False) -> str:
    """SQL for a cell without blanks at its ends. Trimming is slow, so the ends are looked at first."""
    trimmed = f"nullif(trim({cell}, {literal(BLANKS)}), '')"
    plain = f"ascii({cell}) BETWEEN 33 AND 126 AND ascii(right({cell}, 1)) BETWEEN 33 AND 126"
    # DuckDB keeps the quotes of a field that has several spaces before it.
    check = f"""WHEN {cell} LIKE ' %' AND {trimmed} LIKE '"%' THEN error('quotes')""" if wary else ""
    return f"CASE WHEN {plain} THEN {cell} {check} ELSE {trimmed} END"


def _spooled(table: Table, columns: Columns, path: Path, skipped: Counter[str]) -> Scan:
    """Writes the chosen cells of rows that Python has read as a CSV that leaves no room for doubt."""
    assert table.rows is not None
    (user,), (item,), *others = columns.values()
    with path.open("w", encoding="utf-8", newline="") as file:
        write = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow
        for number, cells in table.rows(skipped):
            row = [cells[user], cells[item]]
            if isinstance(row[0], NoId) or isinstance(row[1], NoId):
                role, cell = next(
                    each for each in zip(columns, row, strict=False) if isinstance(each[1], NoId)
                )
                assert isinstance(cell, NoId)
                raise DataError(
                    f"{table.name}, {table.unit} {number}: the {role} id {shown(cell)} {cell.reason}."
                )
            for found in others:
                row.append(cells[found[0]] if len(found) == 1 else f"{cells[found[0]]} {cells[found[1]]}")
            try:
                size = write(row)
            except UnicodeEncodeError:
                raise DataError(
                    f"{table.name}, {table.unit} {number}: the text holds half of a Unicode character. Mend it."
                ) from None
            if size > 8 * limits.ID_BYTES:
                raise DataError(
                    f"{table.name}, {table.unit} {number}: {shown(max(row, key=len))} is longer than the limit "
                    f"of {limits.ID_BYTES:,} bytes for an id, time or value. Check the columns and the quotes."
                )
    types = ", ".join(f"{role}: 'VARCHAR'" for role in columns)
    return Scan(
        f"FROM read_csv({path_literal(path)}, auto_detect = false, hive_partitioning = false, header = false, "
        f"""delim = ',', quote = '"', escape = '"', new_line = '\\n', columns = {{{types}}})"""
    )
