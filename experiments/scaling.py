"""What more devices, more processes and other ways of feeding do to training.

    python experiments/scaling.py ML-1M --out runs/scaling [--only devices links processes feeding]

devices    samples/s, bytes sent and memory, by device count and kind of table, with a plot
links      bytes sent at 10M users, read from compiled programs, and what they imply for 8 to 64 GPUs
processes  two processes on a core each against one on one core, also under `chrt --batch 0` (Linux)
feeding    the same training fed batch by batch from the host, preloaded, and streamed

On a CPU the devices are virtual and share its cores, so their samples/s show overhead and never a speed-up.
"""

import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from support.common import Row, history_of, make_parser, ncf_command, new_figure, print_rows, rate_of

import ncf_jax as ncf

KINDS = ("dense", "sparse", "sharded")
MODEL: dict[str, Any] = {"factors": 64, "layers": (32, 16, 8)}
BATCH = 65_536
# Assumptions of the projection, and no measurements: a GPU's own samples/s, and each link's bytes/s.
GPU_RATE, SECONDS_OF_LATENCY = 100e6, 100e-6
LINK_IN_A_HOST, LINK_BETWEEN_HOSTS, GPUS_IN_A_HOST = 200e9, 25e9, 8


def by_devices(data: str, out: Path) -> list[Row]:
    generated, counts = ncf.demo(200_000, 20_000, 1_000_000), (1, 2, 4, 8)
    settings = {"batch_size": BATCH, "split": "none", "quiet": True}
    rows = []
    for kind in KINDS:
        for count in counts:
            found = ncf.profile(generated, devices=count, tables=kind, **settings)  # type: ignore[arg-type]
            row = {"Tables": kind, "Devices": count, "M samples/s": found.samples_per_second / 1e6}
            rows.append(
                row
                | {"MB sent a step": found.bytes_per_step / 1e6, "MB a device": found.bytes_per_device / 1e6}
            )
    figure, axes = new_figure(3)
    for each, name in zip(axes, list(rows[0])[2:], strict=True):
        for kind in KINDS:
            each.plot(counts, [row[name] for row in rows if row["Tables"] == kind], "o-", label=kind)
        each.set(xlabel=found.devices.split(" ", 1)[1], ylabel=name, xticks=counts, ylim=0)
    axes[0].set_title("Shared cores: overhead, not speed-up" if "virtual" in found.devices else "")
    axes[0].legend()
    figure.savefig(out / "scaling.png")
    return rows


def bytes_sent(kind: str, users: int, devices: int, batch_size: int) -> int:
    """From shapes alone, so that no table is ever made."""
    net, positives = ncf.NeuMF(users, users // 10, **MODEL), batch_size // 5
    state = jax.eval_shape(lambda: ncf.TrainState.create(net, optax.adam(0.01), tables=kind, devices=devices))
    batch = ncf.shard(ncf.Batch(np.zeros(positives, int), np.zeros((positives, 5), int)), devices)
    return ncf.make_train_step(net).bytes_sent(state, batch)


def links(data: str, out: Path) -> list[Row]:
    sent = {kind: [bytes_sent(kind, users, 8, BATCH) for users in (100_000, 10_000_000)] for kind in KINDS}
    print_rows(
        [
            {"Tables": kind, "MB at 100k users": small / 1e6, "MB at 10M users": large / 1e6}
            | {"Share of dense": f"{large / sent['dense'][1]:.2%}"}
            for kind, (small, large) in sent.items()
        ]
    )
    rows = []
    for gpus in (8, 16, 32, 64):
        link, row = (
            LINK_IN_A_HOST if gpus <= GPUS_IN_A_HOST else LINK_BETWEEN_HOSTS,
            dict[str, Any](GPUs=gpus),
        )
        for kind in KINDS:
            exchange = bytes_sent(kind, 10_000_000, gpus, gpus * BATCH) / link + SECONDS_OF_LATENCY
            speed_up = gpus * BATCH / GPU_RATE / (BATCH / GPU_RATE + exchange)
            row[f"{kind}: projected speed-up, at most"] = f"{speed_up:.1f}"
        rows.append(row)
    return rows


def pinned_rate(data: str, processes: int, batch_size: int, launcher: Sequence[str]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        together = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", processes]
    with tempfile.TemporaryDirectory() as run:
        flags = ["--out", run, "--batch-size", batch_size, "--epochs", 4, "--split", "none", "--quiet"]
        started = []
        for rank, core in enumerate(sorted(os.sched_getaffinity(0))[:processes]):
            command = ncf_command("train", data, *flags, *[*together, "--process-id", rank] * (processes > 1))
            pinned = [*launcher, "taskset", "-c", str(core), *command]
            started.append(subprocess.Popen(pinned, stdout=subprocess.DEVNULL))
        if any([process.wait() for process in started]):  # noqa: C419 - waits for all
            raise SystemExit("Training failed.")
        return rate_of(history_of(run))


def by_processes(data: str, out: Path) -> list[Row]:
    if not (shutil.which("taskset") and shutil.which("chrt") and len(os.sched_getaffinity(0)) > 1):
        sys.exit("This needs two cores, and taskset and chrt from util-linux.")
    rows = []
    for size, launcher in product((BATCH, 8192), ((), ("chrt", "--batch", "0"))):
        turns = [[pinned_rate(data, count, size, launcher) for count in (1, 2)] for _ in range(3)]
        one, two = map(statistics.median, zip(*turns, strict=True))
        row: Row = {
            "Batch": size,
            "Under": " ".join(launcher),
            "One, M samples/s": one / 1e6,
            "Two": two / 1e6,
        }
        rows.append(row | {"Ratio": f"{two / one:.2f}"})
    return rows


def host_fed_rate(split: ncf.Split, batch_size: int) -> float:
    """One epoch of the public step, with the shuffle and exact negatives by popularity drawn in NumPy."""
    net = ncf.NeuMF(len(split.users), len(split.items), dropout=0.5, bound_gmf=True, **MODEL)
    state, step = ncf.TrainState.create(net, optax.adam(0.01), devices=1), ncf.make_train_step(net, l2=0.0035)
    seen, users, items = split.matrix().toarray() > 0, split.train.users(), split.train.items
    random, positives = np.random.default_rng(0), batch_size // 5
    order = random.permutation(len(users))[: len(users) // positives * positives].reshape(-1, positives)
    mass = (np.bincount(items, minlength=len(split.items)) + 1) ** 0.75
    urn, log_q = np.repeat(np.arange(len(mass)), mass.round().astype(int)), np.log(mass / mass.mean())
    for number, chosen in enumerate(order):
        negatives = random.choice(urn, (positives, 4))
        while (wrong := seen[users[chosen, None], negatives]).any():
            negatives[wrong] = random.choice(urn, wrong.sum())
        drawn = np.c_[items[chosen], negatives]
        state, loss = step(state, ncf.shard(ncf.Batch(users[chosen], drawn, log_q=log_q[drawn]), 1))
        if number == 0:  # it has paid for compiling
            loss.block_until_ready()
            started = time.perf_counter()
    loss.block_until_ready()
    return 5 * order[1:].size / (time.perf_counter() - started)


def feeding(data: str, out: Path) -> list[Row]:
    ways: dict[str, dict[str, Any]] = {"preloaded": {}, "streamed in 8 windows": {"data_memory": 0.0032}}
    train, split = partial(ncf.train, data, devices=1), ncf.split(data)
    turns = [
        [
            *(rate_of(train(epochs=5, **settings).history) for settings in ways.values()),
            host_fed_rate(split, 8192),
        ]
        for _ in range(3)
    ]
    rates = list(map(statistics.median, zip(*turns, strict=True)))
    quality = [train(**settings).evaluate()["hr@10"] for settings in ways.values()]
    return [
        {
            "Fed": name,
            "M samples/s": rate / 1e6,
            "Share of preloaded": f"{rate / rates[0]:.0%}",
            "HR@10": hits,
        }
        for name, rate, hits in zip(
            [*ways, "batch by batch from the host"], rates, [*quality, ""], strict=True
        )
    ]


PARTS = {"devices": by_devices, "links": links, "processes": by_processes, "feeding": feeding}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/scaling"))
    parser.add_argument("--only", nargs="+", choices=list(PARTS))
    arguments = parser.parse_args()
    part, *others = parts = arguments.only or list(PARTS)
    if others:  # a process each, since the number of devices is fixed when JAX starts
        command = [sys.executable, __file__, arguments.ml_1m, "--out", arguments.out, "--only"]
        sys.exit(max(abs(subprocess.call([*command, each])) for each in parts))
    if part == "links":
        jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", {"links": 64, "devices": 8}.get(part, 1))
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as store:
        ncf.prepare(arguments.ml_1m, store)
        print_rows(PARTS[part](store, arguments.out))


if __name__ == "__main__":
    main()
