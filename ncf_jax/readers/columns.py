"""Which column holds what: as the flags say, by name, or by position."""

import re
from collections.abc import Callable, Iterator

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError
from ncf_jax.readers.table import MISSING, Columns, Format, Table, shown
from ncf_jax.readers.tolerant.literals import is_date, is_number, is_unix_time
from ncf_jax.readers.tolerant.names import ROLES, called, named_for

_COLUMNS_SHOWN = 12


def choose(table: Table, config: ReadConfig) -> Columns:
    if table.format is Format.LISTS:
        return {"user": (0,), "item": (1,)}
    flagged = {role: _flagged(table, role, getattr(config, f"{role}_col")) for role in ROLES}
    columns = {role: found for role, found in flagged.items() if found is not None}
    taken = [column for found in columns.values() for column in found]
    for column in taken:
        if taken.count(column) > 1:
            flags = " and ".join(f"--{role}-col" for role, found in columns.items() if column in found)
            raise DataError(f"{table.name}: {flags} name the same column. {_listing(table)}")
    for role in ROLES:
        if role not in columns:
            free = [column for column in range(_width(table)) if column not in taken]
            columns[role] = _by_name(table, role, free) if table.header else _by_position(table, role, free)
            taken += columns[role]
    if flagged["item"] is None and _holds_lists(table, columns["item"][0]):
        raise DataError(
            f"{table.name}: {_names(table, list(columns['item']))} seems to hold lists of items, such as "
            f"{shown(max(_cells(table, columns['item'][0]), key=len))}. Give each item a row of its own; or "
            "if each cell is one id, confirm the column with --item-col."
        )
    return {role: columns[role] for role in ROLES if columns[role]}


def labels(table: Table, columns: Columns) -> dict[str, str | int]:
    """Each role's column as the user would name it."""
    if table.header:
        return {role: " + ".join(table.header[each] for each in found) for role, found in columns.items()}
    return {role: found[0] + 1 for role, found in columns.items()}


def notes(table: Table, columns: Columns, config: ReadConfig) -> Iterator[str]:
    taken = {column for found in columns.values() for column in found}
    if unused := [each for each in range(_width(table)) if each not in taken and _cells(table, each)]:
        yield f"not used: {_names(table, unused)}"
    dated = [each for each in unused if _all(table, each, _is_time)]
    if dated and "time" not in columns and config.time_col is None:
        yield f"no time column was found; to split by {_names(table, dated[:1])}, name it with --time-col"
    for role in ("user", "item"):
        cells = _cells(table, columns[role][0])
        if rounded := next((cell for cell in cells if re.fullmatch(r"\d[.,]\d+[eE]\+\d\d", cell)), None):
            yield f"{role} ids such as {shown(rounded)} look rounded by a spreadsheet, and may be merged"


def _flagged(table: Table, role: str, given: str | int | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    found = called(given, table.header or []) if isinstance(given, str) else []
    if len(found) == 1:
        return tuple(found)
    if found:
        raise DataError(
            f"{table.name} has {len(found)} columns called {shown(str(given))}. "
            f"Give --{role}-col the number of one: {' or '.join(str(column + 1) for column in found)}."
        )
    if str(given).lower() == "none" and role in ("time", "value"):
        return ()
    if re.fullmatch(r"[0-9]{1,9}", str(given)) and 1 <= int(given) <= _width(table):
        return (int(given) - 1,)
    raise DataError(
        f"{table.name} has no column {shown(str(given))} for --{role}-col. {_listing(table)} "
        f"Give a name, or a number from 1 to {_width(table)}."
    )


def _by_name(table: Table, role: str, free: list[int]) -> tuple[int, ...]:
    assert table.header is not None
    found = [free[each] for each in named_for(role, [table.header[column] for column in free])]
    if role == "time" and len(found) == 2:
        for day, clock in (found, found[::-1]):
            if _all(table, day, is_date) and _all(table, clock, _is_clock):
                return day, clock
    if len(found) > 1:
        raise _ambiguous(table, role, found)
    if not found and role in ("user", "item"):
        missing = [each for each in ("user", "item") if each == role or not named_for(each, table.header)]
        missing = missing[missing.index(role) :]
        is_matrix = role == "item" or not table.header[0]
        is_matrix = is_matrix and len(free) > 2 and all(_all(table, each, is_number) for each in free[1:])
        matrix = " If each column is an item, give each interaction a row of its own." if is_matrix else ""
        raise DataError(
            f"{table.name} has no column with a usual name for the {role}. {_listing(table)} "
            f"Say which to take with {' and '.join(f'--{each}-col' for each in missing)}.{matrix}"
        )
    return tuple(found)


def _by_position(table: Table, role: str, free: list[int]) -> tuple[int, ...]:
    """User, item, value, time, as in MovieLens; but a time is known by its looks wherever it stands."""
    free = [column for column in free if _cells(table, column)]
    times = [column for column in free if _all(table, column, _is_time)]
    numbers = [column for column in free if column not in times and _mostly(table, column, _is_value)]
    if role in ("user", "item"):
        if not free:
            raise DataError(
                f"{table.name} has no column left for the {role}. It needs one of users and one of items. "
                "If the fields have an unusual separator, give it with --separator."
            )
        first = free[0]
        is_only_time = times == [first] and len(free) > (2 if role == "user" else 1)
        has_third_ids = role == "user" and len(free) > 2 and free[2] not in times + numbers
        is_index = has_third_ids and _counts_rows(table, first)
        if _all(table, first, is_date) or is_only_time or _holds_ratings(table, first) or is_index:
            raise DataError(
                f"{table.name} has no header, and column {first + 1} looks like times, values or row "
                f"numbers, not like {role} ids. {_listing(table)} "
                "Say which to take with --user-col and --item-col."
            )
        return (first,)
    found = times if role == "time" else numbers
    if role == "time" and not times and numbers == [2, 3] and _width(table) == 4:
        return (3,)
    if role == "time" and len(times) == 1 and times[0] + 1 in free and _all(table, times[0] + 1, _is_clock):
        return times[0], times[0] + 1
    if len(found) > 1:
        raise _ambiguous(table, role, found)
    return tuple(found)


def _is_time(cell: str) -> bool:
    return is_date(cell) or is_unix_time(cell) or bool(re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d", cell))


def _is_clock(cell: str) -> bool:
    return bool(re.match(r"\d\d?:\d\d", cell))


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in ("true", "false", "yes", "no")


def _holds_ratings(table: Table, column: int) -> bool:
    return _all(table, column, lambda cell: bool(re.fullmatch(r"\d([.,]\d+)?", cell))) and any(
        re.search(r"[.,]0*[1-9]", cell) for cell in _cells(table, column)
    )


def _counts_rows(table: Table, column: int) -> bool:
    cells = _cells(table, column)
    return len(cells) > 3 and any(cells == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def _holds_lists(table: Table, column: int) -> bool:
    lists = [cell for cell in _cells(table, column) if re.fullmatch(r"\[.*,.*\]|\d++([,;| ] ?\d++)++", cell)]
    return len(lists) > len(table.sample) / 2 and len({len(re.findall(r"\w+", cell)) for cell in lists}) > 1


def _width(table: Table) -> int:
    return len(table.header or table.sample[0])


def _cells(table: Table, column: int) -> list[str]:
    return [row[column] for row in table.sample if row[column]]


def _share(table: Table, column: int, test: Callable[[str], bool]) -> float:
    cells = [cell for cell in _cells(table, column) if cell.lower() not in MISSING]
    return sum(map(test, cells)) / max(len(cells), 1)


def _all(table: Table, column: int, test: Callable[[str], bool]) -> bool:
    """All but a few: a damaged cell should be reported as one, and not change what its column is."""
    return _share(table, column, test) >= 0.9


def _mostly(table: Table, column: int, test: Callable[[str], bool]) -> bool:
    return _share(table, column, test) >= 0.5


def _ambiguous(table: Table, role: str, found: list[int]) -> DataError:
    none = f", or --{role}-col none" if role in ("time", "value") else ""
    return DataError(
        f"{table.name}: more than one column could be the {role}: {_names(table, found)}. "
        f"Choose one with --{role}-col{none}."
    )


def _names(table: Table, columns: list[int]) -> str:
    names = [
        shown(table.header[each]) if table.header and table.header[each] else f"column {each + 1}"
        for each in columns[:_COLUMNS_SHOWN]
    ]
    return ", ".join(names) + (f" and {len(columns) - len(names)} more" if len(columns) > len(names) else "")


def _listing(table: Table) -> str:
    if table.header:
        return f"Its columns are {_names(table, list(range(_width(table))))}."
    return f"Its first row is {', '.join(map(shown, table.sample[0][:_COLUMNS_SHOWN]))}."
