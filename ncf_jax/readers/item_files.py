"""The files that go with a log: tables about its items, and lists of ids."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError
from ncf_jax.readers import archives
from ncf_jax.readers.formats.dispatch import open_table
from ncf_jax.readers.formats.text import as_text
from ncf_jax.readers.sources import printable
from ncf_jax.readers.table import BLANKS, File, ReadRequest, Table, shown
from ncf_jax.readers.tolerant.literals import is_number
from ncf_jax.readers.tolerant.names import TITLE, id_columns, named_for, plain
from ncf_jax.readers.workspace import QueryError, Workspace, open_workspace


def read_ids(path: str | Path, encoding: str | None = None) -> list[str]:
    """One id on each line, in the file's order, without repeats, blank lines, or quotes around a whole id."""
    with open_workspace() as workspace:
        text = as_text(_file(path, workspace), ReadRequest(ReadConfig(encoding=encoding), workspace))
        lines = [line.strip(BLANKS) for _, line in text.numbered_lines()]
    ids = (line[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")+"', line) else line for line in lines)
    return list(dict.fromkeys(filter(None, ids)))


def read_titles(path: str | Path, encoding: str | None = None) -> dict[str, str]:
    """Each item's title: from the columns with usual names or, without those, from the first two."""
    titles: dict[str, str] = {}
    with keyed_table(path, "item", ReadConfig(encoding=encoding), ragged=True) as table:
        item, title = _title_columns(table)
        for _, cells in table.rows(Counter()):
            titles.setdefault(cells[item].strip(BLANKS), cells[title].strip(BLANKS))
    return {item: title for item, title in titles.items() if item and title}


@contextmanager
def keyed_table(source: Any, key: str, config: ReadConfig, *, ragged: bool = False) -> Iterator[Table]:
    """A file or frame with one row for each item or user, as `key` says, and any other columns.

    Its rows can be read until the block ends. `names.id_columns` finds the column of ids in its header.
    """
    with open_workspace() as workspace:
        source = _file(source, workspace) if isinstance(source, str | os.PathLike) else source
        table = open_table(source, ReadRequest(config, workspace, key, ragged))
        try:
            yield table
        except QueryError as error:
            raise DataError(f"{table.name} is truncated or damaged ({error}). Export it again.") from error


def _file(path: Any, workspace: Workspace) -> File:
    return archives.unpack(File(printable(path), Path(path).expanduser()), workspace)


def _title_columns(table: Table) -> tuple[int, int]:
    """The columns of the id and the title."""
    header = table.header or []
    names = list(map(plain, header))
    titles = [column for column, name in enumerate(names) if TITLE.fullmatch(name)]
    if titles and (ids := id_columns("item", header)):
        return ids[0], max(titles, key=lambda column: ("title" in names[column], "name" in names[column]))
    has_words = any(len(cells) > 1 and cells[1] and not is_number(cells[1]) for cells in table.sample)
    if named_for("item", header[:1]) or not has_words:
        first = ", ".join(map(shown, (header or table.sample[0])[:6]))
        raise DataError(
            f"{table.name} has no item ids with titles: it starts with {first}. "
            "Call the two columns item_id and title."
        )
    return 0, 1
