"""Projects the speed-up on many H100s from the programs compiled for them. Run it with `make projection`.

The bytes, collectives and host waits are read from the programs. The host's seconds are measured in a default run
on this machine, at a tenth of the size. Everything else is assumed.
"""

import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from conftest import h100s
from test_compile import SIZES, Case, compiled, host_waits, solving

import ncf_jax as ncf
from ncf_jax.parallel import traffic
from ncf_jax.parallel.devices import MOST_CORES_USED
from ncf_jax.runs import launch
from ncf_jax.runs.checkpoints.saver import Saver
from ncf_jax.runs.folder import Run
from ncf_jax.runs.job import Job
from ncf_jax.runs.phases import KINDS
from ncf_jax.training import spectral

# The flags, and the samples in each GPU's batch.
RUNS = [("fast", "float32", 2**18), ("fast", "bfloat16", 2**18), ("next", "float32", 2**16)]
EVENTS_A_SECOND = 20e6  # that one GPU gets through on its own
GPUS_IN_A_HOST, BYTES_A_SECOND_IN_A_HOST, BYTES_A_SECOND_BETWEEN_HOSTS = 8, 200e9, 25e9
SECONDS_A_COLLECTIVE = SECONDS_A_HOST_WAIT = 50e-6
SOLVED_PAIRS_A_SECOND = 100e6  # in an iteration on one GPU
ROUND_SHARE = 0.25  # what a round of the start computes, beside an iteration
DISK_BYTES_A_SECOND, GROWTH = 2e9, 10
SERIAL = {
    "Reading and splitting": (launch, "_define"),
    "Starting least squares": (KINDS["least-squares"], "begin"),
    "Validation": (Job, "validate"),
    "The re-ranker": (KINDS["re-ranker"], "begin"),
    "Copying checkpoints": (Saver, "save"),
}


def link_of(gpus):
    return BYTES_A_SECOND_IN_A_HOST if gpus <= GPUS_IN_A_HOST else BYTES_A_SECOND_BETWEEN_HOSTS


def least_squares_row(gpus):
    """A step is an iteration. The row comes with the seconds of its computing and of its exchanges."""
    (programs, exchanges, *_), pairs = solving(Case("10M", gpus, "sharded"), h100s), SIZES["10M"][2]
    sent, waits = traffic.bytes_sent(exchanges, gpus), sum(map(host_waits, programs)) + 1  # for the loss
    computing = pairs / SOLVED_PAIRS_A_SECOND / gpus
    exchanging = sent / link_of(gpus) + len(exchanges) * SECONDS_A_COLLECTIVE + waits * SECONDS_A_HOST_WAIT
    figures = f"{sent / 1e6:,.1f}", f"{sent * gpus / pairs:,.0f}", f"{len(exchanges):.2f}", f"{waits:.2f}"
    gain = f"{gpus * computing / (computing + exchanging):.1f}"
    return ["Least squares", "float32", str(gpus), *figures, gain], computing, exchanging


def measure_host(folder):
    """The CPU seconds of a default run: those of its main thread by part, and those of its pools of threads."""
    sizes = tuple(size // GROWTH for size in SIZES["10M"])
    code = f"import ncf_jax, sys; ncf_jax.prepare(ncf_jax.demo{sizes}, sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, folder / "store"], check=True)
    serial, pooled, submit = Counter(), [], ThreadPoolExecutor.submit

    def timed(function, record):
        @wraps(function)
        def call(*arguments, **options):
            started = time.thread_time()
            try:
                return function(*arguments, **options)
            finally:
                record(time.thread_time() - started)

        return call

    for name, (owner, method) in SERIAL.items():
        setattr(
            owner, method, timed(getattr(owner, method), lambda took, name=name: serial.update({name: took}))
        )
    ThreadPoolExecutor.submit = lambda pool, task, *rest: submit(pool, timed(task, pooled.append), *rest)
    started = time.thread_time()
    ncf.train(folder / "store", folder / "run", factors=64, devices=2)
    serial["All else on the main thread"] = time.thread_time() - started - serial.total()
    ThreadPoolExecutor.submit = submit
    return serial, sum(pooled)


def whole_run(computing, exchanging):
    """On one GPU and on a host's eight, from an iteration's seconds on those."""
    with TemporaryDirectory() as folder:
        serial, pooled = measure_host(Path(folder))
        phases = [
            phase for phase in Run.open(Path(folder, "run")).plan.phases if phase.kind == "least-squares"
        ]
        written = sum(path.stat().st_size for path in Path(folder, "run").rglob("*"))
    iterations = sum(phase.length * phase.options["steps"] for phase in phases)
    computing *= iterations + ROUND_SHARE * spectral.ROUNDS
    host = {name: GROWTH * seconds for name, seconds in serial.items()}
    host[f"Threads, on {MOST_CORES_USED} cores"] = GROWTH * pooled / MOST_CORES_USED
    host["Writing to the disk"] = GROWTH * written / DISK_BYTES_A_SECOND
    one, eight = GPUS_IN_A_HOST * computing, computing + (iterations + spectral.ROUNDS) * exchanging
    rest = sum(host.values())
    return [
        [f"Least squares, {iterations} iterations and the start", f"{one:.1f}", f"{eight:.1f}"],
        *([name, f"{seconds:.0f}", f"{seconds:.0f}"] for name, seconds in host.items()),
        ["The run", f"{one + rest:.0f}", f"{eight + rest:.0f}"],
        ["Speed-up", "", f"{(one + rest) / (eight + rest):.2f}"],
    ]


def row(preset, precision, samples, gpus):
    settings = {"preset": preset, "exchange_precision": precision, "batch_size": gpus * samples}
    case = Case("10M", gpus, "sharded", settings)
    config, net, placement = case.made(h100s)
    batching, steps, _, _, programs = compiled(case, config, net, placement)
    exchanges, events = traffic.collectives(programs[0].as_text(), steps), batching.positives / gpus
    sent = traffic.bytes_sent(exchanges, gpus)
    # For each call, the ids are exchanged once, and the host reads the fullest bucket and the loss.
    collectives, waits = len(exchanges) - 1 + 1 / steps, sum(map(host_waits, programs)) + 2 / steps

    alone = events / EVENTS_A_SECOND
    step = alone + sent / link_of(gpus) + collectives * SECONDS_A_COLLECTIVE + waits * SECONDS_A_HOST_WAIT
    figures = f"{sent / 1e6:.1f}", f"{sent / events:,.0f}", f"{collectives:.2f}", f"{waits:.2f}"
    return [f"`{preset}`", precision, str(gpus), *figures, f"{gpus * alone / step:.1f}"]


def print_table(names, rows):
    for cells in [names, ["---"] * len(names), *rows]:
        print("|", " | ".join(cells), "|")
    print(flush=True)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    solved = {gpus: least_squares_row(gpus) for gpus in (8, 16, 64)}
    print_table(
        [
            "Preset",
            "Exchange",
            "GPUs",
            "MB a step",
            "Bytes an event",
            "Collectives",
            "Host waits",
            "Speed-up",
        ],
        [*(cells for cells, *_ in solved.values()), *(row(*run, gpus) for run in RUNS for gpus in solved)],
    )
    print_table(["Seconds", "1 GPU", "8 GPUs"], whole_run(*solved[GPUS_IN_A_HOST][1:]))
