"""From any source to `Interactions`, in memory or in a store."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.config.settings import flag
from ncf_jax.data import arrays, store
from ncf_jax.data.interactions import Interactions, Report, assemble, flat
from ncf_jax.errors import ConfigError
from ncf_jax.readers import cores, movielens


def read(source: Any, config: ReadConfig) -> Interactions:
    """Reads a path, a glob, a folder, a store, a MovieLens name, a list of paths, or a table in memory."""
    if (data := _already_read(source, config)) is not None:
        return data
    with _parsed(source, config) as (name, pieces, report):
        return assemble(arrays.joined(pieces), name, config, report)


def read_history(source: Any, config: ReadConfig) -> tuple[Interactions, NDArray[np.bool_]]:
    """Every pair of a source with its value, and a mask of the pairs that `read` keeps as positives.

    Rows that are labelled 0 or fall below `config.min_value` stay, because the user has seen those items.
    """
    if (data := _already_read(source, config)) is not None:
        return data, np.ones(len(data), bool)
    unfiltered = dataclasses.replace(config, min_per_user=1, min_per_item=1)
    with _parsed(source, unfiltered, keep_negatives=True) as (name, pieces, report):
        named = arrays.joined(pieces)
    data, positive = assemble(named, name, config, report), named["positive"]
    if config != unfiltered:
        positive = cores.within(data.pairs, positive, len(data.items), config)
    return data, positive


def prepare(source: Any, out: Path, config: ReadConfig, *, overwrite: bool = False) -> Interactions:
    """Reads `source` into a store at `out`, in bounded memory, and opens that store."""
    store.check_destination(out, overwrite=overwrite)
    if (data := _already_read(source, config)) is not None:
        data.verify()
        store.save_store(flat(data).items(), out, data.source, data.read_config, data._report)
    else:
        with _parsed(source, config, beside=out) as (name, pieces, report):
            store.save_store(pieces, out, name, config, report)
    return store.open_store(out)


def _already_read(source: Any, config: ReadConfig) -> Interactions | None:
    paths = _paths(source)
    if isinstance(source, Interactions):
        data, what = source, "data that has been read already"
    elif len(paths) == 1 and store.is_store(Path(paths[0])):
        data, what = store.open_store(Path(paths[0])), f"the store {paths[0]}"
    else:
        return None
    for name, value in vars(config).items():
        if value not in (getattr(ReadConfig(), name), getattr(data.read_config, name)):
            raise ConfigError(f"{flag(name)} cannot be applied to {what}. Give it when the original is read.")
    return data


def _paths(source: Any) -> list[str]:
    """The paths that a source consists of, if it does."""
    members = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(each, str | os.PathLike) for each in members):
        return []
    return [os.path.expanduser(os.fsdecode(each)) for each in members]  # noqa: PTH111 - keeps the spelling


@contextmanager
def _parsed(
    source: Any, config: ReadConfig, beside: Path | None = None, keep_negatives: bool = False
) -> Iterator[tuple[str, arrays.Pieces, Report]]:
    # Opening a store needs none of the parsers.
    from ncf_jax.readers import parsing, sources, workspace

    report, paths = Report(), _paths(source)
    name = ", ".join(map(sources.printable, paths[:3])) + (", ..." if len(paths) > 3 else "")
    if name in movielens.CHECKSUMS and not Path(name).exists():
        paths = [str(movielens.archive(name))]
        report.notes.append(movielens.LICENCE)
    with workspace.opened(beside) as scratch:
        if paths:
            tables = parsing.file_tables(paths, config, scratch, report)
        else:
            table = parsing.frame_table(source, config, scratch)
            name, tables = table.name, iter([(None, table)])
        yield name, parsing.pieces(tables, name, config, scratch, report, keep_negatives), report
