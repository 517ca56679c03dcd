"""What counting says of items and of a user's own history, with older events counting less."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import microseconds
from ncf_jax.data.events import NO_TYPE, Events, usual_range
from ncf_jax.data.pairs import Pairs, starts_of_runs, user_ranges
from ncf_jax.data.splits import Split
from ncf_jax.ranking.lists import NO_ITEM, Lists, Popularity
from ncf_jax.shapes import Float

Inputs = dict[str, NDArray[Any]]

HALF_LIVES = (0.25, 1.0, 4.0, 16.0)
PERIODS_IN_A_LOG = 50  # where no duration is the horizon
MOST_TYPES = 8
# Co-visitation counts so many events after each, among about so many events of the log, and keeps each item's best.
WINDOW, MOST_EVENTS, NEIGHBOURS = 3, 4_000_000, 32


class Clock(NamedTuple):
    """Ages count horizons before `now`, the latest known time. Without dates they count the user's later baskets."""

    now: int | None = None
    period: float = 1.0

    @classmethod
    def of(cls, split: Split, parts: Sequence[str]) -> "Clock":
        if not split.has_dates:
            return cls()
        first, last = usual_range(*(split.entries(part).times for part in parts))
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
        amount, unit = (
            (half_life, "baskets") if self.now is None else (half_life * self.period / 864e8, "days")
        )
        return f"a half-life of {amount:.3g} {unit}"


def decayed(ages: Float[np.ndarray, "events"], half_life: float) -> Float[np.ndarray, "events"]:
    return np.exp2(ages / -half_life)


def demand(
    split: Split, parts: Sequence[str], clock: Clock, half_lives: Sequence[float]
) -> Float[np.ndarray, "half_lives items"]:
    """Each item's target events, decayed."""
    counts = np.zeros((len(half_lives), len(split.items)))
    for events in _ranges(split, parts, in_order=clock.now is None):
        is_target = split.task.is_target(events, split.event_types)
        items, ages = events.items[is_target], clock.ages(events)[is_target]
        counts += [np.bincount(items, decayed(ages, half_life), len(split.items)) for half_life in half_lives]
    return counts


@dataclass(frozen=True)
class OwnItems:
    """Some users' events, grouped into their distinct `pairs`. Event `n` belongs to pair `index[n]`."""

    events: Events
    pairs: Pairs
    index: NDArray[np.int64]

    @classmethod
    def of(cls, events: Events) -> "OwnItems":
        keys, index = np.unique(events.keys(), return_inverse=True)
        offsets = keys.searchsorted(np.arange(events.num_users + 1, dtype=np.int64) << 32)
        return cls(events, Pairs(offsets, keys.astype(np.int32)), index)

    def total(self, weights: NDArray[Any] | None = None) -> Float[np.ndarray, "pairs"]:
        return np.bincount(self.index, weights, len(self.pairs))

    def columns(self, split: Split, clock: Clock) -> tuple[Inputs, Inputs]:
        """The re-ranker's inputs for each pair, which are 0 for an item that a user lacks, and for each user."""
        events, counts, owners = self.events, self.total(), self.pairs.users()
        baskets = np.bincount(events.users(), events.basket_starts(), events.num_users)
        own = {
            "own": np.ones(len(counts)),
            "own_count": np.log(counts),
            "own_share": counts / baskets[owners],
        }
        user = {
            "user_events": np.log1p(events.counts()),
            "user_baskets": np.log1p(baskets),
            "user_distinct": self.pairs.counts() / np.maximum(events.counts(), 1),
        }
        clocks = {"time": clock} if clock.now is not None else {}
        for unit, timer in (clocks | {"baskets": Clock()} if events.times is not None else {}).items():
            ages, first, last = (
                timer.ages(events),
                np.zeros(len(counts), "f"),
                np.full(len(counts), np.inf, "f"),
            )
            np.maximum.at(first, self.index, ages)
            np.minimum.at(last, self.index, ages)
            own |= {f"own_{unit}_{half:g}": np.log1p(self.total(decayed(ages, half))) for half in HALF_LIVES}
            own |= {f"own_first_{unit}": np.log1p(first), f"own_last_{unit}": np.log1p(last)}
            own[f"own_gap_{unit}"] = np.log1p((first - last) / np.maximum(counts - 1, 1))
            recent = np.bincount(events.users(), decayed(ages, 1.0), events.num_users)
            user[f"user_recent_{unit}"] = np.log1p(recent)
        for name, is_type in _types(split, events):
            own[f"own_type_{name}"] = np.log1p(self.total(is_type))
            own[f"own_recent_{name}"] = np.log1p(self.total(is_type * decayed(clock.ages(events), 1.0)))
        return own, user


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """What all users' events say of each item.

    Attributes:
        names: Of the `columns`, which are the re-ranker's inputs.
        recent: Each item's decayed count of target events, by which the popular items are chosen.
        neighbours: For each item, those that came soon after it, with the share of its events that they followed.
    """

    clock: Clock
    names: tuple[str, ...]
    columns: Float[np.ndarray, "items names"]
    recent: Float[np.ndarray, "items"]
    neighbours: Pairs

    @classmethod
    def of(cls, split: Split, parts: Sequence[str], half_life: float) -> "ItemCounts":
        clock, count = Clock.of(split, parts), len(split.items)
        half_lives = (*HALF_LIVES * (split.train.times is not None), np.inf)
        recent, *counts = demand(split, parts, clock, (half_life, *half_lives))
        columns = {
            f"demand_{half:g}": np.log((row + 0.5) / (row.sum() + 1))
            for half, row in zip(half_lives, counts, strict=True)
        }
        sums: Inputs = {}
        oldest, newest = np.zeros(count, "f"), np.full(count, 1e3, "f")
        for events in _ranges(split, parts):
            own, is_target = OwnItems.of(events), split.task.is_target(events, split.event_types)
            targets, others = own.total(is_target), own.total(~is_target)
            marks = {
                "users": targets > 0,
                "repeating": targets > 1,
                "viewing": others > 0,
                "converted": targets * others > 0,
            }
            marks |= {f"item_type_{name}": own.total(is_type) for name, is_type in _types(split, events)}
            sums = {
                name: sums.get(name, 0) + np.bincount(own.pairs.items, mark, count)
                for name, mark in marks.items()
            }
            np.maximum.at(oldest, events.items, ages := clock.ages(events))
            np.minimum.at(newest, events.items, ages)
        for name, (some, among) in {
            "repeat": ("repeating", "users"),
            "conversion": ("converted", "viewing"),
        }.items():
            usual = (sums[some].sum() + 1) / (
                sums[among].sum() + 1
            )  # to which an item with few users is drawn
            columns[f"item_{name}"] = np.log((sums[some] + 5 * usual) / (sums[among] + 5))
        columns |= {name: np.log1p(row) for name, row in sums.items() if name.startswith("item_")}
        columns |= {"item_users": np.log1p(sums["users"])}
        if clock.now is not None:
            columns |= {"item_first": np.log(oldest + 0.05), "item_last": np.log(newest + 0.05)}
        table = np.stack(list(columns.values()), 1).astype(np.float32)
        return cls(clock, tuple(columns), table, recent.astype(np.float32), _neighbours(split, parts))

    @cached_property
    def popular(self) -> Popularity:
        return Popularity(self.recent)


def _types(split: Split, events: Events) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """An event without a type counts as the first target type."""
    if events.types is not None and len(split.event_types) > 1:
        names = list(dict.fromkeys([*split.task.targets, *split.event_types]))[:MOST_TYPES]
        for name, row in zip(names, split.event_types.rows(names), strict=True):
            yield name, (events.types == row) | (events.types == NO_TYPE) & (name in split.task.targets[:1])


def _ranges(split: Split, parts: Sequence[str], in_order: bool = True) -> Iterator[Events]:
    """The events of a range of users at a time."""
    logs = [split.entries(part) for part in parts]
    if not in_order:
        yield from (Events(some.offsets, **some.columns()) for log in logs for *_, some in log.ranges())
        return
    for first, stop in user_ranges(sum(log.offsets for log in logs)):  # type: ignore[arg-type]
        yield split.events(*parts, users=np.arange(first, stop))


def _neighbours(split: Split, parts: Sequence[str]) -> Pairs:
    """An event `d` places later counts `1 / d`, and an earlier one half as much."""
    count, total = len(split.items), sum(len(getattr(split, part)) for part in parts)
    if split.train.times is None:
        return Pairs(np.zeros(count + 1, np.int64), np.zeros(0, np.int32), values=np.zeros(0, np.float32))
    events = split.events(*parts, users=np.arange(0, len(split.users), 1 + total // MOST_EVENTS))
    owners, items, keys, weights = events.users(), events.items.astype(np.int64), [], []
    for distance in range(1, WINDOW + 1):
        before = np.flatnonzero(
            (owners[distance:] == owners[:-distance]) & (items[distance:] != items[:-distance])
        )
        keys += [
            items[before] << 32 | items[before + distance],
            items[before + distance] << 32 | items[before],
        ]
        weights += [np.full(len(before), share / distance, np.float32) for share in (1, 0.5)]
    order = (joined := np.concatenate(keys)).argsort()
    starts = np.flatnonzero(starts_of_runs(joined[order]))
    joined, sums = joined[order[starts]], np.add.reduceat(np.concatenate(weights)[order], starts)
    pairs = Pairs(joined.searchsorted(np.arange(count + 1) << 32), joined.astype(np.int32))
    best = Lists.best_of(pairs, sums, NEIGHBOURS)
    shares = best.scores / (np.bincount(events.items, minlength=count)[:, None] + 3)
    listed = best.items != NO_ITEM
    return Events(
        np.cumsum(np.append(0, listed.sum(1))), best.items[listed], values=shares[listed].astype("f")
    ).merged()
