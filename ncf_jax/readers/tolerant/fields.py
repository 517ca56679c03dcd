"""Finds the separator of delimited text and cuts lines into fields, allowing for sloppy quotes."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers import limits
from ncf_jax.readers.table import BLANKS, ReadRequest, Row
from ncf_jax.readers.tolerant.header import ROWS_ABOVE_HEADER, header_score
from ncf_jax.readers.tolerant.literals import is_number, is_unix_time

# Stands for any run of spaces and tabs.
SPACE = " "
# No id or value holds one of the first four by chance, so they win against the others.
_SURE = ("::", "\t", "\x01", "\x1f")
_SEPARATORS = (*_SURE, ",", ";", "|", SPACE)
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": SPACE, "comma": ",", "semicolon": ";", "pipe": "|"}

Lines = list[tuple[int, str]]


class Splitter:
    """Iterates over the records of numbered lines. A quoted field may hold separators and line breaks."""

    def __init__(self, name: str, lines: Iterable[tuple[int, str]], separator: str) -> None:
        self._name, self._lines, self._separator = name, iter(lines), separator
        self._returned: deque[tuple[int, str]] = deque()
        between = r"[ \t]+" if separator == SPACE else re.escape(separator)
        end = rf"(?:{between}|\Z)" if separator == SPACE else rf" *(?:{between}|\Z)"
        self._between = re.compile(between)
        self._opening = re.compile(r'[ \ufeff]*"')
        self._doubled = re.compile(rf'((?:[^"]++|"")*+)"({end})')
        self._backslashed = re.compile(rf'((?:[^"\\]++|\\.)*+)"({end})')
        self._unclosed = re.compile(r'(?:[^"]++|"")*+\Z')

    def __iter__(self) -> Iterator[Row]:
        while numbered := self._next_line():
            number, line = numbered
            if self._separator == SPACE:
                line = line.strip(" \t")
            if line:
                yield number, self._with_quotes(number, line) if '"' in line else self._plain(line)

    def _next_line(self) -> tuple[int, str] | None:
        return self._returned.popleft() if self._returned else next(self._lines, None)

    def _plain(self, line: str) -> list[str]:
        return self._between.split(line) if self._separator == SPACE else line.split(self._separator)

    def _with_quotes(self, number: int, line: str) -> list[str]:
        cells, position = [], 0
        while True:
            opening = self._opening.match(line, position)
            if opening and self._unclosed.match(line, opening.end()):
                line = self._join_quoted_lines(number, line, opening.end())
            if opening and (quoted := self._doubled.match(line, opening.end())):
                cells.append(quoted[1].replace('""', '"'))
            elif opening and (quoted := self._backslashed.match(line, opening.end())):
                cells.append(re.sub(r'\\(["\\])', r"\1", quoted[1]))
            elif between := self._between.search(line, position):
                cells.append(line[position : between.start()])
                position = between.end()
                continue
            else:
                return [*cells, line[position:]]
            if not self._between.search(quoted[2]):
                return cells
            position = quoted.end()

    def _join_quoted_lines(self, number: int, line: str, inside: int) -> str:
        """The line with those that its open quote runs on to, or alone if the quote is only a character."""
        if self._backslashed.match(line, inside):
            return line
        more, size = [], len(line)
        while size < limits.LINE_BYTES and (numbered := self._next_line()):
            more.append(numbered)
            size += len(numbered[1]) + 1
            if not self._unclosed.match(numbered[1]):
                break
        whole = "\n".join([line, *(text for _, text in more)])
        # Two stray quotes look like one long field, but the lines between them are as wide as the first.
        width = len(self._plain(line))
        holds_rows = width > 1 and all(len(self._plain(text)) == width for _, text in more if text)
        if self._doubled.match(whole, inside) and not holds_rows:
            return whole
        if self._separator in ",;":
            raise DataError(
                f"{self._name}, line {number}: a quote opens here and does not close within its row. "
                'Close it or remove it. Inside a quoted field, write a quote as "".'
            )
        self._returned.extendleft(reversed(more))
        return line


def separator_of(name: str, lines: Lines, request: ReadRequest) -> str:
    """The one that shows a header or, without that, cuts the most lines into the same number of fields."""
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?', lines[0][1])):
        return hint[1]
    lines = [each for each in lines if not each[1].startswith("# ")] or lines
    rows = {each: _cut(lines, each) for each in _SEPARATORS if any(each in line for _, line in lines)}
    shapes = {}
    for separator, cut in rows.items():
        if widths := Counter(len(cells) for cells in cut if len(cells) > 1):
            width, count = widths.most_common(1)[0]
            named = any(
                abs(len(cells) - width) <= 1 and header_score(cells, request) >= 2
                for cells in cut[:ROWS_ABOVE_HEADER]
            )
            share = count / len(cut)
            shapes[separator] = (named and share > 0.3, share, width)
    if not shapes:
        return ","

    best_named, best_share, _ = max(shapes.values())
    close = {
        each: width
        for each, (named, share, width) in shapes.items()
        if named == best_named and share >= 0.8 * best_share
    }
    if sure := [each for each in close if each in _SURE]:
        return sure[0]
    # Names hold spaces, so spaces win only where the alternative is a decimal comma.
    if SPACE in close and len(lines) > 1 and all(map(is_number, chain(*rows[SPACE][1:]))):
        return SPACE
    if len(close) > 1:
        close.pop(SPACE, None)
    widest = [each for each, width in close.items() if width == max(close.values())]
    if len(widest) > 1:
        remedy = "Give it a header line" if request.key else "Say which with --separator"
        raise DataError(
            f"{name}: the fields could be separated by {' or by '.join(map(repr, widest))}. {remedy}."
        )
    return widest[0]


def list_separator(name: str, lines: Lines) -> str:
    """Lists have no even width to show their separator, so only one may stand in many lines."""
    texts = [line.strip(BLANKS).replace("\t", SPACE) for _, line in lines]
    counts = {each: sum(each in text for text in texts) for each in _SEPARATORS}
    found = [each for each, count in counts.items() if count > max(counts.values()) / 2]
    if len(found) > 1:
        raise DataError(
            f"{name}: the lists could be separated by {' or by '.join(map(repr, found))}. "
            "Say which with --separator."
        )
    return found[0] if found else SPACE


def given_separator(separator: str) -> str:
    separator = _SPELLINGS.get(separator.lower(), separator)
    if not 0 < len(separator.encode(errors="replace")) <= 4 or re.search('["\r\n\0\ud800-\udfff]', separator):
        raise ConfigError(f"--separator cannot be {separator!r}. Give up to 4 characters, or tab, or space.")
    return separator


def _cut(lines: Lines, separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(DataError):
        rows.extend(cells for _, cells in Splitter("", lines, separator))
    return rows if len(rows) > 1 else [line.split(separator) for _, line in lines]


def are_lists(name: str, lines: Lines) -> bool:
    """Whether the lines are codes of uneven number, each line with a first one of its own."""
    rows = [line.split() for _, line in lines]
    codes = [cell for cells in rows for cell in cells]
    if len(rows) < 2 or len({cells[0] for cells in rows if cells}) < len(rows):
        return False
    if not all(re.fullmatch(r"[A-Za-z_-]*\d+", code) and not is_unix_time(code) for code in codes):
        return False
    widths = Counter(map(len, rows))
    has_tabs = any("\t" in line for _, line in lines)
    is_uneven = max(widths.values()) < 0.8 * len(rows)
    if is_uneven and (len(widths) > 2 or not has_tabs):
        return True
    if len(widths) == 1 and len(rows[0]) > 2 and not has_tabs:
        raise DataError(
            f"{name} could be a table of user, item and value, or a user and then their items on each line. "
            "Say which with --layout no-header or --layout lists."
        )
    return False
