"""Adds a day's events to those of a stored split, a range of users at a time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.data import arrays, negatives, store
from ncf_jax.data.events import Events, copies
from ncf_jax.data.interactions import COPY, PARTS, TRAIN, Interactions, Report, assemble
from ncf_jax.data.negatives import NegativeEvents
from ncf_jax.data.pairs import Pairs, Ragged, user_ranges
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import NO_IDS, UNKNOWN, Vocabulary
from ncf_jax.shapes import Bool

_ODD = 0x5851F42D4C957F2D  # spreads the keys, so that with a time each makes a hash of an event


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


def are_stored(day: Interactions, old: Split) -> Bool[np.ndarray, "entries"]:
    """Marks the day's entries whose user, item and time a split has, also where a return has taken them back."""
    entries, found = day.entries, np.zeros(len(day.entries), bool)
    if entries.times is None or old.train.times is None or not len(entries):
        return found
    logs: list[Any] = [(old, old.entries(part)) for part in PARTS]
    logs += [(old.negative_events, old.negative_events.events)] if old.negative_events else []
    for ids, log in logs:
        if len(log := log.at(np.flatnonzero(log.times >= entries.times.min()))):
            users, items = (
                ids.users.rows(day.users)[entries.users()],
                ids.items.rows(day.items)[entries.items],
            )
            keys = users.astype(np.int64) << 32 | items
            found |= np.isin(keys * _ODD + entries.times, log.keys() * _ODD + log.times)
    return found


def no_rows(old: Split, config: ReadConfig) -> Interactions:
    """A day without rows, which has the columns of a split."""
    nobody = np.zeros(0, np.int64)
    events = old.events(users=nobody) if old.part_events else None
    return Interactions(NO_IDS, NO_IDS, old.train.of_users(nobody), "", config, Report(), kept_events=events)


def count_new(whole: Interactions) -> int:
    """How many of the day's rows `merged` has not found in the split."""
    return whole.report.rows - whole.report.left_out.get(COPY, 0)


class _Ids(NamedTuple):
    users: Vocabulary
    items: Vocabulary

    def union(self, other: Any) -> "_Ids":
        return _Ids(self.users.union(other.users), self.items.union(other.items))

    def rows(self, other: Any) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        return self.users.rows(other.users), self.items.rows(other.items)


def merged(old: Split, day: Interactions, scratch: Path) -> Interactions:
    """What reading both logs together gives, mapped from files in `scratch`. Its report counts the day's rows.

    The day must have times if the split has. Of a ready split, the held-out pairs stay held out unless the day
    repeats them. An id of the split stays even if a return takes back its only purchase.
    """
    ids, types = _Ids(old.users, old.items).union(day), old.event_types.union(day.event_types)
    all_ids = reduce(_Ids.union, filter(None, [old.negative_events, day.negative_events]), ids)
    report = Report()
    named = dict(store.spilled(_pieces(old, day, ids, all_ids, types, report), scratch))
    negative = NegativeEvents.of(*all_ids, arrays.events_in(named, "negatives"))
    named |= arrays.flatten(**ids._asdict(), types=types or None, negatives=negative)
    if old.candidates is not None:
        named |= arrays.flatten(candidates=old.candidates.renumbered(*ids.rows(old), len(ids.users)))
    return assemble(named, day.source, day.read_config, report)


def _pieces(
    old: Split, day: Interactions, ids: _Ids, all_ids: _Ids, types: Vocabulary, report: Report
) -> arrays.Pieces:
    config, is_ready = day.read_config, old.method == "ready"
    repeats = found_in(old, PARTS, day.pairs, old.users.rows(day.users), old.items.rows(day.items)).pair.any()
    stored = {"items", "times", "values", "types", *["parts"] * is_ready}
    amounts = {"amounts"} & {*old.entries("train").columns(), *day.entries.columns()}
    user_rows, item_rows = ids.rows(all_ids)
    ends: Counter[str] = Counter()
    keeps_events = old.part_events or day.kept_events or repeats
    has_negatives = old.negative_events or day.negative_events
    for first, events in _ranges(old, day, all_ids, types, report):
        if keeps_events or has_negatives:  # pairs need no order, and sorting takes most of the time
            events = events.by_time()
        if has_negatives:
            negative = events.where(negatives.of_same_pairs(events, ~events.are_positive()))
            yield from arrays.appended("negatives", _with_only(negative, stored | {"kinds", "amounts"}), ends)
            events = negatives.net(events, types, config.repeats)
            events = replace(events, items=item_rows[events.items])
            events = events.where(events.are_positive() & (events.items != UNKNOWN))
            events = events.of_users(np.flatnonzero(user_rows[first:][: events.num_users] != UNKNOWN))
        pairs = events.merged(config.repeats, config.repeat_time)
        yield from arrays.appended("pairs", pairs, ends)
        if keeps_events:
            yield from arrays.appended("events", _with_only(events, stored | amounts), ends)
        if is_ready:
            parts = np.full(len(pairs), len(PARTS), np.uint8)
            np.minimum.at(parts, pairs.find(events.users(), events.items), events.parts)  # type: ignore[arg-type]
            yield "parts", parts


def _ranges(
    old: Split, day: Interactions, ids: _Ids, types: Vocabulary, report: Report
) -> Iterator[tuple[int, Events]]:
    """The first user of each range, and the rows of both logs as they were read, each event once, in no order."""
    positives: dict[Split | Interactions, list[Ragged]] = {
        old: [old.entries(part) for part in PARTS],
        day: [day.entries],
    }
    have_amounts = all("amounts" in parts[0].columns() for parts in positives.values())
    rows = {log: ids.rows(log) for log in positives}
    negative = {log: (found.events, ids.rows(found)) for log in positives if (found := log.negative_events)}
    counts = np.zeros(len(ids.users) + 1, np.int64)
    held = [(part, rows[log]) for log in rows for part in positives[log]]
    for entries, (users, _) in [*negative.values(), *held]:
        counts[users + 1] += entries.counts()

    def take(entries: Ragged, rows: Any, names: Vocabulary, part: int, first: int, stop: int) -> Events:
        members = np.arange(*rows[0].searchsorted([first, stop]))
        some = entries.of_users(members).renumbered(rows[0][members] - first, rows[1], stop - first)
        columns: dict[str, Any] = {"parts": np.full(len(some), part, np.uint8)}
        # A day whose positives are all 1 has no values, since they look like labels. Its cancelled rows may have more.
        if old.train.values is not None:
            columns["values"] = some.columns().get("amounts", np.ones(len(some), np.float32))
        return Events(some.offsets, **columns | some.columns()).retyped(names, types)

    def as_read(log: Split | Interactions, *span: int) -> Events:
        parts = (take(part, rows[log], log.event_types, n, *span) for n, part in enumerate(positives[log]))
        events = reduce(Events.followed_by, parts).with_kinds()
        if log not in negative:
            return events
        return negatives.as_read(events, take(*negative[log], log.event_types, TRAIN, *span))

    for first, stop in user_ranges(np.cumsum(counts)):
        earlier, later = as_read(old, first, stop), as_read(day, first, stop)
        events = earlier.followed_by(later)
        is_new = events.places_from_end() < later.counts()[events.users()]
        compared = replace(events, parts=None, amounts=events.amounts if have_amounts else None)
        is_copy = copies(events.keys(), compared.columns(), is_new.view(np.int8))
        report.rows += len(later)
        report.leave_out(COPY, np.count_nonzero(is_copy & is_new))
        yield first, events.where(~is_copy)


def _with_only(events: Events, names: set[str]) -> Events:
    columns = events.columns()
    return Events(events.offsets, **{name: columns[name] for name in columns if name in names})
