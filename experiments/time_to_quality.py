"""Seconds of a whole process, from the files of ML-1M to a model, and the test HR@10 of that model.

    python experiments/time_to_quality.py ML-1M --out runs/benchmark [--recbole-seconds 600]

Nobody trains on the validation items. ncf_jax runs `--preset fast` for several numbers of epochs, with no
compilation cache, and ALS in several sizes, each tuned beforehand. RecBole runs its defaults with 4 negatives.
It and ALS are handed arrays, and their validation is not timed. Within any budget of time, a tool's result is its
row with the best validation.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

import baselines
import numpy as np
from support.common import Row, cached, make_parser, ncf_command, print_rows, run_measured, save_pairs
from support.peers import python_of, run_peer

import ncf_jax as ncf

TARGETS = (0.68, 0.71)
ALS_SIZES = ((32, 3), (64, 3), (64, 8), (192, 15))  # factors and iterations
ALS = """
import json, sys, numpy as np, scipy.sparse, baselines
data = np.load(sys.argv[1])
matrix = scipy.sparse.csr_matrix((np.ones(len(data["users"]), "f"), (data["users"], data["items"])), data["shape"])
baselines.als(matrix, **json.loads(sys.argv[2]))
"""


def row(tool: str, how: str, seconds: float, evaluate: Callable[..., ncf.Evaluation]) -> Row:
    validation = evaluate(on="validation")["ndcg@10"]
    return {
        "Tool": tool,
        "How": how,
        "Seconds": seconds,
        "Validation NDCG@10": validation,
        "HR@10": evaluate()["hr@10"],
    }


def own_rows(data: str, out: Path) -> Iterator[Row]:
    for epochs in (0, 1, 2):
        command = ncf_command(
            "train",
            data,
            "--out",
            out / "timed",
            "--overwrite",
            "--epochs",
            epochs,
            "--preset",
            "fast",
            "--quiet",
        )
        _, seconds, _ = run_measured(command, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"})
        yield row("ncf_jax", f"--epochs {epochs}", seconds, ncf.load(out / "timed").evaluate)


def als_rows(split: ncf.Split, out: Path) -> Iterator[Row]:
    for factors, iterations in ALS_SIZES:
        tune = partial(baselines.tune, "ALS", split, factors=factors, iterations=iterations)
        setting = cached(out / f"ALS-{factors}-{iterations}.json", tune)
        command = [sys.executable, "-c", ALS, out / "train.npz", json.dumps(setting)]
        _, seconds, _ = run_measured(command, cwd=Path(__file__).parent)
        evaluate = partial(ncf.evaluate, baselines.als(split.matrix(), **setting), split)
        yield row("implicit's ALS", f"{factors} factors, {iterations} iterations", seconds, evaluate)


def recbole_rows(split: ncf.Split, out: Path, budget: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        request = {"pairs": str(out / "train.npz"), "settings": {}, "scores": folder, "seconds": budget}
        for epoch, seconds in enumerate(run_peer("recbole", python_of("recbole", out), **request)[0], 1):
            score = np.load(Path(folder, f"{epoch}.npy")).__getitem__
            yield row("RecBole", f"epoch {epoch}", seconds, partial(ncf.evaluate, score, split))


def seconds_to(target: float, rows: list[Row]) -> str:
    """The least time within which the row with the best validation has this HR@10."""
    for budget in sorted(each["Seconds"] for each in rows):
        within = [each for each in rows if each["Seconds"] <= budget]
        if max(within, key=itemgetter("Validation NDCG@10"))["HR@10"] >= target:
            return f"{budget:.1f}"
    return f"not within {budget:.0f}"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--recbole-seconds", type=float, default=600)
    arguments = parser.parse_args()
    split, out = ncf.split(arguments.ml_1m), arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    save_pairs(out / "train.npz", split)
    summary = []
    for tool in (
        own_rows(arguments.ml_1m, out),
        als_rows(split, out),
        recbole_rows(split, out, arguments.recbole_seconds),
    ):
        print_rows(rows := list(tool))
        summary.append(
            {"Tool": rows[0]["Tool"]} | {f"Seconds to {each}": seconds_to(each, rows) for each in TARGETS}
        )
    print_rows(summary)


if __name__ == "__main__":
    main()
