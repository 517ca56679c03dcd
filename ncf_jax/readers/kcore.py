"""The k-core: the most users and items that all have their minimum counts among each other."""

from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.data import arrays
from ncf_jax.data.interactions import Report, iso_time
from ncf_jax.data.negatives import NegativeEvents
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import DataError

Mask = NDArray[np.bool_]


def pieces(whole: arrays.Arrays, source: str, config: ReadConfig, report: Report) -> arrays.Pieces:
    """The arrays of the core of `whole`. Even the 1-core drops the ids that have only negative events."""
    pairs = arrays.pairs_in(whole, "pairs")
    users, items, counts = _core(pairs, len(whole["items.offsets"]) - 1, config)
    rule = f"--min-per-user {config.min_per_user} and --min-per-item {config.min_per_item}"
    if len(pairs) and not users.any():
        raise DataError(f"{source} has no interactions left with {rule}. Lower them.")
    report.leave_out("below the minimum per user or item", len(pairs) - int(counts.sum()))

    logs = {"pairs": pairs, "events": arrays.events_in(whole), "candidates": arrays.candidates_in(whole)}
    if logs["candidates"]:  # which belong to the catalogue
        items[logs["candidates"].items] = True
    all_users, all_items = (arrays.vocabulary_in(whole, name) for name in ("users", "items"))
    negative = NegativeEvents.of(all_users, all_items, arrays.events_in(whole, "negatives"))
    yield from arrays.flatten(
        users=all_users.where(users), items=all_items.where(items), negatives=negative
    ).items()
    new_rows, extremes = (np.cumsum(items) - 1).astype(np.int32), []
    ends: Counter[str] = Counter()
    for name, log in logs.items():
        for first, _, some in log.ranges() if log is not None else ():
            wanted = users[first : first + some.num_users]
            some = some.where(wanted[some.users()] & items[some.items])
            some = replace(some, offsets=some.offsets[np.append(True, wanted)], items=new_rows[some.items])
            yield from arrays.appended(name, some, ends)
            extremes += [some.times.min(), some.times.max()] if some.times is not None and len(some) else []
    yield from ((name, array) for name, array in whole.items() if name.startswith(("types.", "parts")))
    if report.first_time and extremes:
        report.first_time = max(report.first_time, iso_time(min(extremes)))
        report.last_time = iso_time(max(extremes))


def within(pairs: Pairs, num_items: int, config: ReadConfig) -> Pairs:
    """The k-core of some pairs."""
    users, items, _ = _core(pairs, num_items, config)
    return pairs.where(users[pairs.users()] & items[pairs.items])


def _core(pairs: Pairs, num_items: int, config: ReadConfig) -> tuple[Mask, Mask, NDArray[np.int64]]:
    """Drops whoever has too few until no one has. Returns who is left, and each user's count."""
    users, items = np.ones(pairs.num_users, bool), np.ones(num_items, bool)
    while True:
        per_user, per_item = np.zeros(len(users), np.int64), np.zeros(len(items), np.int64)
        for first, _, some in pairs.bare().ranges():
            rows = slice(first, first + some.num_users)
            left = some.where(users[rows].repeat(some.counts()) & items[some.items])
            per_user[rows] = left.counts()
            per_item += np.bincount(left.items, minlength=len(items))
        users, items = per_user >= config.min_per_user, per_item >= config.min_per_item
        if not (per_user[~users].any() or per_item[~items].any()):  # no further pair is lost
            return users, items, per_user
