"""From any source to `Interactions`, in memory or in a store."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ncf_jax import console
from ncf_jax.config.data import ReadConfig
from ncf_jax.config.settings import flag
from ncf_jax.data import arrays, negatives, store
from ncf_jax.data.interactions import PARTS, TRAIN, Interactions, Report, assemble, flat
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers import filtering, kcore, movielens, numbering, staging
from ncf_jax.readers.formats import columnar
from ncf_jax.readers.formats.dispatch import open_table
from ncf_jax.readers.inputs import file_tables, with_columns
from ncf_jax.readers.sources import printable
from ncf_jax.readers.staging import Input
from ncf_jax.readers.table import File, ReadRequest, Table
from ncf_jax.readers.times import check_time_format
from ncf_jax.readers.workspace import QueryError, open_workspace


def read(
    source: Any, config: ReadConfig, has_targets: bool | None = False, is_appended: bool = False
) -> Interactions:
    """Reads a path, a glob, a folder, a store, a MovieLens name, a list of paths, or a table in memory.

    `has_targets` says that its event types will be told apart later, and None that `auto` decides.
    What `is_appended` to a run may consist of negative events alone.
    """
    if (data := _already_read(source, config)) is not None:
        return data
    with _parsed(source, config, has_targets=has_targets, is_appended=is_appended) as (name, pieces, report):
        return assemble(arrays.joined(pieces), name, config, report)


def read_history(source: Any, config: ReadConfig, has_targets: bool = False) -> Interactions:
    """Every row of a source as an event with its kind, in the order given. No return is applied, and no k-core."""
    if (data := _already_read(source, config)) is not None:
        data.verify()
        return _as_read(data)
    unfiltered = dataclasses.replace(config, min_per_user=1, min_per_item=1)
    with _parsed(source, unfiltered, is_history=True, has_targets=has_targets) as (name, pieces, report):
        return assemble(arrays.joined(pieces), name, config, report)


def _as_read(data: Interactions) -> Interactions:
    users, items, events = data.users, data.items, data.events().with_kinds()
    if log := data.negative_events:
        users, items = users.union(log.users), items.union(log.items)
        events = negatives.as_read(
            events.renumbered(users.rows(data.users), items.rows(data.items), len(users)),
            log.events.renumbered(users.rows(log.users), items.rows(log.items), len(users)),
        )
    return Interactions(
        users,
        items,
        events.merged(),
        data.source,
        data.read_config,
        data.report,
        kept_events=events,
        event_types=data.event_types,
    )


def prepare(source: Any, out: Path, config: ReadConfig, *, overwrite: bool = False) -> Interactions:
    """Reads `source` into a store at `out`, in bounded memory, and opens that store."""
    store.check_destination(out, overwrite=overwrite)
    if (data := _already_read(source, config)) is not None:
        data.verify()
        store.save_store(flat(data).items(), out, data.source, data.read_config, data.report)
    else:
        with _parsed(source, config, beside=out) as (name, pieces, report):
            store.save_store(pieces, out, name, config, report)
    return store.open_store(out)


def header(source: Any, config: ReadConfig) -> list[str]:
    """The names of the columns in its first table, if it has any. A pipe could not be read again, and has none."""
    if any(Path(path).is_fifo() for path in _paths(source)):
        return []
    with open_workspace() as workspace:
        request = ReadRequest(config, workspace)
        if paths := _paths(source):
            return next(file_tables(paths, request, Report()))[1].header or []
        return open_table(_frames(source)[0], request).header or []


def is_read(source: Any) -> bool:
    """Whether its reading flags are settled already."""
    paths = _paths(source)
    return isinstance(source, Interactions) or (len(paths) == 1 and store.is_store(Path(paths[0])))


def _already_read(source: Any, config: ReadConfig) -> Interactions | None:
    if not is_read(source):
        return None
    data = source if isinstance(source, Interactions) else store.open_store(Path(_paths(source)[0]))
    what = "data that has been read already" if data is source else f"the store {data.source}"
    for name, default in vars(ReadConfig()).items():
        fitting = default, getattr(data.read_config, name)
        if getattr(config, name) not in fitting and not config.is_inherited(name):
            raise ConfigError(f"{flag(name)} cannot be applied to {what}. Give it when the original is read.")
    return data


def _paths(source: Any) -> list[str]:
    """The paths that a source consists of, if it does."""
    members = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(each, str | os.PathLike) for each in members):
        return []
    return [os.path.expanduser(os.fsdecode(each)) for each in members]  # noqa: PTH111 - keeps the spelling


def _frames(source: Any) -> list[Any]:
    return source if isinstance(source, list) and source and all(map(columnar.is_frame, source)) else [source]


@contextmanager
def _parsed(
    source: Any,
    config: ReadConfig,
    beside: Path | None = None,
    is_history: bool = False,
    has_targets: bool | None = False,
    is_appended: bool = False,
) -> Iterator[tuple[str, arrays.Pieces, Report]]:
    """The name of a source, the arrays of its `Interactions`, and a report that is complete after the last."""
    check_time_format(config.time_format)
    report, paths = Report(), _paths(source)
    name = ", ".join(map(printable, paths[:3])) + (", ..." if len(paths) > 3 else "")
    if name in movielens.CHECKSUMS and not Path(name).exists():
        paths = [str(movielens.archive(name))]
        report.notes.append(movielens.LICENCE)
    with open_workspace(beside) as workspace:
        request = ReadRequest(config, workspace)
        tables: Iterable[tuple[int | None, Table]]
        if paths:
            tables = file_tables(paths, request, report)
        elif isinstance(source, list) and source and isinstance(source[0], File):
            tables = file_tables(source, request, report)
            name = ", ".join(file.name for file in source[:3]) + (", ..." if len(source) > 3 else "")
        else:
            tables = [(None, open_table(frame, request)) for frame in _frames(source)]
            name = tables[0][1].name
        keep = partial(filtering.keep, source=name, is_history=is_history, has_targets=has_targets)
        workspace.number_rows(is_history)
        inputs = with_columns(tables, config, report)
        yield name, _pieces(inputs, name, request, report, keep, is_appended), report


def _pieces(
    inputs: Iterable[Input],
    name: str,
    request: ReadRequest,
    report: Report,
    keep: Callable[..., filtering.Kept],
    is_appended: bool,
) -> arrays.Pieces:
    config, workspace = request.config, request.workspace
    try:
        with console.progress("Reading", 1) as advance:
            staged = staging.stage(inputs, config, workspace, report)
            advance(0.4, "")
            whole = numbering.number(staged, kept := keep(staged), advance)
            has_negatives = "kind" in kept.columns and "place" not in kept.columns
            if config.min_per_user == config.min_per_item == 1 and not has_negatives:
                yield from whole
            else:
                spilled = store.spilled(whole, workspace.new_path())
                workspace.close()
                if not len(spilled["pairs.items"]) and not is_appended:
                    raise filtering.nothing_left(staged, name)
                yield from kcore.pieces(spilled, name, config, report)
    except QueryError as error:
        raise DataError(
            f"{name} cannot be read ({error}). Check it for damage, or export it again."
        ) from error
    if report.parts and not report.parts[PARTS[TRAIN]]:
        raise DataError(f"The ready split {name} has no interactions to train on. Check its train file.")
