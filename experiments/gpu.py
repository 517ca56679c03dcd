"""On a GPU machine: checks training against the CPU, then times NVIDIA's shape beside PyTorch on that card.

    python experiments/gpu.py [--small]

It runs from a clone with only JAX, Flax, optax, Orbax, NumPy and PyTorch, on generated data. Each part is a
process of its own, since JAX keeps a card's memory. Parts that would start too late are left out, and named.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from common import (  # noqa: E402
    NVIDIA_FACTORS,
    NVIDIA_LAYERS,
    NVIDIA_ROWS,
    Row,
    make_parser,
    print_rows,
    rate_of,
    save_pairs,
)

import ncf_jax as ncf  # noqa: E402

SECONDS = 460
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


def check(kinds: list[str]) -> Row:
    """Scores after a short run with each kind of table, at full precision, and where they were computed."""
    import jax

    data, scores = ncf.demo(200, 120, 4000), []
    for tables in kinds:
        model = ncf.train(data, factors=8, batch_size=500, epochs=2, split="none", tables=tables, quiet=True)
        scores.append(model.score(list(data.users)[:120], data.items).tolist())
    return {"scores": scores, "backend": jax.default_backend(), "card": jax.devices()[0].device_kind}


def rate(store: str, settings: dict[str, Any]) -> None:
    epochs = []

    def note(epoch: Row) -> None:
        epochs.append(epoch)
        if len(epochs) == 4:
            print(rate_of(epochs[1:]))
            sys.exit()

    ncf.train(store, preset="paper", split="none", devices=1, on_epoch=note, quiet=True, **settings)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--small", action="store_true", help="a size that a CPU finishes in a minute")
    parser.add_argument("--part", type=json.loads, help=argparse.SUPPRESS)
    arguments, deadline = parser.parse_args(), time.monotonic() + SECONDS
    if arguments.part:
        print(json.dumps(check(**arguments.part))) if "kinds" in arguments.part else rate(**arguments.part)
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

    kinds = {"kinds": ["sparse"] if arguments.small else ["dense", "sparse", "sharded"]}
    found = run("gpu.py", kinds, JAX_DEFAULT_MATMUL_PRECISION="highest")
    if found and found["backend"] != "gpu" and not arguments.small:
        sys.exit("JAX finds no GPU. Install the extra cuda12 or cuda13, or try the script with --small.")
    expected = run("gpu.py", kinds, JAX_PLATFORMS="cpu")
    if not (found and expected):
        sys.exit("The check against the CPU did not finish.")
    difference = np.abs(np.subtract(found["scores"], expected["scores"])).max()
    if not difference <= 2e-3:
        sys.exit(f"The scores differ from the CPU's by {difference:.0e}.")
    print(f"On {found['card']}, scores agree with the CPU's to {difference:.0e}.", flush=True)

    sizes, shape = SHAPES[arguments.small]
    rows, device = [], "cuda" if found["backend"] == "gpu" else "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        store, pairs = str(Path(scratch, "store")), str(Path(scratch, "pairs.npz"))
        save_pairs(Path(pairs), ncf.prepare(ncf.demo(*sizes), store))
        for precision in ("float32", "bfloat16")[arguments.small :]:
            if result := run("gpu.py", {"store": store, "settings": shape | {"precision": precision}}):
                rows.append({"Tool": f"ncf_jax, {precision}, dense Adam", "Samples/s": round(result)})
        for variant in PEERS[: 1 if arguments.small else None]:
            if result := run("torch_peer.py", shape | {"pairs": pairs, "variant": variant, "device": device}):
                rows.append({"Tool": f"PyTorch, {variant}", "Samples/s": round(result)})
    print_rows(rows)


if __name__ == "__main__":
    main()
