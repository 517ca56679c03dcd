"""Quality against wall time for next-item prediction: history encoders, RecTools' SASRec and implicit's ALS.

    python experiments/next_item.py DATA --rectools PYTHON

Each user's last item is the test, and is ranked against all items that the user lacks. No tool trains on the
validation item, which chooses each tool's epoch or setting. PYTHON is that of an environment with
`rectools[torch]`, which needs an older NumPy. The same command again goes on where it was stopped.
"""

import os
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import baselines
import numpy as np
from support.common import Row, cached, make_parser, new_figure, print_rows, trained_and_tested

import ncf_jax as ncf

RUNS = [
    ("next", "--preset next --epochs 1"),
    ("next", "--preset next --epochs 2"),
    ("next", "--preset next --epochs 3"),
    ("next", "--preset next"),
    ("next with pool", "--preset next --user-encoder pool --epochs 3"),
    ("next with NeuMF", "--preset next --model neumf --layers 16 8 --epochs 3"),
    ("ids only", "--preset fast"),
]
METRICS = ("hr@10", "ndcg@10")


def own_rows(data: str, out: Path) -> Iterator[Row]:
    for tool, flags in RUNS:
        run = out / "-".join(flags.replace("--", "").split())
        result = cached(
            run.with_name(f"{run.name}.json"), partial(trained_and_tested, data, run, *flags.split())
        )
        yield {"tool": tool, "how": flags} | {name: result[name] for name in ("seconds", *METRICS)}


def als_rows(split: ncf.Split) -> list[Row]:
    setting, started = baselines.tune("ALS", split, factors=64), time.perf_counter()
    scorer = baselines.als(split.matrix(), **setting)  # type: ignore[arg-type]
    seconds, result = time.perf_counter() - started, ncf.evaluate(scorer, split)
    how = ", ".join(f"{name} {value}" for name, value in setting.items())
    return [{"tool": "ALS", "how": how, "seconds": seconds} | {name: result[name] for name in METRICS}]


def sasrec_rows(split: ncf.Split, python: str, seconds: int, out: Path) -> list[Row]:
    """One row each time that the peer has reported lists which validate better than all before."""
    folder = out / "sasrec"
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", split.train), ("validation", split.validation)):
        assert part.times is not None, "SASRec needs times"
        np.savez(folder / f"{name}.npz", users=part.users(), items=part.items, times=part.times)
    subprocess.run(
        [python, Path(__file__).parent / "support/rectools_peer.py", folder, str(seconds)], check=True
    )

    def evaluated(lists: np.ndarray, on: str) -> ncf.Evaluation:
        scores = np.zeros((len(split.users), len(split.items)), np.int8)
        scores[lists[:, 0], lists[:, 1]] = 100 - lists[:, 2]
        return ncf.evaluate(scores.__getitem__, split, on=on)  # type: ignore[arg-type]

    rows, best = [], 0.0
    for report in map(np.load, sorted(folder.glob("lists-*.npz"))):
        if (quality := evaluated(report["validation"], "validation")["ndcg@10"]) > best:
            best, result = quality, evaluated(report["test"], "test")
            facts = {
                "tool": "SASRec",
                "how": f"{report['epochs']} epochs",
                "seconds": float(report["seconds"]),
            }
            rows.append(facts | {name: result[name] for name in METRICS})
    return rows


def draw(rows: list[Row], path: Path) -> None:
    figure, axes = new_figure()
    for tool in dict.fromkeys(row["tool"] for row in rows):
        points = [(row["seconds"], row["hr@10"]) for row in rows if row["tool"] == tool]
        axes.plot(*zip(*points, strict=True), "o-", label=tool)
    axes.set(xscale="log", xlabel="wall seconds", ylabel="test HR@10, all items", ylim=(0, None))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--rectools", metavar="PYTHON")
    parser.add_argument("--sasrec-seconds", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs/next-item"))
    arguments = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    out, split = arguments.out, ncf.split(arguments.data, preset="fast")
    rows = [*own_rows(arguments.data, out), *cached(out / "als.json", partial(als_rows, split))]
    if arguments.rectools:
        peer = partial(sasrec_rows, split, arguments.rectools, arguments.sasrec_seconds, out)
        rows += cached(out / "sasrec.json", peer)
    draw(rows, out / "next-item.png")
    print_rows(rows)


if __name__ == "__main__":
    main()
