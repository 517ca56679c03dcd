"""From the kept rows to the arrays of `Interactions`, in pieces of bounded size.

The rows are partitioned once into ranges of user ids. Each range is then numbered, sorted and merged by itself,
so neither the memory nor the cost per row grows with the number of rows or of users.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.console import Advance
from ncf_jax.data import arrays, negatives, pairs
from ncf_jax.data.events import Events, Kind, copies, merge_repeats
from ncf_jax.data.interactions import COPY, PARTS, TEST, Report, counted
from ncf_jax.data.pairs import Pairs, starts_of_runs
from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.filtering import Kept
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.table import MISSING, Format, near_duplicates, shown
from ncf_jax.readers.workspace import Workspace, literal, parquet

IDS_PER_PIECE = 250_000
SAMPLED_PER_RANGE = 200
# Near-duplicate ids come from typing and from spreadsheets, so a large log is spared the search.
MOST_COMPARED = 100_000
_PLACEHOLDERS = [*MISSING, "undefined"]
_ALSO_EARLIER = "held out, but also in an earlier part"
# The names that `Events` has for the columns of the query.
_NAMES = {"user_row": "users", "item_row": "items"} | {
    name: f"{name}s" for name in ("time", "value", "type", "part", "kind", "amount")
}
# Events stand by user, by time, and in the order given or, where that is not kept, in one that the rows decide.
_ORDER = ("amounts", "values", "types", "parts", "kinds", "items", "place", "times", "users")

Rows = dict[str, NDArray[Any]]


def number(staged: Staged, kept: Kept, advance: Advance) -> arrays.Pieces:
    """Users and items that have only negative events are numbered too. Those events come as `negatives`."""
    workspace, report = staged.workspace, staged.report
    is_ready = report.parts is not None
    has_candidates = any(each.part == CANDIDATES for each in staged.inputs)
    groups = ["pairs", "candidates"] if has_candidates else ["pairs"]
    columns = ", ".join(["item_row", *kept.columns, *["part"] * is_ready])
    wanted = kept.rows
    if has_candidates:
        _check_candidates(staged)
        # A ready split's negatives belong to the catalogue, but only those of users who have a test item.
        test_users = f"SELECT user FROM {wanted} WHERE part = {TEST} AND kind = {Kind.POSITIVE:d}"
        wanted = f"(FROM {wanted} WHERE part <> {CANDIDATES} OR user IN ({test_users}))"

    ends: Counter[str] = Counter()
    yield from ((f"{name}.offsets", np.zeros(1, np.int64)) for name in ("users", "items"))
    yield from _vocabulary(staged, "item", wanted, ends)
    report.notes += _id_notes(workspace, "item", _placeholders(workspace, "item", wanted), is_whole=True)
    partitioned, user_range = workspace.new_path(), _range_of(_boundaries(staged, wanted))
    workspace.write(
        f"SELECT user, {columns}, {user_range} AS range FROM {wanted} JOIN items USING (item)",
        partitioned,
        ", PARTITION_BY range",
    )
    ranges = sorted(partitioned.iterdir(), key=lambda folder: int(folder.name.removeprefix("range=")))
    placeholders: list[str] = []
    unwritten: list[str] = []
    for done, folder in enumerate(ranges):
        advance(0.6 + 0.4 * done / len(ranges), "")
        source = parquet(folder, "/*")
        yield from _vocabulary(staged, "user", source, ends)
        placeholders += _placeholders(workspace, "user", source)
        query = f"SELECT user_row, {columns} FROM {source} JOIN users USING (user)"
        of_events, negative, users = _fetch(staged, kept, query, report)
        if negative is not None:
            yield from arrays.appended("negatives", negative, ends)
        rows: Rows = {name: of_events[name] for name in ("times", "values", "parts") if name in of_events}
        rows["keys"], config = _keys(of_events), staged.config
        merged = _merged_parts(rows, config, report) if is_ready else {"pairs": _merged(rows, config, report)}
        if is_ready:
            yield "parts", merged["pairs"].pop("parts")
        for group in groups:
            yield from arrays.appended(group, Pairs.of_keys(users, **merged[group]), ends)
        # A log of plain pairs needs no events. Those of earlier ranges are caught up with at the first repeat.
        says_more = {"place", "types", "amounts"} & of_events.keys()
        if says_more or report.merged or _ALSO_EARLIER in report.left_out:
            for earlier in unwritten:
                rank = "(dense_rank() OVER (ORDER BY strlen(user), user) - 1)::INTEGER"
                query = f"SELECT {rank} AS user_row, {columns} FROM {earlier}"
                again, _, count = _fetch(staged, kept, query, Report())
                yield from arrays.appended("events", _events(again, _in_order(again), count), ends)
            yield from arrays.appended("events", _events(of_events, _in_order(of_events), users), ends)
            unwritten.clear()
        else:
            unwritten.append(source)
    yield from arrays.flatten(types=kept.types or None).items()
    report.notes += _id_notes(workspace, "user", placeholders, is_whole=len(ranges) == 1)


def _fetch(staged: Staged, kept: Kept, query: str, report: Report) -> tuple[Rows, Events | None, int]:
    """A range's positive rows after its returns, its negative events, and its number of users.

    A history keeps its rows as they are, since their order counts.
    """
    rows = {_NAMES.get(name, name): column for name, column in staged.workspace.columns(query).items()}
    users = int(rows["users"].max()) + 1
    if "file" in rows and (is_copy := copies(_keys(rows), rows, rows.pop("file"))).any():
        is_counted = rows.get("kinds", Kind.POSITIVE) == Kind.POSITIVE  # the others are counted already
        report.leave_out(COPY, np.count_nonzero(is_copy & is_counted & (rows.get("parts", 0) != CANDIDATES)))
        rows = _where(rows, ~is_copy)
    if "kinds" not in rows or "place" in rows:
        return rows, None, users
    keys = _keys(rows)
    places = _in_order(rows, np.isin(keys, keys[rows["kinds"] != Kind.POSITIVE], kind="sort"))
    negative = _events(rows, places, users)
    for name, column in negatives.net(negative, kept.types, staged.config.repeats).columns().items():
        rows[name][places] = column
    kinds = rows.pop("kinds")
    report.leave_out("taken back by a return", np.count_nonzero(kinds == Kind.LEFT_OUT))
    if not kept.stores_amounts:
        del rows["amounts"]
    return _where(rows, kinds == Kind.POSITIVE), negative, users


def _keys(rows: Rows) -> NDArray[np.int64]:
    return rows["users"].astype(np.int64) << 32 | rows["items"]


def _in_order(rows: Rows, wanted: NDArray[np.bool_] | None = None) -> NDArray[np.int64]:
    """The places of all events or of the wanted ones. The given candidates of a ready split are no events."""
    if "parts" in rows:
        wanted = (rows["parts"] != CANDIDATES) & (True if wanted is None else wanted)
    keys = [rows[name] if wanted is None else rows[name][wanted] for name in _ORDER if name in rows]
    # `lexsort` is several times slower than these two sorts, so it only settles the ties that they leave.
    *_, second, users = keys
    order = second.argsort()
    order = order[np.sort(users[order].astype(np.int64) << 32 | np.arange(len(order))) & 0xFFFFFFFF]
    repeats = ~(starts_of_runs(users[order]) | starts_of_runs(second[order]))
    tied = order[is_tied := repeats | np.roll(repeats, -1)]
    order[is_tied] = tied[np.lexsort([key[tied] for key in keys])]
    return order if wanted is None else np.flatnonzero(wanted)[order]


def _events(rows: Rows, places: NDArray[np.int64], users: int) -> Events:
    columns = {name: rows[name][places] for name in _NAMES.values() if name in rows}
    return Events(columns.pop("users").searchsorted(np.arange(users + 1)), **columns)


def _check_candidates(staged: Staged) -> None:
    """A test item with nothing to be ranked against would count as a hit."""
    name = next(each.table.name for each in staged.inputs if each.part == CANDIDATES)
    query = f"""
        SELECT min(user) FROM (
            SELECT user FROM {staged.usable} WHERE part = {TEST}
            EXCEPT SELECT user FROM {staged.usable} WHERE part = {CANDIDATES}
        )
    """
    if (user := staged.workspace.one(query)) is not None:
        raise DataError(
            f"{name} has no negatives for the test user {shown(user)}, so it is incomplete or belongs to "
            "another split. Replace it, or move it away to evaluate without given candidates."
        )


def _boundaries(staged: Staged, wanted: str) -> list[str]:
    """User ids that cut the rows into even ranges. Which they are has no effect on the result."""
    rows = staged.report.rows
    if rows <= pairs.PAIRS_PER_RANGE:
        return []
    percent = min(100, 100 * SAMPLED_PER_RANGE / pairs.PAIRS_PER_RANGE)
    sample = staged.workspace.query(
        f"SELECT user FROM (FROM {wanted} USING SAMPLE {percent:f}% (bernoulli, 0)) ORDER BY strlen(user), user"
    )
    step = max(1, len(sample) // (rows // pairs.PAIRS_PER_RANGE + 1))
    return [user for (user,) in sample[step::step]]


def _range_of(boundaries: list[str], first: int = 0) -> str:
    """SQL that finds a user's range by bisection, in the order of `Vocabulary`."""
    if not boundaries:
        return str(first)
    middle = len(boundaries) // 2
    length, text = len(boundaries[middle].encode()), literal(boundaries[middle])
    return (
        f"CASE WHEN strlen(user) < {length} OR (strlen(user) = {length} AND user < {text}) "
        f"THEN {_range_of(boundaries[:middle], first)} "
        f"ELSE {_range_of(boundaries[middle + 1 :], first + middle + 1)} END"
    )


def _vocabulary(staged: Staged, role: str, source: str, ends: Counter[str]) -> arrays.Pieces:
    """Numbers the ids in `source` from 0, as the table `users` or `items`, and yields their arrays."""
    workspace = staged.workspace
    count = workspace.one(f"""
        CREATE OR REPLACE TABLE {role}s AS
        SELECT {role}, (row_number() OVER (ORDER BY strlen({role}), {role}) - 1)::INTEGER AS {role}_row
        FROM (SELECT DISTINCT {role} FROM {source})
    """)
    _check_ids(staged, role)
    for first in range(0, count, IDS_PER_PIECE):
        # One string for the whole piece costs far less than one for each id.
        joined = workspace.one(
            f"SELECT encode(string_agg({role} || chr(0), '' ORDER BY {role}_row)) FROM {role}s "
            f"WHERE {role}_row >= {first} AND {role}_row < {first + IDS_PER_PIECE}"
        )
        text = np.frombuffer(joined, np.uint8)
        stops = np.flatnonzero(text == 0)
        yield f"{role}s.text", text[text != 0]
        yield f"{role}s.offsets", ends[role] + stops - np.arange(len(stops))
        ends[role] += len(text) - len(stops)


def _check_ids(staged: Staged, role: str) -> None:
    problems = {
        f"strlen({role}) > {limits.ID_BYTES}": (
            f"is longer than the limit of {limits.ID_BYTES:,} bytes. Check --{role}-col and the quotes."
        ),
        f"contains({role}, chr(0))": "holds a NUL byte, which is a sign of damage. Mend or remove the row.",
    }
    if any(each.table.format in (Format.DELIMITED, Format.LISTS) for each in staged.inputs):
        problems[f"contains({role}, chr(10))"] = (
            "holds a line break, which is the sign of a stray quote. Remove the quote or the line break."
        )
    for condition, problem in problems.items():
        if (bad := staged.workspace.one(f"SELECT min({role}) FROM {role}s WHERE {condition}")) is not None:
            raise staged.error(role, bad, problem)


def _where(rows: Rows, keep: NDArray[Any]) -> Rows:
    return {name: column[keep] for name, column in rows.items()}


def _merged(rows: Rows, config: ReadConfig, report: Report) -> Rows:
    merged = merge_repeats(rows, config.repeats, config.repeat_time)
    report.merged += len(rows["keys"]) - len(merged["keys"])
    if "values" in merged:
        # -0.0 equals 0.0 but has other bytes, which would show in the fingerprint.
        merged["values"] += np.float32(0)
    return merged


def _merged_parts(rows: Rows, config: ReadConfig, report: Report) -> dict[str, Rows]:
    """A pair belongs to the first part that lists it, so nothing held out is also trained on."""
    assert report.parts is not None
    rows = _where(rows, np.lexsort((rows["parts"], rows["keys"])))
    starts = starts_of_runs(rows["keys"])
    run = np.cumsum(starts) - 1
    first_part = rows["parts"][starts][run]
    is_given = rows["parts"] == CANDIDATES
    repeats_earlier = ~is_given & (rows["parts"] != first_part)
    report.leave_out(_ALSO_EARLIER, int(np.count_nonzero(repeats_earlier)))

    merged = _merged(_where(rows, ~is_given & ~repeats_earlier), config, report)
    for part, name in enumerate(PARTS):
        report.parts[name] += int(np.count_nonzero(merged["parts"] == part))
    negatives = pairs.distinct(rows["keys"][is_given & (first_part != TEST)])
    return {"pairs": merged, "candidates": {"keys": negatives}}


def _placeholders(workspace: Workspace, role: str, source: str) -> list[str]:
    """The ids that tools write where they have none, each with its number of rows in `source`."""
    found = workspace.query(
        f"SELECT {role} FROM {role}s WHERE strlen({role}) <= {max(map(len, _PLACEHOLDERS))} "
        f"AND lower({role}) IN ({', '.join(map(literal, _PLACEHOLDERS))}) ORDER BY {role}_row"
    )
    if not found:
        return []
    ids = ", ".join(literal(each) for (each,) in found)
    rows = dict(
        workspace.query(f"SELECT {role}, count(*) FROM {source} WHERE {role} IN ({ids}) GROUP BY ALL")
    )
    return [f"{shown(each)} ({counted(rows[each], 'row')})" for (each,) in found]


def _id_notes(workspace: Workspace, role: str, found: list[str], *, is_whole: bool) -> Iterator[str]:
    """Remarks on the placeholders `found`, and on near-duplicates if the table holds all of the role's ids."""
    if found:
        yield f"kept as {role} ids, but perhaps meant as missing: {', '.join(found[:5])}"
    if not is_whole or workspace.one(f"SELECT count(*) FROM {role}s") > MOST_COMPARED:
        return
    ids = [each for (each,) in workspace.query(f"SELECT {role} FROM {role}s ORDER BY {role}_row")]
    if remark := near_duplicates(ids, f"{role} id"):
        yield remark
