"""The small files that go with a log: titles of items, and lists of ids."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError
from ncf_jax.readers import sources, workspace
from ncf_jax.readers.formats import delimited, grid, json_records, names, packing, typed, workbooks
from ncf_jax.readers.formats.encodings import as_text, is_json
from ncf_jax.readers.formats.table import BLANKS, EmptyError, File, Row, is_number, shown

_TITLE = re.compile(r"(item|product|movie|book|artist|track|song|display|primary)?(title|name)|description")


def read_ids(path: str | Path) -> list[str]:
    """One id on each line, in the file's order, without repeats, blank lines, or quotes around a whole id."""
    with workspace.opened() as scratch:
        text = as_text(_opened(path, scratch), None, scratch)
        lines = [line.strip(BLANKS) for _, line in text.numbered_lines()]
    ids = (line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")+"', line) else line for line in lines)
    return list(dict.fromkeys(filter(None, ids)))


def read_titles(path: str | Path, encoding: str | None = None) -> dict[str, str]:
    """Each item's title: from the columns with usual names or, without a header, from the first two."""
    with workspace.opened() as scratch:
        file = _opened(path, scratch)
        try:
            rows = iter(_rows(file, encoding, scratch))
            first_rows = grid.head(rows)
            item, title, start = _columns(file.name, first_rows)
            titles: dict[str, str] = {}
            for number, cells in chain(first_rows[start:], rows):
                if len(cells) > max(item, title):
                    titles.setdefault(cells[item].strip(BLANKS), cells[title].strip(BLANKS))
                elif any(cell.strip(BLANKS) for cell in cells):
                    raise DataError(f"{file.name}, line {number}: it has no title. Mend or remove the line.")
        except workspace.QueryError as error:
            raise DataError(f"{file.name} is truncated or damaged ({error}). Export it again.") from error
    return {item: title for item, title in titles.items() if item and title}


def _opened(path: str | Path, scratch: workspace.Workspace) -> File:
    file = File(sources.printable(path), Path(path).expanduser())
    with packing.readable(file.name):
        file.path.stat()
    return packing.unpacked(file, scratch)


def _rows(file: File, encoding: str | None, scratch: workspace.Workspace) -> Iterable[Row]:
    """Every row of the file, with any header among them."""
    if packing.start_of(file).startswith(b"PAR1"):
        return enumerate(typed.parquet_rows(file, encoding, scratch))
    if packing.is_zip(file):
        if not workbooks.is_workbook(file):
            raise DataError(f"{file.name} is an archive. Unpack it, and give the file with the titles.")
        return workbooks.records(max(workbooks.load(file, None).values(), key=len, default=[]))
    text = as_text(file, encoding, scratch)
    if is_json(text.path):
        table = json_records.table(text)
        assert table.rows is not None
        return chain([(0, table.header or [])], table.rows(Counter()))
    return delimited.records(
        text, delimited.separator_of(file.name, delimited.first_lines(text), ReadConfig())
    )


def _columns(name: str, rows: list[Row]) -> tuple[int, int, int]:
    """The columns of the id and the title, and how many of `rows` are above the data."""
    if not rows:
        raise EmptyError(name)
    for index, (_, cells) in enumerate(rows[: grid.ROWS_ABOVE_HEADER]):
        plain = list(map(names.plain, cells))
        titles = [column for column, each in enumerate(plain) if _TITLE.fullmatch(each)]
        titles.sort(key=lambda column: ("title" not in plain[column], "name" not in plain[column]))
        others = ["" if column in titles else cell for column, cell in enumerate(cells)]
        ids = names.named_for("item", others) or names.called("id", others)
        if titles and ids:
            return ids[0], titles[0], index + 1
    first = rows[0][1]
    has_words = any(len(cells) > 1 and cells[1] and not is_number(cells[1]) for _, cells in rows[1:] or rows)
    if len(first) < 2 or names.named_for("item", first[:1]) or not has_words:
        raise DataError(
            f"{name} has no item ids with titles: it starts with {', '.join(map(shown, first[:6]))}. "
            "Call the two columns item_id and title."
        )
    return 0, 1, 0
