"""Tables whose columns have types: Parquet, and the frames and arrays of other libraries.

Each library is recognised by its objects, and only PyArrow is imported.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.interactions import counted
from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.formats import json_records
from ncf_jax.readers.table import (
    DATED,
    NESTED,
    ROUNDED,
    SAMPLE_ROWS,
    SMALL_ROWS,
    Columns,
    EmptyError,
    File,
    Format,
    ReadRequest,
    Row,
    Scan,
    Table,
    cell_text,
    shown,
)
from ncf_jax.readers.workspace import QueryError, Workspace, parquet

# A floating-point id is exact only below these.
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}


def parquet_table(file: File, request: ReadRequest) -> Table:
    try:
        return _relation(file.name, Format.PARQUET, parquet(request.workspace.link(file.path)), request)
    except QueryError as error:
        raise DataError(f"{file.name} is truncated or damaged ({error}). Copy or export it again.") from error


def is_frame(source: Any) -> bool:
    return hasattr(source, "iloc") or hasattr(source, "collect") or hasattr(source, "__arrow_c_stream__")


def frame_table(source: Any, request: ReadRequest) -> Table:
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "pandas" in libraries and hasattr(source, "columns"):
        return _pandas(source, request)
    if "scipy" in libraries and hasattr(source, "tocoo") and source.ndim == 2:
        return _sparse(source, request)
    if "polars" in libraries and hasattr(source, "collect"):
        source = source.collect()
    if hasattr(source, "__arrow_c_stream__") and "pandas" not in libraries:
        return _arrow("Polars DataFrame" if "polars" in libraries else "Arrow table", source, request)
    if isinstance(source, np.ndarray):
        return _numpy(source, request)
    if isinstance(source, Mapping):
        return _columns("dictionary of columns", list(map(str, source)), list(source.values()), request)
    if isinstance(source, list | tuple):
        if isinstance(source, tuple) and {getattr(column, "ndim", None) for column in source} == {1}:
            return _columns("tuple of columns", None, source, request)
        return json_records.of_records("list of rows", "row", lambda: enumerate(source, 1))
    raise DataError(
        f"Cannot read a {type(source).__name__}. Give a path, a pandas, Polars or Arrow table, "
        "a NumPy array with a row for each interaction, or a SciPy sparse matrix."
    )


def _pandas(frame: Any, request: ReadRequest) -> Table:
    named = {name: level for level, name in enumerate(frame.index.names) if name is not None}
    levels = {name: frame.index.get_level_values(level) for name, level in named.items() if name not in frame}
    columns = [*levels.values(), *(frame.iloc[:, column] for column in range(frame.shape[1]))]
    names = [*levels, *frame.columns]
    header = None if names == list(range(len(names))) else list(map(str, names))
    return _columns("pandas DataFrame", header, columns, request)


def _sparse(matrix: Any, request: ReadRequest) -> Table:
    matrix = matrix.tocoo(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    known = ~np.isnan(matrix.data)
    columns = [matrix.row[known], matrix.col[known], matrix.data[known]]
    table = _columns("SciPy sparse matrix", ["user", "item", "value"], columns, request)
    if known.all():
        return table
    note = f"left out {counted(int(np.count_nonzero(~known)), 'cell')} with NaN, which is no interaction"
    return dataclasses.replace(table, notes=(note,))


def _numpy(array: NDArray[Any], request: ReadRequest) -> Table:
    if array.dtype.names and array.ndim == 1:
        columns = [array[name] for name in array.dtype.names]
        return _columns("NumPy array", list(array.dtype.names), columns, request)
    if array.ndim != 2 or not 2 <= array.shape[1] <= 4:
        raise DataError(
            f"A NumPy array needs 2 to 4 columns (user, item, value, time), not the shape {array.shape}. "
            "For a matrix of users by items, pass scipy.sparse.csr_array(matrix)."
        )
    return _columns("NumPy array", None, [array[:, column] for column in range(array.shape[1])], request)


def _arrow(name: str, source: Any, request: ReadRequest) -> Table:
    import pyarrow as pa

    try:
        table = pa.table(source)
        relation = request.workspace.register(table.rename_columns([f"c{n}" for n in range(table.shape[1])]))
        return _relation(name, Format.MEMORY, relation, request, table.column_names)
    except (QueryError, pa.ArrowException) as error:
        raise DataError(
            f"The {name} cannot be read ({error}). Pass only the columns that are needed."
        ) from error


def _columns(name: str, header: list[str] | None, columns: Sequence[Any], request: ReadRequest) -> Table:
    import pyarrow as pa

    lengths = {
        len(cells) if isinstance(cells, Sized) and not isinstance(cells, str) else -1 for cells in columns
    }
    if len(lengths) > 1 or -1 in lengths:
        raise DataError(
            f"The {name} has columns of different lengths. Give each a cell for every interaction."
        )
    if not any(lengths):
        raise EmptyError(f"The {name}")
    try:
        table = _arrow(name, pa.table(list(map(_to_arrow, columns)), header or [""] * len(columns)), request)
    except UnicodeEncodeError as error:
        raise DataError(f"The {name}: {shown(error.object)} holds half of a Unicode character.") from None
    return table if header else dataclasses.replace(table, header=None)


def _to_arrow(column: Any) -> Any:
    """A column with its own type or, if it mixes types or has one that DuckDB would misread, as text."""
    import pyarrow as pa

    with suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(column, from_pandas=True)
        if not isinstance(array.type, pa.BaseExtensionType | pa.StructType) and array.type != pa.float16():
            return array
    return pa.array(map(cell_text, column), pa.large_string())


def _relation(name: str, kind: Format, source: str, request: ReadRequest, names: Sequence[str] = ()) -> Table:
    """A table over anything that can stand after FROM, with its own names for the columns or with `names`."""
    workspace = request.workspace
    named = workspace.types(source)
    header, types = list(names or named), {f"c{column}": dtype for column, dtype in enumerate(named.values())}
    relation = f"{source} AS source({', '.join(types)})"
    # The fields of structs follow the other columns as `outer.inner`, and may be structs themselves.
    while structs := [column for column, dtype in types.items() if re.fullmatch(r"(?s)STRUCT\(.*\)", dtype)]:
        struct = structs[0]
        inner, place = workspace.types(f"(SELECT {struct}.* FROM {relation})"), int(struct[1:])
        header += [f"{header[place]}.{field}" for field in inner]
        types |= {f"c{column}": dtype for column, dtype in enumerate(inner.values(), len(types))}
        header[place], types[struct] = "", "VARCHAR"
        flattened = f"SELECT * REPLACE (NULL::VARCHAR AS {struct}), {struct}.* FROM {relation}"
        relation = f"({flattened}) AS source({', '.join(types)})"
    if not request.key:
        types |= {column: "JSON[]" for column, dtype in types.items() if dtype.startswith("STRUCT(")}
    size = workspace.one(f"SELECT count(*) FROM {source}")
    limits.check_rows(name, size)
    sample = workspace.query(f"FROM {_as_text(relation, types)} LIMIT {SAMPLE_ROWS}")
    if not sample:
        raise EmptyError(name)

    def rows(_: Counter[str]) -> Iterator[Row]:
        found = sample if size <= SAMPLE_ROWS else workspace.stream(f"FROM {_as_text(relation, types)}")
        for number, row in enumerate(found, 1):
            yield number, [cell or "" for cell in row]

    return Table(
        name=name,
        format=kind,
        header=header,
        sample=[[cell or "" for cell in row] for row in sample],
        rows=rows,
        scan=lambda chosen: _scan(name, relation, types, chosen, workspace),
        is_small=size <= SMALL_ROWS,
        nested=len(header) - len(named),
        description="Parquet" if kind is Format.PARQUET else "",
    )


def _scan(name: str, relation: str, types: dict[str, str], chosen: Columns, workspace: Workspace) -> Scan:
    """The relation as text, unless the type of an id column has lost or hidden the ids."""
    for role in ("user", "item"):
        column = f"c{chosen[role][0]}"
        kind, condition = types.get(column, "VARCHAR"), f"{column} IS NOT NULL"
        if kind in _EXACT_BELOW:
            reason, condition = ROUNDED, f"abs({column}) >= {_EXACT_BELOW[kind]} AND NOT isnan({column})"
        elif re.match(r"(STRUCT|MAP|UNION)\(|.*\]$", kind):
            reason = NESTED
        elif kind.startswith(("DATE", "TIME")):
            reason = DATED
        else:
            continue
        if example := workspace.one(f"SELECT {column}::VARCHAR FROM {relation} WHERE {condition} LIMIT 1"):
            raise DataError(f"{name}: the {role} id {shown(example)} {reason}.")
    return Scan(_as_text(relation, types))


def _as_text(relation: str, types: dict[str, str]) -> str:
    selected = []
    for column, kind in types.items():
        text = f"{column}::VARCHAR"
        if kind in _EXACT_BELOW:
            # Integers turn into floats where a frame has gaps, and should come out as they went in.
            whole = f"{column} = trunc({column}) AND abs({column}) < {2**53}"
            text = f"CASE WHEN {whole} THEN {column}::BIGINT::TEXT WHEN NOT isnan({column}) THEN {text} END"
        elif kind.startswith("DECIMAL"):
            text = rf"regexp_replace({text}, '\.0+$', '')"
        elif kind == "JSON[]":  # a list of records, whose own text could not be parsed
            text = f"to_json({column})::VARCHAR"
        elif kind == "BLOB":
            text = f"coalesce(try(decode({column})), {text})"
        selected.append(f"{text} AS {column}")
    return f"(SELECT {', '.join(selected)} FROM {relation})"
