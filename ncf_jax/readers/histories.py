"""Reads the history that comes with a request, as events in the order of their times and then in the order given."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.data import negatives
from ncf_jax.data.events import Events, Kind
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.readers import kcore, reading
from ncf_jax.readers.events import kind_of
from ncf_jax.readers.staging import NO_ID
from ncf_jax.readers.table import BLANKS

NAMES = ("user", "item", "time", "event")


class Log(NamedTuple):
    users: Vocabulary
    items: Vocabulary
    events: Events
    types: Vocabulary
    positive: NDArray[np.bool_]  # the others were seen, but say nothing in an item's favour
    rejected: Pairs  # what each user has disliked or wholly returned here, and not taken again


class Checked(list[dict[str, Any]]):
    """Rows with the keys of `NAMES` that are taken as they are: ids are exact, and times are Unix seconds."""


def read(source: Any, given: Mapping[str, Any], of_run: ReadConfig, has_targets: bool = False) -> Log:
    """With the run's reading flags, unless others are `given`."""
    if not given and (rows := _plain_rows(source)):
        return _of_rows(rows, of_run)
    is_read = reading.is_read(source)
    config = ReadConfig.pick(given) if is_read else of_run.further(given)
    data = reading.read_history(source, config, has_targets)
    events: Any = data.events()
    if is_read and of_run.min_value is not None and events.values is not None:
        is_low = events.are_positive() & (events.values < np.float32(of_run.min_value))
        events = replace(events, kinds=np.where(is_low, Kind.DISLIKE, events.kinds))
    log = _apply_returns(data.users, data.items, events, data.event_types, data.read_config)
    if is_read or config.min_per_user == config.min_per_item == 1:
        return log
    core = kcore.within(events.bare().where(log.positive).merged(), len(data.items), config)
    return log._replace(positive=log.positive & core.contains(events.users(), events.items))


def _apply_returns(
    users: Vocabulary, items: Vocabulary, events: Events, types: Vocabulary, config: ReadConfig
) -> Log:
    rejected = Pairs.empty(events.num_users)
    if np.asarray(events.kinds).any():
        rejected, events = negatives.rejected(events, types), negatives.net(events, types, config.repeats)
    return Log(
        users, items, replace(events, kinds=None, amounts=None), types, events.are_positive(), rejected
    )


def _plain_rows(source: Any) -> list[dict[str, Any]] | None:
    """Rows that leave nothing to detect, clean or parse. A live request's are spared the reader's database."""
    if isinstance(source, Checked):
        return source
    is_frame = hasattr(source, "itertuples")
    if is_frame and tuple(source.columns) in (NAMES[:2], NAMES[:3]) and len(source) <= 10_000:
        source = list(source.itertuples(index=False))
    if not isinstance(source, list | tuple):
        return None
    rows = [dict(zip(NAMES, row, strict=False)) if _is_short_tuple(row) else row for row in source]
    return rows if all(isinstance(row, dict) and _is_plain(row) for row in rows) else None


def _is_short_tuple(row: Any) -> bool:
    return isinstance(row, list | tuple) and len(row) <= 3


def _is_plain(row: dict[str, Any]) -> bool:
    def is_clean(cell: Any) -> bool:
        if isinstance(cell, str):
            return bool(cell) and cell.isprintable() and cell == cell.strip(BLANKS) and cell not in NO_ID
        return isinstance(cell, Integral) and not isinstance(cell, bool)

    time: Any = row.get("time", 1e9)  # Unix seconds from 2001 to 2096, which no value would be
    cells = row.get("user"), row.get("item"), row.get("event", "none")
    return (
        row.keys() <= set(NAMES)
        and all(map(is_clean, cells))
        and isinstance(time, Real)
        and 1e9 <= float(time) < 4e9
    )


def _of_rows(rows: list[dict[str, Any]], config: ReadConfig) -> Log:
    """A row without a time takes that of the same user's row before it, or else after it."""
    user_ids, item_ids = ([str(row[name]) for row in rows] for name in NAMES[:2])
    names, weights = [str(row.get("event", "")).lower() for row in rows], config.event_weights()
    (users, owners), (items, places), (types, codes) = map(_numbered, (user_ids, item_ids, names))
    times = np.array([round(row.get("time", 0) * 1e6) for row in rows])
    if times.any() and not times.all():
        dated = np.flatnonzero(times)[::-1]
        # Each user's first time, to begin with.
        latest = dict(zip(owners[dated].tolist(), times[dated], strict=True))
        for row, owner in enumerate(owners.tolist()):
            times[row] = latest[owner] = times[row] or latest.get(owner, times.max())
    others = Kind.LEFT_OUT if weights else Kind.POSITIVE
    by_name = {name: kind_of(name) or others for name in types if name not in weights}
    kinds = np.array([by_name.get(name, Kind.POSITIVE) for name in names], np.int8)
    values = np.array([weights.get(name, 1) for name in names], np.float32) * (kinds != Kind.LEFT_OUT)
    order = np.lexsort((times, owners))
    events = Events(
        owners[order].searchsorted(np.arange(len(users) + 1)),
        places,
        times if times.any() else None,
        values if config.implied() else None,
        codes.astype(np.min_scalar_type(-1 - len(types))) if len(types) else None,
        kinds=kinds,
        amounts=(kinds != Kind.RETURN).astype(np.float32),
    )
    return _apply_returns(users, items, events.ordered(order), types, config)


def _numbered(texts: list[str]) -> tuple[Vocabulary, NDArray[np.int32]]:
    """The distinct texts but the empty one, and the row of each. For a few, a dict is faster than `rows`."""
    known = Vocabulary.of(filter(None, texts))
    rows = {text: row for row, text in enumerate(known)}
    return known, np.array([rows.get(text, UNKNOWN) for text in texts], np.int32)
