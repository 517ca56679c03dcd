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
from ncf_jax.serving.blocks import Block


def streamed(
    blocks: Iterator[Block],
    out: str | PathLike[str] | TextIO,
    columns: list[str],
    spreadsheet_safe: bool,
    overwrite: bool,
) -> int:
    """Into a file, which may replace one that starts with the same `columns`, or as CSV into an open one."""
    if not isinstance(out, str | PathLike):
        return _write(blocks, partial(writers.write_csv, file=out, spreadsheet_safe=spreadsheet_safe))
    path = files.local_path(out)
    with processes.together():
        writers.check_destination(path, columns, overwrite=overwrite, spreadsheet_safe=spreadsheet_safe)
    return _write(blocks, partial(writers.write, path=path, spreadsheet_safe=spreadsheet_safe))


def as_json(blocks: Iterator[Block], file: TextIO, key: str) -> int:
    return _write(blocks, partial(writers.write_json, file=file, key=key))


def _write(blocks: Iterator[Block], write: Callable[[Iterator[Frame]], int]) -> int:
    """Every process computes the frames, and the primary one writes them. Gives the number of rows."""
    frames = map(Block.frame, blocks)
    with processes.together():
        if not processes.is_primary():
            return sum(map(len, frames))
        try:
            return write(frames)
        except StorageError:
            if jax.process_count() > 1:
                sum(map(len, frames))  # the others cannot hear of it until their exchanges are done
            raise
