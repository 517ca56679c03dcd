"""Which column holds what: as the flags say, by name, or by position."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError
from ncf_jax.readers.table import MISSING, Columns, Format, Table, listed, shown
from ncf_jax.readers.tolerant.literals import is_date, is_number, is_unix_time
from ncf_jax.readers.tolerant.names import (
    EVENT,
    EVENT_TYPE,
    ROLES,
    STATUS,
    UNDONE,
    VAGUE,
    called,
    named_for,
    plain,
    positions,
)

_SHOWN = 12  # columns in a message
_WIDEST_NUMERIC_LOG = 6
_UNPIVOT = "Give each interaction a row of its own, or pass a SciPy sparse matrix to `ncf.read`."


def applicable(table: Table, config: ReadConfig) -> ReadConfig:
    """Without the inherited columns that a table lacks, or has under the usual name of another role."""
    lacking: dict[str, Any] = {}
    for role in (*ROLES, "event", "basket"):
        if config.is_inherited(name := f"{role}_col"):
            try:
                found = _flagged(table, role, given := getattr(config, name)) or ()
            except DataError:
                lacking[name] = None
                continue
            if str(given).isdigit() and any(_named(table, other, [*found]) for other in {*ROLES} - {role}):
                lacking[name] = None
    return dataclasses.replace(config, **lacking)


def choose(table: Table, config: ReadConfig) -> Columns:
    if table.format is Format.LISTS:
        return {"user": (0,), "item": (1,)}
    flagged = {role: _flagged(table, role, getattr(config, f"{role}_col")) for role in (*ROLES, "event")}
    columns = {role: found for role, found in flagged.items() if found is not None}
    taken = [column for found in columns.values() for column in found]
    for column in taken:
        if taken.count(column) > 1:
            flags = " and ".join(f"--{role}-col" for role, found in columns.items() if column in found)
            raise DataError(f"{table.name}: {flags} name the same column. {listing(table)}")
    if basket := _flagged(table, "basket", config.basket_col):
        taken += basket
        if "user" not in columns and (
            (table.header and not named_for("user", table.names)) or table.width == 2
        ):
            columns["user"] = basket  # a log of baskets alone
    if not table.header and not columns:
        _refuse_matrix(table)
    for role in ROLES:
        if role not in columns:
            columns[role] = _find(
                table, role, [each for each in range(len(table.names)) if each not in taken], columns
            )
            taken += columns[role]
    if flagged["item"] is None and _holds_lists(table, columns["item"][0]):
        raise DataError(
            f"{table.name}: {_names(table, list(columns['item']))} seems to hold lists of items, such as "
            f"{shown(max(table.cells(columns['item'][0]), key=len))}. Write them as [1, 2], or give each item "
            "a row of its own; or if each cell is one id, confirm the column with --item-col."
        )
    # Without times, a user's rows are one basket anyway.
    columns["basket"] = basket if basket and (columns["time"] or basket != columns["user"]) else ()
    return {role: columns[role] for role in (*ROLES, "basket") if columns[role]}


def event_column(table: Table, columns: Columns, config: ReadConfig) -> Columns:
    """The column of event types, by its flag, its name or its cells. It is found even if it will not be used."""
    if table.format is Format.LISTS:
        return {}
    if (flagged := _flagged(table, "event", config.event_col)) is not None:
        return {"event": flagged} if flagged else {}
    taken, wanted = {column for found in columns.values() for column in found}, config.event_weights()
    free = [column for column in range(len(table.names)) if column not in taken]

    def holds_types(column: int) -> bool:
        types = {cell.lower() for cell in table.cells(column)}
        usual = sum(bool(EVENT_TYPE.fullmatch(plain(cell))) for cell in types)
        return usual > len(types) / 2 or any(not cell.isdigit() for cell in types & wanted.keys())

    named = [column for column in free if EVENT.fullmatch(plain(table.names[column]))]
    found = list(filter(holds_types, named)) or named or list(filter(holds_types, free))
    if len(found) > 1 and wanted:
        raise _ambiguous(table, "event", found)
    return {"event": (found[0],)} if found else {}


def status_column(table: Table, columns: Columns, config: ReadConfig) -> Columns:
    """The column that says whether an order was undone. It may be that of the event types too."""
    if table.format is Format.LISTS or _flagged(table, "event", config.event_col) == ():
        return {}
    taken = {column for role in ROLES for column in columns.get(role, ())}
    found = [n for n, name in enumerate(table.names) if n not in taken and STATUS.fullmatch(plain(name))]
    undone = [
        column for column in found if any(UNDONE.fullmatch(plain(cell)) for cell in table.cells(column))
    ]
    return {"status": ((undone or found)[0],)} if found else {}


def labels(table: Table, columns: Columns) -> dict[str, str | int]:
    """Each role's column as the user would name it."""
    return {
        role: " + ".join(table.names[each] for each in found)
        if table.header or found[0] >= table.width
        else found[0] + 1
        for role, found in columns.items()
    }


def by_position(table: Table, columns: Columns, config: ReadConfig) -> str | None:
    """A warning if any role was given to a column only because of where it stands."""
    guessed = (
        found[0] < table.width and getattr(config, f"{role}_col") is None for role, found in columns.items()
    )
    if table.header or not any(guessed):
        return None
    roles = ", ".join(
        f"{role} = {_names(table, [found[0]])} (such as {shown(next(iter(table.cells(found[0])), ''))})"
        for role, found in columns.items()
    )
    return (
        f"{table.name} has no header, so its columns were taken by position: {roles}. Confirm or change that "
        "with --user-col, --item-col, --time-col and --value-col (the last two also take none). If each line "
        "is a user and then their items, add --layout lists."
    )


def notes(table: Table, columns: Columns, config: ReadConfig) -> Iterator[str]:
    taken = {column for found in columns.values() for column in found}
    if unused := [each for each in range(len(table.names)) if each not in taken and table.cells(each)]:
        yield f"not used: {_names(table, unused)}"
    dated = [each for each in unused if _all(table, each, _is_time)]
    if dated and "time" not in columns and config.time_col is None:
        yield f"no time column was found; to split by {_names(table, dated[:1])}, name it with --time-col"
    for role in ("user", "item"):
        cells = table.cells(columns[role][0])
        if rounded := next((cell for cell in cells if re.fullmatch(r"\d[.,]\d+[eE]\+\d\d", cell)), None):
            yield f"{role} ids such as {shown(rounded)} look rounded by a spreadsheet, and may be merged"


def fuller_column(table: Table, columns: Columns, role: str) -> str | None:
    """The name of another column that could hold the role's ids, and has more of them."""
    filled = len(table.cells(columns[role][0]))
    fuller = [column for column in range(len(table.header or ())) if len(table.cells(column)) > filled]
    found = _named(table, role, fuller)
    return table.names[found[0]] if found else None


def _flagged(table: Table, role: str, given: str | int | None) -> tuple[int, ...] | None:
    if given is None:
        return None
    found = positions(str(given), table.names if isinstance(given, str) else [""] * table.width)
    if len(found) == 1:
        return tuple(found)
    if found:
        raise DataError(
            f"{table.name} has {len(found)} columns called {shown(str(given))}. "
            f"Give --{role}-col the number of one: {' or '.join(str(column + 1) for column in found)}."
        )
    if str(given).lower() == "none" and role not in ("user", "item"):
        return ()
    raise DataError(
        f"{table.name} has no column {shown(str(given))} for --{role}-col. {listing(table)} "
        f"Give a name, or a number from 1 to {table.width}."
    )


def _find(table: Table, role: str, free: list[int], chosen: Columns) -> tuple[int, ...]:
    """The table's own columns come first. Fields of structs and the path only fill a gap."""
    own = [column for column in free if column < table.width - table.nested]
    added = free[len(own) :]
    if role in ("user", "item"):
        found = _named(table, role, own) or _named(table, role, added)
        if not table.header and not found:
            return _by_position(table, role, own)
        if len(found) != 1:
            raise _ambiguous(table, role, found) if found else _unnamed(table, role, own)
        return tuple(found)

    def fits(column: int) -> bool:
        if column in own and plain(table.names[column]) not in VAGUE:
            return True
        cells = [cell for cell in table.cells(column) if cell.lower() not in MISSING]
        return all(map(_is_time if role == "time" else _is_value, cells))

    if table.header:
        usual = _by_name(table, role, list(filter(fits, own)))
        usual = usual or (_date_parts(table, own) if role == "time" else ())
    else:
        zeros = _zeros(table, chosen) if role == "value" else []
        usual = _by_position(table, role, [column for column in own if column not in zeros])
    return usual or _by_name(table, role, list(filter(fits, added)))


def _date_parts(table: Table, free: list[int]) -> tuple[int, ...]:
    """The columns of the year, the month and the day, if there are all three."""
    found = [called(name, table.names) for name in ("year", "month", "day")]
    fit = all(len(some) == 1 and some[0] in free and _all(table, some[0], str.isdigit) for some in found)
    return tuple(some[0] for some in found) if fit else ()


def _named(table: Table, role: str, among: list[int]) -> list[int]:
    return [among[place] for place in named_for(role, [table.names[column] for column in among])]


def _by_name(table: Table, role: str, free: list[int]) -> tuple[int, ...]:
    found = _named(table, role, free)
    if role == "time" and len(found) == 2:
        for day, clock in (found, found[::-1]):
            if _all(table, day, is_date) and _all(table, clock, _is_clock):
                return day, clock
    if len(found) > 1:
        raise _ambiguous(table, role, found)
    return tuple(found)


def _unnamed(table: Table, role: str, free: list[int]) -> DataError:
    has_item = named_for("item", table.names)
    flags = "--user-col and --item-col" if role == "user" and not has_item else f"--{role}-col"
    is_matrix = role == "item" or not table.names[0]
    is_matrix = is_matrix and len(free) > 2 and all(_all(table, each, is_number) for each in free[1:])
    return DataError(
        f"{table.name} has no column with a usual name for the {role}. {listing(table)} "
        f"Say which to take with {flags}.{f' If each column is an item, this is a matrix. {_UNPIVOT}' * is_matrix}"
    )


def _refuse_matrix(table: Table) -> None:
    numeric = [n for n in range(table.width) if _all(table, n, is_number) and not _all(table, n, _is_time)]
    if len(numeric) > _WIDEST_NUMERIC_LOG:
        raise DataError(
            f"{table.name} has {len(numeric):,} columns of numbers and no header, so it looks like a matrix of "
            f"users by items. {_UNPIVOT} If each line is a user and then their items, add --layout lists. "
            "If it is a log after all, name --user-col, --item-col and --value-col."
        )


def _zeros(table: Table, chosen: Columns) -> list[int]:
    """Columns of zeros. Where the ids do not come first, nothing suggests that they are labels."""
    ids = {*chosen["user"], *chosen["item"]}
    return [] if ids == {0, 1} else [each for each in range(table.width) if set(table.cells(each)) == {"0"}]


def _by_position(table: Table, role: str, free: list[int]) -> tuple[int, ...]:
    """User, item, value, time, as in MovieLens; but a time is known by its looks wherever it stands."""
    free = [column for column in free if table.cells(column)]
    times = [column for column in free if _all(table, column, _is_time)]
    numbers = [column for column in free if column not in times and _all(table, column, _is_value, 0.5)]
    if role in ("user", "item"):
        if not free:
            raise DataError(
                f"{table.name} has no column left for the {role}. It needs one of users and one of items. "
                "If the fields have an unusual separator, give it with --separator."
            )
        first = free[0]
        is_only_time = times == [first] and len(free) > (2 if role == "user" else 1)
        has_third_ids = role == "user" and any(column not in times + numbers for column in free[2:])
        is_index = has_third_ids and _counts_rows(table, first)
        if _all(table, first, is_date) or is_only_time or _holds_ratings(table, first) or is_index:
            raise DataError(
                f"{table.name} has no header, and column {first + 1} looks like times, values or row "
                f"numbers, not like {role} ids. {listing(table)} "
                "Say which to take with --user-col and --item-col."
            )
        return (first,)
    found = times if role == "time" else numbers
    if role == "time" and not times and numbers == [2, 3] and table.width == 4:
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
        re.search(r"[.,]0*[1-9]", cell) for cell in table.cells(column)
    )


def _counts_rows(table: Table, column: int) -> bool:
    cells = table.cells(column)
    return len(cells) > 3 and any(cells == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def _holds_lists(table: Table, column: int) -> bool:
    lists = [cell for cell in table.cells(column) if re.fullmatch(r"\[.*,.*\]|\d++([,;| ] ?\d++)++", cell)]
    return len(lists) > len(table.sample) / 2 and len({len(re.findall(r"\w+", cell)) for cell in lists}) > 1


def _all(table: Table, column: int, test: Callable[[str], bool], share: float = 0.9) -> bool:
    """All but a few: a damaged cell should be reported as one, and not change what its column is."""
    cells = [cell for cell in table.cells(column) if cell.lower() not in MISSING]
    return sum(map(test, cells)) / max(len(cells), 1) >= share


def _ambiguous(table: Table, role: str, found: list[int]) -> DataError:
    none = f", or --{role}-col none" if role in ("time", "value") else ""
    return DataError(
        f"{table.name}: more than one column could be the {role}: {_names(table, found)}. "
        f"Choose one with --{role}-col{none}."
    )


def _names(table: Table, columns: Iterable[int]) -> str:
    names = table.names
    return listed([shown(names[each]) if names[each] else f"column {each + 1}" for each in columns], _SHOWN)


def listing(table: Table) -> str:
    if table.header:
        return f"Its columns are {_names(table, range(len(table.names)))}."
    if not table.sample:
        return "It has a user and then their items on each line."
    return f"Its first row is {', '.join(map(shown, table.sample[0][:_SHOWN]))}."
