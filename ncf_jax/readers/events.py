"""Which types of event are kept, and what they weigh."""

from typing import NamedTuple

from ncf_jax.data.vocabulary import NO_IDS, Vocabulary
from ncf_jax.errors import DataError, warn
from ncf_jax.readers.staging import Staged
from ncf_jax.readers.table import shown
from ncf_jax.readers.workspace import literal

MOST_LISTED, MOST_TYPES = 30, 127


class EventTypes(NamedTuple):
    """The types that are kept, and SQL over the staged rows."""

    names: Vocabulary = NO_IDS
    weight: str = "1"
    left_out: str = "NULL::VARCHAR"  # why, or NULL

    @property
    def row(self) -> str:
        return f"(coalesce(list_position([{', '.join(map(literal, self.names))}]::VARCHAR[], event), 0) - 1)::TINYINT"


def of(staged: Staged, source: str, has_targets: bool) -> EventTypes:
    """Also warns of types that are all taken alike, and of those that were asked for and never occur."""
    weights = staged.config.event_weights()
    if not any("event" in each.columns for each in staged.inputs):
        return EventTypes()
    counts = staged.workspace.query(
        f"SELECT event, count(*) AS rows FROM {staged.usable} WHERE event IS NOT NULL "
        f"GROUP BY event ORDER BY rows DESC, event LIMIT {MOST_TYPES + 1}"
    )
    listing = ", ".join(f"{shown(name)} ({rows:,})" for name, rows in counts[:MOST_LISTED])
    if not weights:
        names = Vocabulary.of(
            name for name, _ in counts if name and "\0" not in name and len(counts) <= MOST_TYPES
        )
        if 1 < len(names) <= MOST_LISTED and not has_targets:
            warn(
                f"{source} seems to have event types, and every row counts alike: {listing}. Predict some with "
                "--target TYPE, keep and weigh some with --events TYPE=WEIGHT ..., or confirm with --event-col none."
            )
        return EventTypes(names)

    listed = ", ".join(map(literal, weights))
    found = staged.workspace.query(f"SELECT DISTINCT event FROM {staged.usable} WHERE event IN ({listed})")
    if (absent := [name for name in weights if (name,) not in found]) and not staged.config.is_inherited(
        "events"
    ):
        problem = f"{source} has no events of the type {shown(absent[0])}. Its types are {listing}."
        if not found:
            raise DataError(f"{problem} Check --events and --event-col.")
        warn(problem)
    # A file without the column, such as the test file of a ready split, keeps all its rows.
    cases = " ".join(f"WHEN {literal(name)} THEN {weight!r}::DOUBLE" for name, weight in weights.items())
    reasons = " ".join(
        f"WHEN event = {literal(name)} THEN {literal(f'event type {shown(name)}' if name else 'no event type')}"
        for name, _ in counts[:MOST_LISTED]
    )
    return EventTypes(
        Vocabulary.of([name for (name,) in found if len(found) <= MOST_TYPES]),
        f"CASE event {cases} ELSE 1 END",
        f"CASE WHEN event IS NULL OR event IN ({listed}) THEN NULL {reasons} ELSE 'other event types' END",
    )
