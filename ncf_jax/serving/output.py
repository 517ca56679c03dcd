"""Where lists go: an open file, a named one, or a folder with a part from each process.

All processes compute the blocks together. A file or folder appears only when it is whole.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TextIO

import jax

from ncf_jax import files
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.parallel import processes
from ncf_jax.serving import formats
from ncf_jax.serving.blocks import COLUMNS, Block

SUFFIXES = (".csv", ".jsonl", ".ndjson", ".parquet")
PART = "part-{}.parquet"


class Options(NamedTuple):
    """As `Recommender.recommend_to` describes them."""

    spreadsheet_safe: bool = False
    overwrite: bool = False
    as_json: bool = False


def write(
    blocks: Iterator[Block], out: str | os.PathLike[str] | TextIO, columns: list[str], options: Options
) -> int:
    """Gives the number of rows."""
    spreadsheet_safe, overwrite, as_json = options
    if not isinstance(out, str | os.PathLike):
        if as_json:
            key = "recommendations" if columns == COLUMNS else "similar"
            return _together(blocks, lambda: formats.write_json(map(Block.frame, blocks), out, key))
        tables = map(Block.table, blocks)
        return _together(blocks, lambda: formats.write_csv(tables, out, spreadsheet_safe=spreadsheet_safe))
    if as_json:
        raise ConfigError("as_json applies to an open file. For a path, end its name in .jsonl.")
    path = files.local_path(out)
    with processes.together(), files.writing(path):
        is_file = not (
            os.fspath(out).endswith("/") or (path.is_dir() and path.suffix.lower() not in SUFFIXES)
        )
        if is_file and path.suffix.lower() not in SUFFIXES:
            raise ConfigError(
                f"The name {path} does not say the format. End it in .csv, .jsonl or .parquet, or for a folder "
                "of Parquet parts in /."
            )
        if spreadsheet_safe and not (is_file and path.suffix.lower() == ".csv"):
            raise ConfigError("--spreadsheet-safe applies to CSV alone. Leave it out, or write a .csv file.")
        if path.exists():
            _check_replaceable(path, is_file, columns, overwrite)
    if is_file:
        return _together(blocks, lambda: _write_file(blocks, path, spreadsheet_safe))
    return _write_parts(blocks, path)


def _check_replaceable(path: Path, is_file: bool, columns: list[str], overwrite: bool) -> None:
    """Earlier lists of the same kind are replaced. Another file needs `overwrite`, and another folder stays."""
    if is_file and not path.is_file():
        raise StorageError(f"{path} is not a plain file. Choose another --out.")
    if not is_file and (path.resolve().is_mount() or path.samefile(".")):
        raise StorageError(
            f"{path} cannot be replaced as a whole. Name a folder in it, such as {path / 'lists'}/."
        )
    found = [path] if is_file else list(path.iterdir())
    if not is_file and not all(part.is_file() and part.match(PART.format("[0-9]" * 5)) for part in found):
        raise StorageError(f"{path} holds other files than parts of lists. Choose another --out.")
    for file in [] if overwrite else found:
        if file.stat().st_size and formats.columns_of(file)[: len(columns)] != columns:
            raise StorageError(f"{path} holds something else. Choose another --out, or add --overwrite.")


def _write_file(blocks: Iterator[Block], path: Path, spreadsheet_safe: bool = False) -> int:
    with files.atomic(path) as partial:
        if path.suffix.lower() == ".parquet":
            with partial.open("wb") as binary:
                return formats.write_parquet(map(Block.table, blocks), binary)
        # The byte order mark is how a spreadsheet learns that the file is UTF-8.
        with partial.open("w", encoding="utf-8-sig" if spreadsheet_safe else "utf-8", newline="") as file:
            if path.suffix.lower() == ".csv":
                return formats.write_csv(map(Block.table, blocks), file, spreadsheet_safe=spreadsheet_safe)
            return formats.write_json_lines(map(Block.frame, blocks), file)


def _write_parts(blocks: Iterator[Block], folder: Path) -> int:
    own = (block.part(jax.process_index(), jax.process_count()) for block in blocks)
    with processes.together(), ExitStack() as stack:
        with processes.together():
            if processes.is_primary():
                (folder := stack.enter_context(files.replacing(folder))).mkdir()
        path = Path(processes.exchange(str(folder))[0], PART.format(f"{jax.process_index():05}"))
        files.refresh(path)
        return _together(blocks, lambda: _write_file(own, path), everyone=True)


def _together(blocks: Iterator[Block], write: Callable[[], int], *, everyone: bool = False) -> int:
    """The primary process writes, or else `everyone`. Gives the rows that were written in all."""
    with processes.together():
        try:
            rows = write() if everyone or processes.is_primary() else 0
        except StorageError:
            if jax.process_count() > 1:
                deque(blocks, 0)  # the others cannot hear of it until their exchanges are done
            raise
        deque(blocks, 0)
    return sum(processes.exchange(rows))
