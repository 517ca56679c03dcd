"""Times ncf_jax and a tuned PyTorch loop in turns, on the same model, data and batch size.

    python experiments/benchmark.py [--ml-1m DATA] [--rounds 5] [CASE ...]

Every turn is a fresh process. Sampling and shuffling count on both sides, and compiling on neither. A trial
turn of each PyTorch variant picks the fastest, which then takes the turns. Without --ml-1m (or NCF_SHARED),
a synthetic set of ML-1M's size stands in, and the table says so.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from common import make_parser, print_rows

import ncf_jax as ncf

SIZES = {"ml-1m": (6040, 3706, 1_000_209), "2M x 200k": (2_000_000, 200_000, 4_000_000)}
SECONDS_PER_TURN = 3.0


@dataclass(frozen=True)
class Case:
    data: str
    batch_size: int
    variants: tuple[str, ...] = ("fused Adam", "SparseAdam")
    ranking: bool = False


CASES = {
    "batch-256": Case("ml-1m", 256),
    "batch-4096": Case("ml-1m", 4096),
    "2m-users": Case("2M x 200k", 4096),
    "top-10": Case("ml-1m", 4096, ("4", "16", "64", "256"), ranking=True),
}
MODEL: dict[str, Any] = {"factors": 8, "layers": (64, 32, 16, 8)}


class EpochDone(Exception):
    """Ends a run whose one epoch has been timed."""


def fastest_of_three(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def ncf_turn(case: Case, store: str, tables: str) -> dict[str, Any]:
    settings = dict[str, Any](MODEL, preset="paper", split="none", epochs=1, tables=tables, quiet=True)
    if case.ranking:
        model = ncf.train(store, f"{store}-run", batch_size=case.batch_size, **settings)
        return {"rate": len(model.users) / fastest_of_three(model.recommend), "how": "lists with ids"}

    def stop(epoch: dict[str, Any]) -> None:
        raise EpochDone({"rate": epoch["samples"] / epoch["train_seconds"], "how": f"{epoch['tables']} Adam"})

    try:
        ncf.train(store, batch_size=case.batch_size, on_epoch=stop, **settings)
    except EpochDone as done:
        return dict(done.args[0])
    raise AssertionError


def torch_turn(case: Case, store: str, variant: str) -> dict[str, Any]:
    from torch_peer import NEGATIVES, Peer

    data = ncf.read(store)
    arrays = data.pairs.users(), np.array(data.pairs.items), (len(data.users), len(data.items))
    if case.ranking:
        peer = Peer(*arrays, **MODEL)
        return {
            "rate": len(data.users) / fastest_of_three(lambda: peer.top(10, int(variant))),
            "how": f"blocks of {variant}",
        }

    peer, positives = Peer(*arrays, **MODEL, variant=variant), case.batch_size // (1 + NEGATIVES)
    steps = int(SECONDS_PER_TURN * 3 / fastest_of_three(lambda: peer.train(case.batch_size, 3)))
    steps = min(max(steps, 3), len(data) // positives)
    started = time.perf_counter()
    peer.train(case.batch_size, steps)
    return {"rate": steps * positives * (1 + NEGATIVES) / (time.perf_counter() - started), "how": variant}


def turn(side: str, name: str, store: Path, variant: str) -> dict[str, Any]:
    command = [sys.executable, __file__, "--turn", side, name, str(store), variant]
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(store.with_name("compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    return dict(json.loads(subprocess.check_output(command, env=os.environ | cache)))


def compare(name: str, store: Path, rounds: int) -> dict[str, Any]:
    case = CASES[name]
    trials = {variant: turn("torch", name, store, variant)["rate"] for variant in case.variants}
    print(
        f"{name}: PyTorch's trials",
        {variant: round(rate) for variant, rate in trials.items()},
        file=sys.stderr,
    )
    best = max(trials, key=trials.__getitem__)
    turns = [(turn("ncf", name, store, "auto"), turn("torch", name, store, best)) for _ in range(rounds)]
    row: dict[str, Any] = {"case": name, "unit": "users/s" if case.ranking else "samples/s"}
    medians = []
    for side, results in zip(("ncf_jax", "PyTorch"), zip(*turns, strict=True), strict=True):
        rates = [result["rate"] for result in results]
        medians.append(statistics.median(rates))
        row[side] = f"{medians[-1]:,.0f} ({min(rates):,.0f} to {max(rates):,.0f}), {results[0]['how']}"
    return row | {"ratio": f"{medians[0] / medians[1]:.1f}x"}


def main() -> None:
    parser = make_parser(__doc__, needs_ml_1m=False)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.turn:
        side, name, store, variant = arguments.turn
        print(json.dumps((ncf_turn if side == "ncf" else torch_turn)(CASES[name], store, variant)))
        return
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.cases or CASES:
            label = CASES[name].data
            real, store = label == "ml-1m" and arguments.ml_1m, Path(scratch, label)
            if not store.exists():
                ncf.prepare(real or ncf.demo(*SIZES[label]), store)
            rows.append(
                {"data": label if real else f"synthetic, {label}"} | compare(name, store, arguments.rounds)
            )
    print_rows(rows)


if __name__ == "__main__":
    main()
