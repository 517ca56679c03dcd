"""Opens the tables of one log, chooses their columns, and checks that they belong together."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ncf_jax.config.data import ROLE_COLUMNS, ReadConfig
from ncf_jax.config.settings import flag
from ncf_jax.data.interactions import PARTS, TRAIN, Report
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.readers import baskets, columns, sources
from ncf_jax.readers.formats import delimited
from ncf_jax.readers.formats.dispatch import open_table
from ncf_jax.readers.formats.text import as_text
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Input
from ncf_jax.readers.table import Columns, EmptyError, File, Format, ReadRequest, Table, shown
from ncf_jax.readers.tolerant.fields import SPACE
from ncf_jax.readers.tolerant.names import plain

# The files of MovieLens and of He's split.
_KNOWN_LAYOUTS = re.compile(
    r"(^|[/\\])(u\.data|u[1-5ab]\.(base|test)|ratings\.dat|.*\.(train|test)\.rating)(\.\w+)?$"
)
# The flags that would be ignored in each format.
_REFUSED_FLAGS = {
    Format.DELIMITED: ("sheet",),
    Format.LISTS: ("sheet", *ROLE_COLUMNS),
    Format.JSON: ("sheet", "layout"),
    Format.WORKBOOK: ("separator", "encoding"),
    Format.PARQUET: ("separator", "encoding", "layout", "sheet"),
    Format.MEMORY: ("separator", "encoding", "layout", "sheet"),
}


def file_tables(
    paths: Sequence[str | File], request: ReadRequest, report: Report
) -> Iterator[tuple[int | None, Table]]:
    """Each table that has rows, with its part in a ready split or None."""
    empty, any_rows = None, False
    for part, file in sources.files_of(paths, request.workspace, report):
        try:
            is_negatives = part == CANDIDATES
            table = delimited.negatives(as_text(file, request)) if is_negatives else open_table(file, request)
        except EmptyError as error:
            empty = empty or error
            report.notes.append(f"{file.name} has no rows")
            continue
        if file.partitions and table.format is not Format.LISTS:
            own = set(map(plain, table.names))
            partitions = {name: cell for name, cell in file.partitions.items() if plain(name) not in own}
            table = replace(table, partitions=partitions)
        elif file.partitions and part is None:
            request.warn_once(
                "partitions",
                f"{file.name} holds lists of items, so the columns in its path are not read and every item "
                "counts as a positive. To choose among the folders, give a glob in quotes.",
            )
        # A later file may be too regular to show by itself whether it has lists or columns.
        is_lists = table.format is Format.LISTS
        if is_lists or (not any_rows and not table.header and table.separator == SPACE):
            config = replace(request.config, layout="lists" if is_lists else "no-header")
            request = replace(request, config=config)
        any_rows = True
        yield part, table
    if empty and not any_rows:
        raise empty


def with_columns(
    tables: Iterable[tuple[int | None, Table]], settings: ReadConfig, report: Report
) -> Iterator[Input]:
    """Chooses the columns of each table, and describes the first in the report."""
    first, first_event = None, Columns()
    for part, table in tables:
        table = table if table.format is Format.LISTS else baskets.unnest(table, settings)
        config = columns.applicable(table, settings)
        if first and (part is None) != (report.parts is None):
            raise DataError(
                f"{table.name}: a ready split cannot be read together with other data. Read one alone."
            )
        if part is not None:
            _refuse_flags(config, "a ready split, which is used as it is", "min_per_user", "min_per_item")
            report.parts = dict.fromkeys(PARTS, 0)
        if part != CANDIDATES:
            what = f"{table.name}, which is {table.format.value}"
            _refuse_flags(config, what, *_REFUSED_FLAGS[table.format])
            if config.layout == "lists" and table.format is not Format.LISTS:
                _refuse_flags(config, what, "layout")
        if first:
            chosen = _like_first(part or TRAIN, table, first, config, report)
            event = first_event if chosen is first.columns else _event_columns(table, chosen, config)
        else:
            chosen = columns.choose(table, config)
            first = Input(part or TRAIN, table, chosen)
            event = first_event = _event_columns(table, chosen, config)
            _describe(table, chosen | event, config, report)
            guessed = _guessed_roles(table, chosen, config, is_ready=part is not None)
            if warning := guessed or baskets.warning(table, chosen, config):
                warn(warning)
        needs_types = config.events and not config.is_inherited("events") and (part or TRAIN) == first.part
        if needs_types and "event" not in event:
            problem = f"{table.name} has no column of event types for --events"
            raise DataError(f"{problem}. {columns.listing(table)} Name one with --event-col.")
        yield Input(part or TRAIN, table, chosen | event)


def _event_columns(table: Table, chosen: Columns, config: ReadConfig) -> Columns:
    """Statuses are event types too only where a flag says so."""
    event, status = columns.event_column(table, chosen, config), columns.status_column(table, chosen, config)
    is_unasked = [*event.values()] == [*status.values()] and not config.events and config.event_col is None
    return status if is_unasked else event | status


def _like_first(part: int, table: Table, first: Input, config: ReadConfig, report: Report) -> Columns:
    """The columns of a later table, which must agree with those of the first."""
    if table.format is Format.LISTS:
        return columns.choose(table, config)
    # Pieces cut from one file have its columns, though only the first has its header.
    if not table.header and first.table.sample and table.width == first.table.width:
        from_path = any(found[0] >= table.width for found in first.columns.values())
        if not from_path or list(table.partitions) == list(first.table.partitions):
            return first.columns
    chosen = columns.choose(table, config)
    if part == first.part and (chosen.keys() != first.columns.keys() or not table.header):
        raise DataError(
            f"{table.name} does not have the same columns as {first.table.name}, so they are not parts of one "
            "log. Give the path of one file, or a glob in quotes that matches only the parts."
        )
    if table.header and first.table.header:
        labels = columns.labels(table, chosen)
        for role, name in columns.labels(first.table, first.columns).items():
            note = f"the {role} is {name!r} in some files and {labels.get(role)!r} in others"
            if labels.get(role, name) != name and note not in report.notes:
                report.notes.append(note)
    return chosen


def _describe(table: Table, chosen: Columns, config: ReadConfig, report: Report) -> None:
    if "time" not in chosen:
        _refuse_flags(
            config, f"{table.name}, in which no time column was found (see --time-col)", "time_format"
        )
    report.form = table.description
    report.notes += table.notes
    if table.format is not Format.LISTS:
        report.columns = columns.labels(table, chosen)
        report.notes += columns.notes(table, chosen, config)


def _guessed_roles(table: Table, chosen: Columns, config: ReadConfig, is_ready: bool) -> str | None:
    """A warning for a file whose roles come from position, unless its name shows a published layout."""
    if table.format is Format.MEMORY or _KNOWN_LAYOUTS.search(table.name):
        return None
    if table.format is not Format.LISTS:
        return columns.by_position(table, chosen, config)
    if is_ready or config.layout == "lists":
        return None
    _, (user, item) = next(table.rows(Counter()))
    return (
        f"{table.name} has no header, so each line was taken for a user (such as {shown(user)}) and then "
        f"their items (such as {shown(item)}). Confirm that with --layout lists. If the lines are baskets, "
        "put an id in front of each."
    )


def _refuse_flags(config: ReadConfig, what: str, *names: str) -> None:
    for name in names:
        if getattr(config, name) != getattr(ReadConfig(), name) and not config.is_inherited(name):
            raise ConfigError(f"{flag(name)} does not apply to {what}. Leave it out.")
