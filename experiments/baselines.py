"""EASE and implicit's ALS under ncf_jax's own evaluator, each tuned on validation.

    python experiments/baselines.py DATA

The chosen setting is fitted again on train and validation, and only then meets the test items. Runs
that are to stand beside them should be trained with --refit.
"""

import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from support.common import make_parser

import ncf_jax as ncf

Scorer = Callable[[np.ndarray], np.ndarray]
MOST_ITEMS_FOR_EASE = 10_000


def ease(matrix: Any, l2: float) -> Scorer:
    """Steck 2019: each item regressed on all the others, in closed form."""
    gram = (matrix.T @ matrix).toarray()
    gram[np.diag_indices_from(gram)] += l2
    inverse = np.linalg.inv(gram)
    weights = -inverse / np.diag(inverse)
    np.fill_diagonal(weights, 0)
    return lambda users: matrix[users] @ weights


def als(matrix: Any, factors: int, regularization: float, alpha: float, iterations: int = 15) -> Scorer:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):  # it has threads of its own
        model = AlternatingLeastSquares(factors, regularization, alpha, iterations=iterations, random_state=0)
        model.fit(matrix, show_progress=False)
    return lambda users: model.user_factors[users] @ model.item_factors.T


BASELINES: dict[str, tuple[Callable[..., Scorer], dict[str, Iterable[float]]]] = {
    "EASE": (ease, {"l2": (100, 300, 1000, 3000)}),
    "ALS": (als, {"factors": (64, 192), "regularization": (30, 60, 120), "alpha": (3, 6, 12)}),
}


def tune(name: str, split: ncf.Split, **fixed: float) -> dict[str, float]:
    fit, grid = BASELINES[name]
    grid = grid | {key: [value] for key, value in fixed.items()}

    def quality(setting: dict[str, float]) -> float:
        ndcg = ncf.evaluate(fit(split.matrix(), **setting), split, on="validation")["ndcg@10"]
        print(f"{name} {setting}: validation ndcg@10 {ndcg:.4f}", file=sys.stderr)
        return ndcg

    settings = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return max(settings, key=quality)


def refitted(name: str, split: ncf.Split, setting: dict[str, float]) -> Scorer:
    return BASELINES[name][0](split.matrix("train", "validation"), **setting)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--runs", nargs="+", default=[], metavar="RUN", help="put these in the table too")
    arguments = parser.parse_args()
    split = ncf.split(arguments.data)
    results: dict[str, Any] = {}
    for name in BASELINES:
        if name != "EASE" or len(split.items) <= MOST_ITEMS_FOR_EASE:
            setting = tune(name, split)
            results[f"{name} {setting}"] = ncf.evaluate(refitted(name, split, setting), split)
    print(ncf.compare(results | {run: run for run in arguments.runs}))


if __name__ == "__main__":
    main()
