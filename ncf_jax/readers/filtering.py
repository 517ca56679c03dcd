"""From the staged rows to the view `kept`: the positives with their times and values, all others counted."""

from dataclasses import dataclass

from ncf_jax.data.interactions import counted, iso_time
from ncf_jax.errors import DataError
from ncf_jax.readers import limits, times, values
from ncf_jax.readers.formats.table import EmptyError
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Staging
from ncf_jax.readers.workspace import literal, parquet


@dataclass(frozen=True)
class Kept:
    """Which of the columns `time` and `value` mean anything."""

    has_times: bool
    has_values: bool
    has_negatives: bool


def keep(staging: Staging, source: str, keep_negatives: bool) -> Kept:
    workspace, report = staging.workspace, staging.report
    for fault, rows in workspace.query(
        f"SELECT fault, count(*) FROM staged WHERE part <> {CANDIDATES} GROUP BY ALL ORDER BY ALL"
    ):
        report.rows += rows
        report.leave_out(fault, rows if fault else 0)
    limits.check_rows(source, report.rows)

    time, value = times.interpret(staging), values.interpret(staging)
    for role, found in (("time", time), ("value", value)):
        if not found and role in report.columns:
            report.notes.append(f"the {role} column is empty")
    reading = time or times.Times()
    parsed = f"{reading.sql} AS time, {value or 'NULL::DOUBLE'} AS value"
    timed = f"SELECT user, item, part, {parsed} FROM {reading.source}"
    if reading.source != "usable":
        # Dates that take a regular expression to read are read once.
        workspace.write(timed, path := workspace.new_path())
        timed = f"FROM {parquet(path)}"
    workspace.query(f"CREATE VIEW timed AS {timed}")

    reason, are_labels = _reason_to_leave_out(staging, source, has_values=value is not None)
    positive = f"({reason}) IS NULL"
    if keep_negatives:
        reason, are_labels = "NULL::VARCHAR", False
    workspace.query(f"CREATE VIEW judged AS SELECT *, {reason} AS reason, {positive} AS positive FROM timed")
    groups = workspace.query(
        "SELECT reason, count(*), count(time), count(value), min(time), max(time), count_if(value <= 0) "
        f"FROM judged WHERE part <> {CANDIDATES} GROUP BY ALL ORDER BY reason NULLS FIRST"
    )
    for why, rows, *_ in groups:
        report.leave_out(why, rows if why else 0)
    if not groups or groups[0][0] is not None:
        raise _nothing_left(staging, source)

    _, rows, with_time, with_value, first, last, not_positive = groups[0]
    kept = Kept(
        has_times=with_time > 0, has_values=with_value > 0 and not are_labels, has_negatives=keep_negatives
    )
    if kept.has_times and reading.are_dates:
        report.first_time, report.last_time = iso_time(first), iso_time(last)
    if kept.has_times and with_time < rows:
        report.notes.append(f"{counted(rows - with_time, 'row')} without a time, taken as the oldest")
    if kept.has_values and with_value < rows:
        report.notes.append(f"{counted(rows - with_value, 'row')} without a value, taken as 1")
    if not_positive and staging.config.min_value is None:
        report.notes.append(
            f"{counted(not_positive, 'row')} with a value of 0 or less, kept as positive (see --min-value)"
        )
    workspace.query(
        f"CREATE VIEW kept AS SELECT user, item, part, positive, coalesce(time, {(first or 0) - 1}) AS time, "
        "coalesce(value, 1)::FLOAT AS value FROM judged WHERE reason IS NULL"
    )
    return kept


def _reason_to_leave_out(staging: Staging, source: str, has_values: bool) -> tuple[str, bool]:
    """SQL for why a row is no positive, or NULL, and whether the values are only labels."""
    least = staging.config.min_value
    if not has_values:
        if least is not None:
            raise DataError(
                f"--min-value needs values, and {source} has none. Name their column with --value-col."
            )
        return "NULL::VARCHAR", False
    are_labels = least is None and staging.workspace.one("SELECT bool_and(value IN (-1, 0, 1)) FROM timed")
    if least is None and not are_labels:
        return "NULL::VARCHAR", False
    threshold, why = (1.0, "label is not 1") if least is None else (least, f"value below {least:g}")
    # The held-out files of a ready split may list bare pairs.
    valued = ", ".join({str(part) for part, _, columns in staging.tables if "value" in columns})
    sql = (
        f"CASE WHEN value < {literal(repr(threshold))}::DOUBLE THEN {literal(why)} "
        f"WHEN value IS NULL AND part IN ({valued}) THEN 'no value' END"
    )
    return sql, bool(are_labels)


def _nothing_left(staging: Staging, source: str) -> DataError:
    left_out = staging.report.left_out
    if not left_out.keys() - {"blank"}:
        return EmptyError(source)
    reasons = ", ".join(f"{why}: {rows:,}" for why, rows in left_out.items())
    remedy = "Check --user-col and --item-col."
    if any("value" in why or "label" in why for why in left_out):
        remedy = "Lower --min-value." if staging.config.min_value is not None else "Check --value-col."
    return DataError(f"{source} has no interactions: every row was left out ({reasons}). {remedy}")
