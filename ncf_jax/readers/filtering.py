"""Reads the values, and keeps the positive and the negative events. All but positives are counted with a reason."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ncf_jax.data.events import Kind
from ncf_jax.data.interactions import counted, iso_time
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import DataError, warn
from ncf_jax.readers import baskets, events, limits
from ncf_jax.readers.columns import fuller_column
from ncf_jax.readers.events import Rule
from ncf_jax.readers.sources import CANDIDATES
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.table import EmptyError, shown
from ncf_jax.readers.times import Times, parse_times
from ncf_jax.readers.tolerant.literals import AROUND_DIGITS, NUMBER, TYPOGRAPHIC, decimal_mark
from ncf_jax.readers.tolerant.names import JUDGEMENTS, LABELS, QUANTITIES, plain
from ncf_jax.readers.workspace import literal, parquet

_LARGEST = 3e38
_WORDS = """CASE WHEN lower(value_text) IN ('true', 't', 'yes', 'y') THEN 1
    WHEN lower(value_text) IN ('false', 'f', 'no', 'n') THEN 0 END"""
_BARE = "regexp_replace(translate(value_text, {}, {}), {}, '', 'g')".format(
    *map(literal, (*TYPOGRAPHIC, AROUND_DIGITS))
)


class LeftOutError(DataError):
    """A log of which every row is left out."""


@dataclass(frozen=True)
class Kept:
    """`rows` is an SQL relation of user, item, part, place, file, type, time, value, kind and amount."""

    rows: str
    columns: list[str]  # those from place on that say anything
    types: Vocabulary
    stores_amounts: bool  # since the values do not show how much a later return leaves of a purchase


def keep(staged: Staged, source: str, is_history: bool, has_targets: bool | None) -> Kept:
    """A history keeps the rows that say nothing too, and the order of all."""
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
    time = found_times or Times("NULL::BIGINT", staged.usable, are_dates=False)
    selected = f"user, item, part, event, status, basket, place, file, {time.sql} AS time"
    selected += f", {value or 'NULL::DOUBLE'} AS value"
    parsed, types = f"(SELECT {selected} FROM {time.source})", events.of(staged, source, has_targets)
    if time.source != staged.usable:
        # Dates that take a regular expression to read are read once.
        workspace.write(f"FROM {parsed}", path := workspace.new_path())
        parsed = parquet(path)

    wanted = f"(FROM {parsed} WHERE {_first(types.rules, 'reason')} IS NULL)"
    returns, others, are_labels = _value_rules(staged, wanted, source, has_values=value is not None)
    rules = [*returns, *types.rules, *others]
    kind = f"coalesce({_first(rules, 'kind')}::TINYINT, 0::TINYINT)"
    if any("basket" in file.columns for file in staged.inputs):
        parsed = baskets.with_a_time_for_each(staged, parsed, f"{kind} = {Kind.RETURN:d}", bool(found_times))
    groups = workspace.query(
        f"SELECT {_first(rules, 'reason')} AS reason, {kind} AS kind, count(*), count(time), count(value), min(time), "
        f"max(time), count_if(value = 0) FROM {parsed} WHERE part <> {CANDIDATES} GROUP BY ALL ORDER BY ALL NULLS FIRST"
    )
    for why, _, rows, *_ in groups:
        report.leave_out(why, rows if why and not is_history else 0)
    # Without rules the keys are constant, and even no rows give one group.
    if not (groups := [group for group in groups if group[2] and (is_history or group[1] != Kind.LEFT_OUT)]):
        raise nothing_left(staged, source)

    why, _, rows, with_time, with_value, first, last, zeros = groups[0]  # the positives, if there are any
    if not why:
        _warn_if_most_are_left_out(staged, source)
    has_values = with_value > 0 and (is_history or not are_labels)
    if with_time and time.are_dates:
        report.first_time, report.last_time = iso_time(first), iso_time(last)
    if 0 < with_time < rows:
        report.notes.append(f"{counted(rows - with_time, 'row')} without a time, taken as the oldest")
    if has_values and with_value < rows:
        report.notes.append(f"{counted(rows - with_value, 'row')} without a value, taken as 1")
    if zeros and not why and staged.config.min_value is None:
        report.notes.append(f"{counted(zeros, 'row')} with a value of 0, kept as positive (see --min-value)")
    config, weighted = staged.config, "coalesce(value, 1)"
    if config.repeats == "sum" and value is None and not (config.events or config.is_inherited("repeats")):
        raise DataError(
            f"--repeats sum needs values, and {source} has none. Name their column with --value-col, or use "
            "--repeats count."
        )
    if config.implied():
        has_values, amount = True, 1 if config.repeats == "count" else weighted
        weighted = f"CASE WHEN {kind} <> {Kind.LEFT_OUT:d} THEN {types.weight} * {amount} ELSE 0 END"
    filled = f"coalesce(time, {(first or 0) - 1}) AS time, ({weighted})::FLOAT AS value"
    returned = "coalesce(abs(value), 0)" if returns else 0
    quantity = (
        f"CASE WHEN {kind} = {Kind.RETURN:d} THEN {returned} ELSE greatest(coalesce(value, 1), 0) END::FLOAT"
    )
    selected = (
        f"user, item, part, place, file, {types.row} AS type, {filled}, {kind} AS kind, {quantity} AS amount"
    )
    has_kinds = is_history or any(group[1] for group in groups)
    stores_amounts = bool(returns) and not are_labels and (config.repeats == "count" or bool(config.events))
    columns = {
        "time": with_time,
        "value": has_values,
        "type": types.names,
        "place": is_history,
        "file": with_time and len(staged.inputs) > len({file.part for file in staged.inputs}),
        "kind": has_kinds,
        "amount": has_kinds or stores_amounts,
    }
    return Kept(
        f"(SELECT {selected} FROM {parsed} WHERE {is_history} OR {kind} <> {Kind.LEFT_OUT:d})",
        [name for name, says_anything in columns.items() if says_anything],
        types.names,
        stores_amounts,
    )


def _first(rules: Sequence[Rule], field: str) -> str:
    """SQL for the kind or the reason of the first rule that a row meets, or NULL."""
    results = [literal(rule.reason) if field == "reason" else f"{rule.kind:d}" for rule in rules]
    cases = " ".join(
        f"WHEN {rule.condition} THEN {result}" for rule, result in zip(rules, results, strict=True)
    )
    return f"(CASE {cases} END)" if rules else "NULL::VARCHAR"


def _value_rules(
    staged: Staged, parsed: str, source: str, has_values: bool
) -> tuple[list[Rule], list[Rule], bool]:
    """The rule for returns if the values are amounts, the other rules, and whether the values are only labels."""
    least = staged.config.min_value
    if not has_values:
        if least is not None and not staged.config.is_inherited("min_value"):
            raise DataError(
                f"--min-value needs values, and {source} has none. Name their column with --value-col."
            )
        return [], [], False
    valued = [file for file in staged.inputs if "value" in file.columns]
    name = plain(valued[0].table.names[valued[0].columns["value"][0]])
    are_labels = least is None and staged.workspace.one(f"SELECT bool_and(value IN (-1, 0, 1)) FROM {parsed}")
    are_amounts = name in QUANTITIES or not (are_labels or name in JUDGEMENTS)
    returns = [Rule(f"value < {min(least or 0.0, 0.0)!r}::DOUBLE", Kind.RETURN, "return")] * are_amounts
    if least is not None:
        # To have little of something is no dislike.
        kind = Kind.LEFT_OUT if name in QUANTITIES else Kind.DISLIKE
        rules = [Rule(f"value < {literal(repr(least))}::DOUBLE", kind, f"value below {least:g}")]
    elif are_labels or name in LABELS:
        rules = [Rule("value <= 0", Kind.DISLIKE, "label is not 1")]
    else:
        rules = [Rule("value < 0", Kind.DISLIKE, "value below 0")]
    # A view has no quantity, and the held-out files of a ready split may list bare pairs.
    if least is not None or (are_labels and not staged.config.events and name not in QUANTITIES):
        parts = ", ".join({str(file.part) for file in valued})
        rules.append(Rule(f"value IS NULL AND part IN ({parts})", Kind.LEFT_OUT, "no value"))
    return returns, rules, bool(are_labels)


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


def nothing_left(staged: Staged, source: str) -> DataError:
    left_out = staged.report.left_out
    if not left_out.keys() - {"blank"}:
        return EmptyError(source)
    reasons = ", ".join(f"{why}: {rows:,}" for why, rows in left_out.items())
    remedy = "Check --user-col, --item-col and --event-col."
    if any("value" in why or "label" in why for why in left_out):
        remedy = "Lower --min-value." if staged.config.min_value is not None else "Check --value-col."
    return LeftOutError(f"{source} has no interactions: every row was left out ({reasons}). {remedy}")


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
    digits = f"replace(replace({_BARE}, '{',' if mark == '.' else '.'}', ''), ',', '.')"
    return f"CASE WHEN regexp_full_match({_BARE}, '{NUMBER[mark]}') THEN try_cast({digits} AS DOUBLE) END"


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
