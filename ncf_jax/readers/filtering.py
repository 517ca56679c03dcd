"""Reads the values, and keeps the rows that are positives. Every other row is counted with its reason."""

from collections import Counter
from dataclasses import dataclass

from ncf_jax.data.interactions import counted, iso_time
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import DataError, warn
from ncf_jax.readers import events, limits
from ncf_jax.readers.columns import fuller_column
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.table import EmptyError, shown
from ncf_jax.readers.times import Times, parse_times
from ncf_jax.readers.tolerant.literals import AROUND_DIGITS, NUMBER, TYPOGRAPHIC, decimal_mark
from ncf_jax.readers.workspace import literal, parquet

_LARGEST = 3e38
_WORDS = """CASE WHEN lower(value_text) IN ('true', 't', 'yes', 'y') THEN 1
    WHEN lower(value_text) IN ('false', 'f', 'no', 'n') THEN 0 END"""
_BARE = "regexp_replace(translate(value_text, {}, {}), {}, '', 'g')".format(
    *map(literal, (*TYPOGRAPHIC, AROUND_DIGITS))
)


@dataclass(frozen=True)
class Kept:
    """`rows` is an SQL relation of user, item, part, place, type, time, value and positive."""

    rows: str
    # Those of "time", "value", "positive", "place" and "type" that say anything.
    columns: list[str]
    types: Vocabulary


def keep(staged: Staged, source: str, keep_negatives: bool, has_targets: bool) -> Kept:
    """The positives or, with `keep_negatives`, all rows. The others are counted in the report."""
    workspace, report = staged.workspace, staged.report
    for fault, rows in workspace.query(
        f"SELECT fault, count(*) FROM {staged.rows} WHERE part <> {CANDIDATES} GROUP BY ALL ORDER BY ALL"
    ):
        report.rows += rows
        report.leave_out(fault, rows if fault else 0)
    limits.check_rows(source, report.rows)

    found_times, value = parse_times(staged), _values(staged)
    for role, found in (("time", found_times), ("value", value)):
        if not found and role in report.columns:
            report.notes.append(f"the {role} column is empty")
    time = found_times or Times("NULL::BIGINT", staged.usable)
    selected = f"user, item, part, event, place, {time.sql} AS time, {value or 'NULL::DOUBLE'} AS value"
    parsed, types = f"(SELECT {selected} FROM {time.source})", events.of(staged, source, has_targets)
    if time.source != staged.usable:
        # Dates that take a regular expression to read are read once.
        workspace.write(f"FROM {parsed}", path := workspace.new_path())
        parsed = parquet(path)

    wanted = f"(FROM {parsed} WHERE {types.left_out} IS NULL)"
    negative, are_labels = _why_negative(staged, wanted, source, has_values=value is not None)
    negative = f"coalesce({types.left_out}, {negative})"
    reason = "NULL::VARCHAR" if keep_negatives else negative
    groups = workspace.query(
        f"SELECT {reason} AS reason, count(*), count(time), count(value), min(time), max(time), "
        f"count_if(value <= 0) FROM {parsed} WHERE part <> {CANDIDATES} GROUP BY reason ORDER BY reason NULLS FIRST"
    )
    for why, rows, *_ in groups:
        report.leave_out(why, rows if why else 0)
    if not groups or groups[0][0] is not None:
        raise _nothing_left(staged, source, has_negatives=bool(groups))

    _warn_if_most_are_left_out(staged, source)
    _, rows, with_time, with_value, first, last, not_positive = groups[0]
    has_values = with_value > 0 and (keep_negatives or not are_labels)
    if with_time and time.are_dates:
        report.first_time, report.last_time = iso_time(first), iso_time(last)
    if 0 < with_time < rows:
        report.notes.append(f"{counted(rows - with_time, 'row')} without a time, taken as the oldest")
    if has_values and with_value < rows:
        report.notes.append(f"{counted(rows - with_value, 'row')} without a value, taken as 1")
    if not_positive and not are_labels and staged.config.min_value is None:
        report.notes.append(
            f"{counted(not_positive, 'row')} with a value of 0 or less, kept as positive (see --min-value)"
        )
    config, weighted = staged.config, "coalesce(value, 1)"
    if config.repeats == "sum" and value is None and not (config.events or config.is_inherited("repeats")):
        raise DataError(
            f"--repeats sum needs values, and {source} has none. Name their column with --value-col, or use "
            "--repeats count."
        )
    if config.implied():
        has_values, amount = True, 1 if config.repeats == "count" else weighted
        weighted = f"CASE WHEN {negative} IS NULL THEN {types.weight} * {amount} ELSE 0 END"
    filled = f"coalesce(time, {(first or 0) - 1}) AS time, ({weighted})::FLOAT AS value"
    selected = f"user, item, part, place, {types.row} AS type, {filled}, {negative} IS NULL AS positive"
    return Kept(
        f"(SELECT {selected} FROM {parsed} WHERE {reason} IS NULL)",
        ["time"] * bool(with_time)
        + ["value"] * has_values
        + ["positive", "place"] * keep_negatives
        + ["type"] * bool(types.names),
        types.names,
    )


def _why_negative(staged: Staged, parsed: str, source: str, has_values: bool) -> tuple[str, bool]:
    """SQL for why a row is no positive, or NULL, and whether the values are only labels."""
    least = staged.config.min_value
    if not has_values:
        if least is not None and not staged.config.is_inherited("min_value"):
            raise DataError(
                f"--min-value needs values, and {source} has none. Name their column with --value-col."
            )
        return "NULL::VARCHAR", False
    are_labels = least is None and staged.workspace.one(f"SELECT bool_and(value IN (-1, 0, 1)) FROM {parsed}")
    if least is None and not are_labels:
        return "NULL::VARCHAR", False
    threshold, why = (1.0, "label is not 1") if least is None else (least, f"value below {least:g}")
    cases = f"WHEN value < {literal(repr(threshold))}::DOUBLE THEN {literal(why)}"
    # A view has no quantity, and the held-out files of a ready split may list bare pairs.
    if not (are_labels and staged.config.events):
        valued = ", ".join({str(each.part) for each in staged.inputs if "value" in each.columns})
        cases += f" WHEN value IS NULL AND part IN ({valued}) THEN 'no value'"
    return f"CASE {cases} END", bool(are_labels)


def _warn_if_most_are_left_out(staged: Staged, source: str) -> None:
    """Rows that `--events` or `--min-value` leave out were asked for, and blank rows hold nothing."""
    report, remedies = staged.report, {"no user id": "--user-col", "no item id": "--item-col"}
    if staged.config.min_value is None:
        labels = "--value-col none, or confirm that they are labels with --min-value 1"
        remedies |= dict.fromkeys(("no value", "label is not 1"), labels)
    lost = Counter({why: rows for why, rows in report.left_out.items() if why in remedies})
    if 2 * lost.total() > (rows := report.rows - report.left_out.get("blank", 0)):
        why, first = max(lost, key=lost.__getitem__), staged.inputs[0]
        remedy = f"Check the columns, and change them with {remedies[why]}."
        if why.endswith(" id") and (
            name := fuller_column(first.table, first.columns, role := why.split()[1])
        ):
            remedy = (
                f"More rows have {shown(name)}. If that holds the {role} ids, name it with {remedies[why]}."
            )
        warn(f"{source}: {lost.total():,} of the {rows:,} rows are left out ({why}). {remedy}")


def _nothing_left(staged: Staged, source: str, has_negatives: bool) -> DataError:
    left_out = staged.report.left_out
    if not left_out.keys() - {"blank"}:
        return EmptyError(source)
    reasons = ", ".join(f"{why}: {rows:,}" for why, rows in left_out.items())
    remedy = "Check --user-col and --item-col."
    if has_negatives:
        remedy = "Lower --min-value." if staged.config.min_value is not None else "Check --value-col."
    return DataError(f"{source} has no interactions: every row was left out ({reasons}). {remedy}")


def _values(staged: Staged) -> str | None:
    """SQL for each row's value or NULL, or None if no row has one."""
    workspace = staged.workspace
    numbers, texts, fractions = workspace.query(
        f"SELECT count(value_number), count(value_text), bool_or(value_number % 1 <> 0) FROM {staged.usable}"
    )[0]
    if not numbers + texts:
        return None
    sql = "value_number"
    if texts:
        sql = f"coalesce(value_number, {_WORDS}, {_number(_decimal_mark(staged, bool(fractions)))})"
    unusable = f"coalesce(abs({sql}) >= {_LARGEST}, value_text IS NOT NULL)"
    text, number = workspace.query(
        f"SELECT min(value_text), min(value_number) FROM {staged.usable} WHERE {unusable}"
    )[0]
    if text is not None or number is not None:
        raise staged.error(
            "value",
            number if text is None else text,
            "is not a number that can be used. Mend it, or add --value-col none to do without values.",
        )
    return sql


def _number(mark: str) -> str:
    """`parse_number` in SQL."""
    plain = f"replace(replace({_BARE}, '{',' if mark == '.' else '.'}', ''), ',', '.')"
    return f"CASE WHEN regexp_full_match({_BARE}, '{NUMBER[mark]}') THEN try_cast({plain} AS DOUBLE) END"


def _decimal_mark(staged: Staged, has_plain_fractions: bool) -> str:
    """As the flag says, or as one value of each form shows."""
    if staged.config.decimal != "auto":
        return "." if staged.config.decimal == "point" else ","
    examples = staged.workspace.query(
        f"SELECT max(value_text) FROM (SELECT DISTINCT value_text FROM {staged.usable} WHERE value_text NOTNULL) "
        f"GROUP BY {_number('.')} ISNULL, {_number(',')} ISNULL, contains(value_text, ','), "
        "contains(value_text, '.') ORDER BY 1"
    )
    semicolons = any(each.table.separator == ";" for each in staged.inputs)
    mark, unclear = decimal_mark([cell for (cell,) in examples], semicolons)
    if unclear and not has_plain_fractions:
        problem = "could have a decimal mark or a mark between thousands"
        raise staged.error("value", unclear, f"{problem}. Add --decimal point or --decimal comma.")
    return mark
