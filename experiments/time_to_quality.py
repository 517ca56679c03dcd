"""Seconds of a whole process, from the files of ML-1M to a model, and the test HR@10 of that model.

    python experiments/time_to_quality.py ML-1M --out runs/benchmark [--recbole-seconds 600]

Nobody trains on the validation items. ncf_jax runs its default preset for several lengths of schedule, with no
compilation cache. RecBole runs its defaults with 4 negatives. It and ALS are handed arrays, and their validation
is not timed. Within any budget of time, a tool's result is its row with the best validation.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import baselines
import numpy as np
from common import Row, kept, make_parser, ncf_command, print_rows, run_measured, save_pairs
from peers import python_of, run_peer

import ncf_jax as ncf

ALS = """
import json, sys, numpy as np, scipy.sparse, baselines
data = np.load(sys.argv[1])
matrix = scipy.sparse.csr_matrix((np.ones(len(data["users"]), "f"), (data["users"], data["items"])), data["shape"])
baselines.als(matrix, **json.loads(sys.argv[2]))
"""


def row(tool: str, seconds: float, evaluate: Callable[..., ncf.Evaluation]) -> Row:
    validation = evaluate(on="validation")["ndcg@10"]
    return {
        "Tool": tool,
        "Seconds": round(seconds),
        "Validation NDCG@10": validation,
        "HR@10": evaluate()["hr@10"],
    }


def own_rows(data: str, out: Path) -> Iterator[Row]:
    for epochs in (2, 4, 8, 16, 32):
        command = ncf_command(
            "train", data, "--out", out / "timed", "--overwrite", "--epochs", epochs, "--quiet"
        )
        _, seconds, _ = run_measured(command, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"})
        yield row(f"ncf train --epochs {epochs}", seconds, ncf.load(out / "timed").evaluate)


def als_rows(split: ncf.Split, out: Path) -> Iterator[Row]:
    setting = kept(out / "ALS-setting.json", lambda: baselines.tune("ALS", split))
    command = [sys.executable, "-c", ALS, out / "train.npz", json.dumps(setting)]
    _, seconds, _ = run_measured(command, cwd=Path(__file__).parent)
    yield row(
        "implicit's ALS", seconds, partial(ncf.evaluate, baselines.als(split.matrix(), **setting), split)
    )


def recbole_rows(split: ncf.Split, out: Path, budget: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        request = {"pairs": str(out / "train.npz"), "settings": {}, "scores": folder, "seconds": budget}
        for epoch, seconds in enumerate(run_peer("recbole", python_of("recbole", out), **request)[0], 1):
            score = np.load(Path(folder, f"{epoch}.npy")).__getitem__
            yield row(f"RecBole, epoch {epoch}", seconds, partial(ncf.evaluate, score, split))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--recbole-seconds", type=float, default=600)
    arguments = parser.parse_args()
    split, out = ncf.split(arguments.ml_1m), arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    save_pairs(out / "train.npz", split)
    rows = [*own_rows(arguments.ml_1m, out), *als_rows(split, out)]
    print_rows([*rows, *recbole_rows(split, out, arguments.recbole_seconds)])


if __name__ == "__main__":
    main()
