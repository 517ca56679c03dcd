"""What a run that `ncf update` made knows of its chain. It holds no id of a user or an item."""

import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ncf_jax import files
from ncf_jax.frame import Frame
from ncf_jax.runs.folder import RECORD

FORMAT = 1
LATEST_THAT_ARE_USUAL = 7


@dataclass(frozen=True)
class Day:
    """The new rows of one date or, in a log without dates, of one update. What could not be measured is None.

    Attributes:
        known_users: The share of its users who were there on an earlier day.
        known_items: The share of its rows whose item was.
        foresight: How often the model of the night before scored a user's item above that of another user's row.
        ndcg: Of the run that took it in, on the held-out part that `protocol` names, beside the best `baseline`.
        remarks: A gap before it, and what the gate objected to if it was overruled.
    """

    date: str | None = None
    rows: int | None = None
    users: int | None = None
    known_users: float | None = None
    known_items: float | None = None
    foresight: float | None = None
    ndcg: float | None = None
    baseline: float | None = None
    protocol: str | None = None
    run: str | None = None
    remarks: str = ""


@dataclass(frozen=True)
class Record:
    """A run's `update.json`.

    Attributes:
        chain: The path of the link from the runs' folder, and the name and the id of the first run.
        name: Of the run's own folder, which tells it from a copy.
        number: Its place in the chain. The first run has 0.
        inputs: A hash of all that it was made from.
        exports: The hash of each source that has been taken in, with the stamp that its file last had.
        erased: By side, the hashes of the erased ids.
    """

    chain: list[str]
    name: str
    number: int = 0
    inputs: str = ""
    days: list[Day] = field(default_factory=list)
    exports: dict[str, Any] = field(default_factory=dict)
    erased: dict[str, list[int]] = field(default_factory=dict)

    @classmethod
    def open(cls, run: Path) -> "Record | None":
        if not (run / RECORD).exists():
            return None
        stored = files.read_sealed(run / RECORD, newest_format=FORMAT)
        del stored["format"]
        stored["days"] = [Day(**day) for day in stored["days"]]
        return cls(**stored)

    def save(self, run: Path) -> None:
        files.write_sealed(run / RECORD, {"format": FORMAT} | asdict(self))


def usual(values: Iterable[float | None]) -> float | None:
    """The median of the latest that were measured."""
    latest = [value for value in values if value is not None][-LATEST_THAT_ARE_USUAL:]
    return statistics.median(latest) if latest else None


def table(days: list[Day], *names: str) -> Frame:
    return Frame({name: [getattr(day, name) for day in days] for name in names or vars(Day())})


def describe(days: Frame) -> str:
    """The whole `table` for people, with the remarks below it."""
    if not len(days):
        return "No update has made this run, so it has no record."
    figures = Frame({name: days[name] for name in days.columns if name not in ("protocol", "remarks")})
    remarks = [f"{day['run']}: {day['remarks']}" for day in days if day["remarks"]]
    return "\n".join([figures.to_text(), *remarks])
