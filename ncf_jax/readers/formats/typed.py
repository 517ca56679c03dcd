"""Tables whose columns have types, which DuckDB reads by itself: Parquet, Arrow and NumPy."""

import re
from collections.abc import Callable, Sequence

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.formats.table import (
    DATED,
    NESTED,
    ROUNDED,
    SAMPLE_ROWS,
    Columns,
    EmptyError,
    File,
    Scan,
    Table,
    by_role,
    shown,
)
from ncf_jax.readers.workspace import QueryError, Workspace, parquet

_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}


def parquet_table(file: File, workspace: Workspace) -> Table:
    try:
        return table(file.name, "Parquet", parquet(workspace.link(file.path)), workspace)
    except QueryError as error:
        raise DataError(f"{file.name} is truncated or damaged ({error}). Copy or export it again.") from error


def parquet_rows(file: File, workspace: Workspace) -> list[list[str]]:
    """The header and every row as text, for a file small enough to hold."""
    header, relation = _by_position(parquet(workspace.link(file.path)), workspace)
    rows = workspace.query(f"SELECT {_as_text(relation, workspace)} FROM {relation}")
    return [header, *([cell or "" for cell in row] for row in rows)]


def table(name: str, form: str, source: str, workspace: Workspace) -> Table:
    """A table over anything that can stand after FROM."""
    header, relation = _by_position(source, workspace)
    limits.check_rows(name, workspace.one(f"SELECT count(*) FROM {source}"))
    sample = workspace.query(f"SELECT {_as_text(relation, workspace)} FROM {relation} LIMIT {SAMPLE_ROWS}")
    if not sample:
        raise EmptyError(name)
    cells = [[cell or "" for cell in row] for row in sample]
    scan = scanner(name, lambda _: relation, workspace)
    return Table(name=name, form=form, header=header, sample=cells, scan=scan)


def scanner(
    name: str, relation_of: Callable[[Sequence[int]], str], workspace: Workspace
) -> Callable[[Columns], Scan]:
    """`relation_of` gives a relation with at least the given columns, called `c0`, `c1` and so on."""

    def scan(columns: Columns) -> Scan:
        relation = relation_of([column for found in columns.values() for column in found])
        for role in ("user", "item"):
            _check_ids(name, role, f"c{columns[role][0]}", relation, workspace)
        return Scan(
            f"SELECT {by_role(columns)} FROM (SELECT {_as_text(relation, workspace)} FROM {relation})"
        )

    return scan


def _by_position(source: str, workspace: Workspace) -> tuple[list[str], str]:
    """The names of the columns, and the relation with `c0`, `c1` and so on in their place."""
    header = list(_types(source, workspace))
    return header, f"{source} AS source({', '.join(f'c{column}' for column in range(len(header)))})"


def _types(relation: str, workspace: Workspace) -> dict[str, str]:
    return {column: kind for column, kind, *_ in workspace.query(f"DESCRIBE FROM {relation}")}


def _as_text(relation: str, workspace: Workspace) -> str:
    selected = []
    for column, kind in _types(relation, workspace).items():
        text = f"{column}::VARCHAR"
        if kind in _EXACT_BELOW:
            # Integers turn into floats where a frame has gaps, and should come out as they went in.
            whole = f"{column} = trunc({column}) AND abs({column}) < {2**53}"
            text = (
                f"CASE WHEN {whole} THEN {column}::BIGINT::VARCHAR WHEN NOT isnan({column}) THEN {text} END"
            )
        elif kind == "BLOB":
            text = f"coalesce(try(decode({column})), {text})"
        selected.append(f"{text} AS {column}")
    return ", ".join(selected)


def _check_ids(name: str, role: str, column: str, relation: str, workspace: Workspace) -> None:
    kind = _types(relation, workspace)[column]
    if kind in _EXACT_BELOW:
        reason, condition = ROUNDED, f"abs({column}) >= {_EXACT_BELOW[kind]} AND NOT isnan({column})"
    elif re.match(r"(STRUCT|MAP|UNION)\(|.*\]$", kind):
        reason, condition = NESTED, f"{column} IS NOT NULL"
    elif kind.startswith(("DATE", "TIME")):
        reason, condition = DATED, f"{column} IS NOT NULL"
    else:
        return
    if example := workspace.one(f"SELECT {column}::VARCHAR FROM {relation} WHERE {condition} LIMIT 1"):
        raise DataError(f"{name}: the {role} id {shown(example)} {reason}.")
