"""Fits and tunes the ALS of implicit and of irspack, and judges them as a run's own validation judges it."""

import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ncf_jax as ncf
from support.common import Row, cached
from support.peers import run_peer

PEERS, METRIC = ("implicit", "irspack"), "ndcg@10"
LEAST_GAIN = 1.002  # for the search to move on


class Fit(NamedTuple):
    """The factors of the users in `rows`, and of all items, lie in `folder` for the kept iterations."""

    seconds: list[float]  # of each iteration
    whole_seconds: float
    peak: float
    rows: np.ndarray
    folder: Path

    def factors(self, iteration: int) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self.folder / f"{iteration}.npz") as saved:
            return saved["users"], saved["items"]


@contextmanager
def fit(tool: str, pairs: Path, setting: Row, rows: np.ndarray, kept: Sequence[int] = ()) -> Iterator[Fit]:
    with tempfile.TemporaryDirectory() as out:
        np.save(Path(out, "rows.npy"), rows)
        request = {"tool": tool, "pairs": str(pairs), "setting": setting, "out": out, "kept": list(kept)}
        (*seconds, whole), peak = run_peer("als", sys.executable, **request)
        yield Fit(seconds, whole, peak, rows, Path(out))


@dataclass(frozen=True)
class Validation:
    """The users and the candidates that a run validates on. `pairs` is the file of its train pairs."""

    split: ncf.Split
    rows: np.ndarray
    candidates: str | int
    pairs: Path

    @classmethod
    def of(cls, model: ncf.Recommender, pairs: Path) -> "Validation":
        """Checks that the run's own log and a peer's figures will be of the same protocol."""
        own, split = model.evaluate(on="validation", quick=True), model.split
        rows = np.sort(split.users.rows(own.per_user()["user"]))
        # The interface has no way to evaluate a function on some users only.
        fewer = split.validation.where(np.isin(split.validation.users(), rows))
        validation = cls(replace(split, validation=fewer), rows, own.protocol["candidates"], pairs)
        logged = [line["validation"][METRIC] for line in model.history if "validation" in line]
        other = validation.evaluate(np.zeros((len(rows), 1)), np.zeros((len(split.items), 1)))
        if other.popularity != own.popularity or not np.isclose(logged, own[METRIC], rtol=1e-3).any():
            sys.exit("The peers would be judged on other users or candidates than the run's validation.")
        return validation

    def evaluate(self, users: np.ndarray, items: np.ndarray) -> ncf.Evaluation:
        def score(rows: np.ndarray) -> np.ndarray:
            return users[self.rows.searchsorted(rows)] @ items.T

        return ncf.evaluate(score, self.split, candidates=self.candidates, on="validation")

    def figures(self, tool: str, setting: Row, iterations: Sequence[int]) -> list[float]:
        """Of one fit, after each of these iterations."""
        with fit(tool, self.pairs, setting | {"iterations": max(iterations)}, self.rows, iterations) as found:
            return [self.evaluate(*found.factors(iteration))[METRIC] for iteration in iterations]


def first_setting(tool: str, split: ncf.Split) -> tuple[float, float]:
    """An alpha and a reg that suit the size of the data, from which the search starts."""
    users, items, pairs = len(split.users), len(split.items), len(split.train)
    alpha, reg = (
        0.5 * math.sqrt(users * items / pairs),
        0.6 * (math.sqrt(pairs / users) + math.sqrt(pairs / items)),
    )
    if tool == "implicit":
        return alpha, reg * alpha
    return alpha, reg / math.sqrt((items / alpha + pairs / users) * (users / alpha + pairs / items))


def tune(tool: str, validation: Validation, widths: Sequence[int], iterations: int, folder: Path) -> Row:
    """Climbs a grid with steps of 2 in alpha and of its root in reg, until no neighbour is better. Fits are cached."""
    first_alpha, first_reg = first_setting(tool, validation.split)

    def setting_at(factors: int, alpha_steps: int, reg_steps: int) -> Row:
        # In both tools the best reg grows with alpha, so a step of alpha takes it along.
        alpha, reg = first_alpha * 2.0**alpha_steps, first_reg * 2.0 ** (alpha_steps + reg_steps / 2)
        return {"factors": factors, "alpha": float(f"{alpha:.3g}"), "reg": float(f"{reg:.3g}")}

    def quality(place: tuple[int, int, int]) -> float:
        def measure() -> float:
            (figure,) = validation.figures(tool, setting, [iterations])
            print(f"{tool} {setting}: validation {METRIC} {figure:.4f}", file=sys.stderr)
            return figure

        setting = setting_at(*place)
        return float(cached(folder / f"{name_of(tool, setting, iterations)}.json", measure))

    best = widths[0], 0, 0
    while True:
        factors, alpha, reg = best
        neighbours = [(width, alpha, reg) for width in widths]
        for step, is_alpha in product((-1, 1), (True, False)):
            neighbours.append((factors, alpha + step * is_alpha, reg + step * (not is_alpha)))
        if quality(better := max(neighbours, key=quality)) <= LEAST_GAIN * quality(best):
            return setting_at(*max(best, better, key=quality))
        best = better


def name_of(tool: str, setting: Row, iterations: int) -> str:
    return "-".join(map(str, [tool, *setting.values(), iterations]))
