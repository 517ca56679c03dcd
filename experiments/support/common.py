"""What the experiments share: where ML-1M is, and how things are timed, cached, printed and drawn."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ncf_jax as ncf

Row = dict[str, Any]
# NVIDIA's NCF: the users and items of MovieLens-20M, and its model.
NVIDIA_ROWS, NVIDIA_FACTORS, NVIDIA_LAYERS = (138_493, 26_744), 64, (256, 256, 128, 64)

# A child inherits its parent's peak memory, so what is measured is started by a small process.
_WRAPPER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def make_parser(description: str | None, *, ml_1m: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if ml_1m:
        parser.add_argument("ml_1m", metavar="ML-1M", help="the folder of He et al.'s split of MovieLens-1M")
    return parser


def print_rows(rows: Sequence[Row]) -> None:
    print(markdown(rows), flush=True)


def markdown(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[_cell(row.get(name, "")) for name in names] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in [names, ["---"] * len(names), *cells])


def _cell(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """Computes a JSON result only once, so that a study goes on where it was stopped."""
    if not path.exists():
        result, unfinished = compute(), path.with_name(f"{path.name}.unfinished")
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_text(json.dumps(result))
        unfinished.rename(path)
    return json.loads(path.read_text())


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def rate_of(epochs: Sequence[Row]) -> float:
    """Samples a second, from lines of `metrics.jsonl`."""
    return float(statistics.median(epoch["samples"] / epoch["train_seconds"] for epoch in epochs))


def history_of(run: str | Path) -> list[Row]:
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def ncf_command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "ncf_jax", *map(str, arguments)]


def run_measured(
    command: Sequence[object], env: Mapping[str, str] = os.environ, **options: Any
) -> tuple[str, float, float]:
    """A command's output, its wall seconds and its peak resident gigabytes."""
    slowing = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # where these are set, they slow NumPy and Faiss
    started = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", _WRAPPER, *map(str, command)],
        stdout=subprocess.PIPE,
        text=True,
        check=False,
        env={name: value for name, value in env.items() if name not in slowing},
        **options,
    )
    if result.returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    output, _, peak = result.stdout.rstrip().rpartition("\n")
    return output, time.perf_counter() - started, gigabytes(int(peak))


def trained_and_tested(data: str, run: Path, *flags: object) -> Row:
    """The wall seconds of `ncf train` as a whole process, and the test metrics over all users."""
    output, seconds, _ = run_measured(
        ncf_command("train", data, "--out", run, "--overwrite", "--json", *flags)
    )
    result = json.loads(output)
    if result["protocol"]["users"] < result["protocol"]["users_with_held_out_items"]:
        result = json.loads(run_measured(ncf_command("evaluate", run, "--json"))[0])
    return {"seconds": seconds} | result["metrics"]


def gigabytes(max_rss: int) -> float:
    return max_rss * (1 if sys.platform == "darwin" else 1024) / 1e9


def save_pairs(path: Path, data: "ncf.Interactions | ncf.Split") -> None:
    """The pairs to train on, in a form that a peer reads without ncf_jax."""
    pairs = data.train if isinstance(data, ncf.Split) else data.pairs
    np.savez(path, users=pairs.users(), items=pairs.items, shape=[len(data.users), len(data.items)])


def new_figure(columns: int = 1, height: float = 3.8) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 3.5 * columns, height), dpi=100, layout="constrained")
    axes = figure.subplots(1, columns)
    for each in np.atleast_1d(axes):
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes
