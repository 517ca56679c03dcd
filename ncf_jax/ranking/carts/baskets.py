"""A bounded sample of a log's baskets. A basket is a user's target events with one time, or without times all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncf_jax.data.events import Events
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs, user_ranges
from ncf_jax.data.splits import Split
from ncf_jax.ranking.lists import Rows
from ncf_jax.shapes import Float, Int

# Counting a basket of `n` items takes `n * (n + WORK_PER_ITEM)` units. Of a longer one, about `LONGEST` count.
MOST_WORK, WORK_PER_ITEM, LONGEST = 60_000_000, 6, 200
MOST_RANGES = 12  # of users, that are read
# With a smaller share of its events in baskets, a log has none, and so many events in a row stand in for one.
LEAST_SHARE, EVENTS_IN_A_ROW = 0.1, 8


@dataclass(frozen=True)
class Baskets:
    """Of two items or more, newest first. Without dates, each user's last is among the newest."""

    items: Pairs
    users: Rows
    times: Int[np.ndarray, "baskets"]  # all 0 in a log without times
    ages: Float[np.ndarray, "baskets"]  # which only give the order

    def __len__(self) -> int:
        return len(self.users)

    @classmethod
    def sample(cls, split: Split, parts: tuple[str, ...]) -> "Baskets":
        """The newest, as many as `MOST_WORK` allows, of all users or in a very large log of some."""
        random, are_real, kept = np.random.default_rng(0), has_baskets(split, parts), None
        ranges = [*ranges_of_users(split, parts)]
        for rows in ranges[:: len(ranges) // MOST_RANGES + 1]:
            found = cls._of(targets(split, split.events(*parts, users=rows)), rows, are_real, split, random)
            found = found._joined(kept) if kept else found
            order = np.argsort(found.ages, kind="stable")
            sizes = found.items.counts()[order]
            kept = found.take(order[(sizes * (sizes + WORK_PER_ITEM)).cumsum() <= MOST_WORK])
        assert kept is not None
        return kept

    def take(self, lines: Rows) -> "Baskets":
        return Baskets(self.items.of_users(lines), self.users[lines], self.times[lines], self.ages[lines])

    @classmethod
    def _of(
        cls, events: Events, rows: Rows, are_real: bool, split: Split, random: np.random.Generator
    ) -> "Baskets":
        times: Any = np.zeros(len(events), np.int64) if events.times is None else events.times
        grouped = events
        if not are_real:
            grouped = Events(events.offsets, events.items, -(events.places_from_end() // EVENTS_IN_A_ROW))
        starts = grouped.basket_starts()
        lines, count = np.cumsum(starts) - 1, int(starts.sum())
        counts = random.random(len(events)) * np.bincount(lines)[lines] < LONGEST
        items = Pairs.of(lines[counts], events.items[counts], count)
        ages = -times[starts] if split.has_dates else grouped.later_baskets()[starts]
        found = cls(items, rows[events.users()[starts]], times[starts], ages + random.random(count))
        return found.take(np.flatnonzero(items.counts() > 1))

    def _joined(self, other: "Baskets") -> "Baskets":
        columns = (
            np.append(getattr(self, name), getattr(other, name)) for name in ("users", "times", "ages")
        )
        return Baskets(Pairs.concatenated([self.items, other.items]), *columns)


def has_baskets(split: Split, parts: tuple[str, ...]) -> bool:
    """As a sample of its users shows."""
    events = _sampled_targets(split, parts)
    starts = events.basket_starts()
    sizes = Pairs.of(np.cumsum(starts) - 1, events.items, int(starts.sum())).counts()
    return bool(sizes[sizes > 1].sum() > LEAST_SHARE * sizes.sum())


def share_of_repeats(split: Split, parts: tuple[str, ...]) -> float:
    """Among the items of a sample of the users' baskets."""
    events = _sampled_targets(split, parts)
    in_baskets = Pairs.of(np.cumsum(starts := events.basket_starts()) - 1, events.items, int(starts.sum()))
    return 1 - len(events.bare().merged()) / len(in_baskets) if len(events) else 0


def _sampled_targets(split: Split, parts: tuple[str, ...]) -> Events:
    rows = np.arange(0, len(split.users), len(split.users) // 2000 + 1)
    return targets(split, split.events(*parts, users=rows))


def targets(split: Split, events: Events) -> Events:
    return events.where(split.task.is_target(events, split.event_types))


def ranges_of_users(split: Split, parts: tuple[str, ...]) -> Iterator[Rows]:
    """The rows of all users, a bounded number of events at a time."""
    offsets = np.sum([split.entries(part).offsets for part in parts], 0)
    return (np.arange(first, stop) for first, stop in user_ranges(offsets))


def countable(trained_on: tuple[str, ...]) -> tuple[str, ...]:
    """The parts whose baskets are counted. A test that the model has not learnt is the user's."""
    return PARTS if "test" in trained_on else PARTS[:2]
