"""What each user did, in order. Unlike a set of pairs, it keeps the repeats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs, Ragged, distinct, starts_of_runs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary

NO_TYPE, OTHER_TYPE = -1, -2
_DAY, _SIGN = 86_400_000_000, np.uint64(1 << 63)
_TELL_APART = ("amounts", "values", "types", "parts", "times")  # two events of one pair


class Kind(IntEnum):
    """What a row says of its item. A pair's rows with equal times are taken in this order."""

    DISLIKE = -1
    POSITIVE = 0
    RETURN = 1  # which takes back earlier purchases
    CANCELLED = 2  # an order that its own status undoes
    LEFT_OUT = 3  # which says nothing
    FAILED = 4  # an order that came to nothing, and says only that an earlier export's row of it is void


@dataclass(frozen=True, eq=False)
class Events(Ragged):
    """Each user's events, oldest first. Events with equal times are a basket.

    `types` holds rows of a vocabulary of event types, or `NO_TYPE`, and `parts` the parts of a ready split.
    `kinds` is there only where some events may be negative. `amounts` holds the quantities that were bought or
    returned, there and wherever the values are weights.
    """

    types: NDArray[np.int8] | None = None
    parts: NDArray[np.uint8] | None = None
    kinds: NDArray[np.int8] | None = None
    amounts: NDArray[np.float32] | None = None

    @classmethod
    def of(cls, pairs: Pairs, parts: NDArray[np.uint8] | None = None) -> "Events":
        """One event for each pair."""
        return cls(pairs.offsets, pairs.items, pairs.times, pairs.values, parts=parts).by_time()

    def by_time(self) -> "Events":
        """Oldest first. Equal times keep their order."""
        if self.times is None:
            return self
        ranges: Iterator[Any] = (some for *_, some in self.ranges())
        return Events.concatenated(
            some.ordered(some.order_by(some.times.view(np.uint64) ^ _SIGN)) for some in ranges
        )

    def ordered(self, order: NDArray[np.integer]) -> "Events":
        """In another order, which keeps each user's events together."""
        return self._picked(self.offsets, order)

    def followed_by(self, later: "Events") -> "Events":
        """Each user's events here, and then those of `later`. It keeps the columns that both have."""
        places = np.arange(len(self)) + later.offsets[:-1].repeat(self.counts())
        is_ours, columns = np.zeros(len(self) + len(later), bool), {}
        is_ours[places] = True
        for name in self.columns().keys() & later.columns().keys():
            columns[name] = np.empty(len(is_ours), getattr(self, name).dtype)
            columns[name][is_ours], columns[name][~is_ours] = getattr(self, name), getattr(later, name)
        return Events(self.offsets + later.offsets, **columns)

    def retyped(self, old: Vocabulary, new: Vocabulary) -> "Events":
        """With the types as rows of another vocabulary. One that it lacks is `OTHER_TYPE`."""
        if not new:
            return replace(self, types=None)
        found = new.rows(old)
        rows = np.append(np.where(found == UNKNOWN, OTHER_TYPE, found), NO_TYPE).astype(np.int8)
        types = rows[np.full(len(self), NO_TYPE) if self.types is None else self.types]
        return replace(self, types=types)

    def are_positive(self) -> NDArray[np.bool_]:
        return np.ones(len(self), bool) if self.kinds is None else self.kinds == Kind.POSITIVE

    def with_kinds(self) -> "Events":
        """With `kinds` and `amounts`. Events that lack them are positive, and their values are their quantities."""
        amounts = np.ones(len(self), np.float32) if self.values is None else self.values
        columns: dict[str, Any] = {"kinds": np.zeros(len(self), np.int8), "amounts": amounts}
        return Events(self.offsets, **columns | self.columns())

    def latest(self, count: int) -> "Events":
        """Each user's last so many."""
        return self.where(self.places_from_end() < count)

    def basket_starts(self) -> NDArray[np.bool_]:
        """True at the first event of each basket. Without times, a user's events are all one."""
        starts = starts_of_runs(self.users())
        return starts if self.times is None else starts | starts_of_runs(self.times)

    def later_baskets(self) -> NDArray[np.int64]:
        """For each event, how many baskets the same user had after it."""
        baskets = np.cumsum(self.basket_starts())
        return baskets[(self.offsets[1:] - 1).repeat(self.counts())] - baskets

    def last_of_each_item(self) -> "Events":
        """Without the events whose item the same user has again later."""
        _, from_end = np.unique(self.keys()[::-1], return_index=True)
        return self.at(np.sort(len(self) - 1 - from_end))

    def merged(self, repeats: str = "max", repeat_time: str = "last") -> Pairs:
        """One pair for each user and item, under the settings of those names."""
        return Pairs.concatenated(some._merged(repeats, repeat_time) for *_, some in self.ranges())

    def _merged(self, repeats: str, repeat_time: str) -> Pairs:
        rows = {name: array for name, array in self.columns().items() if name in ("times", "values")}
        return Pairs.of_keys(
            self.num_users, **merge_repeats(rows | {"keys": self.keys()}, repeats, repeat_time)
        )


def merge_repeats(rows: dict[str, NDArray[Any]], repeats: str, repeat_time: str) -> dict[str, NDArray[Any]]:
    """One row for each of the `keys`, in rising order. The order of the given rows has no effect."""
    is_sum = repeats != "max" and "values" in rows  # whose rounding depends on the order
    order = np.lexsort((rows["values"], rows["keys"])) if is_sum else rows["keys"].argsort()
    rows = {name: column[order] for name, column in rows.items()}
    starts = np.flatnonzero(starts_of_runs(rows["keys"]))
    if len(starts) == len(order):
        return rows
    merges = {
        "times": np.maximum if repeat_time == "last" else np.minimum,
        "values": np.add if is_sum else np.maximum,
    }
    return {
        name: merges[name].reduceat(column, starts) if name in merges else column[starts]
        for name, column in rows.items()
    }


def copies(
    keys: NDArray[np.int64], columns: Mapping[str, NDArray[Any]], logs: NDArray[np.integer]
) -> NDArray[np.bool_]:
    """Marks the events that an earlier one of several logs has too. Equal events within one log are no copies.

    `keys` name the pairs, and `columns` are those of `Events`. An order that one log has as cancelled is that.
    Whether it has failed is for the last log to say, since a payment can be tried again.
    """
    is_copy = np.zeros(len(keys), bool)
    if "times" not in columns:
        return is_copy
    hashes = keys * 0x5851F42D4C957F2D + columns["times"]
    ordered = np.sort(hashes)
    suspects = np.flatnonzero(np.isin(hashes, ordered[~starts_of_runs(ordered)]))
    kinds = columns["kinds"][suspects] if "kinds" in columns else np.zeros(len(suspects), np.int8)
    has_failed, is_uncancelled, logs = kinds == Kind.FAILED, kinds != Kind.CANCELLED, logs[suspects]
    stands = is_uncancelled & ~has_failed
    told = {name: columns[name][suspects] for name in _TELL_APART if name in columns}
    if "types" in told:
        # Where the statuses are the types, a cancelled order no longer has the type and the weight that it had.
        is_cancelled = np.isin(hashes[suspects], hashes[suspects][~stands & (told["types"] == NO_TYPE)])
        for name in told.keys() & {"types", "values"}:
            told[name][is_cancelled] = 0
    same = [*told.values(), kinds * stands, keys[suspects]]
    order = np.lexsort((has_failed, is_uncancelled, logs, *same))
    starts = np.any([starts_of_runs(column[order]) for column in same], axis=0)
    # The nth of some equal events in one log is the nth in another.
    places = np.arange(len(order))
    nth = places - np.maximum.accumulate(places * (starts | starts_of_runs(logs[order])))
    events = np.cumsum(starts) << 32 | nth
    has_ever_failed = np.isin(events, events[has_failed[order]])
    preferred = np.lexsort((-logs[order].astype(np.int64) * has_ever_failed, is_uncancelled[order], events))
    is_copy[suspects[order[preferred]]] = ~starts_of_runs(events[preferred])
    return is_copy


def usual_range(*times: NDArray[np.int64]) -> tuple[int, int]:
    """The first and the last time, leaving aside strays: a few rows that a long gap parts from all others.

    At the end, a gap is long if it is over twice the usual one between days with events. At the start, where many
    logs are thin, it must also be over half as long as the log.
    """
    count = sum(map(len, times))
    sample = np.sort(np.concatenate([some[:: count // 100_000 + 1] for some in times]))
    few = max(count // 1000, min(count // 25, 30)) * len(sample) // count
    body = sample[few : len(sample) - few]
    gaps = np.diff(distinct(body // _DAY))
    gap = 2 * _DAY * (np.quantile(gaps, 0.9) if len(gaps) else 1)

    def reach(start: int, beyond: list[NDArray[np.int64]], longest: float) -> int:
        steps = distinct(np.concatenate([[start], *beyond]))
        return int(steps[np.append(np.diff(steps) > longest, True).argmax()])

    low, high = body[0], body[-1]
    first = -reach(-low, [-some[some < low] for some in times], max(gap, (high - low) / 2))
    return first, reach(high, [some[some > high] for some in times], gap)


def are_dates(times: NDArray[np.int64] | None) -> bool:
    """Counters and positions, which give only an order, read as times before March 1973."""
    return times is not None and len(times) > 0 and bool(np.median(times[:: len(times) // 1000 + 1]) >= 1e14)
