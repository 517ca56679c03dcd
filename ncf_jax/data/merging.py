"""Adds a day's events to those of a stored split, a range of users at a time."""

from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data import arrays, store
from ncf_jax.data.events import Events
from ncf_jax.data.hashing import mix
from ncf_jax.data.interactions import PARTS, TRAIN, Interactions, assemble
from ncf_jax.data.pairs import Pairs, Ragged, user_ranges
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.shapes import Bool


class Found(NamedTuple):
    """For each of some pairs or events."""

    pair: Bool[np.ndarray, "entries"]  # whether its pair is there
    same: Bool[np.ndarray, "entries"]  # and has the same time and value
    not_later: Bool[np.ndarray, "entries"]  # whether its pair is there with no earlier time


def found_in(
    old: Split, parts: tuple[str, ...], log: Ragged, users: NDArray[np.int32], items: NDArray[np.int32]
) -> Found:
    """Looks in these parts of a split. `users` and `items` give its row, or UNKNOWN, for each row of `log`."""
    found = Found(*np.zeros((3, len(log)), bool))
    for first, span, some in log.ranges():
        known, lines = users[first : first + some.num_users], some.users()
        for part in parts:
            theirs: Pairs = getattr(old, part).of_users(np.maximum(known, 0))
            # An unknown item sets every bit of a key, and so matches nothing.
            places = theirs.find(lines, np.where(known[lines] < 0, -1, items[some.items]))
            hits = same = earlier = np.flatnonzero(places >= 0)
            for name in some.columns().keys() & theirs.columns().keys() - {"items"}:
                same = same[getattr(some, name)[same] == getattr(theirs, name)[places[same]]]
            if some.times is not None and theirs.times is not None:
                earlier = hits[some.times[hits] <= theirs.times[places[hits]]]
            for marks, marked in zip(found, (hits, same, earlier), strict=True):
                marks[span.start + marked] = True
    return found


def merged(old: Split, day: Interactions, scratch: Path) -> Interactions:
    """What reading both logs together gives, mapped from files in `scratch`.

    The day must have the times and values that the split has. Of a ready split, the held-out pairs stay held
    out unless the day repeats them.
    """
    users, items = old.users.union(day.users), old.items.union(day.items)
    types = old.event_types.union(day.event_types)
    named = dict(store.spilled(_pieces(old, day, users, items, types), scratch))
    named |= arrays.flatten(users=users, items=items, types=types or None)
    if old.candidates is not None:
        candidates = old.candidates.renumbered(users.rows(old.users), items.rows(old.items), len(users))
        named |= arrays.flatten(candidates=candidates)
    return assemble(named, day.source, day.read_config, day.report)


def _pieces(
    old: Split, day: Interactions, users: Vocabulary, items: Vocabulary, types: Vocabulary
) -> arrays.Pieces:
    config, is_ready = day.read_config, old.method == "ready"
    rows = {log: (users.rows(log.users), items.rows(log.items), log.event_types) for log in (old, day)}
    sources = [(old.entries(name), part, *rows[old]) for part, name in enumerate(PARTS)]
    sources.append((day.entries, TRAIN, *rows[day]))
    repeats = found_in(old, PARTS, day.pairs, old.users.rows(day.users), old.items.rows(day.items)).pair.any()
    keeps_events = bool(old.part_events or day.kept_events or repeats)
    counts, ends = np.zeros(len(users) + 1, np.int64), dict.fromkeys(["pairs", *["events"] * keeps_events], 0)
    for log, _, user_rows, *_ in sources:
        counts[user_rows + 1] += log.counts()

    yield from ((f"{name}.offsets", np.zeros(1, np.int64)) for name in ends)
    for first, stop in user_ranges(np.cumsum(counts)):
        pieces = []
        for log, part, user_rows, item_rows, names in sources:
            members = np.arange(*user_rows.searchsorted([first, stop]))
            some = log.of_users(members).renumbered(user_rows[members] - first, item_rows, stop - first)
            columns = some.columns() | {"parts": np.full(len(some), part, np.uint8)}
            pieces.append(Events(some.offsets, **columns).retyped(names, types))
        events = pieces[0].followed_by(pieces[1]).followed_by(pieces[2])
        events = events.followed_by(_unsent(pieces[3], events) if config.repeats == "max" else pieces[3])
        pairs = events.merged(config.repeats, config.repeat_time)
        logs: dict[str, Ragged] = {"pairs": pairs}
        if is_ready:
            parts = np.full(len(pairs), len(PARTS), np.uint8)
            np.minimum.at(parts, pairs.find(events.users(), events.items), events.parts)  # type: ignore[arg-type]
            yield "parts", parts
        if keeps_events:
            logs["events"] = replace(events, parts=events.parts if is_ready else None).by_time()
        for name, log in logs.items():
            yield f"{name}.offsets", ends[name] + log.offsets[1:]
            yield from ((f"{name}.{column}", array) for column, array in log.columns().items())
            ends[name] += len(log)


def _unsent(day: Events, old: Events) -> Events:
    """Without the events that are there already, with the same time and type, as where two exports overlap."""
    if day.times is None or old.times is None:
        return day

    def hashes(events: Events) -> NDArray[np.uint64]:
        columns = [
            events.keys(),
            *(getattr(events, name) for name in ("times", "types", "values") if name in old.columns()),
        ]
        return reduce(
            lambda state, column: mix(state ^ column.view(f"u{column.itemsize}")),
            columns,
            np.zeros(1, np.uint64),
        )

    return day.where(~np.isin(hashes(day), hashes(old.where(old.times >= day.times.min(initial=2**62)))))
