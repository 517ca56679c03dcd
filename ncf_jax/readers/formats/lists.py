"""Lines that hold a user and then many items: LightGCN's data, and He's files of test negatives."""

import re
from collections import Counter
from collections.abc import Callable, Iterator

from ncf_jax.errors import DataError
from ncf_jax.readers.formats.encodings import Text
from ncf_jax.readers.formats.fields import Splitter
from ncf_jax.readers.formats.table import BLANKS, Row, Table, is_unix_time, shown


def are_lists(name: str, lines: list[tuple[int, str]]) -> bool:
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


def table(text: Text, separator: str) -> Table:
    def rows(skipped: Counter[str]) -> Iterator[Row]:
        for number, (user, *items) in Splitter(text.name, text.numbered_lines(), separator):
            items = [item for item in items if item.strip(BLANKS)]
            if not items:
                skipped["no item id"] += 1
            for item in items:
                yield number, [user, item]

    return _pairs(text, LISTS, rows)


def negatives(text: Text) -> Table:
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


LISTS = "a user and then their items on each line"


def _pairs(text: Text, kind: str, rows: Callable[[Counter[str]], Iterator[Row]]) -> Table:
    columns = {"user": (0,), "item": (1,)}
    return Table(
        name=text.name,
        form=text.form(kind),
        header=None,
        sample=[],
        rows=rows,
        columns=dict(columns),
        unit="line",
        loose=True,
    )
