"""What the time zones in a column of times stand for."""

import re
import zoneinfo
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta, timezone
from itertools import product

from ncf_jax.errors import ConfigError
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.workspace import QueryError, literal

# An offset, a region or an abbreviation. This pattern means the same to Python and to DuckDB.
ZONE = r"(?i:utc|gmt)? ?[-+]\d\d?(?::?\d\d)?\b|(?i:utc|gmt|z)\b|[A-Z][a-z]+/[\w/+-]+|[A-Z]{2,5}\b"
_UTC = ("", "z", "utc", "gmt")


def to_utc(staged: Staged, examples: Mapping[str, str], years: Collection[int]) -> str:
    """SQL that turns the microseconds `local` in `zone` into UTC. `examples` has a cell for each zone."""
    zones = {zone: cell for zone, cell in examples.items() if zone.lower() not in _UTC}
    abbreviations = {zone: cell for zone, cell in zones.items() if zone.isalpha()}
    offsets = _offsets(staged, abbreviations, years) if abbreviations else {}
    cases = []
    for zone, cell in zones.items():
        if zone in offsets:
            sql = f"local - {offsets[zone] // timedelta(microseconds=1)}"
        else:
            name = literal(re.sub(r"(?i)^(utc|gmt)? ?(?=[-+])", "GMT", zone))
            sql = f"epoch_us(timezone({name}, make_timestamp(local)))"
            try:
                staged.workspace.query(f"SELECT {sql} FROM (SELECT 0::BIGINT AS local)")
            except QueryError:
                raise staged.error("time", cell, _unknown(zone)) from None
        cases.append(f"WHEN {literal(zone)} THEN {sql}")
    return f"CASE zone {' '.join(cases)} ELSE local END" if cases else "local"


def _offsets(staged: Staged, examples: Mapping[str, str], years: Collection[int]) -> dict[str, timedelta]:
    """What each abbreviation meant in those years. DuckDB's own names are Java's, whose BST is Bangladesh's."""
    regions = zoneinfo.available_timezones()
    named = set(filter(None, re.split(r"[, ]", staged.config.time_region or "")))
    if unknown := sorted(named - regions):
        raise ConfigError(f"--time-region {unknown[0]!r} is unknown. Use a name such as Asia/Shanghai.")
    uses: dict[str, set[tuple[str, timedelta]]] = defaultdict(set)
    for region, year, month in product(regions, years, (1, 7)):
        time = datetime(year, month, 15, tzinfo=zoneinfo.ZoneInfo(region))
        uses[str(time.tzname())].add((region, time.utcoffset() or timedelta()))
    # PST alone may be Manila's, but beside PDT it is America's.
    common = regions.intersection(*({region for region, _ in uses[zone]} for zone in examples))
    offsets = {}
    for zone, cell in examples.items():
        if not uses[zone]:
            raise staged.error("time", cell, _unknown(zone))
        choices = ([use for use in uses[zone] if use[0] in among] for among in (named, common, regions))
        meanings = {offset: region for region, offset in sorted(next(filter(None, choices)), reverse=True)}
        if len(meanings) > 1:
            places = " and ".join(f"{timezone(offset)} in {region}" for offset, region in meanings.items())
            problem = f"has the time zone {zone!r}, which is {places}. Name the region with --time-region."
            raise staged.error("time", cell, problem)
        (offsets[zone],) = meanings
    return offsets


def _unknown(zone: str) -> str:
    return f"has the time zone {zone!r}, which is unknown. Write an offset such as +01:00 in its place."
