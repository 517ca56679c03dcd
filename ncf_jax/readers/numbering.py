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
from ncf_jax.data import arrays, pairs
from ncf_jax.data.interactions import PARTS, TEST, Report, counted
from ncf_jax.data.pairs import starts_of_runs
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
_PLACEHOLDERS = [*MISSING, "undefined", "(not set)", "#ref!", "#value!", "#div/0!", "#name?"]
_ALSO_EARLIER = "held out, but also in an earlier part"

Rows = dict[str, NDArray[Any]]


def number(staged: Staged, kept: Kept, advance: Advance) -> arrays.Pieces:
    workspace, report = staged.workspace, staged.report
    is_ready = report.parts is not None
    has_candidates = any(each.part == CANDIDATES for each in staged.inputs)
    groups = ["pairs", "candidates"] if has_candidates else ["pairs"]
    columns = ", ".join(["item_row", *kept.columns, *["part"] * is_ready])
    wanted = kept.rows
    if has_candidates:
        _check_candidates(staged)
        # A ready split's negatives belong to the catalogue, but only those of users who have a test item.
        test_users = f"SELECT user FROM {wanted} WHERE part = {TEST}"
        wanted = f"(FROM {wanted} WHERE part <> {CANDIDATES} OR user IN ({test_users}))"

    ends: Counter[str] = Counter()
    yield from ((f"{name}.offsets", np.zeros(1, np.int64)) for name in ["users", "items", *groups])
    yield from _vocabulary(staged, "item", wanted, ends)
    report.notes += _id_notes(workspace, "item", _placeholders(workspace, "item", wanted), is_whole=True)
    partitioned, user_range = workspace.new_path(), _range_of(_boundaries(staged, wanted))
    workspace.write(
        f"SELECT user, {columns}, {user_range} AS range FROM {wanted} JOIN items USING (item)",
        partitioned,
        ", PARTITION_BY range",
    )
    ranges = sorted(partitioned.iterdir(), key=lambda folder: int(folder.name.removeprefix("range=")))
    placeholders, unwritten = [], []
    for done, folder in enumerate(ranges):
        advance(0.6 + 0.4 * done / len(ranges), "")
        source = parquet(folder, "/*")
        yield from _vocabulary(staged, "user", source, ends)
        placeholders += _placeholders(workspace, "user", source)
        rows = workspace.columns(f"SELECT user_row, {columns} FROM {source} JOIN users USING (user)")
        # A log of plain pairs needs no events. Those of earlier ranges are caught up with at the first repeat.
        unwritten.append(source)
        of_events, rows = rows, {name: rows[name] for name in rows if name not in ("place", "type")}
        user_keys = np.arange(1, rows["user_row"].max() + 2, dtype=np.int64) << 32
        rows["key"] = rows.pop("user_row").astype(np.int64) << 32 | rows.pop("item_row")
        config = staged.config
        merged = _merged_parts(rows, config, report) if is_ready else {"pairs": _merged(rows, config, report)}
        for group in groups:
            keys = merged[group].pop("key")
            yield f"{group}.offsets", ends[group] + np.searchsorted(keys, user_keys).astype(np.int64)
            yield f"{group}.items", keys.astype(np.int32)
            ends[group] += len(keys)
        names = {"time": "pairs.times", "value": "pairs.values", "part": "parts", "positive": "positive"}
        yield from ((names[column], array) for column, array in merged["pairs"].items())
        if report.merged or _ALSO_EARLIER in report.left_out or {"place", "type"} & set(kept.columns):
            for earlier in unwritten[:-1]:
                yield from _events(_rows_again(workspace, earlier, columns), ends)
            yield from _events(of_events, ends)
            unwritten.clear()
    yield from arrays.flatten(types=kept.types or None).items()
    report.notes += _id_notes(workspace, "user", placeholders, is_whole=len(ranges) == 1)


def _rows_again(workspace: Workspace, source: str, columns: str) -> Rows:
    rank = "(dense_rank() OVER (ORDER BY strlen(user), user) - 1)::INTEGER"
    return workspace.columns(f"SELECT {rank} AS user_row, {columns} FROM {source}")


def _events(rows: Rows, ends: Counter[str]) -> arrays.Pieces:
    """By user, then by time, and then in the order given or, where that is not kept, in one that the rows decide."""
    users = rows["user_row"].max() + 1
    rows = _where(rows, rows["part"] != CANDIDATES) if "part" in rows else rows
    order = ("value", "type", "part", "item_row", "place", "time", "user_row")
    rows = _where(rows, np.lexsort([rows[name] for name in order if name in rows]))
    if not ends["events"]:
        yield "events.offsets", np.zeros(1, np.int64)
    yield "events.offsets", ends["events"] + np.cumsum(np.bincount(rows["user_row"], minlength=users))
    ends["events"] += len(rows["user_row"])
    names = {"item_row": "items", "time": "times", "value": "values", "positive": "positive"}
    names |= {"type": "types", "part": "parts"}
    yield from ((f"events.{name}", rows[column]) for column, name in names.items() if column in rows)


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
    """One row for each pair, with the time and the value that `config` says, whatever order they came in."""
    is_sum = config.repeats != "max"  # whose rounding depends on the order
    rows = _where(rows, np.lexsort((rows["value"], rows["key"])) if is_sum else np.argsort(rows["key"]))
    starts = np.flatnonzero(starts_of_runs(rows["key"]))
    report.merged += len(rows["key"]) - len(starts)
    if "value" in rows:
        # -0.0 equals 0.0 but has other bytes, which would show in the fingerprint.
        rows["value"] += np.float32(0)
    if len(starts) == len(rows["key"]):
        return rows
    merges = {
        "value": np.add if is_sum else np.maximum,
        "time": np.maximum if config.repeat_time == "last" else np.minimum,
        "positive": np.maximum,
    }
    return {name: merges.get(name, np.minimum).reduceat(column, starts) for name, column in rows.items()}


def _merged_parts(rows: Rows, config: ReadConfig, report: Report) -> dict[str, Rows]:
    """A pair belongs to the first part that lists it, so nothing held out is also trained on."""
    assert report.parts is not None
    rows = _where(rows, np.lexsort((rows["part"], rows["key"])))
    starts = starts_of_runs(rows["key"])
    run = np.cumsum(starts) - 1
    first_part = rows["part"][starts][run]
    is_given = rows["part"] == CANDIDATES
    repeats_earlier = ~is_given & (rows["part"] != first_part)
    report.leave_out(_ALSO_EARLIER, int(np.count_nonzero(repeats_earlier)))

    merged = _merged(_where(rows, ~is_given & ~repeats_earlier), config, report)
    for part, name in enumerate(PARTS):
        report.parts[name] += int(np.count_nonzero(merged["part"] == part))
    negatives = pairs.distinct(rows["key"][is_given & (first_part != TEST)])
    return {"pairs": merged, "candidates": {"key": negatives}}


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
