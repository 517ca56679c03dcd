"""Fits and tunes the ALS of implicit and of irspack, and judges them as a run's own validation judges it."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ncf_jax as ncf
from ncf_jax.data.pairs import Pairs
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.scoring import FunctionScoring
from ncf_jax.runs.folder import Run
from support.common import Row, cached, save_pairs
from support.peers import run_peer

PEERS, METRIC = ("implicit", "irspack"), "ndcg@10"
LEAST_GAIN = 1.002  # for the search to move on
Place = tuple[int, int, int]  # the width, and the steps in alpha and in reg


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


@dataclass(frozen=True, kw_only=True)
class Product(FunctionScoring):
    """Scores by the factors of the users in `rows` and of all items. Sampled candidates cost only their own scores."""

    vectors_of: Callable[[np.ndarray], np.ndarray]
    items: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, users: np.ndarray, items: np.ndarray) -> "Product":
        def vectors_of(some: np.ndarray) -> np.ndarray:
            return users[rows.searchsorted(some)]

        return cls(lambda some: vectors_of(some) @ items.T, len(items), vectors_of=vectors_of, items=items)

    def pair_scores(self, users: np.ndarray, pairs: Pairs) -> np.ndarray:
        lists = zip(self.vectors_of(users), np.split(pairs.items, pairs.offsets[1:-1]), strict=True)
        return np.concatenate([self.items[items] @ vector for vector, items in lists])


@dataclass(frozen=True)
class Validation:
    """The users and the candidates that a run validates on. `pairs` is the file of its train pairs."""

    evaluator: Evaluator
    pairs: Path

    @classmethod
    def of(cls, run: Run, pairs: Path) -> "Validation":
        caps, split = run.plan.validation, run.split()
        assert caps
        save_pairs(pairs, split)
        config = replace(run.config.evaluation, candidates=caps.candidates)
        return cls(Evaluator.in_training(split, "validation", config).sample(caps.users), pairs)

    @property
    def split(self) -> ncf.Split:
        return self.evaluator.split

    @property
    def rows(self) -> np.ndarray:
        return self.evaluator.queries.rows

    @property
    def candidates(self) -> str | int:
        return self.evaluator.candidates

    @cached_property
    def cache(self) -> Path:
        """The folder for the peers' figures."""
        return self.pairs.with_name(
            f"peers-{self.split.fingerprint()[:8]}-{len(self.rows)}-{self.candidates}"
        )

    def figures(self, tool: str, setting: Row, iterations: Sequence[int]) -> list[float]:
        """Of one fit, after each of these iterations."""
        with fit(tool, self.pairs, setting | {"iterations": max(iterations)}, self.rows, iterations) as found:
            scorings = (Product.of(self.rows, *found.factors(iteration)) for iteration in iterations)
            return [self.evaluator.metrics(scoring)[METRIC] for scoring in scorings]


def setting_at(tool: str, split: ncf.Split, factors: int, alpha_steps: int, reg_steps: int) -> Row:
    """On a grid with steps of 2 in alpha and of its root in reg, whose origin suits the size of the data."""
    users, items, pairs = len(split.users), len(split.items), len(split.train)
    alpha = 0.5 * math.sqrt(users * items / pairs)
    reg = 0.6 * (math.sqrt(pairs / users) + math.sqrt(pairs / items))
    if tool == "implicit":
        reg *= alpha
    else:
        reg /= math.sqrt((items / alpha + pairs / users) * (users / alpha + pairs / items))
    # In both tools the best reg grows with alpha, so a step of alpha takes it along.
    alpha, reg = alpha * 2.0**alpha_steps, reg * 2.0 ** (alpha_steps + reg_steps / 2)
    return {"factors": factors, "alpha": float(f"{alpha:.3g}"), "reg": float(f"{reg:.3g}")}


def tune(tool: str, validation: Validation, widths: Sequence[int], iterations: int) -> Place:
    """Climbs the grid until no neighbour is better. Fits are cached."""

    def quality(place: Place) -> float:
        def measure() -> float:
            (figure,) = validation.figures(tool, setting, [iterations])
            print(f"{tool} {setting}: validation {METRIC} {figure:.4f}", file=sys.stderr)
            return figure

        setting = setting_at(tool, validation.split, *place)
        return float(cached(validation.cache / f"{name_of(tool, setting, iterations)}.json", measure))

    best = widths[0], 0, 0
    while True:
        factors, alpha, reg = best
        neighbours = [(width, alpha, reg) for width in widths]
        for step, is_alpha in product((-1, 1), (True, False)):
            neighbours.append((factors, alpha + step * is_alpha, reg + step * (not is_alpha)))
        if quality(better := max(neighbours, key=quality)) <= LEAST_GAIN * quality(best):
            return max(best, better, key=quality)
        best = better


def name_of(tool: str, setting: Row, iterations: int) -> str:
    return "-".join(map(str, [tool, *setting.values(), iterations]))
