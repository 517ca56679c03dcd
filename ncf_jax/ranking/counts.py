"""What counting says of items and of a user's own history, with older events counting less."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import microseconds
from ncf_jax.data.arrays import Arrays
from ncf_jax.data.events import NO_TYPE, Events
from ncf_jax.data.pairs import Pairs, starts_of_runs, user_ranges
from ncf_jax.data.splits import Split
from ncf_jax.parallel import threads
from ncf_jax.ranking.lists import Popularity
from ncf_jax.shapes import Float

T = TypeVar("T")
Columns = dict[str, NDArray[Any]]

HALF_LIVES = (0.25, 1.0, 4.0, 16.0)
PERIODS_IN_A_LOG = 50  # where no duration is the horizon
MOST_TYPES = 8


class Clock(NamedTuple):
    """Ages count horizons before `now`, the latest known time. Without dates they count the user's later baskets."""

    now: int | None = None
    period: float = 1.0

    @classmethod
    def of(cls, split: Split, parts: Sequence[str]) -> "Clock":
        if not split.has_dates:
            return cls()
        first, last = split.time_range(*parts)
        is_duration = split.task.horizon not in (None, "next")
        return cls(
            last,
            microseconds(split.task.horizon) if is_duration else max(last - first, 1) / PERIODS_IN_A_LOG,
        )

    def ages(self, events: Events) -> Float[np.ndarray, "events"]:
        if self.now is None or events.times is None:
            return events.later_baskets().astype(np.float32)
        return (np.maximum(self.now - events.times, 0) / self.period).astype(np.float32)

    def describe(self, half_life: float) -> str:
        if np.isinf(half_life):
            return "no decay"
        if self.now is None:
            return f"a half-life of {half_life:.3g} baskets"
        return f"a half-life of {half_life * self.period / 864e8:.3g} days"


def decayed(ages: Float[np.ndarray, "events"], half_life: float) -> Float[np.ndarray, "events"]:
    return np.exp2(ages / -half_life)


@dataclass(frozen=True)
class EventLog:
    """The events of those `parts` of a split that may be known."""

    split: Split
    parts: tuple[str, ...]

    @cached_property
    def clock(self) -> Clock:
        return Clock.of(self.split, self.parts)

    def by_ranges(self, count: Callable[[Events, NDArray[np.bool_]], T]) -> Iterator[T]:
        """What `count` makes of the events of each range of users, and of which of them are targets."""
        split = self.split

        def of_range(bounds: tuple[int, int]) -> T:
            events = split.events(*self.parts, users=np.arange(*bounds))
            return count(events, split.task.is_target(events, split.event_types))

        offsets = np.sum([split.entries(part).offsets for part in self.parts], 0)
        return threads.in_order(of_range, list(user_ranges(offsets)))

    def demand(self, half_lives: Sequence[float]) -> Float[np.ndarray, "half_lives items"]:
        """Each item's users, decayed by the age of their latest target event. So no single user decides it."""
        split, clock = self.split, self.clock

        def counted(items: NDArray[Any], ages: NDArray[Any]) -> NDArray[Any]:
            items = items.astype(np.intp)  # or each count would convert them
            return np.array(
                [np.bincount(items, decayed(ages, half), len(split.items)) for half in half_lives]
            )

        def of_events(events: Events, is_target: NDArray[np.bool_]) -> NDArray[Any]:
            dated = Events(events.offsets, events.items, values=-clock.ages(events))
            latest: Any = dated.where(is_target).merged("max")
            return counted(latest.items, -latest.values)

        if clock.now is None or split.part_events:
            pieces = self.by_ranges(of_events)
        else:  # dated pairs without repeats need no sorting
            ranges = [
                pairs for part in filter(len, map(split.entries, self.parts)) for *_, pairs in part.ranges()
            ]
            pieces = threads.in_order(lambda pairs: counted(pairs.items, clock.ages(pairs)), ranges)
        return sum(pieces, np.zeros((len(half_lives), len(split.items))))


@dataclass(frozen=True)
class OwnItems:
    """Some users' events, grouped into their distinct `pairs`. Event `n` belongs to pair `index[n]`."""

    events: Events
    pairs: Pairs
    index: NDArray[np.int64]

    @classmethod
    def of(cls, events: Events) -> "OwnItems":
        order, index = events.order_by(events.items.view(np.uint32)), np.empty(len(events), np.int64)
        starts = starts_of_runs(items := events.items[order])
        starts[events.offsets[:-1][events.counts() > 0]] = True
        firsts = np.flatnonzero(starts)
        index[order] = np.cumsum(starts) - 1
        return cls(events, Pairs(firsts.searchsorted(events.offsets), items[firsts]), index)

    def total(self, weights: NDArray[Any] | None = None) -> Float[np.ndarray, "pairs"]:
        return np.bincount(self.index, weights, len(self.pairs)).astype(float, copy=False)


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """What a re-ranker's signals have counted in all users' events.

    Attributes:
        names: Of the `columns`, which are the inputs that depend on the item alone.
        arrays: All else that the signals keep, by name.
    """

    clock: Clock
    names: tuple[str, ...]
    columns: Float[np.ndarray, "items names"]
    arrays: Arrays

    @cached_property
    def popular(self) -> Popularity:
        return Popularity(self.arrays["recent"])


def by_type(split: Split, events: Events) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """An event without a type counts as the first target type."""
    if events.types is not None and len(split.event_types) > 1:
        names = list(dict.fromkeys([*split.task.targets, *split.event_types]))[:MOST_TYPES]
        for name, row in zip(names, split.event_types.rows(names), strict=True):
            yield name, (events.types == row) | (events.types == NO_TYPE) & (name in split.task.targets[:1])
