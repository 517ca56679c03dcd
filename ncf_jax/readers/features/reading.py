"""From files and frames to `Features`."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ncf_jax.config.data import SOURCES, FeatureConfig, ReadConfig
from ncf_jax.config.settings import flag
from ncf_jax.data.features import DISCRETE, Column, Features, Schema
from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.readers import limits
from ncf_jax.readers.features import cells, encoding, kinds
from ncf_jax.readers.features.encoding import Collector, Discrete, Numeric
from ncf_jax.readers.item_files import keyed_table
from ncf_jax.readers.table import BLANKS, EmptyError, NoId, Table, shown
from ncf_jax.readers.tolerant.literals import date_orders, decimal_mark
from ncf_jax.readers.tolerant.names import called, positions

FEW_MATCHED = 0.5  # of the log's ids, before that looks like a mistake


def for_log(
    sources: Mapping[str, Any], data: Interactions, config: FeatureConfig, like: Mapping[str, Features] = {}
) -> dict[str, Features]:
    """The features of each side, checked against the log. A side of `like` sets the columns of the same side."""
    features, found = {}, set()
    for side, source in sources.items():
        name = data.summary()["columns"][side.removesuffix("s")]
        earlier = like[side].schema if side in like else None
        features[side], named = read(source, side, config, data.read_config.encoding, name, earlier)
        features[side] = _match(features[side], getattr(data, side), data.source)
        found |= named
    if not like and (unknown := [each for each in config.feature_cols or () if each not in found]):
        if not sources:
            raise ConfigError(
                "--feature-cols applies to --item-features and --user-features. Add one of them."
            )
        columns = ", ".join(shown(name) for each in features.values() for name in each.report["columns"])
        raise DataError(f"--feature-cols names {shown(unknown[0])}, but the columns are {columns}.")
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


def read(
    source: Any,
    side: str,
    config: FeatureConfig | None,
    text_encoding: str | None = None,
    id_name: str | int | None = None,
    like: Schema | None = None,
) -> tuple[Features, set[str]]:
    """The features in a file or frame, and the entries of `--feature-cols` that name a column of it.

    `like` sets the columns and their kinds. Without a `config` it also sets the values that have a row.
    """
    key, entries = side.removesuffix("s"), (config and config.feature_cols) or ()
    known_as = like.id_column if like else id_name if isinstance(id_name, str) else None
    if isinstance(source, str | os.PathLike) and not os.fspath(source):
        raise ConfigError(f"{flag(SOURCES[side])} is empty. Name a file, or leave it out.")
    if getattr(source, "ndim", None) == 2 and not hasattr(source, "columns"):
        raise DataError(
            f"The {key} features are a matrix, which has no ids. Pass them with their ids, as in "
            f'{{"{key}": ids, "vector": dense_matrix}}.'
        )
    with keyed_table(source, key, ReadConfig(encoding=text_encoding)) as table:
        rows = _Rows(table, key, known_as, entries)
        seen, count = rows.survey()
        uses = {rows.names[rows.id]: f"the {key} id"}
        columns = rows.like(like) if like else rows.choose(seen, count, uses)
        collectors = {
            place: _collector(table, column, index, seen[place])
            for index, (place, column) in enumerate(columns.items())
        }
        lines, left_out = rows.collect(collectors)

    try:
        ids, used = Vocabulary.of(lines), list(collectors.values())
        owners = ids.rows(lines)
        if config:
            like = encoding.fit(rows.names[rows.id], used, owners, config.min_feature_count)
    except UnicodeEncodeError as error:
        raise DataError(f"{table.name}: {shown(error.object)} holds half of a Unicode character.") from None
    assert like is not None
    uses |= {collector.column.name: collector.description for collector in used}
    by_label = {
        name if name in (rows.header or ()) else f"column {name}": uses.get(name, "not used")
        for name in rows.names
    }
    report = {"source": table.name, "ids": len(ids), "columns": by_label, "left_out": dict(left_out)}
    return Features(side, ids, *encoding.encode(like, used, owners), like, report), set(rows.named)


class _Rows:
    """A table with a name for each column, and its column of ids."""

    def __init__(self, table: Table, key: str, known_as: str | None, entries: Sequence[str]) -> None:
        self.table, self.key, self.header = table, key, table.header
        wanted = {entry: kinds.name_and_kind(entry) for entry in entries}
        # A header of unusual names above text looks like data, unless one of its names is known.
        words = [
            each for each in (known_as, *(name for name, _ in wanted.values())) if each and not each.isdigit()
        ]
        if not self.header and any(called(word, table.sample[0]) for word in words):
            self.header = table.sample[0]
        header = self.header or [""] * table.width
        self.names = [
            name if name and header.index(name) == column else str(column + 1)
            for column, name in enumerate(header)
        ]
        self.named = {
            entry: (place, kind)
            for entry, (name, kind) in wanted.items()
            for place in positions(name, self.names)[:1]
        }
        self.is_selection = any(kind != kinds.ID for _, kind in self.named.values())
        given = [place for place, kind in self.named.values() if kind == kinds.ID]
        if known_as and known_as.isdigit() and int(known_as) <= len(header) and not header[int(known_as) - 1]:
            given.append(int(known_as) - 1)
        self.id = given[0] if given else kinds.id_position(table, self.names, key, known_as)

    def survey(self) -> tuple[list[Counter[str]], int]:
        """How often each column has each of its first distinct cells, and the number of rows."""
        seen, count = [Counter[str]() for _ in self.names], 0
        for _, _, row in self._read(Counter()):
            count += 1
            for counter, cell in zip(seen, row, strict=True):
                if cell in counter or (cell and len(counter) < kinds.SURVEYED):
                    counter[cell] += 1
        if not count:
            raise EmptyError(self.table.name)
        return seen, count

    def choose(self, seen: list[Counter[str]], count: int, uses: dict[str, str]) -> dict[int, Column]:
        """The columns to use, by position. `uses` is told why each other one is left out."""
        columns, named = {}, dict(self.named.values())
        for place, name in enumerate(self.names):
            if place == self.id or (self.is_selection and place not in named):
                continue
            column = kinds.column_of(self.table, name, named.get(place), seen[place], count)
            if isinstance(column, Column) and place not in named:
                if self.header and not self.header[place]:
                    column = "it has no name"
                elif kinds.is_free_text(column, seen[place]):
                    column = "nearly every cell differs, as in free text or ids"
            if isinstance(column, Column):
                columns[place] = column
            else:
                uses[name] = f"not used, since {column}"
        if not columns:
            reasons = "; ".join(f"{shown(name)} is {use}" for name, use in list(uses.items())[:12])
            raise DataError(
                f"{self.table.name} has no column of features: {reasons}. Name one with --feature-cols, or "
                "turn text into vectors with an embedding model first."
            )
        return columns

    def like(self, schema: Schema) -> dict[int, Column]:
        columns = {}
        for column in schema.columns:
            if not (found := positions(column.name, self.names)):
                raise DataError(
                    f"{self.table.name} has no column {shown(column.name)}, which the model was trained with. "
                    "Add it, empty where nothing is known."
                )
            columns[found[0]] = column
        return columns

    def collect(self, collectors: Mapping[int, Collector]) -> tuple[dict[str, int], Counter[str]]:
        """Hands each cell to its collector. Gives the line of each id, in order, and what was skipped."""
        lines: dict[str, int] = {}
        skipped = Counter[str]()
        for line, each, row in self._read(skipped):
            if each in lines:
                raise self.table.error(
                    line,
                    f"the {self.key} id {shown(each)} is also in {self.table.unit} {lines[each]}. Give each "
                    f"{self.key} one row, with several values of a column written as a|b",
                )
            lines[each] = line
            for place, collector in collectors.items():
                try:
                    collector.add(row[place])
                except ValueError as expected:
                    raise self.table.error(
                        line,
                        f"{shown(row[place])} in {shown(self.names[place])} is not {expected}. Mend "
                        "it or leave it empty, or train with another kind, as in --feature-cols NAME:tags",
                    ) from None
        return lines, skipped

    def _read(self, skipped: Counter[str]) -> Iterator[tuple[int, str, list[str]]]:
        """The number, the id and the cells of each row. A missing cell is empty."""
        trims = self.table.trims_ids
        for line, row in self.table.rows(skipped):
            each = row[self.id]
            if isinstance(each, NoId):
                raise self.table.error(line, f"the {self.key} id {shown(each)} {each.reason}")
            each, row = each.strip(BLANKS) if trims else each, [cell.strip(BLANKS) for cell in row]
            if len(each) > limits.ID_BYTES or "\0" in each or (trims and "\n" in each):
                raise self.table.error(
                    line, f"{shown(each)} cannot be an id. Check the columns and the quotes"
                )
            if not each:
                skipped[f"no {self.key} id"] += 1
            elif row != self.header:
                yield line, each, ["" if cells.is_missing(cell) else cell for cell in row]


def _collector(table: Table, column: Column, index: int, seen: Counter[str]) -> Collector:
    if column.kind in DISCRETE:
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
        if any(day.depends_on(orders) for day in days):
            raise DataError(
                f"{table.name}: the dates in {shown(column.name)} do not show which number is the month. Write them "
                "as in 2024-12-31, or choose the columns and their kinds with --feature-cols."
            )
        return Numeric(dataclasses.replace(column, date_order=orders[0] if len(orders) == 1 else ""), 1, ".")
    mark, unclear = decimal_mark(seen, table.separator == ";")
    if unclear:
        raise DataError(
            f"{table.name}: {shown(unclear)} in {shown(column.name)} could have a decimal mark or a mark between "
            "thousands. Write the column without marks between thousands, and with two or four decimal places."
        )
    return Numeric(column, 1, mark)


def _match(features: Features, ids: Vocabulary, log: str) -> Features:
    matched, source = int(np.count_nonzero(ids.rows(features.ids) != UNKNOWN)), features.report["source"]
    examples = (
        f"Its ids, from {shown(features.schema.id_column)}, are such as {shown(features.ids[0])}, and those of "
        f"{log} such as {shown(ids[0])}. If the ids are in another column, name it with --feature-cols NAME:id."
    ) + " A frame's index counts as a column once it has a name." * source.startswith("pandas ")
    if not matched:
        raise DataError(f"{source} matches none of the {features.of}. {examples}")
    if matched < FEW_MATCHED * min(len(ids), len(features.ids)):
        warn(f"{source} matches only {matched:,} of the {len(ids):,} {features.of}. {examples}")
    return dataclasses.replace(features, report=features.report | {"matched": matched, "in_log": len(ids)})
