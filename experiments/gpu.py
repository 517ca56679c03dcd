"""On a GPU machine: checks ncf_jax against the CPU, then times NVIDIA's shape beside PyTorch on that card.

    python experiments/gpu.py [--small]

The check covers training, validation, top-K and a resume. The data is generated, so a clone needs no DuckDB or
other reader. Each part is a process of its own, since JAX keeps a card's memory. Parts that would end too late
are left out, and named.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from support.common import (  # noqa: E402
    NVIDIA_FACTORS,
    NVIDIA_LAYERS,
    NVIDIA_ROWS,
    Row,
    make_parser,
    print_rows,
    rate_of,
    save_pairs,
    seconds_of,
)

import ncf_jax as ncf  # noqa: E402

SECONDS = 460
USERS_TO_RANK = 16_384
# Rounding can swap two near-equal items, which moves a metric over 200 users by 0.005.
SCORE_TOLERANCE, METRIC_TOLERANCE = 2e-3, 0.015
PEERS = (
    "bfloat16, fused Adam",
    "float32, fused Adam",
    "bfloat16, compiled, fused Adam",
    "float32, compiled, fused Adam",
    "float32, SparseAdam",
)
SHAPES: dict[bool, tuple[tuple[int, int, int], dict[str, Any]]] = {
    False: (
        (*NVIDIA_ROWS, 20_000_000),
        {"factors": NVIDIA_FACTORS, "layers": NVIDIA_LAYERS, "batch_size": 2**20},
    ),
    True: ((300, 200, 6000), {"factors": 8, "layers": (16, 8), "batch_size": 2000}),
}


class StoppedError(Exception):
    """Ends the first half of a run that is to be resumed."""


def stop(epoch: Row) -> None:
    raise StoppedError


def short_run(tables: str, resumed: bool) -> Row:
    """All scores, the validation metrics and the top 10 after two epochs."""
    data, epochs = ncf.demo(200, 120, 4000), list[Row]()
    settings: dict[str, Any] = {"factors": 8, "batch_size": 500, "epochs": 2, "tables": tables, "quiet": True}
    with tempfile.TemporaryDirectory() as run:
        if resumed:
            with suppress(StoppedError):
                ncf.train(data, run, on_epoch=stop, **settings)
        model = ncf.train(data, run, on_epoch=epochs.append, **settings)
        if resumed and [epoch["epoch"] for epoch in epochs] != [2]:
            sys.exit("The run did not resume after its first epoch.")
        users, items, lists = list(data.users), list(data.items), model.recommend(k=10)
        scores = model.score([user for user in users for _ in items], items * len(users))
        return {
            "scores": scores.reshape(len(users), -1).tolist(),
            "validation": [
                [epoch["validation"][name] for name in ("hr@10", "ndcg@10")] for epoch in model.history
            ],
            "listed pairs": [
                data.users.rows(lists["user"]).tolist(),
                data.items.rows(lists["item"]).tolist(),
            ],
            "listed scores": [float(score) for score in lists["score"]],
        }


def check(kinds: list[str], resumed: bool) -> Row:
    import jax

    runs = {tables: short_run(tables, resumed) for tables in kinds}
    return {"runs": runs, "backend": jax.default_backend(), "card": jax.devices()[0].device_kind}


def differences(found: Row, expected: Row) -> Row:
    def largest(ours: Any, theirs: Any) -> float:
        return float(np.abs(np.subtract(ours, theirs)).max())

    # Near-equal items may change places, so each listed item is checked by the score that the CPU gives it.
    listed = np.array(expected["scores"])[tuple(found["listed pairs"])]
    return {
        "Scores": largest(found["scores"], expected["scores"]),
        "Validation": largest(found["validation"], expected["validation"]),
        "Top 10": largest([found["listed scores"], listed], expected["listed scores"]),
    }


def rates(store: str, settings: dict[str, Any]) -> Row:
    model = ncf.train(store, preset="paper", split="none", epochs=4, devices=1, quiet=True, **settings)
    users = list(model.users)[:USERS_TO_RANK]
    seconds = min(seconds_of(lambda: model.recommend(users, k=10)) for _ in range(3))  # the first compiles
    return {"Samples/s": round(rate_of(model.history[1:])), "Top 10, users/s": round(len(users) / seconds)}


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--small", action="store_true", help="a size that a CPU finishes in a minute")
    parser.add_argument("--part", type=json.loads, help=argparse.SUPPRESS)
    arguments, deadline = parser.parse_args(), time.monotonic() + SECONDS
    if part := arguments.part:
        print(json.dumps(check(**part) if "kinds" in part else rates(**part)))
        return

    def run(script: str, request: Row, **environment: str) -> Any:
        command: list[Any] = [
            sys.executable,
            ROOT / "experiments" / script,
            *["--part"] * (script == "gpu.py"),
            json.dumps(request),
        ]
        try:
            left = deadline - time.monotonic()
            return json.loads(subprocess.check_output(command, timeout=left, env=os.environ | environment))
        except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
            print(f"Left out: {script} {request} ({type(error).__name__})", file=sys.stderr)

    kinds = ["sparse"] if arguments.small else ["dense", "sparse", "sharded"]
    found = run("gpu.py", {"kinds": kinds, "resumed": True}, JAX_DEFAULT_MATMUL_PRECISION="highest")
    if found and found["backend"] != "gpu" and not arguments.small:
        sys.exit("JAX finds no GPU. Install the extra cuda12 or cuda13, or try the script with --small.")
    expected = run("gpu.py", {"kinds": kinds, "resumed": False}, JAX_PLATFORMS="cpu")
    if not (found and expected):
        sys.exit("The check against the CPU did not finish.")
    print(
        f"The largest differences between a resumed run on {found['card']} and an unbroken one on the CPU:\n"
    )
    gaps = {kind: differences(found["runs"][kind], expected["runs"][kind]) for kind in kinds}
    print_rows(
        [{"Tables": kind} | {name: f"{gap:.0e}" for name, gap in gaps[kind].items()} for kind in kinds]
    )
    for kind in kinds:
        for name, gap in gaps[kind].items():
            if not gap <= (METRIC_TOLERANCE if name == "Validation" else SCORE_TOLERANCE):
                sys.exit(f"{name}: the result with {kind} tables differs from the CPU's by {gap:.0e}.")
    print("Training, validation, top-K and resuming agree with the CPU.\n", flush=True)

    sizes, shape = SHAPES[arguments.small]
    rows, device = [], "cuda" if found["backend"] == "gpu" else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        store, pairs = str(Path(scratch, "store")), str(Path(scratch, "pairs.npz"))
        save_pairs(Path(pairs), ncf.prepare(ncf.demo(*sizes), store))
        for precision in ("float32", "bfloat16")[arguments.small :]:
            if result := run("gpu.py", {"store": store, "settings": shape | {"precision": precision}}):
                rows.append({"Tool": f"ncf_jax, {precision}, dense Adam"} | result)
        for variant in PEERS[: 1 if arguments.small else None]:
            request = shape | {"pairs": pairs, "variant": variant, "device": device}
            if result := run("support/torch_peer.py", request):
                rows.append({"Tool": f"PyTorch, {variant}", "Samples/s": round(result)})
    print_rows(rows)


if __name__ == "__main__":
    main()
