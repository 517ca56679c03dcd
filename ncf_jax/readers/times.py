"""What a column of times means, decided from all of it."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ncf_jax.data.interactions import counted
from ncf_jax.errors import ConfigError
from ncf_jax.readers import zones
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.tolerant.dates import ORDERS, Day, date_orders, depends_on, parse_date
from ncf_jax.readers.workspace import QueryError, literal

# How many of each unit make a second. A number below `_SMALL` seconds, or March 1973, is not taken for one.
_UNITS = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9, "ticks": 1e7}
_SMALL, _YEAR_1980, _YEAR_2100, _YEAR_10000 = 1e8, 315_532_800, 4_102_444_800, 253_402_300_800
_TICKS_1970 = 621_355_968e9  # .NET counts from the year 1
_DIGIT_PATTERNS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M", 17: "%Y%m%d%H%M"}
# The serial numbers that spreadsheets give to 1970-01-01 and 2100-01-01.
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051
_MOST_DATES = 1_000_000
# What stands before a clock, the clock, AM or PM, the zone, any other name of that zone, and the rest.
_CLOCK = (
    r"(?s)^(|.*?\D)(\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?)[\pZ\s]*(?:([AaPp])\.?[Mm]\b\.?)?\s*"
    rf"[\[(]?(?:({zones.ZONE})(?:[\])]|\s*[\[(].*[\])]| [A-Z]{{2,5}}$)?)?(\D.*|)$"
)
_REMEDY = "Mend it, describe the times with --time-format (such as '%d.%m.%Y %H:%M'), or add --time-col none."


class Times(NamedTuple):
    """`sql` gives the microseconds of each row of the relation `source`, or NULL."""

    sql: str
    source: str
    # False for counters and positions, which give only an order.
    are_dates: bool = True


def check_time_format(time_format: str | None) -> None:
    if time_format is not None and time_format not in (*_UNITS, *ORDERS) and "%" not in time_format:
        raise ConfigError(
            f"--time-format must be one of {', '.join([*ORDERS, *_UNITS])}, or a pattern such as "
            f"'%d.%m.%Y %H:%M', not {time_format!r}."
        )


def parse_times(staged: Staged) -> Times | None:
    """None if no row has a time."""
    instants, numbers, texts, small = staged.workspace.query(
        "SELECT count(instant), count(time_number), count(time_text), "
        f"count(*) FILTER (abs(time_number) < {_SMALL}) FROM {staged.usable}"
    )[0]
    time_format = staged.config.time_format or ""
    if not instants + numbers + texts:
        return None
    if "%" in time_format:
        return _by_pattern(staged, time_format)
    if (time_format in ORDERS and not texts + instants) or (time_format in _UNITS and not numbers):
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


def _by_pattern(staged: Staged, pattern: str) -> Times:
    zone, text = "''", "time_text"
    if "%Z" in pattern:  # the zone is taken out, and read as in any other text
        later_words = len(re.findall(r"\s+\S", pattern.partition("%Z")[2]))
        place = literal(rf"({zones.ZONE})\W?(\s+\S+){{{later_words}}}$")
        zone, text = f"regexp_extract(time_text, {place}, 1)", "replace(time_text, zone, 'UTC')"
    local = f"epoch_us(try_strptime({text}, {literal(pattern)}))"
    source = f"(SELECT *, {local} AS local FROM (SELECT *, {zone} AS zone FROM {staged.usable}))"
    try:
        found = staged.workspace.query(
            f"SELECT zone, year(make_timestamp(local)), min(time_text) FROM {source} "
            "WHERE time_text NOTNULL GROUP BY ALL ORDER BY 3"
        )
    except QueryError as error:
        raise ConfigError(f"--time-format {pattern!r} is not a valid strptime pattern ({error}).") from error
    if bad := next((cell for _, year, cell in found if year is None), None):
        raise staged.error("time", bad, f"does not fit --time-format {pattern!r}. Mend one or the other.")
    examples, years = {zone: cell for zone, _, cell in found}, {year for _, year, _ in found}
    return Times(zones.to_utc(staged, examples, years), source)


def _numbers(staged: Staged, time_format: str) -> tuple[str, bool]:
    """SQL for the times that are numbers, and whether they count from 1970."""
    workspace, notes = staged.workspace, staged.report.notes
    least, most = workspace.query(f"SELECT min(time_number), max(time_number) FROM {staged.usable}")[0]
    if _are_rounded(staged):
        notes.append("a spreadsheet has cut off the times' last digits, so near events have lost their order")
    if time_format not in _UNITS:
        if _SERIAL_1970 <= least <= most < _SERIAL_2100:
            notes.append("the times were taken for a spreadsheet's day numbers")
            return f"round((time_number - {_SERIAL_1970}) * 86400e3)::BIGINT * 1000", False
        for digits, pattern in _DIGIT_PATTERNS.items():
            if 1900 <= least / 10 ** (digits - 4) <= most / 10 ** (digits - 4) < 2100:
                sql = _from_digits(pattern, max(digits - 12, 0))
                if not workspace.one(f"SELECT max(time_number) FROM {staged.usable} WHERE {sql} ISNULL"):
                    return sql, False
        if _YEAR_1980 < (least - _TICKS_1970) / 1e7 <= (most - _TICKS_1970) / 1e7 < _YEAR_2100:
            notes.append("the times were taken for .NET ticks")  # as nanoseconds, all would be near 1990
            time_format = "ticks"
    if time_format not in _UNITS:
        return _from_unix(staged), True
    zero, unit = _TICKS_1970 * (time_format == "ticks"), _UNITS[time_format]
    for extreme in (least, most):
        if not -_YEAR_10000 / 5 < (extreme - zero) / unit < _YEAR_10000:
            raise staged.error("time", extreme, f"is thousands of years away. {_REMEDY}")
    if _SMALL <= least < _SMALL * unit <= most:
        raise staged.error("time", least, f"is not in {time_format}, as others are. Leave out --time-format.")
    return f"round((time_number - {zero!r}::DOUBLE) * {1e6 / unit!r}::DOUBLE)::BIGINT", True


def _are_rounded(staged: Staged) -> bool:
    """Whether the first times are such as `1.70929E+12`."""
    tables = ((table, columns["time"][0]) for _, table, columns in staged.inputs if "time" in columns)
    cells = (cell for table, column in tables for cell in table.cells(column))
    return any(re.fullmatch(r"\d[.,]\d{1,5}E\+\d\d", cell) for cell in cells)


def _from_digits(pattern: str, more_digits: int) -> str:
    """SQL for a number such as 20240301101500250, in which the seconds follow what the pattern reads."""
    minute = f"try_strptime((floor(time_number)::BIGINT // {10**more_digits})::VARCHAR, '{pattern}')"
    seconds = f"time_number % {10**more_digits} * {100 / 10**more_digits}::DOUBLE" if more_digits else "0"
    return f"CASE WHEN {seconds} <= 60 THEN epoch_us({minute}) + round({seconds} * 1e3)::BIGINT * 1000 END"


def _from_unix(staged: Staged) -> str:
    """SQL that reads each number in the unit that its size shows, if that puts most between 1980 and 2100."""
    cases = (f"WHEN abs(time_number) >= {_SMALL * unit} THEN {unit}" for unit in (1e9, 1e6, 1e3))
    unit = f"(CASE {' '.join(cases)} ELSE 1 END)::DOUBLE"
    found = staged.workspace.query(
        f"SELECT {unit} AS unit, avg((time_number / unit BETWEEN {_YEAR_1980} AND {_YEAR_2100})::INTEGER), "
        f"max(abs(time_number)) / unit, max(time_number) FROM {staged.usable} WHERE abs(time_number) >= {_SMALL} "
        "GROUP BY unit ORDER BY unit"
    )
    for _, usual_share, farthest, example in found:
        if usual_share < 0.5 or farthest > _YEAR_10000:
            problem = "is no Unix time between 1980 and 2100, in any unit. Mend it, name the unit with"
            raise staged.error("time", example, f"{problem} --time-format, or add --time-col none.")
    if len(found) > 1:
        staged.report.notes.append("the Unix times have several units, and each was read by its size")
    else:
        unit = f"{found[0][0] if found else 1}::DOUBLE"
    return f"round(time_number * (1e6::DOUBLE / {unit}))::BIGINT"


def _texts(staged: Staged, time_format: str) -> tuple[str, str]:
    """SQL takes the clock and the zone out of each text, and Python reads the distinct dates that remain."""
    with_colons = r"regexp_replace(time_text, '^(\d{8}\D\d\d)(\d\d)(\d\d)', '\1:\2:\3')"
    parts = f"regexp_extract({with_colons}, {literal(_CLOCK)}, ['before', 'clock', 'half', 'zone', 'after'])"
    clocked = f"""(
        SELECT *, parts.zone AS zone,
            CASE WHEN parts.clock = '' THEN time_text ELSE parts.before || ' ' || parts.after END AS date,
            CASE WHEN parts.clock = '' THEN 0 WHEN parts.half = '' THEN written
                WHEN written < 13 * 3600e6 THEN written % 43200000000 + 43200000000 * (parts.half ILIKE 'p')::INT
            END AS clock
        FROM (
            SELECT *, epoch_us(try_cast(replace(parts.clock, ',', '.') AS TIME)) AS written
            FROM (SELECT *, {parts} AS parts FROM {staged.usable})
        )
    )"""
    distinct = staged.workspace.query(
        f"SELECT date, zone, min(time_text), min(time_text) FILTER (clock ISNULL) FROM {clocked} "
        f"WHERE time_text NOTNULL GROUP BY ALL ORDER BY ALL LIMIT {_MOST_DATES}"
    )
    for date, _, example, bad_clock in distinct:
        if not parse_date(date) or len(distinct) == _MOST_DATES:
            raise staged.error("time", example, f"is not a date. {_REMEDY}")
        if bad_clock:
            raise staged.error("time", bad_clock, f"has an hour or a minute that no day has. {_REMEDY}")
    order = _order(staged, {example: parse_date(date) for date, _, example, _ in distinct}, time_format)

    dates = list({date for date, *_ in distinct})
    midnights = np.array([parse_date(date)[order] * 10**6 for date in dates], "datetime64[us]")
    known = staged.workspace.register({"date": np.array(dates, object), "midnight": midnights})
    years = {midnight.year for midnight in midnights.tolist()}
    sql = zones.to_utc(staged, {zone: example for _, zone, example, _ in distinct}, years)
    return (
        sql,
        f"(SELECT *, epoch_us(midnight) + clock AS local FROM {clocked} LEFT JOIN {known} USING (date))",
    )


def _order(staged: Staged, days: dict[str, Day], time_format: str) -> str:
    """The one order of day, month and year in which every date of the column exists."""
    orders = date_orders(days.values(), [time_format] if time_format in ORDERS else ORDERS)
    if odd := next((text for text, day in days.items() if orders[0] not in day), None):
        reason = "--time-format says" if time_format in ORDERS else "the others are"
        raise staged.error("time", odd, f"cannot be {orders[0]}, as {reason}. Write all dates one way.")
    if unclear := next((text for text, day in days.items() if depends_on(day, orders)), None):
        flags = " or ".join(f"--time-format {order}" for order in orders)
        raise staged.error(
            "time", unclear, f"could be {' or '.join(orders)}, and no other date settles it. Add {flags}."
        )
    if any(depends_on(day, ORDERS) for day in days.values()):
        staged.report.notes.append(f"the dates are {orders[0]}")
    return orders[0]
