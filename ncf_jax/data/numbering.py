"""From the kept rows to the arrays of `Interactions`, in pieces of bounded size.

DuckDB numbers the ids and deals the rows out by range of users. NumPy sorts and merges one range at a time,
so the cost per row does not grow with the log.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.console import Advance
from ncf_jax.data import limits, pairs
from ncf_jax.data.filtering import Kept
from ncf_jax.data.interactions import PARTS, TEST, Report
from ncf_jax.data.pairs import starts_of_runs
from ncf_jax.data.sources import CANDIDATES
from ncf_jax.data.staging import Staging
from ncf_jax.data.workspace import parquet

IDS_PER_PIECE = 250_000

Piece = tuple[str, NDArray[Any]]


def pieces(staging: Staging, kept: Kept, is_ready: bool, advance: Advance) -> Iterator[Piece]:
    workspace, report = staging.workspace, staging.report
    has_candidates = any(part == CANDIDATES for part, _, _ in staging.tables)
    # A ready split's negatives belong to the catalogue, but only for users who have a test item.
    testers = f"part <> {CANDIDATES} OR user IN (SELECT user FROM kept WHERE part = {TEST})"
    workspace.query(f"CREATE VIEW wanted AS FROM kept WHERE {testers if has_candidates else 'true'}")
    for role in ("user", "item"):
        yield from _vocabulary(staging, role)
    advance(0.6, "")

    folder = workspace.new_path()
    columns = (
        ["user_row", "item_row"]
        + ["time"] * kept.has_times
        + ["value"] * kept.has_values
        + ["part"] * is_ready
    )
    workspace.write(
        f"SELECT {', '.join(columns)}, user_range FROM wanted JOIN users USING (user) JOIN items USING (item)",
        folder,
        ", PARTITION_BY user_range",
    )
    ranges = workspace.query(
        "SELECT user_range, min(user_row), max(user_row) + 1 FROM users GROUP BY ALL ORDER BY 1"
    )
    workspace.query("DROP TABLE users; DROP TABLE items")

    groups = ["pairs", "candidates"][: 1 + has_candidates]
    written: Counter[str] = Counter()
    yield from ((f"{group}.offsets", np.zeros(1, np.int64)) for group in groups)
    report.parts = dict.fromkeys(PARTS, 0) if is_ready else None
    for done, (number, first, stop) in enumerate(ranges):
        advance(0.8 + 0.2 * done / len(ranges), "")
        rows = workspace.columns(f"FROM {parquet(folder / f'user_range={number}', '/*')}")
        rows["key"] = rows.pop("user_row").astype(np.int64) << 32 | rows.pop("item_row")
        merged = _merged_parts(rows, report) if is_ready else {"pairs": _merged(rows, report)}
        for group in groups:
            keys = merged[group].pop("key")
            ends = np.searchsorted(keys, np.arange(first + 1, stop + 1, dtype=np.int64) << 32)
            yield f"{group}.offsets", written[group] + ends.astype(np.int64)
            yield f"{group}.items", keys.astype(np.int32)
            written[group] += len(keys)
        names = {"time": "pairs.times", "value": "pairs.values", "part": "parts"}
        yield from ((names[column], array) for column, array in merged["pairs"].items())


def _vocabulary(staging: Staging, role: str) -> Iterator[Piece]:
    """Makes the table `users` or `items`, in the order of `Vocabulary`, and yields its arrays."""
    workspace = staging.workspace
    workspace.query(f"""
        CREATE TABLE {role}s AS
        SELECT {role}, (row_number() OVER sorted - 1)::INTEGER AS {role}_row,
            ((sum(rows) OVER sorted - rows) // {pairs.PAIRS_PER_RANGE})::INTEGER AS {role}_range
        FROM (SELECT {role}, count(*) AS rows FROM wanted GROUP BY ALL)
        WINDOW sorted AS (ORDER BY strlen({role}), encode({role}) ROWS UNBOUNDED PRECEDING)
    """)
    _check_ids(staging, role)
    yield f"{role}s.offsets", np.zeros(1, np.int64)
    end = 0
    for first in range(0, workspace.one(f"SELECT count(*) FROM {role}s"), IDS_PER_PIECE):
        # One string for the whole piece costs far less than one for each id.
        joined = workspace.one(
            f"SELECT encode(string_agg({role} || chr(0), '' ORDER BY {role}_row)) FROM {role}s "
            f"WHERE {role}_row >= {first} AND {role}_row < {first + IDS_PER_PIECE}"
        )
        text = np.frombuffer(joined, np.uint8)
        stops = np.flatnonzero(text == 0)
        yield f"{role}s.text", text[text != 0]
        yield f"{role}s.offsets", end + stops - np.arange(len(stops))
        end += len(text) - len(stops)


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


Rows = dict[str, NDArray[Any]]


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
        name: (np.maximum if name == "value" else np.minimum).reduceat(column, starts)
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
