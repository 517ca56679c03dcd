"""Which types of event are kept, what they weigh, and which types and statuses are no positives."""

from typing import NamedTuple

from ncf_jax.data.auto import purchases
from ncf_jax.data.events import Kind
from ncf_jax.data.vocabulary import NO_IDS, Vocabulary
from ncf_jax.errors import DataError, warn
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.table import shown
from ncf_jax.readers.tolerant.names import DISLIKED, UNDONE, WITHDRAWN, plain
from ncf_jax.readers.workspace import literal

MOST_LISTED, MOST_TYPES = 30, 127
_TRUE = ("1", "1.0", "true", "t", "yes", "y")


class Rule(NamedTuple):
    """The rows that meet an SQL condition are no positives, and are counted under a reason."""

    condition: str
    kind: Kind
    reason: str


class EventTypes(NamedTuple):
    """The types that are kept, and SQL over the staged rows."""

    names: Vocabulary = NO_IDS
    weight: str = "1"
    rules: tuple[Rule, ...] = ()

    @property
    def row(self) -> str:
        return f"(coalesce(list_position([{', '.join(map(literal, self.names))}]::VARCHAR[], event), 0) - 1)::TINYINT"


def kind_of(name: str) -> Kind:
    """What an event type says, unless `--events` names it."""
    kinds = {UNDONE: Kind.RETURN, DISLIKED: Kind.DISLIKE, WITHDRAWN: Kind.LEFT_OUT}
    return next((kind for pattern, kind in kinds.items() if pattern.fullmatch(plain(name))), Kind.POSITIVE)


def of(staged: Staged, source: str, has_targets: bool | None) -> EventTypes:
    """Also warns of types that are all taken alike, and of those that were asked for and never occur."""
    weights, counts = staged.config.event_weights(), _counts(staged, "event")
    is_status = any(file.columns.get("status", ()) == file.columns.get("event") for file in staged.inputs)
    kinds = {name: kind_of(name) for name in counts if name not in weights and kind_of(name)}
    rules = [] if is_status else [_rule("event", name, kind) for name, kind in kinds.items()]
    rules += _status_rules(staged)
    listing = ", ".join(f"{shown(name)} ({rows:,})" for name, rows in list(counts.items())[:MOST_LISTED])
    if not weights:
        usable = [name for name in counts if name and "\0" not in name and name not in kinds]
        names = Vocabulary.of(usable if len(counts) <= MOST_TYPES else [])
        if 1 < len(names) <= MOST_LISTED and not (purchases(names) if has_targets is None else has_targets):
            confirm = "" if rules else ", or confirm with --event-col none"
            warn(
                f"{source} seems to have event types, and every positive row counts alike: {listing}. "
                f"Predict some with --target TYPE, or keep and weigh some with --events TYPE=WEIGHT ...{confirm}."
            )
        return EventTypes(names, rules=tuple(rules))
    if not counts:
        return EventTypes(rules=tuple(rules))

    listed = ", ".join(map(literal, weights))
    found = staged.workspace.query(f"SELECT DISTINCT event FROM {staged.usable} WHERE event IN ({listed})")
    absent = [name for name in weights if (name,) not in found]
    if absent and not staged.config.is_inherited("events"):
        problem = f"{source} has no events of the type {shown(absent[0])}. Its types are {listing}."
        if not found and counts.keys() - kinds.keys():
            raise DataError(f"{problem} Check --events and --event-col.")
        warn(problem)
    # A file without the column, such as the test file of a ready split, keeps all its rows.
    rules += [
        _rule("event", name, Kind.LEFT_OUT) for name in list(counts)[:MOST_LISTED] if name not in weights
    ]
    rules.append(Rule(f"event NOT IN ({listed})", Kind.LEFT_OUT, "other event types"))
    cases = " ".join(f"WHEN {literal(name)} THEN {weight!r}::DOUBLE" for name, weight in weights.items())
    names = Vocabulary.of([name for (name,) in found if len(found) <= MOST_TYPES])
    return EventTypes(names, f"CASE event {cases} ELSE 1 END", tuple(rules))


def _status_rules(staged: Staged) -> list[Rule]:
    """A status speaks of its own row, and so takes back no other purchase."""
    names = [
        file.table.names[file.columns["status"][0]] for file in staged.inputs if "status" in file.columns
    ]
    rules = []
    for status in _counts(staged, "status").keys() - staged.config.event_weights().keys():
        if status in _TRUE and UNDONE.fullmatch(plain(names[0])):
            rules.append(Rule(f"status = {literal(status)}", Kind.CANCELLED, f"marked {shown(names[0])}"))
        elif kind := kind_of(status):
            of_status = {Kind.RETURN: Kind.CANCELLED, Kind.LEFT_OUT: Kind.FAILED}
            rules.append(_rule("status", status, of_status.get(kind, kind)))
    return rules


def _rule(column: str, name: str, kind: Kind) -> Rule:
    noun = "event type" if column == "event" else column
    return Rule(f"{column} = {literal(name)}", kind, f"{noun} {shown(name)}" if name else f"no {noun}")


def _counts(staged: Staged, column: str) -> dict[str, int]:
    """The rows with each of the most frequent cells."""
    if not any(column in file.columns for file in staged.inputs):
        return {}
    query = (
        f"SELECT {column}, count(*) AS rows FROM {staged.usable} WHERE {column} IS NOT NULL "
        f"GROUP BY {column} ORDER BY rows DESC, {column} LIMIT {MOST_TYPES + 1}"
    )
    return dict(staged.workspace.query(query))
