"""From files and frames to `Features`."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ncf_jax.config.data import SOURCES, FeatureConfig, ReadConfig
from ncf_jax.config.settings import flag
from ncf_jax.data.features import DISCRETE, Categories, Column, Features, Schema
from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.readers.features import cells, encoding, kinds
from ncf_jax.readers.features.encoding import Collector, Discrete, Numeric
from ncf_jax.readers.features.rows import Rows
from ncf_jax.readers.item_files import keyed_table
from ncf_jax.readers.table import Table, shown
from ncf_jax.readers.tolerant.dates import date_orders, depends_on
from ncf_jax.readers.tolerant.literals import decimal_mark
from ncf_jax.readers.tolerant.names import positions

FEW_MATCHED = 0.5  # of the log's ids, before that looks like a mistake


def for_log(
    sources: Mapping[str, Any],
    data: Interactions,
    config: FeatureConfig,
    like: Mapping[str, Features] = {},
    for_cold_items: bool = False,
) -> dict[str, Features]:
    """The features of each side, checked against the log. A side of `like` sets the columns of the same side."""
    features, found = {}, set()
    for side, source in sources.items():
        name = data.summary()["columns"][side.removesuffix("s")]
        earlier = like[side].schema if side in like else None
        settings = data.read_config
        features[side], named = read(
            source, side, config, settings.encoding, name, earlier, settings.decimal, for_cold_items
        )
        features[side] = _match(features[side], getattr(data, side), data.source)
        found |= named
    for name in () if like else ("feature_cols", "feature_kinds"):
        if unknown := [entry for entry in getattr(config, name) or () if entry not in found]:
            if not sources:
                raise ConfigError(
                    f"{flag(name)} applies to --item-features and --user-features. Add one of them."
                )
            columns = ", ".join(shown(name) for side in features.values() for name in side.report["columns"])
            raise DataError(f"{flag(name)} names {shown(unknown[0])}, but the columns are {columns}.")
    return features


def further(source: Any, like: Features, text_encoding: str | None) -> Features:
    """More ids, with the very encoding that a model was trained on."""
    features, _ = read(source, like.of, None, text_encoding, None, like.schema)
    if (blank := np.flatnonzero(~features.present())).size:
        warn(
            f"{features.report['source']}: no feature that the model knows is given for "
            f"{counted(len(blank), like.of.removesuffix('s'))}, such as {shown(features.ids[int(blank[0])])}."
        )
    return features


def discrete_column(schema: Schema, name: str) -> int | None:
    """The index of the schema's column with that name or number, if it holds categories or tags."""
    found = positions(name, [column.name for column in schema.columns])
    return found[0] if found and schema.columns[found[0]].kind in DISCRETE else None


def categories(
    source: Any, name: str | None, text_encoding: str | None, like: Schema | None
) -> tuple[Vocabulary, dict[str, Categories]]:
    """The ids of an item file with their values in one column, or else in all that hold no vectors.

    A column is split as in `like` if it is there. No value is pooled, and numbers are taken as codes.
    """

    def trained(name: str) -> Column | None:
        return like.columns[index] if like and (index := discrete_column(like, name)) is not None else None

    column = trained(name) if name else None
    name = column.name if column else name
    with _table(source, "items", text_encoding) as table:
        known_as = like.id_column if like else None
        rows = Rows(table, "item", known_as, [name] if name else [], like if column or not name else None)
        if name and name not in rows.named:
            columns = ", ".join(map(shown, rows.names))
            raise ConfigError(f"No feature is called {name!r}: the columns of {table.name} are {columns}.")
        seen, _ = rows.survey()
        wanted = {rows.named[name][0]: name} if name else dict(enumerate(rows.names))
        collectors = {
            place: Discrete(trained(label) or kinds.discrete(label, seen[place]), 0)
            for place, label in wanted.items()
            if name or not (place == rows.id or kinds.are_vectors(label, list(seen[place])[:20]))
        }
        ids, _ = _collect(rows, collectors)
    found = {}
    for place, collector in collectors.items():
        schema = encoding.fit(wanted[place], [collector], len(ids), least=1)
        entries, numbers = encoding.encode(schema, [collector], len(ids))
        found[wanted[place]] = Features("items", ids, entries, numbers, schema, {}).categories(0)
    return ids, found


def read(
    source: Any,
    side: str,
    config: FeatureConfig | None,
    text_encoding: str | None = None,
    id_name: str | int | None = None,
    like: Schema | None = None,
    decimal: str = "auto",
    for_cold_items: bool = False,
) -> tuple[Features, set[str]]:
    """The features in a file or frame, and the entries of `--feature-cols` and `-kinds` that name a column of it.

    `like` sets the columns and their kinds. Without a `config` it also sets the values that have a row.
    """
    key, chosen = side.removesuffix("s"), (config and config.feature_cols) or ()
    known_as = like.id_column if like else id_name if isinstance(id_name, str) else None
    with _table(source, side, text_encoding) as table:
        rows = Rows(table, key, known_as, [*chosen, *((config and config.feature_kinds) or ())], like)
        seen, lines = rows.survey()
        uses = {rows.names[rows.id]: f"the {key} id"}
        if like:
            columns = {rows.position(column.name): column for column in like.columns}
        else:
            columns = _choose(rows, chosen, seen, lines, uses, for_cold_items)
        collectors = {
            place: _collector(table, column, index, seen[place], decimal)
            for index, (place, column) in enumerate(columns.items())
        }
        ids, left_out = _collect(rows, collectors)
        used = list(collectors.values())
        if config:
            like = encoding.fit(rows.names[rows.id], used, len(ids), config.min_feature_count)
    assert like is not None
    uses |= {collector.column.name: collector.description for collector in used}
    by_label = {
        name if name in (rows.header or ()) else f"column {name}": uses.get(name, "not used")
        for name in rows.names
    }
    report = {"source": table.name, "ids": len(ids), "columns": by_label, "left_out": dict(left_out)}
    report["merged"] = lines.total() - len(ids)
    entries, numbers = encoding.encode(like, used, len(ids))
    unlisted = {} if config else encoding.unlisted(like, used, ids)
    return Features(side, ids, entries, numbers, like, report, unlisted), set(rows.named)


@contextmanager
def _table(source: Any, side: str, text_encoding: str | None) -> Iterator[Table]:
    key = side.removesuffix("s")
    if isinstance(source, str | os.PathLike) and not os.fspath(source):
        raise ConfigError(f"{flag(SOURCES[side])} is empty. Name a file, or leave it out.")
    is_matrix = getattr(source, "ndim", None) == 2 and not hasattr(source, "columns")
    if is_matrix or (
        isinstance(source, Mapping) and any(hasattr(cells, "tocsr") for cells in source.values())
    ):
        raise DataError(
            f"The {key} features are a {'matrix, which has no ids' if is_matrix else 'sparse matrix'}. Pass them "
            f'as {{"{key}": ids, "vector": dense_matrix}}, or the columns that each row of a wide sparse matrix '
            f'has as {{"{key}": ids, "tags": matrix.tolil().rows}}.'
        )
    with keyed_table(source, key, ReadConfig(encoding=text_encoding)) as table:
        try:
            yield table
        except UnicodeEncodeError as error:
            raise DataError(
                f"{table.name}: {shown(error.object)} holds half of a Unicode character."
            ) from None


def _choose(
    rows: Rows,
    chosen: Sequence[str],
    seen: list[Counter[str]],
    lines: Counter[str],
    uses: dict[str, str],
    for_cold_items: bool,
) -> dict[int, Column]:
    """The columns to use, by position. `uses` is told why each other one is left out.

    Words add little to an item that has interactions, so titles are used only for cold items, or for want of all else.
    """
    table, columns, titles, named = rows.table, {}, {}, dict(rows.named.values())
    is_selection = any(entry in chosen and kind != kinds.ID for entry, (_, kind) in rows.named.items())
    if not is_selection and rows.is_log(lines):
        raise DataError(
            f"{table.name} looks like a log, whose other columns would give away the held-out interactions. Name "
            f"those that describe the {rows.key}s with --feature-cols."
        )
    for place, name in enumerate(rows.names):
        if place == rows.id or (is_selection and place not in named):
            continue
        column = kinds.column_of(table, name, named.get(place), seen[place], len(lines))
        if (
            isinstance(column, Column)
            and rows.key == "item"
            and not named.get(place)
            and kinds.has_words(column, seen[place])
        ):
            titles[place] = Column(name, "text")
        if isinstance(column, Column) and place not in named:
            if rows.header and not rows.header[place]:
                column = "it has no name"
            elif kinds.is_free_text(column, seen[place]):
                column = "nearly every cell differs, as in free text or ids"
                column += ". --items cold or the kind text would use its words" * (place in titles)
        if isinstance(column, Column):
            columns[place] = column
        else:
            uses[name] = f"not used, since {column}"
    if for_cold_items or not columns:
        columns = dict(sorted((columns | titles).items()))
    if not columns:
        reasons = "; ".join(f"{shown(name)} is {use}" for name, use in list(uses.items())[:12])
        raise DataError(
            f"{table.name} has no column of features: {reasons}. To use a column anyway, add --feature-kinds "
            "NAME:category, or NAME:text for its words."
        )
    return columns


def _collect(rows: Rows, collectors: Mapping[int, Collector]) -> tuple[Vocabulary, Counter[str]]:
    """Hands each cell to its collector, and merges the rows of each id. Gives the ids, and what was skipped."""
    owners, skipped = [], Counter[str]()
    for line, owner, row in rows.read(skipped):
        owners.append(owner)
        for place, collector in collectors.items():
            try:
                collector.add(row[place])
            except ValueError as expected:
                raise rows.table.error(
                    line,
                    f"{shown(row[place])} in {shown(rows.names[place])} is not {expected}. Mend it or leave it "
                    "empty, or train with another kind, as in --feature-kinds NAME:tags",
                ) from None
    ids = Vocabulary.of(owners)
    places = ids.rows(owners)
    for collector in collectors.values():
        collector.merge(places, len(ids))
    return ids, skipped


def _collector(table: Table, column: Column, index: int, seen: Counter[str], decimal: str) -> Collector:
    if column.kind in (*DISCRETE, "text"):
        return Discrete(column, index)
    if column.kind == "vector":
        if any("..." in cell for cell in seen):
            raise DataError(
                f"{table.name}: the vectors in {shown(column.name)} were cut short with '...' when the file was "
                "written, as NumPy does with long arrays. Save them as Parquet, or as lists."
            )
        return Numeric(column, len(column.mean) or len(cells.components(next(iter(seen)))) or 1, ".")
    if column.kind == "date":
        orders = date_orders(days := list(filter(None, map(cells.day, seen))))
        orders = [column.date_order] if column.date_order in orders else orders
        if any(depends_on(day, orders) for day in days):
            raise DataError(
                f"{table.name}: the dates in {shown(column.name)} do not show the order of day, month and year. "
                "Write them as in 2024-12-31, or train with --feature-kinds NAME:category."
            )
        return Numeric(dataclasses.replace(column, date_order=orders[0] if len(orders) == 1 else ""), 1, ".")
    given = {"point": ".", "comma": ","}.get(decimal, column.decimal)
    mark, unclear = decimal_mark(seen, table.separator == ";", given)
    if unclear:
        raise DataError(
            f"{table.name}: {shown(unclear)} in {shown(column.name)} could have a decimal mark or a mark between "
            "thousands. Train with --decimal point or --decimal comma, or write the column without such marks."
        )
    return Numeric(dataclasses.replace(column, decimal=given), 1, mark)


def _match(features: Features, ids: Vocabulary, log: str) -> Features:
    matched, source = int(np.count_nonzero(ids.rows(features.ids) != UNKNOWN)), features.report["source"]
    examples = (
        f"Its ids, from {shown(features.schema.id_column)}, are such as {shown(features.ids[0])}, and those of "
        f"{log} such as {shown(ids[0])}. If the ids are in another column, name it with --feature-kinds NAME:id."
    ) + " A frame's index counts as a column once it has a name." * source.startswith("pandas ")
    if not matched:
        raise DataError(f"{source} matches none of the {features.of}. {examples}")
    if matched < FEW_MATCHED * min(len(ids), len(features.ids)):
        warn(f"{source} matches only {matched:,} of the {len(ids):,} {features.of}. {examples}")
    return dataclasses.replace(features, report=features.report | {"matched": matched, "in_log": len(ids)})
