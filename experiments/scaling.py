"""What a second core and other ways of feeding do to training, and what each kind of table sends.

    python experiments/scaling.py ML-1M [--ml-1m-sasrec FILE] [--only cores links feeding]

cores      two cores against one, beside the ceiling: two independent one-core runs side by side (Linux)
links      bytes sent in a step at 100,000 and 10M users, read from compiled programs
feeding    the same training fed batch by batch from the host, preloaded, and streamed
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from support.common import Row, make_parser, ncf_command, print_rows, rate_of

import ncf_jax as ncf

KINDS = ("dense", "sparse", "sharded")
MODEL: dict[str, Any] = {"factors": 64, "layers": (32, 16, 8)}
BATCH = 65_536


def profiled(*jobs: tuple[Sequence[int], Sequence[object]]) -> list[float]:
    """The samples a second of `ncf profile` with each job's flags on its cores, all started together."""
    commands = [
        [
            "taskset",
            "-c",
            ",".join(map(str, cores)),
            *ncf_command("profile", *flags, "--start=random", "--json", "--quiet"),
        ]
        for cores, flags in jobs
    ]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    outputs = [process.communicate()[0] for process in started]
    if any(process.returncode for process in started):
        sys.exit("Profiling failed.")
    return [json.loads(output)["samples_per_second"] for output in outputs if output]


def one_two_and_ceiling(flags: Sequence[object], as_processes: bool) -> tuple[float, float, float]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    together: list[tuple[Sequence[int], Sequence[object]]] = [(cores, flags)]
    if "sharded" in flags:
        together = [(cores, [*flags, "--devices", 2])]
    if as_processes:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            group = [*flags, "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", 2]
        together = [([core], [*group, "--process-id", rank]) for rank, core in enumerate(cores)]
    apart = [([core], flags) for core in cores]
    return profiled(apart[0])[0], profiled(*together)[0], sum(profiled(*apart))


def by_cores(data: str, arguments: argparse.Namespace) -> list[Row]:
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs Linux and two cores.")
    if not (large := arguments.out / "demo-400k").exists():
        ncf.prepare(ncf.demo(400_000, 40_000, 8_000_000), large)
    cases = {
        "The default on ML-1M": ([data], False),
        "400,000 users, sharded": (
            [large, "--tables", "sharded", "--batch-size", BATCH, "--split", "none"],
            False,
        ),
    }
    if arguments.ml_1m_sasrec:
        ncf.prepare(arguments.ml_1m_sasrec, ordered := arguments.out / "ml-1m-sasrec", overwrite=True)
        cases["next, in two processes"] = (
            [ordered, "--preset", "next", "--batch-size", 16384, "--split", "none"],
            True,
        )
    rows = []
    for name, case in cases.items():
        rates = np.array([one_two_and_ceiling(*case) for _ in range(arguments.rounds)])
        ratios = rates[:, 1:] / rates[:, :1]
        one, two, _ = np.median(rates, axis=0).round().astype(int).tolist()
        row = {"Case": name, "One core": one, "Two cores": two, "Ratio": f"{np.median(ratios[:, 0]):.2f}"}
        row["Range"] = f"{ratios[:, 0].min():.2f} to {ratios[:, 0].max():.2f}"
        rows.append(row | {"Ceiling": f"{np.median(ratios[:, 1]):.2f}"})
    return rows


def bytes_sent(kind: str, users: int) -> int:
    """From shapes alone, so that no table is ever made."""
    net, positives = ncf.NeuMF(users, users // 10, **MODEL), BATCH // 5
    state = jax.eval_shape(lambda: ncf.TrainState.create(net, optax.adam(0.01), tables=kind, devices=8))
    batch = ncf.shard(ncf.Batch(np.zeros(positives, int), np.zeros((positives, 5), int)), 8)
    return ncf.make_train_step(net).bytes_sent(state, batch)


def links(data: str, arguments: argparse.Namespace) -> list[Row]:
    return [
        {"Tables": kind}
        | {f"MB at {users:,} users": bytes_sent(kind, users) / 1e6 for users in (10**5, 10**7)}
        for kind in KINDS
    ]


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


def feeding(data: str, arguments: argparse.Namespace) -> list[Row]:
    ways: dict[str, dict[str, Any]] = {"preloaded": {}, "streamed in 8 windows": {"data_memory": 0.0032}}
    train, split = (
        partial(ncf.train, data, preset="fast", catch_up=False, start="random", devices=1, batch_size=8192),
        ncf.split(data, preset="fast"),
    )
    turns = [
        [
            *(rate_of(train(epochs=5, **settings).history) for settings in ways.values()),
            host_fed_rate(split, 8192),
        ]
        for _ in range(arguments.rounds)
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


PARTS = {"cores": by_cores, "links": links, "feeding": feeding}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--ml-1m-sasrec", metavar="FILE", help="a log with times, for --preset next")
    parser.add_argument("--out", type=Path, default=Path("runs/scaling"))
    parser.add_argument("--only", nargs="+", choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as store:
        ncf.prepare(arguments.ml_1m, store)
        for part in arguments.only or PARTS:
            print_rows(PARTS[part](store, arguments))


if __name__ == "__main__":
    main()
