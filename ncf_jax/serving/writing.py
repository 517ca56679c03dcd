"""Writes a table that all processes compute together."""

from collections.abc import Callable, Iterator
from functools import partial
from os import PathLike
from typing import TextIO

import jax

from ncf_jax import files
from ncf_jax.errors import StorageError
from ncf_jax.frame import Frame
from ncf_jax.parallel import processes
from ncf_jax.serving import writers


def streamed(
    frames: Iterator[Frame],
    out: str | PathLike[str] | TextIO,
    columns: list[str],
    spreadsheet_safe: bool,
    overwrite: bool,
) -> int:
    """Into a file, which may replace one that starts with the same `columns`, or as CSV into an open one."""
    if not isinstance(out, str | PathLike):
        return _write(frames, partial(writers.write_csv, file=out, spreadsheet_safe=spreadsheet_safe))
    path = files.local_path(out)
    with processes.together():
        writers.check_destination(path, columns, overwrite=overwrite, spreadsheet_safe=spreadsheet_safe)
    return _write(frames, partial(writers.write, path=path, spreadsheet_safe=spreadsheet_safe))


def as_json(frames: Iterator[Frame], file: TextIO, key: str) -> int:
    return _write(frames, partial(writers.write_json, file=file, key=key))


def _write(frames: Iterator[Frame], write: Callable[[Iterator[Frame]], int]) -> int:
    """Every process computes the frames, and the primary one writes them. Gives the number of rows."""
    with processes.together():
        if not processes.is_primary():
            return sum(map(len, frames))
        try:
            return write(frames)
        except StorageError:
            if jax.process_count() > 1:
                sum(map(len, frames))  # the others cannot hear of it until their exchanges are done
            raise
