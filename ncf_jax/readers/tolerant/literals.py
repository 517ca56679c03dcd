"""Numbers and dates as people write them. Logs and features are both parsed by these rules."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date

ORDERS = DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day-first", "month-first", "year-first"

_MONTHS = "january february march april may june july august september october november december"
_IGNORED = "monday tuesday tues wednesday thursday thur thurs friday saturday sunday"
_FILLERS = {"t", "at", "of", "st", "nd", "rd", "th", "年", "月", "日", "년", "월", "일"}
_ZONE_HOURS = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "jst": 9} | {
    f"{zone}{season}t": hours + (season == "d")
    for zone, hours in {"e": -5, "c": -6, "m": -7, "p": -8}.items()
    for season in "sd"
}
_EPOCH = date(1970, 1, 1)
# A Unix time that a spreadsheet has formatted as a large number.
GROUPED_DIGITS = "[0-9]{1,3}([,.' \xa0\u202f][0-9]{3}){3,}"
_CODES = (
    "USD EUR GBP JPY CNY INR CAD AUD NZD CHF SEK NOK DKK PLN CZK HUF RON RUB TRY BRL MXN ZAR KRW SGD HKD AED"
)
CURRENCY_CODE = "^({0})[ \xa0]|({0}|zł|kr|Kč)$".format("|".join(_CODES.split()))
# These patterns mean the same to Python and to DuckDB. The first is what a number may have beside its digits.
AROUND_DIGITS = f"{CURRENCY_CODE}|^(US|[RAC])[$]|[$€£¥₹₩₽₺%' \u2019\xa0\u202f]"
NUMBER = {
    mark: rf"[-+]?((\d+|[1-9]\d?\d?([{group}]\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}
# A typographic minus and full-width digits, and their plain forms.
TYPOGRAPHIC = "\u2212\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))), "-.0123456789"
_PLAIN, _AROUND_DIGITS = str.maketrans(*TYPOGRAPHIC), re.compile(AROUND_DIGITS)


def parse_number(cell: str, mark: str) -> float | None:
    """`mark` is the decimal mark, and the other mark may stand between thousands."""
    bare = _AROUND_DIGITS.sub("", cell).translate(_PLAIN)
    if not re.fullmatch(NUMBER[mark], bare):
        return None
    return float(bare.replace("," if mark == "." else ".", "").replace(",", "."))


def decimal_mark(cells: Collection[str], semicolons: bool) -> tuple[str, str | None]:
    """The mark under which more cells are numbers and, if they leave it open, a cell such as `1,234`."""
    readings = [(cell, parse_number(cell, "."), parse_number(cell, ",")) for cell in cells]
    if lead := sum((point is not None) - (comma is not None) for _, point, comma in readings):
        return "." if lead > 0 else ",", None
    # Where commas are decimal marks, semicolons separate the fields.
    unclear = (cell for cell, point, comma in readings if point != comma and (semicolons or "," in cell))
    return ".", next(unclear, None)


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d++([.,]\d++)*+\.?|\.\d++)([eE][-+]?\d+)?", cell))


def has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def is_date(cell: str) -> bool:
    numeric = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{4}|\d\d)"
    month = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
    named = rf"([a-z]+,? )?(\d\d?[a-z]{{0,2}}[-/ ]{month}|{month} +\d\d?[a-z]{{0,2}}),?[-/ ]\d\d(\d\d)?"
    return bool(re.match(rf"({numeric}|{named})($|[ T,:])", cell, re.IGNORECASE))


def is_unix_time(cell: str) -> bool:
    """Between 1980 and 2040, in seconds or any finer unit."""
    if re.fullmatch(GROUPED_DIGITS, cell):
        cell = re.sub(r"\D", "", cell)
    if not re.fullmatch(r"\d{9,19}(\.\d*)?|\d\.\d+[eE]\+?\d\d?", cell):
        return False
    return any(3.15e8 < float(cell) / 1000**power < 2.21e9 for power in range(4))


@dataclass(frozen=True)
class Day:
    """A date without its clock. `midnights` are in Unix seconds, by each order that gives a real date."""

    midnights: dict[str, int]
    # 0 after AM, 12 after PM, and -1 on a 24-hour clock.
    half: int

    def depends_on(self, orders: Sequence[str]) -> bool:
        return len(set(map(self.midnights.get, orders))) > 1


def parse_date(before: str, after: str) -> Day | None:
    """Reads the text on both sides of a clock, such as `Tue Jan 2` and `PM +0100 2024`."""
    before, after = before.lower(), re.sub(r"\(.*\)", "", after.lower())
    half, offset = -1, None
    if found := re.match(r"\s*([ap])\.?m\b\.?", after):
        half, after = 12 * (found[1] == "p"), after[found.end() :]
    if found := re.match(r"\s*(?:utc|gmt)?\s*([-+])(\d\d?)(?::?([0-5]\d))?\b", after):
        offset = int(f"{found[1]}1") * (int(found[2]) * 3600 + int(found[3] or 0) * 60)
        after = after[found.end() :]

    numbers, month = [], None
    for token in re.findall(r"\d+|[^\W\d_]+", f"{before} {after}"):
        if token.isdecimal():
            numbers.append(token)
        elif token in _ZONE_HOURS:
            offset = _ZONE_HOURS[token] * 3600 if offset is None else offset
        elif (named := _among(token, _MONTHS)) and not month:
            month = str(named)
        elif token not in _FILLERS and not _among(token, _IGNORED):
            return None

    seconds = -(offset or 0)
    if [len(each) for each in numbers] == [8, 6] and (
        clock := re.fullmatch(r"([01]\d|2[0-3])([0-5]\d)([0-5]\d)", numbers.pop())
    ):
        seconds += int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif re.search(r"\d{8}\D+\d", before):
        return None
    readings = _readings(numbers, month, has_dashes="-" in before)
    days = {order: _days(*reading) for order, reading in readings.items()}
    midnights = {order: count * 86400 + seconds for order, count in days.items() if count is not None}
    if midnights and len(readings) == 1:  # the text itself shows which number is what
        midnights = dict.fromkeys(ORDERS, midnights[YEAR_FIRST])
    return Day(midnights, half) if midnights else None


def date_orders(days: Collection[Day], among: Sequence[str] = ORDERS) -> list[str]:
    """The orders of day, month and year under which most of the days exist."""
    counts = {order: sum(order in day.midnights for day in days) for order in among}
    return [order for order in among if counts[order] == max(counts.values())]


def _among(word: str, names: str) -> int | None:
    """The place from 1 of the name that a word is, or is short for."""
    found = [place for place, name in enumerate(names.split(), 1) if len(word) >= 3 and name.startswith(word)]
    return found[0] if found else None


def _readings(numbers: list[str], month: str | None, has_dashes: bool) -> dict[str, tuple[str, str, str]]:
    """Year, month and day in each order that the text allows."""
    if month and len(numbers) == 2:
        year, day = numbers if len(numbers[0]) == 4 else numbers[::-1]
        return {YEAR_FIRST: (year, month, day)}
    if not month and len(numbers) == 1 and len(numbers[0]) == 8:
        return {YEAR_FIRST: (numbers[0][:4], numbers[0][4:6], numbers[0][6:])}
    if month or len(numbers) != 3:
        return {}
    first, second, third = numbers
    if len(first) == 4:
        return {YEAR_FIRST: (first, second, third)}
    readings = {DAY_FIRST: (third, second, first), MONTH_FIRST: (third, first, second)}
    return readings | ({YEAR_FIRST: (first, second, third)} if has_dashes and len(third) == 2 else {})


def _days(year: str, month: str, day: str) -> int | None:
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    try:
        return (date(century + int(year), int(month), int(day)) - _EPOCH).days
    except ValueError:
        return None
