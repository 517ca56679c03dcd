"""The ALS of implicit or of irspack: the peers of `least_squares.py`.

As a program it makes the fit that its JSON argument describes, on all the cores that it may use, and prints the
seconds of each iteration and then of the whole fit. It needs no ncf_jax.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Both have threads of their own, and implicit's manual asks for this. BLAS reads it as it is loaded.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np
from scipy.sparse import csr_matrix

# Takes an iteration's seconds, and the factors of the users and of the items after it.
Report = Callable[[float, Any, Any], None]


def fit_implicit(
    matrix: Any, report: Report, factors: int, alpha: float, reg: float, iterations: int
) -> None:
    from implicit.cpu.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(factors, reg, alpha, iterations=iterations, random_state=0)
    model.fit(matrix, False, lambda _, seconds, loss: report(seconds, model.user_factors, model.item_factors))


def fit_irspack(matrix: Any, report: Report, factors: int, alpha: float, reg: float, iterations: int) -> None:
    """Its `alpha0` weighs the unseen pairs, and its `reg` is multiplied by each row's weight."""
    from irspack import IALSRecommender

    model = IALSRecommender(matrix, factors, alpha0=1 / alpha, reg=reg, random_seed=0)
    model.start_learning()
    for _ in range(iterations):
        started = time.perf_counter()
        model.run_epoch()
        report(time.perf_counter() - started, model.get_user_embedding(), model.get_item_embedding())


def main(tool: str, pairs: str, setting: dict[str, Any], out: str, kept: list[int]) -> None:
    """After the `kept` iterations it saves, in `out`, the factors of all items and of the users in `rows.npy`."""
    with np.load(pairs) as data:
        entries = np.ones(len(data["users"]), np.float32), (data["users"], data["items"])
        matrix = csr_matrix(entries, tuple(data["shape"]))
    rows, times = np.load(Path(out, "rows.npy")), list[float]()

    def report(seconds: float, users: Any, items: Any) -> None:
        times.append(seconds)
        if len(times) in kept:
            np.savez(Path(out, f"{len(times)}.npz"), users=users[rows], items=items)

    __import__(tool)  # before the clock starts
    started = time.perf_counter()
    {"implicit": fit_implicit, "irspack": fit_irspack}[tool](matrix, report, **setting)
    print(*times, time.perf_counter() - started, sep="\n")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
