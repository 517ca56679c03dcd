"""Data that is in memory already. Each library is known by its objects, and none is imported."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.formats import json_records, typed
from ncf_jax.readers.formats.table import SAMPLE_ROWS, EmptyError, NoId, Table, cell_text, shown
from ncf_jax.readers.workspace import QueryError, Workspace

_ARROW_NAMES = {"polars": "Polars DataFrame", "pyarrow": "Arrow table"}


def table(source: Any, workspace: Workspace) -> Table:
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if "pandas" in libraries and hasattr(source, "columns"):
        return _pandas(source, workspace)
    if "scipy" in libraries and hasattr(source, "tocoo") and source.ndim == 2:
        return _sparse(source, workspace)
    if "polars" in libraries and hasattr(source, "collect"):
        source = source.collect()
    if hasattr(source, "__arrow_c_stream__") and "pandas" not in libraries:
        name = next((name for library, name in _ARROW_NAMES.items() if library in libraries), "Arrow table")
        return _arrow(name, source, workspace)
    if isinstance(source, np.ndarray):
        return _numpy(source, workspace)
    if isinstance(source, Mapping):
        return _columns("dictionary of columns", list(map(str, source)), list(source.values()), workspace)
    if isinstance(source, list | tuple):
        if (
            source
            and all(getattr(column, "ndim", None) == 1 for column in source)
            and isinstance(source, tuple)
        ):
            return _columns("tuple of columns", None, source, workspace)
        return json_records.of_records("list of rows", "", "row", lambda: enumerate(source, 1))
    raise DataError(
        f"Cannot read a {type(source).__name__}. Give a path, a pandas, Polars or Arrow table, "
        "a NumPy array with a row for each interaction, or a SciPy sparse matrix."
    )


def _pandas(frame: Any, workspace: Workspace) -> Table:
    named = {name: level for level, name in enumerate(frame.index.names) if name is not None}
    levels = {name: frame.index.get_level_values(level) for name, level in named.items() if name not in frame}
    columns = [*levels.values(), *(frame.iloc[:, column] for column in range(frame.shape[1]))]
    names = [*levels, *frame.columns]
    header = None if names == list(range(len(names))) else list(map(str, names))
    return _columns("pandas DataFrame", header, columns, workspace)


def _sparse(matrix: Any, workspace: Workspace) -> Table:
    matrix = matrix.tocoo(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    columns = [matrix.row, matrix.col, matrix.data]
    return _columns("SciPy sparse matrix", ["user", "item", "value"], columns, workspace)


def _numpy(array: NDArray[Any], workspace: Workspace) -> Table:
    if array.dtype.names and array.ndim == 1:
        columns = [array[name] for name in array.dtype.names]
        return _columns("NumPy array", list(array.dtype.names), columns, workspace)
    if array.ndim != 2 or not 2 <= array.shape[1] <= 4:
        raise DataError(
            f"A NumPy array needs 2 to 4 columns (user, item, value, time), not the shape {array.shape}. "
            "For a matrix of users by items, pass scipy.sparse.csr_array(matrix)."
        )
    return _columns("NumPy array", None, [array[:, column] for column in range(array.shape[1])], workspace)


def _arrow(name: str, source: Any, workspace: Workspace) -> Table:
    try:
        # A stream may be good for one reading only.
        stream = workspace.register(_Stream(source))
        copy = f"copy_of_{stream}"
        workspace.query("SET preserve_insertion_order = true")
        workspace.query(f"CREATE TABLE {copy} AS FROM {stream}")
        workspace.query("SET preserve_insertion_order = false")
        return typed.table(name, "", copy, workspace)
    except QueryError as error:
        raise DataError(
            f"The {name} cannot be read ({error}). Pass only the columns that are needed."
        ) from error


class _Stream:
    """Shows DuckDB the standard Arrow interface alone, so that Polars does not need PyArrow."""

    def __init__(self, source: Any) -> None:
        self.__arrow_c_stream__ = source.__arrow_c_stream__


def _columns(name: str, header: list[str] | None, columns: Sequence[Any], workspace: Workspace) -> Table:
    lengths = {
        len(column) if hasattr(column, "__len__") and not isinstance(column, str) else -1
        for column in columns
    }
    if len(lengths) > 1 or -1 in lengths:
        raise DataError(
            f"The {name} has columns of different lengths. Give each a cell for every interaction."
        )
    if not any(lengths):
        raise EmptyError(f"The {name}")
    limits.check_rows(f"The {name}", *lengths)
    starts = [getattr(column, "iloc", column)[:SAMPLE_ROWS] for column in columns]
    sample = [list(map(cell_text, row)) for row in zip(*starts, strict=True)]

    def relation_of(chosen: Sequence[int]) -> str:
        arrays = {f"c{column}": _plain(columns[column]) for column in chosen}
        for role, array in zip(("user", "item"), arrays.values(), strict=False):
            for number, cell in enumerate(array if array.dtype == object else (), 1):
                if isinstance(cell, NoId):
                    raise DataError(f"{name}, row {number}: the {role} id {shown(cell)} {cell.reason}.")
        return workspace.register(arrays)

    return Table(
        name=name, form="", header=header, sample=sample, scan=typed.scanner(name, relation_of, workspace)
    )


def _plain(column: Any) -> NDArray[Any]:
    """Numbers and times as they are, and all else as text, so that DuckDB has no type to guess."""
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "tz", None):
        column = getattr(column, "dt", column).tz_convert(None)
        dtype = column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufM" and not np.ma.isMaskedArray(column):
        if dtype.kind == "M":
            return np.ascontiguousarray(column, "datetime64[us]")
        return np.ascontiguousarray(column, np.float32 if dtype == np.float16 else dtype.newbyteorder("="))
    cells = column.astype(object) if hasattr(column, "iloc") else column
    return np.array(list(map(cell_text, cells.tolist() if hasattr(cells, "tolist") else cells)), object)
