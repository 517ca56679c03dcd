"""Numbers as people write them, and what else a cell may look like. Logs and features share these rules."""

import re
from collections.abc import Collection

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


def decimal_mark(cells: Collection[str], semicolons: bool, given: str = "") -> tuple[str, str | None]:
    """The mark under which more cells are numbers. If they leave it open, `given`, or a cell such as `1,234`."""
    readings = [(cell, parse_number(cell, "."), parse_number(cell, ",")) for cell in cells]
    if lead := sum((point is not None) - (comma is not None) for _, point, comma in readings):
        return "." if lead > 0 else ",", None
    # Where commas are decimal marks, semicolons separate the fields.
    unclear = [cell for cell, point, comma in readings if point != comma and (semicolons or "," in cell)]
    if given or not unclear:
        return given if unclear else ".", None
    # A program that pads decimals with zeros pads them all, so `1,200` beside `950` is above a thousand.
    padded = re.search(r"([.,])\d\d0(?!\d)", " ".join(unclear))
    if padded and any(point and point == comma for _, point, comma in readings):
        return "," if padded[1] == "." else ".", None
    return ".", unclear[0]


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
