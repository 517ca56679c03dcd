"""Adds a day's interactions to those of a stored split, a range of users at a time."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data import arrays, store
from ncf_jax.data.interactions import PARTS, Interactions, assemble
from ncf_jax.data.pairs import Pairs, starts_of_runs, user_ranges
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import Vocabulary


def merged(old: Split, day: Interactions, scratch: Path) -> Interactions:
    """What reading both logs together gives, mapped from files in `scratch`.

    The day must have the times and values that the split has. Of a ready split, the held-out pairs stay held
    out unless the day repeats them.
    """
    users, items = old.users.union(day.users), old.items.union(day.items)
    named = dict(store.spilled(_pieces(old, day, users, items), scratch))
    named |= arrays.flatten(users=users, items=items)
    if old.candidates is not None:
        candidates = old.candidates.renumbered(users.rows(old.users), items.rows(old.items), len(users))
        named |= arrays.flatten(candidates=candidates)
    return assemble(named, day.source, day.read_config, day._report)


def _pieces(old: Split, day: Interactions, users: Vocabulary, items: Vocabulary) -> arrays.Pieces:
    places = {each: (users.rows(each.users), items.rows(each.items)) for each in (old, day)}
    # The day comes first, as a part of train.
    sources = [(day.pairs, 0, *places[day])]
    sources += [(getattr(old, part), number, *places[old]) for number, part in enumerate(PARTS)]
    config, counts = day.read_config, np.zeros(len(users) + 1, np.int64)
    for pairs, _, user_rows, _ in sources:
        counts[user_rows + 1] += pairs.counts()
    merges = {
        "times": np.maximum if config.repeat_time == "last" else np.minimum,
        "values": np.maximum if config.repeats == "max" else np.add,
    }

    yield "pairs.offsets", np.zeros(1, np.int64)
    written = 0
    for first, stop in user_ranges(np.cumsum(counts)):
        keys, spans = [], []
        for pairs, _, user_rows, item_rows in sources:
            low, high = user_rows.searchsorted([first, stop])
            spans.append(span := slice(pairs.offsets[low], pairs.offsets[high]))
            owners = np.repeat(user_rows[low:high].astype(np.int64), np.diff(pairs.offsets[low : high + 1]))
            keys.append(owners << 32 | item_rows[pairs.items[span]])
        joined = np.concatenate(keys)
        order = np.argsort(joined, kind="stable")  # which merges sorted runs
        starts = np.flatnonzero(starts_of_runs(joined[order]))
        joined = joined[order[starts]]
        yield "pairs.offsets", written + joined.searchsorted(np.arange(first + 1, stop + 1) << 32)
        yield "pairs.items", joined.astype(np.int32)
        written += len(joined)
        for name, merge in merges.items():
            if getattr(old.train, name) is not None:
                column = [getattr(each[0], name)[span] for each, span in zip(sources, spans, strict=True)]
                yield f"pairs.{name}", merge.reduceat(np.concatenate(column)[order], starts)
        if old.method == "ready":
            parts = np.repeat(np.array([each[1] for each in sources], np.uint8), list(map(len, keys)))
            yield "parts", parts[order[starts]]


def found_in(
    old: Split, parts: tuple[str, ...], pairs: Pairs, users: NDArray[np.int32], items: NDArray[np.int32]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which of `pairs` are in these parts of a split, and which with the same time and value too.

    `users` and `items` give the split's row, or UNKNOWN, for each row that `pairs` uses.
    """
    found, same = np.zeros((2, len(pairs)), bool)
    for first, stop in user_ranges(pairs.offsets):
        start, known = pairs.offsets[first], np.maximum(users[first:stop], 0)
        lines = np.repeat(np.arange(stop - first), np.diff(pairs.offsets[first : stop + 1]))
        # An unknown item sets every bit, and so matches nothing.
        wanted = lines << 32 | np.where(
            users[first:stop][lines] < 0, -1, items[pairs.items[start:][: len(lines)]]
        )
        for part in parts:
            theirs: Pairs = getattr(old, part).of_users(known)
            keys = np.append(theirs.users().astype(np.int64) << 32 | theirs.items, np.iinfo(np.int64).max)
            places = keys.searchsorted(wanted)
            hits = np.flatnonzero(keys[places] == wanted)
            found[start + hits] = True
            for ours, stored in ((pairs.times, theirs.times), (pairs.values, theirs.values)):
                if ours is not None and stored is not None:
                    hits = hits[ours[start + hits] == stored[places[hits]]]
            same[start + hits] = True
    return found, same
