"""From a path, a glob, a folder or an archive to the files that hold the log, and the part each one is."""

import dataclasses
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from ncf_jax.data.interactions import TEST, TRAIN, VALIDATION, Report, counted
from ncf_jax.errors import DataError, warn
from ncf_jax.readers import archives, limits, movielens
from ncf_jax.readers.formats import workbooks
from ncf_jax.readers.table import File, listed, shown
from ncf_jax.readers.workspace import Workspace

# Beside the parts of a ready split: its given negatives. A log that is not split has the part None.
CANDIDATES = 3

_PART_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST} | dict.fromkeys(
    ("valid", "validation", "val", "dev"), VALIDATION
)
_PART = re.compile(rf"(.*?)(?<![a-z0-9])({'|'.join(_PART_WORDS)})(?![a-z0-9])(.*)", re.DOTALL)
_NOT_DATA = re.compile(
    r"(.*/)?(\.|__macosx/|_success|_metadata|_common_metadata|_committed|_started|_temporary/|~\$).*"
    r"|(.*/)?(readme|licen[cs]e|thumbs\.db|desktop\.ini)[^/]*|.*\.(md|pdf|crc|md5|sha256|py|ipynb|sh)",
    re.DOTALL,
)
_HIDDEN = re.compile(r"[._][^=]*")
_DELTA = (
    "Its files also hold deleted and replaced rows. Export the table to Parquet, or pass "
    "`deltalake.DeltaTable(path).to_pyarrow_table()` to `ncf.read`."
)
# The log among the other tables of a published data set, from the surest name down.
_MAIN_FILES = (r"u\.data", r"(ratings|interactions)\..*", r".*\.inter", r"user_artists\.dat")


def files_of(paths: Sequence[Any], workspace: Workspace, report: Report) -> Iterator[tuple[int | None, File]]:
    """Each file with its part, train first, unpacked only when it is reached. `paths` may come from `find`."""
    if isinstance(paths[0], File):
        for file in paths:
            yield from _open(None, file, workspace, report, depth=0)
        return
    if len(paths) == 1 and os.path.isdir(paths[0]):  # noqa: PTH112 - Path.is_dir raises on bad names
        names = {path.relative_to(paths[0]).as_posix(): path for path in _below(Path(paths[0]))}
        chosen, depth = _choose(paths[0], sorted(names), report, by_name=True), 0
    else:
        names = {path.as_posix(): path for pattern in paths for path in _matches(pattern, report)}
        chosen = _choose(", ".join(paths), sorted(names), report) if len(names) > 1 else [(None, min(names))]
        depth = len(_base(os.path.commonprefix(paths)).parts)  # noqa: RUF071 - `_base` cuts at a slash
    for part, name in chosen:
        file = File(printable(names[name]), names[name], _partitions(PurePosixPath(name).parts[depth:-1]))
        yield from _open(part, file, workspace, report, depth=0)


def find(pattern: str) -> list[File]:
    """All data files that a path, a folder or a glob names, so that some of them can be read as one log."""
    depth = len((Path(pattern) if os.path.isdir(pattern) else _base(pattern)).parts)  # noqa: PTH112
    paths = sorted(_matches(pattern, Report()))
    return [File(printable(path), path, _partitions(path.parts[depth:-1])) for path in paths]


def printable(path: str | Path) -> str:
    """A name that can be stored and shown even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _below(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        with archives.readable(printable(error.filename)):
            raise error

    return [Path(parent, name) for parent, _, names in os.walk(folder, onerror=refuse) for name in names]


def _base(pattern: str) -> Path:
    """The last folder before any wildcard. What the user spelled out is neither hidden nor a column."""
    return Path(re.split(r"[*?[]", pattern)[0] + "*").parent


def _partitions(folders: Sequence[str]) -> dict[str, str]:
    """The columns that Spark and Hive write as folders, such as `date=2024-01-01`."""
    named = (printable(folder).split("=", 1) for folder in folders if "=" in folder[1:])
    found = {unquote(name): unquote(cell) for name, cell in named}
    if {"year", "month", "day"} <= found.keys():
        found.setdefault("date", "{}-{:0>2}-{:0>2}".format(*map(found.pop, ("year", "month", "day"))))
    return {name: "" if cell == "__HIVE_DEFAULT_PARTITION__" else cell for name, cell in found.items()}


def _visible(where: str, names: list[str], depth: int, report: Report) -> list[str]:
    """Without the files in hidden folders, where writers keep unfinished and old output."""
    folders = {name: PurePosixPath(name).parts[depth:-1] for name in names}
    if any("_delta_log" in parents for parents in folders.values()):
        raise DataError(f"{where} is a Delta table. {_DELTA}")
    visible = [name for name in names if not any(map(_HIDDEN.fullmatch, folders[name]))]
    if not visible:
        # All of it may lie in a folder such as `_export`.
        visible = [name for name in names if "_temporary" not in folders[name]]
    if skipped := sorted(set(names) - set(visible)):
        report.notes.append(f"skipped in folders whose names start with . or _: {_listed(skipped)}")
    return visible


def _matches(pattern: str, report: Report) -> list[Path]:
    if os.path.exists(pattern):  # noqa: PTH110 - Path.exists raises on bad names
        matches = [pattern]
    elif re.match(r"[a-z][a-z0-9+]+://", pattern):
        raise DataError(f"{pattern} is an address, and only local data is read. Download it first.")
    elif not (matches := [] if "\0" in pattern else glob.glob(pattern, recursive=True)):  # noqa: PTH207
        fault = "matches no file" if re.search(r"[*?]", pattern) else "does not exist"
        known = f", or name one of {', '.join(movielens.CHECKSUMS)}"
        hint = known if re.fullmatch(r"(?i)(ml[-_\d]|movielens)[-\w]*", pattern) else ""
        raise DataError(f"{printable(pattern) or 'An empty path'} {fault}. Check the path{hint}.")
    paths = [file for path in map(Path, matches) for file in (_below(path) if path.is_dir() else [path])]
    if matches != [pattern] or paths != [Path(pattern)]:
        base = Path(pattern) if matches == [pattern] else _base(pattern)
        names = [path.as_posix() for path in paths if not _NOT_DATA.fullmatch(path.name.lower())]
        paths = list(map(Path, _visible(printable(pattern), names, len(base.parts), report)))
        if (base / "_delta_log").is_dir():
            warn(f"{printable(pattern)} reads the files of a Delta table. {_DELTA}")
    if not paths:
        raise DataError(f"{printable(pattern)} holds no data files. Check the path.")
    return paths


def _open(
    part: int | None, file: File, workspace: Workspace, report: Report, depth: int
) -> Iterator[tuple[int | None, File]]:
    file = archives.unpack(file, workspace)
    if not archives.is_zip(file) or workbooks.is_workbook(file):
        yield part, file
        return
    sizes = archives.members(file)
    if any(name in ("content.xml", "[Content_Types].xml") or name.endswith(".npy") for name in sizes):
        raise DataError(
            f"{file.name} is a document or a saved array. Export the data as CSV, Parquet or xlsx."
        )
    if depth:
        raise DataError(f"{file.name} is an archive within an archive. Unpack it first.")
    chosen = _choose(file.name, sorted(sizes), report, by_name=True)
    names = [name for _, name in chosen]
    limits.check_unpacked(file.name, file.path.stat().st_size, sum(sizes[name] for name in names))
    for (inner_part, name), copy in zip(chosen, archives.extract(file, names, workspace), strict=True):
        partitions = {**file.partitions, **_partitions(name.split("/")[:-1])}
        member = dataclasses.replace(copy, partitions=partitions)
        yield from _open(inner_part if part is None else part, member, workspace, report, depth + 1)


def _choose(
    where: str, names: list[str], report: Report, by_name: bool = False
) -> list[tuple[int | None, str]]:
    """A ready split; or else, `by_name`, the one file that is the log; or else all files, as its pieces."""
    if by_name:
        names = _visible(where, [name for name in names if not _NOT_DATA.fullmatch(name.lower())], 0, report)
    if not names:
        raise DataError(f"{where} is empty: it holds no data files. Check the path.")
    chosen = _ready_split(where, names) or [(None, name) for name in (by_name and _main_file(names)) or names]
    if by_name and chosen[0][0] is None and len({_kind(name) for _, name in chosen}) > 1:
        raise DataError(
            f"{where} holds files of different kinds: {_listed(names)}. "
            "Give the path of the log, or a glob of its parts in quotes (after unpacking an archive)."
        )
    taken = [name for _, name in chosen]
    if others := sorted(set(names) - set(taken)):
        report.notes.append(f"read {_listed(taken)}, and not {_listed(others)}")
    elif len(taken) > 1 and chosen[0][0] is None:
        report.notes.append(f"read {counted(len(taken), 'file')} as one log")
    return chosen


def _ready_split(where: str, names: list[str]) -> list[tuple[int | None, str]]:
    shared = len(os.path.commonprefix(names).rpartition("/")[0])  # noqa: RUF071 - cut at a slash
    parts: dict[int, list[str]] = defaultdict(list)
    prefixes = set()
    for name in names:
        if found := _PART.fullmatch(name[shared:].lower()):
            is_negatives = bool(re.match(r"[._-]neg(ative)?s?\b", found[3]))
            if not is_negatives or _PART_WORDS[found[2]] == TEST:
                parts[CANDIDATES if is_negatives else _PART_WORDS[found[2]]].append(name)
                prefixes.add(found[1])
    if CANDIDATES in parts and not (TRAIN in parts and TEST in parts):
        raise DataError(
            f"{where} has test negatives but no {'test' if TRAIN in parts else 'train'} file. "
            "A ready split needs both: put the missing one beside the others."
        )
    if TRAIN not in parts or not (TEST in parts or VALIDATION in parts):
        return []
    if len(prefixes) > 1 or any(len(set(map(_without_numbers, group))) > 1 for group in parts.values()):
        files = _listed([name for group in parts.values() for name in group])
        raise DataError(
            f"{where} holds more than one ready split: {files}. "
            "Give a glob in quotes that matches the files of one, such as 'data/ml-1m.*'."
        )
    return [(part, name) for part in sorted(parts) for name in parts[part]]


def _main_file(names: list[str]) -> list[str]:
    def matching(pattern: str) -> list[str]:
        return [name for name in names if re.fullmatch(pattern, PurePosixPath(name).name.lower())]

    for pattern in _MAIN_FILES:
        if found := matching(pattern):
            # `ratings-2.csv` beside `ratings.csv` is more of the same log, but `u1.base` repeats `u.data`.
            if pattern == _MAIN_FILES[0]:
                return found
            stem = PurePosixPath(found[0]).name.lower().split(".")[0]
            return matching(rf"{pattern}|{re.escape(stem)}[-_ (]*\d.*")
    return []


def _kind(name: str) -> str:
    suffix = PurePosixPath(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", name.lower())).suffix
    return "" if suffix[1:].isdigit() else suffix


def _without_numbers(name: str) -> str:
    return "" if "/part-" in name else re.sub(r"\d+", "", name)


def _listed(names: list[str]) -> str:
    return listed([shown(printable(name)) for name in names], 5)
