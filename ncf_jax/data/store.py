"""Interactions and splits on disk: a folder of `.npy` files and a sealed manifest."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ncf_jax import files, migrations
from ncf_jax.config.data import ReadConfig
from ncf_jax.data import arrays
from ncf_jax.data.features import Column, Features, Schema
from ncf_jax.data.interactions import EVENT_ARRAYS, PARTS, REMAKE, Interactions, Report, Stored, assemble
from ncf_jax.data.splits import Split, Task
from ncf_jax.errors import StorageError

STORE_FORMAT, SPLIT_FORMAT = 3, 4
STORE_MANIFEST = "store.json"
SPLIT_MANIFEST = "split.json"
_FEATURES, _COUNTS = "features.", "counts."
_SPLIT_FACTS = ("method", "description", "short_users", "seed")
_STORE_ARRAYS = ("users", "items", "pairs", "parts", "candidates", "events", "types", "negatives")


def is_store(path: Path) -> bool:
    """Also true of a store that has lost any one file, so that it is reported as damaged."""
    names = ("pairs.offsets.npy", "pairs.items.npy")
    return any(os.path.isfile(path / name) for name in names)  # noqa: PTH113 - any name is safe here


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Refuses any place but a new one, an empty folder or, with `overwrite`, a store and nothing else."""
    with files.writing(folder):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        if not is_store(folder):
            raise StorageError(f"{folder} exists and is not a store. Choose another place for --out.")
        for path in folder.iterdir():
            is_array = path.suffix == ".npy" and path.name.split(".")[0] in _STORE_ARRAYS
            if not is_array and path.name not in (STORE_MANIFEST, ".DS_Store"):
                raise StorageError(
                    f"{folder} holds {path.name}, which is no part of a store. "
                    "Move that away, or choose another place for --out."
                )
    if not overwrite:
        raise StorageError(f"{folder} is a store already. Add --overwrite to replace it.")


def save_store(pieces: arrays.Pieces, folder: Path, source: str, config: ReadConfig, report: Report) -> None:
    """Writes a store, in place of any that is there. `report` is read after the last piece has come."""
    with files.replacing(folder) as partial:
        content = write_arrays(pieces, partial) | {"format": STORE_FORMAT, "source": source}
        content |= {"read_config": vars(config), "report": dataclasses.asdict(report)}
        files.write_sealed(partial / STORE_MANIFEST, content)


def open_store(folder: Path) -> Interactions:
    """Maps a store into memory without reading it. `Interactions.verify` checks the checksums."""
    try:
        manifest = migrations.store(files.read_sealed(folder / STORE_MANIFEST, newest_format=STORE_FORMAT))
        named = map_arrays(folder, manifest["arrays"])
    except files.DamagedError as error:
        raise files.DamagedError(f"{error}. {REMAKE}") from error
    config = ReadConfig.pick(manifest["read_config"])
    report = Report(**manifest["report"])
    return assemble(named, str(folder), config, report, Stored(folder.absolute(), manifest["checksums"]))


def spilled(pieces: arrays.Pieces, folder: Path) -> arrays.Arrays:
    """Whole arrays that lie in a scratch folder and not in memory."""
    return map_arrays(folder, _write_pieces(pieces, folder))


def save_split(split: Split, folder: Path) -> None:
    with files.atomic(folder) as partial:
        named = dict(split.arrays()) | arrays.flatten(new=split.new, types=split.event_types or None)
        named |= arrays.flatten(negatives=split.negative_events)
        named |= arrays.flatten(**{f"events.{part}": events for part, events in split.part_events.items()})
        named |= {_COUNTS + part: split.item_counts(part) for part in PARTS}
        for side, features in split.features.items():
            named |= {f"{_FEATURES}{side}.{name}": array for name, array in features.arrays().items()}
        content = write_arrays(named.items(), partial) | {
            "format": SPLIT_FORMAT,
            "features": {side: _describe(features) for side, features in split.features.items()},
            "task": split.task._asdict(),
            **{name: getattr(split, name) for name in _SPLIT_FACTS},
        }
        files.write_sealed(partial / SPLIT_MANIFEST, content)


def open_split(folder: Path, *, in_memory: bool = False) -> Split:
    """Maps a saved split into memory, after checking every file against its checksum.

    `in_memory` copies the arrays and checks the copies, so that nothing depends on the files afterwards.
    """
    manifest = migrations.split(files.read_sealed(folder / SPLIT_MANIFEST, newest_format=SPLIT_FORMAT))
    if in_memory:
        named = read_arrays(folder, manifest)
    else:
        files.verify(folder, manifest["checksums"])
        named = map_arrays(folder, manifest["arrays"])
    task = Task(**manifest["task"])
    split = Split(
        users=arrays.vocabulary_in(named, "users"),
        items=arrays.vocabulary_in(named, "items"),
        train=arrays.pairs_in(named, "train"),
        validation=arrays.pairs_in(named, "validation"),
        test=arrays.pairs_in(named, "test"),
        candidates=arrays.candidates_in(named),
        **{name: manifest[name] for name in _SPLIT_FACTS},
        features={side: _features(side, stored, named) for side, stored in manifest["features"].items()},
        new=arrays.pairs_in(named, "new") if "new.items" in named else None,
        event_types=arrays.vocabulary_in(named, "types"),
        part_events={
            part: events
            for part in PARTS
            if (events := arrays.events_in(named, f"events.{part}")) is not None
        },
        task=task._replace(targets=tuple(task.targets)),
        negative_events=arrays.negatives_in(named),
    )
    # These are outside the fingerprint, so that a run with them can be compared with one without.
    extras = (_FEATURES, _COUNTS, "new.", "negatives.", *EVENT_ARRAYS)
    own = {name: digest for name, digest in manifest["checksums"].items() if not name.startswith(extras)}
    object.__setattr__(split, "_checksums", own)
    counts = {part: named[_COUNTS + part] for part in PARTS if _COUNTS + part in named}
    object.__setattr__(split, "_counts", counts)
    return split


def _describe(features: Features) -> dict[str, Any]:
    columns = list(map(vars, features.schema.columns))
    return {"id_column": features.schema.id_column, "columns": columns, "report": features.report}


def _features(side: str, described: Mapping[str, Any], named: arrays.Arrays) -> Features:
    named = {name.removeprefix(f"{_FEATURES}{side}."): array for name, array in named.items()}
    columns = tuple(Column(**stored | {"mean": tuple(stored["mean"])}) for stored in described["columns"])
    schema = Schema(described["id_column"], columns, arrays.vocabulary_in(named, "values"), named["idf"])
    ids, entries = arrays.vocabulary_in(named, "ids"), arrays.pairs_in(named, "entries")
    numbers = named["numbers"].reshape(len(ids), sum(len(column.mean) for column in columns))
    return Features(side, ids, entries, numbers, schema, described["report"])


def write_arrays(pieces: arrays.Pieces, folder: Path) -> dict[str, Any]:
    """Returns what a manifest says of them."""
    return {"arrays": _write_pieces(pieces, folder), "checksums": files.checksums(folder)}


def _write_pieces(pieces: arrays.Pieces, folder: Path) -> dict[str, dict[str, Any]]:
    """Appends each piece to its file, and returns each array's type and length."""
    folder.mkdir()
    opened: dict[str, BinaryIO] = {}
    shapes: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        for name, piece in pieces:
            if name not in opened:
                opened[name] = stack.enter_context((folder / f"{name}.npy").open("wb"))
                opened[name].seek(arrays.HEADER_BYTES)
                shapes[name] = {"dtype": piece.dtype.str, "length": 0}
            opened[name].write(np.ascontiguousarray(piece, shapes[name]["dtype"]).data)
            shapes[name]["length"] += len(piece)
        for name, file in opened.items():
            file.seek(0)
            file.write(arrays.npy_header(np.dtype(shapes[name]["dtype"]), shapes[name]["length"]))
    return shapes


def read_arrays(folder: Path, manifest: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Copies the arrays into memory, and checks the very bytes that it keeps."""
    named = {}
    for name, shape in manifest["arrays"].items():
        path = folder / f"{name}.npy"
        try:
            content = path.read_bytes()
        except OSError as error:
            raise files.unreadable(path, error) from error
        if hashlib.sha256(content).hexdigest() != manifest["checksums"][path.name]:
            raise files.DamagedError(f"{path} is damaged (its checksum does not match)")
        named[name] = np.frombuffer(content, shape["dtype"], offset=arrays.HEADER_BYTES)
    return named


def map_arrays(folder: Path, shapes: Mapping[str, Mapping[str, Any]]) -> dict[str, NDArray[Any]]:
    """Trusts the sealed manifest for each type and length, and not the file's own header."""
    named = {}
    for name, shape in shapes.items():
        path, dtype = folder / f"{name}.npy", np.dtype(shape["dtype"])
        try:
            if path.stat().st_size != arrays.HEADER_BYTES + shape["length"] * dtype.itemsize:
                raise files.DamagedError(f"{path} is damaged (it has the wrong size)")
            named[name] = np.asarray(np.memmap(path, np.uint8, "r"))[arrays.HEADER_BYTES :].view(dtype)
        except OSError as error:
            raise files.unreadable(path, error) from error
    return named
