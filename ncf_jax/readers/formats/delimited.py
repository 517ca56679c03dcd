"""Text with a line for each row and a separator between the fields."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers.formats import grid, lists
from ncf_jax.readers.formats.encodings import Text
from ncf_jax.readers.formats.fields import SPACE, Splitter
from ncf_jax.readers.formats.table import BLANKS, SAMPLE_ROWS, Columns, Row, Scan, Table, by_role, is_number
from ncf_jax.readers.workspace import Workspace, literal, path_literal

# No id or value holds one of the first four by chance, so they win against the others.
_SURE = ("::", "\t", "\x01", "\x1f")
_SEPARATORS = (*_SURE, ",", ";", "|", SPACE)
_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", SPACE: "spaces"}
_SPELLINGS = {"tab": "\t", "\\t": "\t", "space": SPACE, "comma": ",", "semicolon": ";", "pipe": "|"}

Lines = list[tuple[int, str]]


def table(text: Text, config: ReadConfig, workspace: Workspace) -> Table:
    lines = first_lines(text)
    if config.layout == "lists" or (config.layout == "auto" and lists.are_lists(text.name, lines)):
        return lists.table(text, _list_separator(text.name, lines, config))
    separator = separator_of(text.name, lines, config)
    found = grid.find(text.name, "line", grid.head(records(text, separator)), config)

    def rows(skipped: Counter[str]) -> Iterator[Row]:
        return found.body(records(text, separator), skipped)

    def scan(columns: Columns) -> Scan:
        return _scan(text, separator, found, columns, workspace)

    single_spaces = not any(re.search(r"^ |  |\t| $", line) for _, line in lines)
    strict = found.regular and (separator != SPACE or single_spaces) and not _ends_in_totals(text.path)
    return Table(
        name=text.name,
        form=text.form(f"text separated by {_NAMES.get(separator, repr(separator))}"),
        header=found.header,
        sample=found.sample,
        rows=rows,
        scan=scan if strict else None,
        unit="line",
        loose=True,
        notes=found.notes,
    )


def first_lines(text: Text) -> Lines:
    return list(islice((each for each in text.numbered_lines() if each[1].strip(BLANKS)), SAMPLE_ROWS))


def records(text: Text, separator: str) -> Splitter:
    return Splitter(text.name, text.numbered_lines(), separator)


def separator_of(name: str, lines: Lines, config: ReadConfig) -> str:
    """The one that shows a header or, without that, cuts the most lines into the same number of fields."""
    if config.separator is not None:
        return _given(config.separator)
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?', lines[0][1])):
        return hint[1]
    lines = [each for each in lines if not each[1].startswith("# ")] or lines
    rows = {each: _cut(lines, each) for each in _SEPARATORS if any(each in line for _, line in lines)}
    shapes = {}
    for separator, cut in rows.items():
        if widths := Counter(len(cells) for cells in cut if len(cells) > 1):
            width, count = widths.most_common(1)[0]
            named = any(
                abs(len(cells) - width) <= 1 and grid.header_score(cells, config) >= 2
                for cells in cut[: grid.ROWS_ABOVE_HEADER]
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
    # Names hold spaces, so spaces win only where the rival is a decimal comma.
    if (
        SPACE in close
        and all(is_number(cell) for cells in rows[SPACE][1:] for cell in cells)
        and len(lines) > 1
    ):
        return SPACE
    if len(close) > 1:
        close.pop(SPACE, None)
    widest = [each for each, width in close.items() if width == max(close.values())]
    if len(widest) > 1:
        raise DataError(
            f"{name}: the fields could be separated by {' or by '.join(map(repr, widest))}. "
            "Say which with --separator."
        )
    return widest[0]


def _list_separator(name: str, lines: Lines, config: ReadConfig) -> str:
    """Lists have no even width to show their separator, so only one may stand in many lines."""
    if config.separator is not None:
        return _given(config.separator)
    texts = [line.strip(BLANKS).replace("\t", SPACE) for _, line in lines]
    counts = {each: sum(each in text for text in texts) for each in _SEPARATORS}
    found = [each for each, count in counts.items() if count > max(counts.values()) / 2]
    if len(found) > 1:
        raise DataError(
            f"{name}: the lists could be separated by {' or by '.join(map(repr, found))}. "
            "Say which with --separator."
        )
    return found[0] if found else SPACE


def _given(separator: str) -> str:
    separator = _SPELLINGS.get(separator.lower(), separator)
    if not 0 < len(separator.encode(errors="replace")) <= 4 or re.search('["\r\n\0\ud800-\udfff]', separator):
        raise ConfigError(f"--separator cannot be {separator!r}. Give up to 4 characters, or tab, or space.")
    return separator


def _cut(lines: Lines, separator: str) -> list[list[str]]:
    rows = []
    with suppress(DataError):
        for _, cells in Splitter("", lines, separator):
            rows.append(cells)
    if len(rows) < 2:
        rows = [line.split(separator) for _, line in lines]
    return rows


def _ends_in_totals(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        last = file.read().decode(errors="ignore").rstrip(BLANKS + ",;|").splitlines()[-1:]
    return any(grid.TOTAL.match(line.lstrip(' "')) for line in last)


def _scan(text: Text, separator: str, found: grid.Grid, columns: Columns, workspace: Workspace) -> Scan:
    """DuckDB's strict reading, with nothing left to its guesses."""
    number, cells = next(iter(records(text, separator)))
    has_header = (number, len(cells), found.start) == (1, found.width, 2)
    if found.start == 1 or has_header:
        path = workspace.link(text.path)
    else:
        # DuckDB has its own idea of how many lines a title and its blank rows are.
        path = workspace.new_path()
        with text.path.open(encoding="utf-8") as whole, path.open("w", encoding="utf-8") as copy:
            copy.writelines(islice(whole, found.start - 1, None))
    quote = literal('"' if text.has_quotes else "")
    types = ", ".join(f"c{column}: 'VARCHAR'" for column in range(found.width))
    source = (
        f"read_csv({path_literal(path)}, auto_detect = false, hive_partitioning = false, strict_mode = true, "
        f"compression = 'none', header = {has_header}, delim = {literal(separator)}, "
        f"quote = {quote}, escape = {quote}, columns = {{{types}}})"
    )
    rows = text.lines - found.start + 1 if text.has_quotes else None
    return Scan(f"SELECT {by_role(columns)} FROM {source}", rows)
