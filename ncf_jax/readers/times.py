"""What a column of times means, decided from all of it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ncf_jax.data.interactions import counted
from ncf_jax.errors import ConfigError
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.tolerant.literals import DAY_FIRST, MONTH_FIRST, ORDERS, Day, date_orders, parse_date
from ncf_jax.readers.workspace import QueryError, literal

# Microseconds in each unit, and the least number that is taken for a time in it: all are in March 1973.
_UNITS = {
    "seconds": (1e6, 1e8),
    "milliseconds": (1e3, 1e11),
    "microseconds": (1, 1e14),
    "nanoseconds": (1e-3, 1e17),
}
_ORDERS = (DAY_FIRST, MONTH_FIRST)
_DIGIT_PATTERNS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# The serial numbers that spreadsheets give to 1970-01-01 and 2100-01-01.
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051
_YEAR_10000 = 253_402_300_800e6
_MOST_DATES = 1_000_000
_CLOCK = r"(?s)^(|.*?\D)(\d\d?):([0-5]\d)(?::([0-5]\d|60)([.,]\d+)?)?(\D.*|)$"
_REMEDY = "Mend it, describe the times with --time-format (such as '%d.%m.%Y %H:%M'), or add --time-col none."


class Times(NamedTuple):
    """`sql` gives the microseconds of each row of the relation `source`, or NULL."""

    sql: str
    source: str
    # False for counters and positions, which give only an order.
    are_dates: bool = True


def check_time_format(time_format: str | None) -> None:
    if time_format is not None and time_format not in (*_UNITS, *_ORDERS) and "%" not in time_format:
        raise ConfigError(
            f"--time-format must be one of {', '.join([*_ORDERS, *_UNITS])}, or a pattern such as "
            f"'%d.%m.%Y %H:%M', not {time_format!r}."
        )


def parse_times(staged: Staged) -> Times | None:
    """None if no row has a time."""
    instants, numbers, texts, small = staged.workspace.query(
        "SELECT count(instant), count(time_number), count(time_text), "
        f"count(*) FILTER (abs(time_number) < 1e8) FROM {staged.usable}"
    )[0]
    time_format = staged.config.time_format or ""
    if not instants + numbers + texts:
        return None
    if "%" in time_format:
        return Times(_by_pattern(staged, time_format), staged.usable)
    if (time_format in _ORDERS and not texts + instants) or (time_format in _UNITS and not numbers):
        if staged.config.is_inherited("time_format"):
            return parse_times(replace(staged, config=replace(staged.config, time_format=None)))
        meant, found = ("dates", "numbers") if numbers else ("numbers", "dates")
        raise ConfigError(
            f"--time-format {time_format} is for {meant}, and these times are {found}. Leave it out."
        )

    readings, source, are_dates = ["instant"], staged.usable, True
    if numbers:
        sql, is_unix = _numbers(staged, time_format)
        readings.append(sql)
        if is_unix and not time_format and small:
            are_dates = small <= (instants + numbers + texts) / 2
            staged.report.notes.append(
                f"{counted(small, 'row')} with a time near 1970, perhaps a placeholder"
                if are_dates
                else "the times are too small to be Unix times, and give only an order"
            )
    if texts:
        sql, source = _texts(staged, time_format)
        readings.append(sql)
    return Times(f"coalesce({', '.join(readings)})", source, are_dates)


def _by_pattern(staged: Staged, pattern: str) -> str:
    sql = f"epoch_us(try_strptime(time_text, {literal(pattern)}))"
    try:
        bad = staged.workspace.one(f"SELECT min(time_text) FROM {staged.usable} WHERE {sql} IS NULL")
    except QueryError as error:
        raise ConfigError(f"--time-format {pattern!r} is not a valid strptime pattern ({error}).") from error
    if bad is not None:
        raise staged.error("time", bad, f"does not fit --time-format {pattern!r}. Mend one or the other.")
    return sql


def _numbers(staged: Staged, time_format: str) -> tuple[str, bool]:
    """SQL for the times that are numbers, and whether they count from 1970."""
    workspace = staged.workspace
    least, most = workspace.query(f"SELECT min(time_number), max(time_number) FROM {staged.usable}")[0]
    if time_format not in _UNITS:
        if _SERIAL_1970 <= least <= most < _SERIAL_2100:
            staged.report.notes.append("the times were taken for a spreadsheet's day numbers")
            return f"round((time_number - {_SERIAL_1970}) * 86400e3)::BIGINT * 1000", False
        for digits, pattern in _DIGIT_PATTERNS.items():
            sql = f"epoch_us(try_strptime(time_number::BIGINT::VARCHAR, '{pattern}'))"
            in_range = 1900 <= least / 10 ** (digits - 4) <= most / 10 ** (digits - 4) < 2100
            if in_range and not workspace.one(
                f"SELECT max(time_number) FROM {staged.usable} WHERE {sql} ISNULL"
            ):
                return sql, False
    scale = _UNITS[time_format if time_format in _UNITS else _unit(staged)][0]
    for extreme in (least, most):
        if not -_YEAR_10000 / 5 < extreme * scale < _YEAR_10000:
            raise staged.error("time", extreme, f"is thousands of years away. {_REMEDY}")
    return f"round(time_number * {scale!r}::DOUBLE)::BIGINT", True


def _unit(staged: Staged) -> str:
    """The unit that puts the times after 1973 and before the year 5000."""
    cases = " ".join(
        f"WHEN abs(time_number) >= {least} THEN '{unit}'" for unit, (_, least) in reversed(_UNITS.items())
    )
    found = staged.workspace.query(
        f"SELECT CASE {cases} END AS unit, min(time_number) FROM {staged.usable} WHERE abs(time_number) >= 1e8 "
        "GROUP BY unit ORDER BY count(*) DESC, unit"
    )
    if len(found) > 1:
        (usual, _), (odd, example) = found[0], found[-1]
        raise staged.error(
            "time",
            example,
            f"looks like {odd}, and most others like {usual}. Mend it, or name the unit with --time-format.",
        )
    return str(found[0][0]) if found else "seconds"


def _texts(staged: Staged, time_format: str) -> tuple[str, str]:
    """SQL takes the clock out of each text, and Python reads the distinct dates that remain."""
    workspace = staged.workspace
    clocked = f"""(
        SELECT *, CASE WHEN clock.hours = '' THEN time_text ELSE clock.before END AS before,
            clock.after AS after, try_cast(clock.hours AS INTEGER) AS hours
        FROM (
            SELECT *, regexp_extract(
                time_text, {literal(_CLOCK)}, ['before', 'hours', 'minutes', 'seconds', 'fraction', 'after']
            ) AS clock FROM {staged.usable}
        )
    )"""
    distinct = workspace.query(
        f"SELECT before, after, min(time_text), max(hours), arg_max(time_text, hours) FROM {clocked} "
        f"WHERE time_text IS NOT NULL GROUP BY ALL ORDER BY ALL LIMIT {_MOST_DATES}"
    )
    days = {}
    for before, after, example, hours, latest in distinct:
        if not (day := parse_date(before, after)) or len(distinct) == _MOST_DATES:
            raise staged.error("time", example, f"is not a date. {_REMEDY}")
        if (hours or 0) > (24 if day.half < 0 else 12):
            raise staged.error("time", latest, f"has an hour that no day has. {_REMEDY}")
        days[example] = day
    order = _order(staged, days, time_format)

    midnights = [day.midnights[order] for day in days.values()]
    # The sign in front keeps an empty text from turning into NULL.
    known = workspace.register(
        {
            "known_before": np.array([f"={before}" for before, *_ in distinct], object),
            "known_after": np.array([f"={after}" for _, after, *_ in distinct], object),
            "midnight": np.array(midnights, np.int64),
            "half": np.array([day.half for day in days.values()], np.int64),
        }
    )
    seconds = (
        "midnight + 3600 * coalesce(CASE WHEN half < 0 THEN hours ELSE hours % 12 + half END, 0) "
        "+ 60 * ('0' || clock.minutes)::INTEGER + ('0' || clock.seconds)::INTEGER"
    )
    sql = f"({seconds}) * 1000000 + rpad(clock.fraction[2:7], 6, '0')::INTEGER"
    return sql, f"{clocked} LEFT JOIN {known} ON '=' || before = known_before AND '=' || after = known_after"


def _order(staged: Staged, days: dict[str, Day], time_format: str) -> str:
    """The one order of day, month and year in which every date of the column exists."""
    orders = date_orders(days.values(), [time_format] if time_format in _ORDERS else ORDERS)
    if odd := next((text for text, day in days.items() if orders[0] not in day.midnights), None):
        reason = "--time-format says" if time_format in _ORDERS else "the others are"
        raise staged.error("time", odd, f"cannot be {orders[0]}, as {reason}. Write all dates one way.")
    if unclear := next((text for text, day in days.items() if day.depends_on(orders)), None):
        flags = " or ".join(f"--time-format {order if order in _ORDERS else '%y-%m-%d'}" for order in orders)
        raise staged.error(
            "time", unclear, f"could be {' or '.join(orders)}, and no other date settles it. Add {flags}."
        )
    if any(day.depends_on(ORDERS) for day in days.values()):
        staged.report.notes.append(f"the dates are {orders[0]}")
    return orders[0]
