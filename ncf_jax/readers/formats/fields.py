"""Cuts lines into fields, with patience for quotes as they are really written."""

import re
from collections import deque
from collections.abc import Iterable, Iterator

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.formats.table import Row

# Stands for any run of spaces and tabs.
SPACE = " "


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
                line = self._continued(number, line, opening.end())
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

    def _continued(self, number: int, line: str, inside: int) -> str:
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
