"""Several evaluations in one table, with the seeds of one configuration in one row."""

import html
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ncf_jax import files
from ncf_jax.config.serving import GateConfig
from ncf_jax.config.settings import as_typed, flag
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.evaluation import statistics
from ncf_jax.evaluation.curves import Curve
from ncf_jax.evaluation.gate import judge
from ncf_jax.evaluation.result import Evaluation, describe
from ncf_jax.frame import Frame, shown, terminal_width
from ncf_jax.ranking.lists import NO_ITEM
from ncf_jax.serving import formats

TABLES = (".md", ".csv", ".tex")

_LATEX = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Entry:
    """One evaluated run. `recipe` is all that defines it but for the `seed`, if it may be grouped."""

    row: str
    name: str
    evaluation: Evaluation
    history: Curve = ()
    settings: Mapping[str, Any] | None = None
    recipe: Mapping[str, Any] | None = None
    seed: int | None = None


class Comparison(Frame):
    """What `ncf.compare` gives: a `Frame` with a row for each run or group of seeds, and one for popularity.

    The columns are `run`, the metrics and a test against the first row: `ndcg_difference` is the row's NDCG
    less the first's, `low` and `high` are its 95% bootstrap interval over users, and `p` is that of a paired
    randomisation test, not corrected for the number of rows.

    Where a row has several seeds, its metrics are their means, and the test uses each user's mean over them.
    There are then also the columns `seeds` and, for the sample standard deviations, `hr@10_std` and so on.

    Attributes:
        protocol: What all rows were evaluated under.
        groups: The names of the runs in each row.
        checkpoints: For each run, which checkpoint was evaluated.
        differences: For each setting in which the rows differ, its value in each row that has settings.
        failed: The rows whose NDCG is more than `max_drop` below the first row's, if that was given, and
            under `beat_baselines` the last row if it is clearly below the best baseline.
        baselines: As for the last run's `Evaluation`, which the gate uses. Tables for people show them as further rows.
        list_changes: For each row but the first, the share of its listed items that the row before did not list.
    """

    def __init__(self, groups: Mapping[str, Sequence[Entry]], gate: GateConfig) -> None:
        entries = [entry for group in groups.values() for entry in group]
        first = entries[0].evaluation
        self.protocol = {name: fact for name, fact in first.protocol.items() if name != "checkpoint"}
        self.groups = {row: [entry.name for entry in group] for row, group in groups.items()}
        self.checkpoints = {entry.name: entry.evaluation.protocol["checkpoint"] for entry in entries}
        self.differences = _differences(groups)
        self._tested = next(name for name in first if name.startswith("ndcg@"))

        rows = [[entry.evaluation for entry in group] for group in groups.values()]
        columns: dict[str, list[Any]] = {"run": [*groups, "popularity"]}
        if has_seeds := len(entries) > len(groups):
            columns["seeds"] = [*map(len, rows), None]
        for metric in first:
            values = [[each[metric] for each in row] for row in rows]
            columns[metric] = [*(float(np.mean(each)) for each in values), first.popularity[metric]]
            if has_seeds:
                deviations = (float(np.std(each, ddof=1)) if len(each) > 1 else None for each in values)
                columns[f"{metric}_std"] = [*deviations, None]

        baseline, *others = (np.mean([each._values[self._tested] for each in row], 0) for row in rows)
        differences = [
            values - baseline for values in (*others, first._baseline_values["popularity"][self._tested])
        ]
        self.baselines, names = rows[-1][0].baselines, list(groups)
        self.list_changes = {
            name: _change(old[0], new[0]) for name, old, new in zip(names[1:], rows, rows[1:], strict=False)
        }
        self.failed, self._verdict = judge(gate, dict(zip(names, rows, strict=True)), self._tested)
        lows, highs = zip(*map(statistics.interval, differences), strict=True)
        columns["ndcg_difference"] = [None, *(float(each.mean()) for each in differences)]
        columns |= {"low": [None, *lows], "high": [None, *highs]}
        super().__init__(columns | {"p": [None, *map(statistics.p_value, differences)]})

    def to_markdown(self) -> str:
        """The table in Markdown, with the protocol as a list below it."""

        def text(cell: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", cell)

        header, *rows = ([text(cell) for cell in row] for row in self._cells())
        rule = [":--"] + ["--:"] * (len(header) - 1)
        table = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return "\n".join([*table, "", *(f"- {text(note)}" for note in self._notes()), ""])

    def to_latex(self) -> str:
        """The table as a `tabular` that needs no package, with the protocol as comments above it."""

        def line(row: list[str]) -> str:
            name, *figures = (cell.translate(str.maketrans(_LATEX)) for cell in row)
            # Without braces, a name that starts with [ or * would continue the line break before it.
            return " & ".join([f"{{{name}}}", *(re.sub("^-", "$-$", each) for each in figures)]) + r" \\"

        header, *rows = self._cells()
        begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
        table = [begin, r"\hline", line(header), r"\hline", *map(line, rows), r"\hline", r"\end{tabular}"]
        return "\n".join([*(f"% {note}" for note in self._notes()), *table, ""])

    def save(
        self, path: str | PathLike[str], *, overwrite: bool = False, escape_formulas: bool = True
    ) -> None:
        """Writes a .md, .csv or .tex file. The CSV has full precision, and the protocol in its last column.

        `escape_formulas` is as for `Recommender.recommend_to`.
        """
        path = destination(path, TABLES, overwrite)
        with (
            files.atomic(path) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            if path.suffix.lower() == ".csv":
                columns = self.to_dict() | {"run": list(map(formats.encoded, self["run"]))}
                columns["protocol"] = [". ".join(describe(self.protocol).splitlines())] * len(self)
                formats.write_csv([pa.table(columns)], file, formats.FORMULA if escape_formulas else None)
            else:
                file.write(self.to_markdown() if path.suffix.lower() == ".md" else self.to_latex())

    def __repr__(self) -> str:
        width, columns = terminal_width(), self._compact().to_dict()
        # Beside a longer name, even a single column of figures would be cut by the end of the line.
        room = max(width - len("  0.0000 ± 0.0000"), 20)
        columns["run"] = [name if len(name) <= room else f"...{name[3 - room :]}" for name in columns["run"]]
        return "\n".join([Frame(columns).to_text(width=width), "", *self._notes()])

    def _repr_html_(self) -> str:
        notes = html.escape("\n".join(self._notes()))
        return f"{self._compact()._repr_html_()}<pre>{notes}</pre>"

    def _compact(self) -> Frame:
        """For people: each deviation stands beside its mean, and the other baselines follow popularity."""
        rows = [{"run": name.replace("_", " "), **means} for name, means in self.baselines.items()]
        columns = {
            name: [*values, *(row.get(name) for row in rows)] for name, values in self.to_dict().items()
        }
        for name in [name for name in columns if f"{name}_std" in columns]:
            pairs = zip(columns[name], columns.pop(f"{name}_std"), strict=True)
            columns[name] = [" ± ".join(shown(each) for each in pair if each is not None) for pair in pairs]
        return Frame(columns)

    def _cells(self) -> list[list[str]]:
        table = self._compact()
        return [table.columns, *([shown(value) for value in row.values()] for row in table)]

    def _notes(self) -> list[str]:
        notes = describe(self.protocol).splitlines()
        notes.append(
            f"Differences: in {self._tested} from the first row, user by user, with a 95% interval and a "
            "randomisation test"
        )
        if "seeds" in self.columns:
            notes.append("Seeds: mean ± standard deviation; the test uses each user's mean over the seeds")
        notes += [f"Row {row}: {', '.join(names)}" for row, names in self.groups.items() if len(names) > 1]
        for name, values in self.differences.items():
            notes.append(
                f"{flag(name)}: {'; '.join(f'{as_typed(value)} in {row}' for row, value in values.items())}"
            )
        notes += [f"{name}: {reason}" for name, reason in self.checkpoints.items() if reason]
        notes += [
            f"Lists: {share:.0%} of the items in {row} are not in the row before"
            for row, share in self.list_changes.items()
        ]
        notes += [self._verdict] * bool(self._verdict)
        return [shown(note) for note in notes]


def _change(old: Evaluation, new: Evaluation) -> float:
    is_listed, was_listed = new._lists != NO_ITEM, (new._lists[:, :, None] == old._lists[:, None]).any(2)
    return float((is_listed & ~was_listed).sum() / max(is_listed.sum(), 1))


def _differences(groups: Mapping[str, Sequence[Entry]]) -> dict[str, dict[str, Any]]:
    """A row's settings are those of its first run."""
    rows = {row: group[0].settings for row, group in groups.items() if group[0].settings}
    names = dict.fromkeys(name for settings in rows.values() for name in settings)
    if any(len(group) > 1 for group in groups.values()):
        names.pop("seed", None)
    values = {name: {row: settings[name] for row, settings in rows.items()} for name in names}
    return {name: by_row for name, by_row in values.items() if len(set(by_row.values())) > 1}


def named(runs: Any, kinds: tuple[type, ...]) -> list[tuple[str, str, Any]]:
    """The row, the name and the run itself, for each run in an argument of `ncf.compare`."""

    def members(value: Any) -> list[Any]:
        is_single = isinstance(value, (*kinds, Mapping)) or not isinstance(value, Iterable)
        return [value] if is_single else list(value)

    def name(run: Any, otherwise: str) -> str:
        return os.fspath(run) if isinstance(run, str | PathLike) else otherwise

    found = []
    if isinstance(runs, Mapping) and not isinstance(runs, kinds):
        for key, value in runs.items():
            row, group = str(key), members(value)
            if not group:
                raise ConfigError(f"{row!r} names an empty list. Give it one run or more.")
            for number, run in enumerate(group, 1):
                found.append((row, name(run, f"{row} {number}") if len(group) > 1 else row, run))
    else:
        by_name = {name(run, f"model {number}"): run for number, run in enumerate(members(runs), 1)}
        found = [(each, each, run) for each, run in by_name.items()]
    if not found:
        raise ConfigError("There is nothing to compare. Name one run or more.")
    for _, _, run in found:
        if not isinstance(run, kinds):
            raise ConfigError(
                f"compare takes run folders, models and evaluations, not a {type(run).__name__} here. To put "
                "several seeds in one row, name them: compare({'mf': [first, second], 'other': third}). A scoring "
                "function goes through ncf.evaluate first."
            )
    return found


def grouped(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """The entries of each row. One with a recipe joins the first row that has the same and lacks its seed."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        alike = (
            row
            for row, group in groups.items()
            if all(each.recipe == entry.recipe and each.seed != entry.seed for each in group)
        )
        row = next(alike, entry.row) if entry.recipe is not None else entry.row
        groups.setdefault(row, []).append(entry)
    return groups


def require_alike(first: Entry, other: Entry) -> None:
    ours, theirs = first.evaluation.protocol, other.evaluation.protocol
    if ours["split_fingerprint"] != theirs["split_fingerprint"]:
        raise DataError(
            f"{first.name} and {other.name} have different data or splits, so their figures cannot be "
            "compared. Train both on the same data, with the same splitting flags, or compare them on a later "
            "log with --data."
        )
    for fact in ("on", "k", "items", "candidates", "keep_seen", "successive", "users"):
        if ours[fact] != theirs[fact]:
            raise ConfigError(
                f"The protocols differ in {fact}: {ours[fact]} for {first.name}, {theirs[fact]} for "
                f"{other.name}. Give the same -k, --candidates and --items for all."
            )


def destination(name: str | PathLike[str], suffixes: Sequence[str], overwrite: bool) -> Path:
    """The path of a table or a picture, checked before any work is done."""
    path = files.local_path(name)
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"The name {path} does not say the format. End it in {', '.join(suffixes)}.")
    with files.writing(path):
        if path.exists() and not overwrite:
            raise ConfigError(f"{path} exists. Choose another name, or add --overwrite.")
    return path
