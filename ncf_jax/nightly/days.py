"""The gate before training: new rows, day by day, against what is usual for the log."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data import merging
from ncf_jax.data.interactions import PARTS, Interactions, counted
from ncf_jax.data.pairs import distinct
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.nightly.record import Day
from ncf_jax.runs import appending

DAY = 86_400_000_000
USUAL_DAYS, FEWEST_USUAL_DAYS = 56, 5
# A day may have so many times the rows of the busiest, and a night so many times fewer than a quiet day.
MOST_GROWTH, MOST_SHRINKING = 5, 10
# The share of known ids may fall so many times, and is judged where so many known ones are to be expected.
MOST_FALL, FEWEST_EXPECTED = 5, 10
LONGEST_PAUSE = 25  # days. Swapping the day and the month moves a date by 27 or more.
FEWEST_STRAYS = 30
USUAL_KNOWN_ITEMS = 0.5  # on the first night of a log without dates


class Rows(NamedTuple):
    """Events side by side. `dates` count the days since 1970 in UTC, and are 0 in a log without dates."""

    users: NDArray[np.int32]
    items: NDArray[np.int32]
    dates: NDArray[np.int64]

    def where(self, keep: NDArray[Any]) -> "Rows":
        return Rows(*(column[keep] for column in self))

    def of_split(self, log: Interactions, split: Split) -> "Rows":
        """From the rows of a log's ids to those of a split, or UNKNOWN."""
        users, items = split.users.rows(log.users), split.items.rows(log.items)
        return Rows(users[self.users], items[self.items], self.dates)


@dataclass(frozen=True)
class Batch:
    """The rows of `log` that `split` lacks. They come from so many `sources`, after the `recorded` days."""

    log: Interactions
    split: Split
    recorded: list[Day]
    sources: int

    @cached_property
    def rows(self) -> Rows:
        """Without those that are dated far from the others."""
        return self._new.where(self._is_timely)

    @cached_property
    def days(self) -> dict[int, Day]:
        """By date. An id is known if the split has it, or an earlier one of these days."""
        rows, theirs = self.rows, self.rows.of_split(self.log, self.split)
        known = []
        for ids, in_split in zip(rows[:2], theirs[:2], strict=True):
            firsts = np.full(ids.max(initial=0) + 1, np.iinfo(np.int64).max)
            np.minimum.at(firsts, ids, rows.dates)
            known.append((in_split != UNKNOWN) | (firsts[ids] < rows.dates))
        days = _tabulate(rows, *known)
        return days if self.split.has_dates else {date: replace(day, date=None) for date, day in days.items()}

    def objections(self) -> list[str]:
        by_day = (self._objections_to(day) for day in self.days.values())
        spelling = filter(None, [appending.respelling(self.log, self.split)])
        return [*spelling, *self._misdated(), *self._too_few(), *(text for texts in by_day for text in texts)]

    def gap(self) -> str:
        """Names the dates without rows, leaving aside the days of the week that seldom have any."""
        if not (self.split.has_dates and self.days):
            return ""
        weeks = (self._end - min(self._usual) + 1) / 7
        is_open = np.bincount(np.array(list(self._usual)) % 7, minlength=7) > weeks / 2
        between = range(self._end + 1, max(self.days))
        missing = [date for date in between if date not in self.days and is_open[date % 7]]
        if len(missing) < 2:
            return f"No row is dated {iso_date(missing[0])}." if missing else ""
        return f"No rows are dated on {len(missing)} days from {iso_date(missing[0])} to {iso_date(missing[-1])}."

    def _objections_to(self, day: Any) -> list[str]:
        usual, label, found = self._usual_days, day.date or self.log.source, []
        most = max((other.rows for other in usual), default=0) * (1 if day.date else self.sources)
        if len(usual) >= FEWEST_USUAL_DAYS and day.rows > MOST_GROWTH * max(most, FEWEST_STRAYS):
            found.append(
                f"{label} has {day.rows:,} rows, where at most {most:,} are usual. Check for copies."
            )
        for side, count, default in (("users", day.users, 0), ("items", day.rows, USUAL_KNOWN_ITEMS)):
            share, shares = (
                getattr(day, f"known_{side}"),
                [getattr(other, f"known_{side}") for other in usual],
            )
            expected = float(np.median(shares or [default]))
            if count * expected >= FEWEST_EXPECTED and share < expected / MOST_FALL:
                found.append(
                    f"Only {share:.0%} of the {side} of {label} are known, where {expected:.0%} are usual. Check "
                    "their ids and their column."
                )
        return found

    def _misdated(self) -> list[str]:
        """A few strays do no harm, since they move no cut and no clock."""
        dates = self._new.dates[~self._is_timely]
        usual = np.median([day.rows for day in self._usual_days] or [0])
        if len(dates) <= min(len(self._new.dates) / 20, max(FEWEST_STRAYS, usual / 100)):
            return []
        span = " to ".join(dict.fromkeys(map(iso_date, (dates.min(), dates.max()))))
        return [
            f"{self.log.source} has {counted(len(dates), 'new row')} dated {span}, and the run's log ends on "
            f"{iso_date(self._end)}. Check the year, and the order of day and month."
        ]

    def _too_few(self) -> list[str]:
        """Late rows and the exports of a few hours may be as few as they like."""
        usual, count, times = self._usual_days, len(self._new.dates), self.log.entries.times
        if not count or len(usual) < FEWEST_USUAL_DAYS:
            return []
        if self.split.has_dates and times.max() < self.split.time_range(*PARTS)[1] + DAY / 2:
            return []
        sizes = [[day.rows for day in days if day.rows] for days in (usual, self.recorded[-USUAL_DAYS:])]
        quiet = round(min(np.quantile(some, 0.1) for some in sizes if some))
        if count * MOST_SHRINKING >= quiet:
            return []
        return [
            f"{self.log.source} has only {counted(count, 'new row')}, where a quiet day has {quiet:,}. Check that "
            "the export is whole."
        ]

    @cached_property
    def _new(self) -> Rows:
        entries = self.log.entries
        dates = (
            entries.times // DAY
            if self.split.has_dates and len(entries)
            else np.zeros(len(entries), np.int64)
        )
        return Rows(entries.users(), entries.items, dates).where(~merging.are_stored(self.log, self.split))

    @cached_property
    def _is_timely(self) -> NDArray[np.bool_]:
        """Whether no long pause parts a row from the end of the split."""
        dates = self._new.dates
        if not self.split.has_dates:
            return np.ones(len(dates), bool)
        longest = max(LONGEST_PAUSE, 2 * np.diff(list(self._usual)).max(initial=0))
        steps = distinct(np.append(dates[dates > self._end], self._end))
        last = steps[np.append(np.diff(steps) > longest, True).argmax()]
        return (dates >= self._end - longest) & (dates <= last)

    @property
    def _end(self) -> int:
        return self.split.time_range(*PARTS)[1] // DAY

    @property
    def _usual_days(self) -> list[Any]:
        days = self._usual.values() if self.split.has_dates else self.recorded[-USUAL_DAYS:]
        return [day for day in days if day.rows]

    @cached_property
    def _usual(self) -> dict[int, Day]:
        """The last days of the split, by date."""
        split, latest = self.split, []
        firsts = [np.full(len(ids), np.iinfo(np.int64).max) for ids in (split.users, split.items)]
        for first, _, some in (found for part in PARTS for found in split.entries(part).ranges()):
            rows = Rows(first + some.users(), some.items, some.times // DAY)
            np.minimum.at(firsts[0], rows.users, rows.dates)
            np.minimum.at(firsts[1], rows.items, rows.dates)
            latest.append(rows.where((rows.dates > self._end - USUAL_DAYS) & (rows.dates <= self._end)))
        rows = Rows(*map(np.concatenate, zip(*latest, strict=True)))
        return _tabulate(rows, firsts[0][rows.users] < rows.dates, firsts[1][rows.items] < rows.dates)


def _tabulate(
    rows: Rows, is_known_user: NDArray[np.bool_], is_known_item: NDArray[np.bool_]
) -> dict[int, Day]:
    if not len(rows.dates):
        return {}
    places = rows.dates - (first := int(rows.dates.min()))
    counts, known_items = np.bincount(places), np.bincount(places, is_known_item)
    visits = distinct(places << 33 | rows.users.astype(np.int64) << 1 | is_known_user)
    users, known_users = np.bincount(visits >> 33), np.bincount(visits >> 33, visits & 1)
    return {
        first + place: Day(
            iso_date(first + place),
            int(counts[place]),
            int(users[place]),
            float(known_users[place] / users[place]),
            float(known_items[place] / counts[place]),
        )
        for place in np.flatnonzero(counts).tolist()
    }


def iso_date(date: int) -> str:
    return str(np.datetime64(int(date), "D"))
