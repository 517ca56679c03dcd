"""Reads the few rows that come with a live request, without the database that other sources go through."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.interactions import Interactions, Report
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.readers.table import BLANKS

NAMES = ("user", "item", "time")
MOST_ROWS = 10_000
_SECONDS = range(10**9, 4 * 10**9)  # from 2001 to 2096, and nothing that a value would be


def read(source: Any, config: ReadConfig, untimed: int | None = None) -> Interactions | None:
    """Rows of a user, an item and perhaps Unix seconds, or None for any other source.

    A row is a tuple, a list or a dict. With `untimed`, an item that occurs twice has its later time, and rows
    without times get those from that number on, in their order.
    """
    if (
        hasattr(source, "itertuples")
        and tuple(source.columns) in (NAMES, NAMES[:2])
        and len(source) <= MOST_ROWS
    ):
        source = list(source.itertuples(index=False))
    if not isinstance(source, list | tuple) or not source:
        return None
    rows = list(map(_cells, source))
    if {len(row) for row in rows} not in ({2}, {3}) or not all(map(_is_plain, rows)):
        return None

    user_ids, item_ids = ([str(row[column]) for row in rows] for column in (0, 1))
    users, items = Vocabulary.of(user_ids), Vocabulary.of(item_ids)
    is_timed, merge = len(rows[0]) == 3, max if config.repeat_time == "last" or untimed else min
    times: dict[tuple[int, int], int] = {}
    for place, pair in enumerate(zip(_rows(users, user_ids), _rows(items, item_ids), strict=True)):
        time = int(rows[place][2]) * 10**6 if is_timed else (untimed or 0) + place
        times[pair] = merge(time, times.get(pair, time))
    owners, columns, kept = np.array([(*pair, times[pair]) for pair in sorted(times)], np.int64).T
    offsets = owners.searchsorted(np.arange(len(users) + 1))
    pairs = Pairs(offsets, columns.astype(np.int32), kept if is_timed or untimed else None)
    return Interactions(users, items, pairs, "list of rows", config, Report(rows=len(rows)))


def _rows(vocabulary: Vocabulary, ids: list[str]) -> list[int]:
    """For so few, a dict is quicker than the vocabulary's own search."""
    rows = {each: row for row, each in enumerate(vocabulary)}
    return [rows[each] for each in ids]


def _cells(row: Any) -> Sequence[Any]:
    if isinstance(row, dict):
        return [row.get(name) for name in NAMES[: len(row)]] if len(row) <= len(NAMES) else ()
    return row if isinstance(row, list | tuple) else ()


def _is_plain(row: Sequence[Any]) -> bool:
    """Whether the row leaves nothing to detect, clean or report."""
    return all(
        cell and cell.isprintable() and cell == cell.strip(BLANKS)
        if isinstance(cell, str)
        else isinstance(cell, Integral) and not isinstance(cell, bool)
        for cell in row[:2]
    ) and all(isinstance(cell, Integral) and int(cell) in _SECONDS for cell in row[2:])
