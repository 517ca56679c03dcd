"""From files or a frame to arrays: find the tables, stage them, keep the positives, number the ids."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from ncf_jax import console
from ncf_jax.config.data import ReadConfig
from ncf_jax.data import arrays, store
from ncf_jax.data.interactions import PARTS, TEST, TRAIN, Report
from ncf_jax.errors import DataError
from ncf_jax.readers import cores, filtering, numbering, sources, times
from ncf_jax.readers.formats import columns, frames, lists, opening
from ncf_jax.readers.formats.encodings import as_text
from ncf_jax.readers.formats.table import Columns, EmptyError, Table, refuse_flags, shown
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Staging
from ncf_jax.readers.workspace import QueryError, Workspace

# Each table with its part in a ready split, or None.
Tables = Iterator[tuple[int | None, Table]]


def file_tables(paths: Sequence[str], config: ReadConfig, workspace: Workspace, report: Report) -> Tables:
    empty, any_rows = None, False
    for part, file in sources.files_of(paths, workspace, report):
        try:
            if part == CANDIDATES:
                table = lists.negatives(as_text(file, config.encoding, workspace))
            else:
                table = opening.table(file, config, workspace)
        except EmptyError as error:
            empty = empty or error
            report.notes.append(f"{file.name} has no rows")
            continue
        # A later file may be too regular to show by itself whether it has lists or columns.
        if lists.LISTS in table.form:
            config = dataclasses.replace(config, layout="lists")
        elif not any_rows and not table.header and "separated by spaces" in table.form:
            config = dataclasses.replace(config, layout="no-header")
        any_rows = True
        yield part, table
    if empty and not any_rows:
        raise empty


def frame_table(source: Any, config: ReadConfig, workspace: Workspace) -> Table:
    refuse_flags(config, "data in memory", "separator", "encoding", "layout", "sheet")
    return frames.table(source, workspace)


def pieces(
    tables: Tables,
    source: str,
    config: ReadConfig,
    workspace: Workspace,
    report: Report,
    keep_negatives: bool,
) -> arrays.Pieces:
    """The arrays of `Interactions`, piece by piece. `report` is complete after the last."""
    times.check_format(config.time_format)
    staging = Staging(workspace, config, report)
    try:
        with console.progress("Reading", 1) as advance:
            is_ready = _stage(tables, staging)
            advance(0.4, "")
            kept = filtering.keep(staging, source, keep_negatives)
            whole = numbering.pieces(staging, kept, is_ready, advance)
            if config.min_per_user == config.min_per_item == 1:
                yield from whole
            else:
                spilled = store.spilled(whole, workspace.new_path())
                workspace.close()
                yield from cores.pieces(spilled, source, config, report)
    except QueryError as error:
        raise DataError(
            f"{source} cannot be read ({error}). Check it for damage, or export it again."
        ) from error
    if report.parts and not report.parts[PARTS[TRAIN]]:
        raise DataError(f"The ready split {source} has no interactions to train on. Check its train file.")


def _stage(tables: Tables, staging: Staging) -> bool:
    """Stages every table, and returns whether they are a ready split."""
    config, report = staging.config, staging.report
    kinds = set()
    for part, table in tables:
        kinds.add(part is None)
        if len(kinds) > 1:
            raise DataError(
                f"{table.name}: a ready split cannot be read together with other data. Read one alone."
            )
        if part is not None:
            refuse_flags(config, "a ready split, which is used as it is", "min_per_user", "min_per_item")
        chosen = _columns(part or TRAIN, table, staging)
        if not staging.tables:
            _describe(table, chosen, config, report)
        staging.add(part or TRAIN, table, chosen, Report() if part == CANDIDATES else report)
    staging.finish()
    _check_candidates(staging)
    return kinds == {False}


def _check_candidates(staging: Staging) -> None:
    """A test item with nothing to be ranked against would count as a hit."""
    names = [table.name for part, table, _ in staging.tables if part == CANDIDATES]
    query = f"""
        SELECT min(user) FROM (
            SELECT user FROM usable WHERE part = {TEST}
            EXCEPT SELECT user FROM usable WHERE part = {CANDIDATES}
        )
    """
    if names and (user := staging.workspace.one(query)) is not None:
        raise DataError(
            f"{names[0]} has no negatives for the test user {shown(user)}, so it is incomplete or belongs to "
            "another split. Replace it, or move it away to evaluate without given candidates."
        )


def _columns(part: int, table: Table, staging: Staging) -> Columns:
    if table.columns:
        if part != CANDIDATES:
            refuse_flags(staging.config, "lists of items", "user_col", "item_col", "time_col", "value_col")
        return table.columns
    if not staging.tables:
        return columns.choose(table, staging.config)
    first_part, first, first_columns = staging.tables[0]
    # Pieces cut from one file have its columns, though only the first has its header.
    if not table.header and first.sample and len(table.sample[0]) == len(first.sample[0]):
        return first_columns
    chosen = columns.choose(table, staging.config)
    if part == first_part and (chosen.keys() != first_columns.keys() or not table.header):
        raise DataError(
            f"{table.name} does not have the same columns as {first.name}, so they are not parts of one log. "
            "Give the path of one file, or a glob in quotes that matches only the parts."
        )
    if table.header and first.header:
        labels = columns.labels(table, chosen)
        for role, name in columns.labels(first, first_columns).items():
            note = f"the {role} is {name!r} in some files and {labels.get(role)!r} in others"
            if labels.get(role, name) != name and note not in staging.report.notes:
                staging.report.notes.append(note)
    return chosen


def _describe(table: Table, chosen: Columns, config: ReadConfig, report: Report) -> None:
    for role, name in (("time", "time_format"), ("value", "decimal")):
        if role not in chosen:
            refuse_flags(
                config, f"{table.name}, in which no {role} column was found (see --{role}-col)", name
            )
    report.form = table.form
    report.notes += table.notes
    if not table.columns:
        report.columns = columns.labels(table, chosen)
        report.notes += columns.notes(table, chosen, config)
