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
from ncf_jax.errors import ConfigError, DataError, StorageError
from ncf_jax.parallel import processes
from ncf_jax.ranking.lists import NO_ITEM
from ncf_jax.serving import formats
from ncf_jax.serving.blocks import COLUMNS, OPTIONAL_COLUMNS, Block

SUFFIXES = (".csv", ".jsonl", ".ndjson", ".parquet")
PART = "part-{}.parquet"


class Options(NamedTuple):
    """As `Recommender.recommend_to` describes them."""

    spreadsheet_safe: bool = False
    overwrite: bool = False
    as_json: bool = False
    escape_formulas: bool = True

    def escaped(self) -> str | None:
        """The pattern of the CSV cells that are escaped."""
        if self.spreadsheet_safe and not self.escape_formulas:
            raise ConfigError("Choose one of --spreadsheet-safe and --no-escape-formulas.")
        if self.spreadsheet_safe:
            return formats.LIKE_FORMULA
        return formats.FORMULA if self.escape_formulas else None


def write(
    blocks: Iterator[Block], out: str | os.PathLike[str] | TextIO, columns: list[str], options: Options
) -> int:
    """Gives the number of rows."""
    if not isinstance(out, str | os.PathLike):
        if options.as_json:
            key = (
                "recommendations" if columns == COLUMNS else "similar" if "similar" in columns else "audience"
            )
            return _together(blocks, lambda: formats.write_json(map(Block.frame, blocks), out, key))
        tables = map(Block.table, blocks)
        return _together(blocks, lambda: formats.write_csv(tables, out, options.escaped()))
    if options.as_json:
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
        if options.spreadsheet_safe and not (is_file and path.suffix.lower() == ".csv"):
            raise ConfigError("--spreadsheet-safe applies to CSV alone. Leave it out, or write a .csv file.")
        if path.exists():
            _check_replaceable(path, is_file, columns, options.overwrite)
            blocks = blocks if options.overwrite else _require_rows(blocks, path)
    if is_file:
        return _together(blocks, lambda: _write_file(blocks, path, options))
    return _write_parts(blocks, path, options)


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
        names = formats.columns_of(file) if file.stat().st_size else columns
        if names[: len(columns)] != columns:
            raise StorageError(f"{path} holds something else. Choose another --out, or add --overwrite.")
        if own := [name for name in names[len(columns) :] if name not in OPTIONAL_COLUMNS]:
            raise StorageError(
                f"{path} has a column of your own, {own[0]!r}. Choose another --out, or add --overwrite."
            )


def _require_rows(blocks: Iterator[Block], path: Path) -> Iterator[Block]:
    """Whatever has emptied tonight's lists, they do not replace last night's."""
    has_rows = False
    for block in blocks:
        has_rows = has_rows or bool((block.lists.items != NO_ITEM).any())
        yield block
    if not has_rows:
        raise DataError(
            f"No list has an item, so {path} stays as it is. Check the users and the rules, or add --overwrite."
        )


def _write_file(blocks: Iterator[Block], path: Path, options: Options) -> int:
    with files.atomic(path) as partial:
        if path.suffix.lower() == ".parquet":
            with partial.open("wb") as binary:
                return formats.write_parquet(map(Block.table, blocks), binary)
        # The byte order mark is how a spreadsheet learns that the file is UTF-8.
        encoding = "utf-8-sig" if options.spreadsheet_safe else "utf-8"
        with partial.open("w", encoding=encoding, newline="") as file:
            if path.suffix.lower() == ".csv":
                return formats.write_csv(map(Block.table, blocks), file, options.escaped())
            return formats.write_json_lines(map(Block.frame, blocks), file)


def _write_parts(blocks: Iterator[Block], folder: Path, options: Options) -> int:
    own = (block.part(jax.process_index(), jax.process_count()) for block in blocks)
    with processes.together(), ExitStack() as stack:
        with processes.together():
            if processes.is_primary():
                (folder := stack.enter_context(files.replacing(folder))).mkdir()
        path = Path(processes.exchange(str(folder))[0], PART.format(f"{jax.process_index():05}"))
        files.refresh(path)
        return _together(blocks, lambda: _write_file(own, path, options), everyone=True)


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
