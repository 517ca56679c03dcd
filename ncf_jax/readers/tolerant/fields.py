"""Finds the separator of delimited text and cuts lines into fields, allowing for sloppy quotes."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee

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


def split_records(name: str, lines: Iterable[tuple[int, str]], separator: str) -> Iterator[Row]:
    """The records of numbered lines. A quoted field may hold separators and line breaks."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_BYTES))
    rest = iter(lines)
    while numbered := next(rest, None):
        number, line = numbered
        if '"' not in line:
            if line.strip(" \t" * (separator == SPACE)):
                yield number, _split(line, separator)
            continue
        cells, taken = _parse([line, ""], separator)
        cells = cells or _parse([line], separator, escape="\\")[0]
        if not cells and taken > 1:
            rest, ahead = tee(rest)
            cells, taken = _parse(chain([line], (text for _, text in ahead)), separator)
            rest, ahead = tee(rest)
            # Two stray quotes look like one long field, but the lines between them are as wide as the first.
            widths = {len(_split(text, separator)) for _, text in islice(ahead, taken - 1) if text}
            if cells and (widths == {1} or widths != {len(_split(line, separator))}):
                rest = ahead
            elif separator in ",;":
                raise DataError(
                    f"{name}, line {number}: a quote opens here and does not close within its row. "
                    'Close it or remove it. Inside a quoted field, write a quote as "".'
                )
            else:
                cells = []
            del ahead  # which would keep every later line in memory
        # Otherwise a quote that does not enclose a whole field is only a character.
        yield number, cells or [re.sub(r'^ *"([^"]*)" *$', r"\1", cell) for cell in _split(line, separator)]


def _split(line: str, separator: str) -> list[str]:
    return re.split(r"[ \t]+", line.strip(" \t")) if separator == SPACE else line.split(separator)


def _parse(lines: Iterable[str], separator: str, escape: str | None = None) -> tuple[list[str], int]:
    """The fields of the first record, or none if it is not valid CSV, and how many lines were read."""
    delimiter = separator if len(separator) == 1 else "\x1f"  # csv takes a single character
    if separator == SPACE:
        lines = (line.replace("\t", SPACE).strip(SPACE) for line in lines)
    texts = (line.lstrip("\ufeff").replace(separator, delimiter) + "\n" for line in lines)
    # csv allows blanks before a quoted field, and not after it.
    texts = (
        re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text) if '" ' in text else text for text in texts
    )
    reader = csv.reader(texts, delimiter=delimiter, escapechar=escape, skipinitialspace=True, strict=True)
    try:
        return [cell.replace(delimiter, separator) for cell in next(reader)], reader.line_num
    except csv.Error:
        return [], reader.line_num


def separator_of(name: str, lines: Lines, request: ReadRequest) -> str:
    """The one that shows a header or, without that, cuts the most lines into the same number of fields."""
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?', lines[0][1])):
        return hint[1]
    lines = [line for line in lines if not line[1].startswith("# ")] or lines
    rows = {mark: _cut(lines, mark) for mark in _SEPARATORS if any(mark in line for _, line in lines)}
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
        mark: width
        for mark, (named, share, width) in shapes.items()
        if named == best_named and share >= 0.8 * best_share
    }
    if sure := [mark for mark in close if mark in _SURE]:
        return sure[0]
    # Names hold spaces, so spaces win only where the alternative is a decimal comma.
    if SPACE in close and len(lines) > 1 and all(map(is_number, chain(*rows[SPACE][1:]))):
        return SPACE
    if len(close) > 1:
        close.pop(SPACE, None)
    widest = [mark for mark, width in close.items() if width == max(close.values())]
    if len(widest) > 1:
        remedy = "Give it a header line" if request.key else "Say which with --separator"
        raise DataError(
            f"{name}: the fields could be separated by {' or by '.join(map(repr, widest))}. {remedy}."
        )
    return widest[0]


def list_separator(name: str, lines: Lines) -> str:
    """Lists have no even width to show their separator, so only one may stand in many lines."""
    texts = [line.strip(BLANKS).replace("\t", SPACE) for _, line in lines]
    counts = {mark: sum(mark in text for text in texts) for mark in _SEPARATORS}
    found = [mark for mark, count in counts.items() if count > max(counts.values()) / 2]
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
        rows.extend(cells for _, cells in split_records("", lines, separator))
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
