"""A log of interactions as it was read, before any split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax import files
from ncf_jax.config.data import ReadConfig
from ncf_jax.data import arrays
from ncf_jax.data.events import Events, are_dates, usual_range
from ncf_jax.data.negatives import NegativeEvents
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import NO_IDS, Vocabulary

PARTS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(len(PARTS))
EVENT_ARRAYS = ("events.", "types.")
# These do not change what is learnt.
_OUTSIDE_FINGERPRINTS = ("negatives.", "events.amounts")
COPY = "also in another file"


@dataclass
class Report:
    """How a source was read. Every row is an interaction, or is counted in `merged` or `left_out`."""

    rows: int = 0
    form: str = ""
    columns: dict[str, str | int] = field(default_factory=dict)
    merged: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    first_time: str | None = None
    last_time: str | None = None
    parts: dict[str, int] | None = None
    synthetic: bool = False

    def leave_out(self, reason: str, rows: int | np.integer) -> None:
        if rows:
            self.left_out[reason] = self.left_out.get(reason, 0) + int(rows)


@dataclass(frozen=True)
class Stored:
    """Where memory-mapped arrays lie, and the checksums that their files should have."""

    folder: Path
    checksums: Mapping[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class Interactions:
    """A log of events with their original ids, and the distinct (user, item) pairs that they make.

    `users` and `items` iterate over the ids in the order of their rows, and `pairs` holds the rows. A ready
    split also has the `parts` of its pairs (0 train, 1 validation, 2 test) and perhaps given `candidates`.
    """

    users: Vocabulary
    items: Vocabulary
    pairs: Pairs
    source: str
    read_config: ReadConfig
    report: Report
    parts: NDArray[np.uint8] | None = None
    candidates: Pairs | None = None
    _stored: Stored | None = None
    kept_events: Events | None = None  # where they say more than the pairs
    event_types: Vocabulary = NO_IDS
    negative_events: NegativeEvents | None = None

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<Interactions from {self.source}: {self._sizes()}>"

    @property
    def entries(self) -> Any:
        """Its events or, where each pair is one, its pairs."""
        return self.pairs if self.kept_events is None else self.kept_events

    def events(self) -> Events:
        """Each user's events, oldest first, with repeats. Their `types` are rows of `event_types`."""
        return Events.of(self.pairs, self.parts) if self.kept_events is None else self.kept_events

    @cached_property
    def _notes(self) -> list[str]:
        return [*self.report.notes, *filter(None, [strays(self.entries.times)])]

    @property
    def _negatives(self) -> int:
        return (
            int(np.count_nonzero(~self.negative_events.events.are_positive())) if self.negative_events else 0
        )

    def summary(self) -> dict[str, Any]:
        """What was read and how, as plain values."""
        report = self.report
        return {
            "source": self.source,
            "users": len(self.users),
            "items": len(self.items),
            "interactions": len(self),
            "first_time": report.first_time,
            "last_time": report.last_time,
            "synthetic": report.synthetic,
            "form": report.form,
            "columns": dict.fromkeys(("user", "item", "time", "value")) | report.columns,
            "rows": report.rows,
            "merged": report.merged,
            "left_out": dict(report.left_out),
            "negative_events": self._negatives,
            "parts": report.parts and dict(report.parts),
            "given_candidates": self.candidates is not None,
            "notes": list(self._notes),
        }

    def describe(self) -> str:
        """The summary in a few lines, for people."""
        report = self.report
        columns = [
            f"{role} = {f'column {name}' if isinstance(name, int) else repr(name)}"
            for role, name in report.columns.items()
        ]
        parts = [f"{size:,} {name}" for name, size in (report.parts or {}).items() if size]
        details = {
            "format": report.form,
            "columns": ", ".join(columns),
            "times": report.first_time and f"{report.first_time} to {report.last_time}",
            "event types": ", ".join(self.event_types),
            "ready split": ", ".join(parts + ["given candidates"] * (self.candidates is not None)),
            "merged": report.merged
            and f"{counted(report.merged, 'row')} repeating a pair"
            + ", and kept as events" * bool(self.kept_events),
            "left out": ", ".join(f"{counted(rows, 'row')} ({why})" for why, rows in report.left_out.items()),
            "negative events": self._negatives
            and f"{self._negatives:,} of those rows, kept to be left out of lists",
        }
        lines = [f"{label}: {text}" for label, text in details.items() if text]
        lines += [f"note: {note}" for note in self._notes]
        return "\n  ".join([f"{self.source}: {self._sizes()}", *lines])

    def fingerprint(self) -> str:
        """A hash of the ids and the pairs alone, whatever format, path or order of rows they came in."""
        return self._fingerprint(of_events=False)

    def events_fingerprint(self) -> str:
        """A hash of what the events say beyond the pairs."""
        return self._fingerprint(of_events=True)

    def _fingerprint(self, *, of_events: bool) -> str:
        def wanted(named: Mapping[str, Any]) -> dict[str, Any]:
            names = [name for name in named if not name.startswith(_OUTSIDE_FINGERPRINTS)]
            return {name: named[name] for name in names if name.startswith(EVENT_ARRAYS) == of_events}

        return arrays.fingerprint(
            wanted(self._stored.checksums) if self._stored else arrays.checksums(wanted(flat(self)))
        )

    def verify(self) -> None:
        """Checks a store's files against their checksums, which opening it does not do."""
        if self._stored:
            try:
                files.verify(self._stored.folder, self._stored.checksums)
            except files.DamagedError as error:
                raise files.DamagedError(f"{error}. {REMAKE}") from error

    def _sizes(self) -> str:
        sizes = {"user": len(self.users), "item": len(self.items), "interaction": len(self)}
        return ", ".join(counted(size, noun) for noun, size in sizes.items())


REMAKE = "Make the store again with `ncf prepare DATA --out STORE --overwrite`."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def iso_time(microseconds: int) -> str:
    return f"{np.datetime64(int(microseconds) // 1_000_000, 's')}Z"


def strays(times: NDArray[np.int64] | None) -> str | None:
    """A remark on the few rows that are dated far after all others."""
    if times is None or not are_dates(times) or (last := usual_range(times)[1]) == times.max():
        return None
    return (
        f"the log ends at {iso_time(last)}, apart from {counted(int((times > last).sum()), 'row')} far later, up "
        f"to {iso_time(times.max())}, which will move no cut and no clock"
    )


def flat(data: Interactions) -> arrays.Arrays:
    members = {name: getattr(data, name) for name in ("users", "items", "pairs", "parts", "candidates")}
    return arrays.flatten(
        **members, events=data.kept_events, types=data.event_types or None, negatives=data.negative_events
    )


def assemble(
    named: arrays.Arrays, source: str, config: ReadConfig, report: Report, stored: Stored | None = None
) -> Interactions:
    """The inverse of `flat`."""
    users, items, types = (arrays.vocabulary_in(named, name) for name in ("users", "items", "types"))
    pairs, ready = arrays.pairs_in(named, "pairs"), (named.get("parts"), arrays.candidates_in(named))
    return Interactions(
        users,
        items,
        pairs,
        source,
        config,
        report,
        *ready,
        stored,
        arrays.events_in(named),
        types,
        arrays.negatives_in(named),
    )
