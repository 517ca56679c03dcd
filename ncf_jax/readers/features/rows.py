"""The rows of a feature table: their ids, the names of their columns, and a survey of their cells."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from ncf_jax.data.features import Schema
from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.features import cells, kinds
from ncf_jax.readers.table import BLANKS, EmptyError, NoId, Row, Table, shown
from ncf_jax.readers.tolerant.literals import has_digit, is_number
from ncf_jax.readers.tolerant.names import called, id_columns, plain, positions

_LONG_FORM = r"(feature|attribute|property|key|field)(name)?", r"(feature|attribute|property)?value"


class Rows:
    """A table with a name for each column, and its column of ids.

    Attributes:
        named: The position and the kind that each of the given `NAME:KIND` entries has, if its column is here.
    """

    def __init__(
        self, table: Table, key: str, known_as: str | None, entries: Sequence[str], like: Schema | None
    ) -> None:
        self.key, self.table, self.header = key, table, table.header
        wanted = {entry: kinds.name_and_kind(entry) for entry in entries}
        # A header of unusual names looks like data, unless one of them is known, or stands above numbers.
        words = [
            name for name in (known_as, *(name for name, _ in wanted.values())) if name and not name.isdigit()
        ]
        is_known = any(called(word, table.sample[0]) for word in words)
        if not self.header and (is_known or (not like and _starts_with_names(table))):
            self.header = table.sample[0]
        self._find_columns(known_as, wanted)
        if self._pivot([column.name for column in like.columns] if like else []):
            self._find_columns(self.names[self.id], wanted)

    def read(self, skipped: Counter[str]) -> Iterator[tuple[int, str, list[str]]]:
        """The number, the id and the cells of each row. A missing cell is empty."""
        trims = self.table.trims_ids
        for line, row in self.table.rows(skipped):
            owner = row[self.id]
            if isinstance(owner, NoId):
                raise self.table.error(line, f"the {self.key} id {shown(owner)} {owner.reason}")
            owner, row = owner.strip(BLANKS) if trims else owner, [cell.strip(BLANKS) for cell in row]
            if len(owner) > limits.ID_BYTES or "\0" in owner or (trims and "\n" in owner):
                raise self.table.error(line, f"{shown(owner)} cannot be an id. Check the columns and quotes")
            if not owner:
                skipped[f"no {self.key} id"] += 1
            elif row != self.header:
                yield line, owner, ["" if cells.is_missing(cell) else cell for cell in row]

    def survey(self) -> tuple[list[Counter[str]], Counter[str]]:
        """How many ids have each of a column's first distinct cells, and how many rows each id has.

        The further rows of an id only show whether a cell is shared, so that copies of a row change nothing.
        """
        seen, lines = [Counter[str]() for _ in self.names], Counter[str]()
        first_owners: list[dict[str, str]] = [{} for _ in self.names]
        for _, owner, row in self.read(skipped := Counter[str]()):
            lines[owner] += 1
            is_new = lines[owner] == 1
            for counter, first, cell in zip(seen, first_owners, row, strict=True):
                if cell in counter:
                    counter[cell] += is_new or (counter[cell] == 1 and first[cell] != owner)
                elif cell and len(counter) < kinds.SURVEYED:
                    counter[cell], first[cell] = 1, owner
        if not lines and skipped[f"no {self.key} id"]:
            raise DataError(
                f"{self.table.name}: {shown(self.names[self.id])} has no {self.key} ids. If they are in another "
                "column, name it with --feature-kinds NAME:id."
            )
        if not lines:
            raise EmptyError(self.table.name)
        return seen, lines

    def position(self, name: str) -> int:
        """Of a column that a model was trained with."""
        if not (found := positions(name, self.names)):
            raise DataError(
                f"{self.table.name} has no column {shown(name)}, which the model was trained with. "
                "Add it, empty where nothing is known."
            )
        return found[0]

    def is_log(self, lines: Counter[str]) -> bool:
        """Whether many ids repeat, beside the ids of the other side."""
        others = id_columns("user" if self.key == "item" else "item", self.names)
        return len(lines) < 0.9 * lines.total() and any(plain(self.names[place]) != "id" for place in others)

    def _find_columns(self, known_as: str | None, wanted: dict[str, tuple[str, str | None]]) -> None:
        header = self.header or [""] * self.table.width
        self.names = [
            name if name and header.index(name) == n else str(n + 1) for n, name in enumerate(header)
        ]
        self.named = {
            entry: (place, kind)
            for entry, (name, kind) in wanted.items()
            for place in positions(name, self.names)[:1]
        }
        given = [place for place, kind in self.named.values() if kind == kinds.ID]
        if known_as and known_as.isdigit() and int(known_as) <= len(header) and not header[int(known_as) - 1]:
            given.append(int(known_as) - 1)
        self.id = given[0] if given else kinds.id_position(self.table, self.names, self.key, known_as)

    def _pivot(self, stored: list[str]) -> bool:
        """Gives each feature of `id, feature, value` rows a column, unless a model has read them as they are."""
        words = list(map(plain, self.names))
        found = [n for pattern in _LONG_FORM for n, word in enumerate(words) if re.fullmatch(pattern, word)]
        is_stored = any(self.names[n] in stored for n in found)
        if len(found) != 2 or self.id in found or len(words) > 4 or is_stored:
            return False
        of_ids: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        lines, left_out = dict[str, int](), Counter[str]()
        for line, owner, row in self.read(left_out):
            of_ids[owner][row[found[0]]].append(row[found[1]])
            lines.setdefault(owner, line)
        names = stored or sorted({name for values in of_ids.values() for name in values})
        limits.check_columns(self.table.name, len(names))

        def rows(skipped: Counter[str]) -> Iterator[Row]:
            skipped.update(left_out)
            for owner, values in of_ids.items():
                for row in zip_longest([""], *(values.get(name, ()) for name in names), fillvalue=""):
                    yield lines[owner], [owner, *row[1:]]

        self.header = [self.names[self.id], *names]
        self.table = dataclasses.replace(self.table, header=self.header, rows=rows)
        return True


def _starts_with_names(table: Table) -> bool:
    """Whether the first row of a file has only words, and one of them above what are mostly numbers."""
    if not table.trims_ids or any(has_digit(cell) or cells.is_missing(cell) for cell in table.sample[0]):
        return False
    columns = (
        [cell for cell in column if not cells.is_missing(cell)]
        for column in zip(*table.sample[1:], strict=True)
    )
    return any(sum(map(is_number, column)) > 0.8 * len(column) for column in columns)
