"""Streams frames into CSV, JSON, JSON Lines or Parquet, and puts the file in place only when it is whole."""

import csv
import errno
import glob
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from ncf_jax import files
from ncf_jax.errors import ConfigError, StorageError, warn
from ncf_jax.frame import Frame

SUFFIXES = (".csv", ".jsonl", ".ndjson", ".parquet")
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d*)?\Z)\s*[=+\-@]|[\t\r]")
_PARQUET_TYPES = {"rank": "INTEGER", "score": "FLOAT"}


def check_destination(path: Path, columns: list[str], *, overwrite: bool, spreadsheet_safe: bool) -> None:
    """Yesterday's file of the same kind may be replaced. Any other needs `overwrite`."""
    if path.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"The name {path} does not say the format. End it in .csv, .jsonl or .parquet.")
    if spreadsheet_safe and path.suffix.lower() != ".csv":
        raise ConfigError("--spreadsheet-safe applies to CSV alone. Leave it out, or write a .csv file.")
    with files.writing(path):
        if path.exists() and not path.is_file():
            raise StorageError(f"{path} is not a plain file. Choose another --out.")
        if (
            path.exists()
            and path.stat().st_size
            and not overwrite
            and _columns(path)[: len(columns)] != columns
        ):
            raise StorageError(f"{path} holds something else. Choose another --out, or add --overwrite.")


def write(frames: Iterable[Frame], path: Path, *, spreadsheet_safe: bool = False) -> int:
    """Gives the number of rows. There must be a frame, if only an empty one."""
    with files.atomic(path) as partial:
        if path.suffix.lower() == ".parquet":
            return _write_parquet(iter(frames), partial)
        # The byte order mark is how a spreadsheet learns that the file is UTF-8.
        with partial.open("w", encoding="utf-8-sig" if spreadsheet_safe else "utf-8", newline="") as file:
            if path.suffix.lower() == ".csv":
                return write_csv(frames, file, spreadsheet_safe=spreadsheet_safe)
            return _write_lines(frames, file)


def write_csv(frames: Iterable[Frame], file: TextIO, *, spreadsheet_safe: bool = False) -> int:
    # The writer quotes a carriage return only if its lines end in one, so that is taken off afterwards.
    writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")))
    rows, example = 0, None
    for number, frame in enumerate(frames):
        columns = frame.to_dict()
        texts = {
            name: set(values) for name, values in columns.items() if values and name not in _PARQUET_TYPES
        }
        for name, distinct in texts.items():
            risky = {text: f"'{text}" for text in distinct if isinstance(text, str) and _FORMULA.match(text)}
            example = example or min(risky, default=None)
            if risky and spreadsheet_safe:
                columns[name] = [risky.get(text, text) for text in columns[name]]
        if not number:
            writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
        rows += len(frame)
    if example and not spreadsheet_safe:
        warn(
            f"A spreadsheet would run cells such as {example!r} as formulas. For one, add --spreadsheet-safe."
        )
    return rows


def write_json(frames: Iterable[Frame], file: TextIO, key: str = "recommendations") -> int:
    """One JSON object with the rows under `key`. Nothing is written before the first frame is made."""
    rows, frames = 0, iter(frames)
    first = next(frames)
    file.write(f'{{"{key}": [')
    for frame in filter(len, chain([first], frames)):
        file.write(", " * bool(rows) + json.dumps(list(frame))[1:-1])
        rows += len(frame)
    file.write("]}\n")
    return rows


def _write_lines(frames: Iterable[Frame], file: TextIO) -> int:
    rows = 0
    for frame in frames:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in frame)
        rows += len(frame)
    return rows


def _write_parquet(frames: Iterator[Frame], path: Path) -> int:
    """Through a JSON Lines file beside it, which DuckDB converts as a stream."""
    import duckdb

    first, spool = next(frames), path.with_suffix(".jsonl")
    try:
        with spool.open("w", encoding="utf-8") as file:
            rows = _write_lines(chain([first], frames), file)
            file.flush()
            types = {name: _PARQUET_TYPES.get(name, "VARCHAR") for name in first.columns}
            with _database() as database:
                database.execute(
                    "COPY (FROM read_json($spool, columns = $types, format = 'newline_delimited', "
                    "hive_partitioning = false)) TO $path (FORMAT parquet, USE_TMP_FILE false)",
                    {
                        "spool": glob.escape(str(spool.absolute())),
                        "types": types,
                        "path": str(path.absolute()),
                    },
                )
    except duckdb.IOException as error:
        raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, str(error)) from error
    finally:
        files.remove(spool)
    return rows


def _database() -> Any:
    import duckdb

    settings = {
        "autoinstall_known_extensions": False,
        "memory_limit": "500MB",
        "threads": 2,
        "temp_directory": "",
    }
    return duckdb.connect(config=settings)  # type: ignore[arg-type]


def _columns(path: Path) -> list[str]:
    if path.suffix.lower() == ".parquet":
        import duckdb

        with suppress(duckdb.Error), _database() as database:
            query = "DESCRIBE FROM read_parquet(?, hive_partitioning = false)"
            return [row[0] for row in database.execute(query, [glob.escape(str(path.absolute()))]).fetchall()]
        return []
    with suppress(ValueError, TypeError), path.open(encoding="utf-8-sig") as file:
        line = file.readline(1 << 16).strip()
        return line.split(",") if path.suffix.lower() == ".csv" else list(json.loads(line))
    return []
