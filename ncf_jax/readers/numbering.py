"""From the kept rows to the arrays of `Interactions`, in pieces of bounded size.

The rows are dealt out once into ranges of user ids. Each range is then numbered, sorted and merged by itself,
so neither the memory nor the cost per row grows with the number of rows or of users.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.console import Advance
from ncf_jax.data import pairs
from ncf_jax.data.interactions import PARTS, TEST, Report
from ncf_jax.data.pairs import starts_of_runs
from ncf_jax.readers import limits, odd_ids
from ncf_jax.readers.filtering import Kept
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Staging
from ncf_jax.readers.workspace import literal, parquet

IDS_PER_PIECE = 250_000
SAMPLED_PER_RANGE = 200

Piece = tuple[str, NDArray[Any]]
Rows = dict[str, NDArray[Any]]


def pieces(staging: Staging, kept: Kept, is_ready: bool, advance: Advance) -> Iterator[Piece]:
    workspace, report = staging.workspace, staging.report
    has_candidates = any(part == CANDIDATES for part, _, _ in staging.tables)
    groups = ["pairs", "candidates"] if has_candidates else ["pairs"]
    carried = ["time"] * kept.has_times + ["value"] * kept.has_values + ["part"] * is_ready
    carried += ["positive"] * kept.has_negatives
    columns = ", ".join(["item_row", *carried])
    report.parts = dict.fromkeys(PARTS, 0) if is_ready else None
    # A ready split's negatives belong to the catalogue, but only those of users who have a test item.
    of_testers = f"part <> {CANDIDATES} OR user IN (SELECT user FROM kept WHERE part = {TEST})"
    workspace.query(f"CREATE VIEW wanted AS FROM kept WHERE {of_testers if has_candidates else 'true'}")

    ends: Counter[str] = Counter()
    yield from ((f"{name}.offsets", np.zeros(1, np.int64)) for name in ["users", "items", *groups])
    yield from _vocabulary(staging, "item", "wanted", ends)
    report.notes += odd_ids.notes(workspace, "item", odd_ids.placeholders(workspace, "item"), is_whole=True)
    dealt, user_range = workspace.new_path(), _range_of(_boundaries(staging))
    workspace.write(
        f"SELECT user, {columns}, {user_range} AS range FROM wanted JOIN items USING (item)",
        dealt,
        ", PARTITION_BY range",
    )
    ranges = sorted(dealt.iterdir(), key=lambda folder: int(folder.name.removeprefix("range=")))
    odd_users = []
    for done, folder in enumerate(ranges):
        advance(0.6 + 0.4 * done / len(ranges), "")
        source = parquet(folder, "/*")
        yield from _vocabulary(staging, "user", source, ends)
        odd_users += odd_ids.placeholders(workspace, "user")
        rows = workspace.columns(f"SELECT user_row, {columns} FROM {source} JOIN users USING (user)")
        user_keys = np.arange(1, rows["user_row"].max() + 2, dtype=np.int64) << 32
        rows["key"] = rows.pop("user_row").astype(np.int64) << 32 | rows.pop("item_row")
        merged = _merged_parts(rows, report) if is_ready else {"pairs": _merged(rows, report)}
        for group in groups:
            keys = merged[group].pop("key")
            yield f"{group}.offsets", ends[group] + np.searchsorted(keys, user_keys).astype(np.int64)
            yield f"{group}.items", keys.astype(np.int32)
            ends[group] += len(keys)
        names = {"time": "pairs.times", "value": "pairs.values", "part": "parts", "positive": "positive"}
        yield from ((names[column], array) for column, array in merged["pairs"].items())
    report.notes += odd_ids.notes(workspace, "user", odd_users, is_whole=len(ranges) == 1)


def _boundaries(staging: Staging) -> list[str]:
    """User ids that cut the rows into even ranges. Which they are has no effect on the result."""
    rows = staging.report.rows
    if rows <= pairs.PAIRS_PER_RANGE:
        return []
    percent = min(100, 100 * SAMPLED_PER_RANGE / pairs.PAIRS_PER_RANGE)
    sample = staging.workspace.query(
        f"SELECT user FROM (FROM wanted USING SAMPLE {percent:f}% (bernoulli, 0)) ORDER BY strlen(user), user"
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


def _vocabulary(staging: Staging, role: str, source: str, ends: Counter[str]) -> Iterator[Piece]:
    """Numbers the ids in `source` from 0, as the table `users` or `items`, and yields their arrays."""
    workspace = staging.workspace
    count = workspace.one(f"""
        CREATE OR REPLACE TABLE {role}s AS
        SELECT {role}, (row_number() OVER (ORDER BY strlen({role}), {role}) - 1)::INTEGER AS {role}_row
        FROM (SELECT DISTINCT {role} FROM {source})
    """)
    _check_ids(staging, role)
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


def _check_ids(staging: Staging, role: str) -> None:
    problems = {
        f"strlen({role}) > {limits.ID_BYTES}": (
            f"is longer than the limit of {limits.ID_BYTES:,} bytes. Check --{role}-col and the quotes."
        ),
        f"contains({role}, chr(0))": "holds a NUL byte, which is a sign of damage. Mend or remove the row.",
    }
    if any(table.unit == "line" and table.loose for _, table, _ in staging.tables):
        problems[f"contains({role}, chr(10))"] = (
            "holds a line break, which is the sign of a stray quote. Remove the quote or the line break."
        )
    for condition, problem in problems.items():
        if (bad := staging.workspace.one(f"SELECT min({role}) FROM {role}s WHERE {condition}")) is not None:
            raise staging.error(role, bad, problem)


def _where(rows: Rows, keep: NDArray[Any]) -> Rows:
    return {name: column[keep] for name, column in rows.items()}


def _merged(rows: Rows, report: Report) -> Rows:
    """One row for each pair, with its first time and its highest value, whatever order they came in."""
    rows = _where(rows, np.argsort(rows["key"]))
    starts = np.flatnonzero(starts_of_runs(rows["key"]))
    report.merged += len(rows["key"]) - len(starts)
    if "value" in rows:
        # -0.0 equals 0.0 but has other bytes, which would show in the fingerprint.
        rows["value"] += np.float32(0)
    if len(starts) == len(rows["key"]):
        return rows
    return {
        name: (np.maximum if name in ("value", "positive") else np.minimum).reduceat(column, starts)
        for name, column in rows.items()
    }


def _merged_parts(rows: Rows, report: Report) -> dict[str, Rows]:
    """A pair belongs to the first part that lists it, so nothing held out is also trained on."""
    assert report.parts is not None
    rows = _where(rows, np.lexsort((rows["part"], rows["key"])))
    starts = starts_of_runs(rows["key"])
    run = np.cumsum(starts) - 1
    first_part = rows["part"][starts][run]
    is_given = rows["part"] == CANDIDATES
    repeats_earlier = ~is_given & (rows["part"] != first_part)
    report.leave_out("held out, but also in an earlier part", int(np.count_nonzero(repeats_earlier)))

    merged = _merged(_where(rows, ~is_given & ~repeats_earlier), report)
    for part, name in enumerate(PARTS):
        report.parts[name] += int(np.count_nonzero(merged["part"] == part))
    negatives = pairs.distinct(rows["key"][is_given & (first_part != TEST)])
    return {"pairs": merged, "candidates": {"key": negatives}}
