"""Text with a line for each row and a separator between the fields."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ncf_jax.errors import DataError
from ncf_jax.readers.formats.text import TextFile
from ncf_jax.readers.table import (
    BLANKS,
    SAMPLE_ROWS,
    SMALL_ROWS,
    Format,
    ReadRequest,
    Row,
    Scan,
    Table,
    shown,
)
from ncf_jax.readers.tolerant import fields
from ncf_jax.readers.tolerant.fields import SPACE
from ncf_jax.readers.tolerant.header import TOTAL, Layout, find_layout, first_rows_of
from ncf_jax.readers.workspace import Workspace, csv_relation

_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", SPACE: "spaces"}


def table(text: TextFile, request: ReadRequest) -> Table:
    config = request.config
    lines = list(islice((line for line in text.numbered_lines() if line[1].strip(BLANKS)), SAMPLE_ROWS))
    given = None if config.separator is None else fields.given_separator(config.separator)
    may_be_lists = config.layout == "auto" and not request.key
    if config.layout == "lists" or (may_be_lists and fields.are_lists(text.name, lines)):
        return _lists(text, given or fields.list_separator(text.name, lines))

    separator = given or fields.separator_of(text.name, lines, request)
    layout = find_layout(text.name, "line", first_rows_of(_records(text, separator)), request)
    single_spaces = not any(re.search(r"^ |  |\t| $", line) for _, line in lines)
    strict = (
        layout.regular and (separator != SPACE or single_spaces) and not _ends_in_totals(text.path, separator)
    )
    return layout.table(
        lambda: _records(text, separator),
        format=Format.DELIMITED,
        scan=(lambda _: _scan(text, separator, layout, request.workspace)) if strict else None,
        separator=separator,
        is_small=text.lines <= SMALL_ROWS,
        description=text.describe(f"text separated by {_NAMES.get(separator, repr(separator))}"),
    )


def negatives(text: TextFile) -> Table:
    """Lines like `(user,test item)` followed by that user's negatives."""

    def rows(skipped: Counter[str]) -> Iterator[Row]:
        for number, line in text.numbered_lines():
            if not line.strip(BLANKS):
                continue
            if not (found := re.fullmatch(r"\s*\(([^,()]+),[^,()]+\)\s+(\S.*)", line)):
                raise DataError(
                    f"{text.name}, line {number}: {shown(line)} is not `(user,item)` followed by negatives. "
                    "Mend the line, or move the file away to evaluate without given candidates."
                )
            for item in found[2].split("\t" if "\t" in found[2] else None):
                yield number, [found[1], item]

    return _pairs(text, "negatives", rows)


def _lists(text: TextFile, separator: str) -> Table:
    """Lines that hold a user and then many items, as in LightGCN's data."""

    def rows(skipped: Counter[str]) -> Iterator[Row]:
        for number, (user, *items) in _records(text, separator):
            items = [item for item in items if item.strip(BLANKS)]
            if not items:
                skipped["no item id"] += 1
            for item in items:
                yield number, [user, item]

    return _pairs(text, "a user and then their items on each line", rows)


def _pairs(text: TextFile, kind: str, rows: Callable[[Counter[str]], Iterator[Row]]) -> Table:
    return Table(name=text.name, format=Format.LISTS, rows=rows, description=text.describe(kind), unit="line")


def _records(text: TextFile, separator: str) -> Iterator[Row]:
    return fields.split_records(text.name, text.numbered_lines(), separator)


def _ends_in_totals(path: Path, separator: str) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4096))
        last = file.read().decode(errors="ignore").rstrip(BLANKS + ",;|").splitlines()[-1:]
    return any(TOTAL.fullmatch(line.lstrip().split(separator)[0].strip(BLANKS + '"')) for line in last)


def _scan(text: TextFile, separator: str, layout: Layout, workspace: Workspace) -> Scan:
    number, cells = next(_records(text, separator))
    has_header = (number, len(cells), layout.start) == (1, layout.width, 2)
    if layout.start == 1 or has_header:
        path = workspace.link(text.path)
    else:
        # DuckDB has its own idea of how many lines a title and its blank rows are.
        path = workspace.new_path()
        with text.path.open(encoding="utf-8") as whole, path.open("w", encoding="utf-8") as copy:
            copy.writelines(islice(whole, layout.start - 1, None))
    names, quote = (f"c{column}" for column in range(layout.width)), '"' * text.has_quotes
    source = csv_relation(path, names, separator, quote, f"header = {has_header}")
    return Scan(source, text.lines - layout.start + 1 if text.has_quotes else None)
