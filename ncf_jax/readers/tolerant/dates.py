"""Dates without their clock, as people write them. Logs and features are both parsed by these rules."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

ORDERS = DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day-first", "month-first", "year-first"
# A date's midnight in Unix seconds, by each order under which the date exists.
Day = dict[str, int]

# For Python's strptime, since DuckDB's takes `24` for the year 24. `{}` is a year of two or four digits.
_NUMERIC = {DAY_FIRST: "%d %m {}", MONTH_FIRST: "%m %d {}", YEAR_FIRST: "{} %m %d"}
_NAMED = ("%d %b {}", "%b %d {}", "%Y %b %d")
_IGNORED = re.compile(
    r"mon|tue|wed|thu|fri|sat|sun|st|nd|rd|th|at|of|t|z|utc|gmt|[年月日년월일]", re.IGNORECASE
)


@lru_cache(maxsize=1 << 16)
def parse_date(text: str) -> Day:
    """Empty for text that is no date."""
    words = re.findall(r"\d+|[^\W\d_]+", re.sub(r"^(\d{4})(\d\d)(\d\d)", r"\1 \2 \3", text))
    words = [word if word.isdigit() else word[:3] for word in words if not _IGNORED.fullmatch(word[:3])]
    year, day = "%Y" if any(len(word) == 4 for word in words) else "%y", {}
    has_month_name = not "".join(words).isdigit()
    for order, pattern in zip(ORDERS, _NAMED, strict=True) if has_month_name else _NUMERIC.items():
        with suppress(ValueError):
            midnight = datetime.strptime(" ".join(words), pattern.format(year)).replace(tzinfo=UTC)
            day[order] = int(midnight.timestamp())
    is_plain = day and (has_month_name or len(words[0]) == 4)  # the text itself shows which number is what
    return dict.fromkeys(ORDERS, *day.values()) if is_plain else day


def date_orders(days: Collection[Day], among: Sequence[str] = ORDERS) -> list[str]:
    """The orders of day, month and year under which most of the days exist."""
    counts = {order: sum(order in day for day in days) for order in among}
    orders = [order for order in among if counts[order] == max(counts.values())]
    if DAY_FIRST in orders and YEAR_FIRST in orders and counts[YEAR_FIRST]:
        # `31.01.24` exists with the year first too, but the days of a month then lie decades apart.
        usual, other = ([day[order] for day in days if order in day] for order in (DAY_FIRST, YEAR_FIRST))
        if max(other) - min(other) > max(usual) - min(usual) + 10 * 365 * 86400:
            orders.remove(YEAR_FIRST)
    return orders


def depends_on(day: Day, orders: Sequence[str]) -> bool:
    return len(set(map(day.get, orders))) > 1
