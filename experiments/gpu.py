"""On a GPU machine: checks every path of ncf_jax against the CPU, and times NVIDIA's shape beside PyTorch there.

    python experiments/gpu.py [--small] [--no-peers] [--cases NAME...]

The check trains by least squares and by the step, with each kind of table and encoder, in float32, TF32 and bfloat16,
and resumes. It then makes lists, in full and by bounds, single requests, fold-in and re-ranked lists. The data is
generated, so a clone needs no reader. Each part is a process of its own, since JAX keeps a card's memory.

It fails if a result differs or any part crashes, or if the check, ncf_jax's timings or the first peer's do not end in
time. Further peers that would end too late are left out, and named.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))

from support import gpu_check  # noqa: E402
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

SECONDS = 560
USERS_TO_RANK = 16_384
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


def describe_devices() -> Row:
    import jax

    return {"backend": jax.default_backend(), "card": jax.devices()[0].device_kind}


def time_step(store: str, settings: Row) -> Row:
    model = ncf.train(store, preset="paper", split="none", epochs=4, devices=1, quiet=True, **settings)
    users = list(model.users)[:USERS_TO_RANK]
    seconds = min(seconds_of(lambda: model.recommend(users, k=10)) for _ in range(3))  # the first compiles
    return {"Samples/s": round(rate_of(model.history[1:])), "Top 10, users/s": round(len(users) / seconds)}


def time_least_squares(store: str, factors: int) -> Row:
    settings: Row = gpu_check.SOLVED | {"factors": factors, "split": "none", "rerank": False}
    model = ncf.train(store, devices=1, quiet=True, **settings)
    times = [line["train_seconds"] for line in model.history if line["phase"] == "least-squares"]
    return {"Pairs/s in an iteration": round(len(model.split.train) / statistics.median(times))}


PARTS: dict[str, Any] = {
    part.__name__: part for part in (describe_devices, gpu_check.run_cases, time_step, time_least_squares)
}


@dataclass
class Runner:
    """Runs each part as a process that must end by the deadline, and keeps what has gone wrong."""

    deadline: float
    failures: list[str] = field(default_factory=list)

    def run(self, label: str, command: list[Any], is_needed: bool = True, **environment: str) -> Any:
        """What the part printed, or None."""
        left, command = self.deadline - time.monotonic(), [sys.executable, *command]
        try:
            return json.loads(subprocess.check_output(command, timeout=left, env=os.environ | environment))
        except subprocess.CalledProcessError as error:
            self.failures.append(f"{label} crashed, with status {error.returncode}.")
        except subprocess.TimeoutExpired:
            print(f"Left out for lack of time: {label}", file=sys.stderr)
            self.failures += [f"{label} did not end in time."] * is_needed

    def part(self, label: str, name: str, request: Row, **environment: str) -> Any:
        return self.run(label, [__file__, "--part", json.dumps([name, request])], True, **environment)


def report_check(names: list[str], found: Row, reference: Row, card: str) -> list[str]:
    """Gives the failures."""
    results = [gpu_check.compare(name, found, reference) for name in names]
    print(
        f"Resumed runs on {card} against unbroken ones on the CPU. Scores differ by a share of their spread.\n"
    )
    print_rows([row for row, _ in results])
    failures = [f"{row['Case']} differs from the CPU." for row, agrees in results if not agrees]
    if not failures:
        print("All of them agree with the CPU.\n", flush=True)
    return failures


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--small", action="store_true", help="time a tiny size, and accept a CPU")
    parser.add_argument("--no-peers", action="store_true", help="leave PyTorch out")
    parser.add_argument(
        "--cases", nargs="+", choices=gpu_check.CASES, metavar="NAME", help="check these alone"
    )
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for everything")
    parser.add_argument("--part", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        name, request = arguments.part
        return print(json.dumps(PARTS[name](**request)))

    runner, (sizes, shape), rows = Runner(time.monotonic() + arguments.seconds), SHAPES[arguments.small], []
    devices = runner.part("Starting JAX", "describe_devices", {}) or sys.exit(runner.failures[0])
    if devices["backend"] != "gpu" and not arguments.small:
        sys.exit("JAX finds no GPU. Install the extra cuda12 or cuda13, or try the script with --small.")
    names = arguments.cases or list(gpu_check.CASES)
    references = list(dict.fromkeys(gpu_check.CASES[name].reference or name for name in names))
    variants = () if arguments.no_peers else PEERS[: 1 if arguments.small else None]

    def time_peer(variant: str) -> None:
        device, label = "cuda" if devices["backend"] == "gpu" else "cpu", f"PyTorch, {variant}"
        request = json.dumps(shape | {"pairs": pairs, "variant": variant, "device": device})
        if rate := runner.run(
            label, [ROOT / "experiments/support/torch_peer.py", request], variant == PEERS[0]
        ):
            rows.append({"Tool": label, "Samples/s": round(rate)})

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        store, pairs = str(Path(scratch, "store")), str(Path(scratch, "pairs.npz"))
        request = {"names": references, "folder": scratch, "is_reference": True}
        on_cpu = pool.submit(runner.part, "The CPU's check", "run_cases", request, JAX_PLATFORMS="cpu")
        save_pairs(Path(pairs), ncf.prepare(ncf.demo(*sizes), store))
        reference = on_cpu.result()  # nothing is timed beside it
        for variant in variants[:1]:
            time_peer(variant)
        request = {"names": names, "folder": scratch, "is_reference": False}
        if reference and (found := runner.part("The check", "run_cases", request)):
            runner.failures += report_check(names, found, reference, devices["card"])

        timings = {"least squares": ("time_least_squares", {"factors": shape["factors"]})}
        for precision in ("float32", "bfloat16")[arguments.small :]:
            timings[f"{precision}, dense Adam"] = "time_step", {"settings": shape | {"precision": precision}}
        for how, (part, request) in timings.items():
            if result := runner.part(label := f"ncf_jax, {how}", part, request | {"store": store}):
                rows.append({"Tool": label} | result)
        for variant in variants[1:]:
            time_peer(variant)
    print_rows(rows)
    sys.exit("\n".join(runner.failures) or None)


if __name__ == "__main__":
    main()
