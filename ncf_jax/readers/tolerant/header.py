"""Header detection: finds the header and the width of a table, and the rows that are not data."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ncf_jax.data.interactions import counted
from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.table import BLANKS, MISSING, SAMPLE_ROWS, EmptyError, ReadRequest, Row, Table, shown
from ncf_jax.readers.tolerant.literals import has_digit, is_date, is_number
from ncf_jax.readers.tolerant.names import ROLES, called, id_columns, named_for

ROWS_ABOVE_HEADER = 50
TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# The rules of a drawn table, a code fence, and the last line that a database shell prints.
_DECORATION = re.compile(
    r"[-+=|: ]*[-=]{3}[-+=|: ]*|```\w*|\(\d+ rows?( affected)?\)|\d+ rows? in set.*|\x1a"
)


@dataclass(frozen=True)
class Layout:
    """Where the data lies among the rows of a text file or a sheet."""

    name: str
    unit: str
    header: list[str] | None
    width: int
    start: int  # the number of the first row of data
    sample: list[list[str]]
    regular: bool  # whether the sample held only rows of data, as a strict reader needs
    notes: tuple[str, ...]
    ragged: bool

    def table(self, records: Callable[[], Iterable[Row]], **more: Any) -> Table:
        shared = {name: getattr(self, name) for name in ("name", "unit", "header", "sample", "notes")}
        return Table(rows=lambda skipped: self.body(records(), skipped), **shared, **more)

    def body(self, records: Iterable[Row], skipped: Counter[str]) -> Iterator[Row]:
        """The rows of data, all of one width. Any other row is either counted in `skipped` or an error."""
        total, totals_are_ids = None, False
        for number, cells in records:
            if number < self.start:
                continue
            first = cells[0].strip(BLANKS)
            if len(cells) != self.width or not first[:1].isalnum():
                if reason := _not_data(cells, self.width):
                    skipped[reason] += 1
                    continue
                cells = self._fit(number, cells)
            if total:
                yield total
                total, totals_are_ids = None, True
            if not totals_are_ids and TOTAL.fullmatch(first):
                total = number, cells
            else:
                yield number, cells
        if total:
            skipped["totals"] += 1

    def _fit(self, number: int, cells: list[str]) -> list[str]:
        if len(cells) >= self.width and not "".join(cells[self.width :]).strip(BLANKS):
            return cells[: self.width]
        if self.ragged:
            return (cells + [""] * self.width)[: self.width]
        if TOTAL.fullmatch(cells[0].strip(BLANKS)):
            return [cells[0], *[""] * (self.width - 1)]
        remedy = (
            "Put quotes around a field that holds the separator" if len(cells) > self.width else "Mend it"
        )
        lists = "" if self.header else " If each line is a user and then their items, add --layout lists."
        raise DataError(
            f"{self.name}, {self.unit} {number}: {counted(len(cells), 'field')} where the table has "
            f"{self.width} (it starts with {shown(cells[0])}). {remedy}, or remove the {self.unit}.{lists}"
        )


def first_rows_of(records: Iterable[Row]) -> list[Row]:
    trimmed = ((number, [cell.strip(BLANKS) for cell in cells]) for number, cells in records)
    return list(islice((row for row in trimmed if any(row[1])), SAMPLE_ROWS))


def header_score(cells: list[str], request: ReadRequest) -> int:
    """For how many roles a row has a column name. Two are enough to make it the header."""
    cells = ["" if cell.endswith(("':", '":')) else cell for cell in cells[: limits.COLUMNS]]  # keys of JSON
    if request.key:
        # An item can be called "Video", but then its id stands before that.
        found = id_columns(request.key, cells)
        is_named = found and not any(map(has_digit, cells[: found[0]]))
        return 2 if is_named and sum(map(bool, cells)) > 1 else 0
    given = {role: getattr(request.config, f"{role}_col") for role in ROLES}
    return sum(
        bool(isinstance(name, str) and not name.isdigit() and called(name, cells))
        or bool(named_for(role, cells))
        for role, name in given.items()
    )


def find_layout(name: str, unit: str, first_rows: list[Row], request: ReadRequest) -> Layout:
    config = request.config
    rows = [row for row in first_rows if not _is_decoration(row[1])]
    if not rows:
        raise EmptyError(name)
    widths = Counter(len(cells) for _, cells in rows)
    usual = max(widths, key=lambda width: (width > 1, widths[width]))
    if usual == 1:
        needed = (
            f"one of {request.key} ids and at least one more. Separate its fields with commas or tabs"
            if request.key
            else "users and items. If its fields have an unusual separator, give that with --separator"
        )
        raise DataError(
            f"{name} has a single column, starting with {shown(rows[0][1][0])}, and needs {needed}."
        )

    limits.check_columns(name, usual)

    scores = [header_score(cells, request) for _, cells in rows[:ROWS_ABOVE_HEADER]]
    if max(scores) >= 2 and config.layout != "no-header":
        at, has_header = scores.index(max(scores)), True
        top = _start_of_data_above(rows, at)
    else:
        at = top = _end_of_titles(rows, usual)
        has_header = config.layout == "header"
        if config.layout == "auto":
            verdict = _is_header(rows[at:], any(scores[at : at + 1]))
            if verdict is None and not request.key:
                raise DataError(
                    f"{name}, {unit} {rows[at][0]}: {', '.join(map(shown, rows[at][1][:4]))} could be the names "
                    "of the columns or a row of data. Say which with --layout header or --layout no-header."
                )
            has_header = bool(verdict)
    below = rows[top:at] + rows[at + has_header :]
    if not below:
        raise EmptyError(name)
    header = _align(rows[at][1], [cells for _, cells in below]) if has_header else None
    width = len(header) if header else usual
    if header and header == [str(column) for column in range(width)]:
        header = None

    sample = [cells[:width] for _, cells in below if len(cells) >= width and not _not_data(cells, width)]
    regular = top == at and len(rows) == len(first_rows) and [cells for _, cells in below] == sample
    notes = (f"passed over {counted(top, unit)} above the table",) if top else ()
    sample = sample or [[""] * width]
    layout = Layout(name, unit, header, width, below[0][0], sample, regular, notes, request.ragged)
    if not list(layout.body(below, Counter())):
        raise EmptyError(name)
    return layout


def _is_decoration(cells: list[str]) -> bool:
    filled = [text for cell in cells if (text := cell.strip(BLANKS))]
    return bool(filled) and all(len(cell) < 1000 and _DECORATION.fullmatch(cell) for cell in filled)


def _is_comment(cells: list[str], width: int) -> bool:
    """`#1` is an id where it starts a row of the right width."""
    first = cells[0].strip(BLANKS)
    return first.startswith(("#", "//", "%")) and (len(cells) != width or first in ("#", "//", "%"))


def _not_data(cells: list[str], width: int) -> str | None:
    if not "".join(cells).strip(BLANKS):
        return "blank"
    is_footer = len(cells) != width and _is_decoration([" ".join(cells)])
    return "comment or rule" if is_footer or _is_decoration(cells) or _is_comment(cells, width) else None


def _start_of_data_above(rows: list[Row], header: int) -> int:
    """`sort` leaves a header among its rows. They stand right above it, and look like those below."""
    below = rows[header + 1][1] if header + 1 < len(rows) else rows[header - 1][1]
    literals = [column for column, cell in enumerate(below) if _is_literal(cell)]
    top = header
    while top and rows[top - 1][0] == rows[top][0] - 1:
        cells = rows[top - 1][1]
        if len(cells) != len(below) or _is_title(cells, len(below)):
            break
        if not all(_is_literal(cells[column]) or not cells[column] for column in literals):
            break
        top -= 1
    return top if len(literals) >= 2 or header - top >= 3 else header


def _end_of_titles(rows: list[Row], width: int) -> int:
    """Rows of another width are titles only if a blank line parts them from the table."""
    first = next(index for index, (_, cells) in enumerate(rows) if len(cells) == width)
    start = first if 0 < first <= ROWS_ABOVE_HEADER and rows[first][0] > rows[first - 1][0] + 1 else 0
    return next((index for index in range(start, len(rows)) if not _is_title(rows[index][1], width)), 0)


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    return (
        _is_comment(cells, width) or cells[0].startswith("# ") or len(filled) < 2 or filled[0].endswith(":")
    )


def _is_header(rows: list[Row], has_usual_name: bool) -> bool | None:
    """Compares a first row that is not plainly a header with the rows below. None means that it is unclear."""
    first, below = rows[0][1], [cells for _, cells in rows[1:] if len(cells) == len(rows[0][1])]
    columns = [[cells[column] for cells in below if cells[column]] for column in range(len(first))]
    named = [(cell, column) for cell, column in zip(first, columns, strict=True) if cell and column]
    # What pandas writes above a frame without names.
    if first == [str(column) for column in range(len(first))]:
        return any(all(not cell.isdigit() or len(cell) > 8 for cell in column) for _, column in named)

    words_above_literals = any(
        not _is_literal(cell) and cell.lower() not in MISSING and all(map(_is_literal, column))
        for cell, column in named
    )
    if any(map(_is_literal, first)) or any(cell in column and first not in below for cell, column in named):
        return has_usual_name and words_above_literals
    if words_above_literals or has_usual_name:
        return True
    # A cell may be a code of the same kind as those below it, as `u17` is above `u4`.
    is_code = any(has_digit(cell) and sum(map(has_digit, rest)) > len(rest) / 2 for cell, rest in named)
    return False if not below or first in below or is_code else None


def _is_literal(cell: str) -> bool:
    return is_number(cell) or is_date(cell)


def _align(header: list[str], below: list[list[str]]) -> list[str]:
    """The header with a name above each field, where a writer is known to put one too few or too many."""
    usual = Counter(map(len, below)).most_common(1)[0][0]
    if len(header) == usual + 1 and header[0] in ("#", "//", "%"):
        return header[1:]
    # R gives its row numbers no name.
    if len(header) == usual - 1 > 1 and all(
        cells[0] == str(n) and cells[-1] for n, cells in enumerate(below, 1)
    ):
        return ["", *header]
    while len(header) > usual and not header[-1]:
        header = header[:-1]
    return header
