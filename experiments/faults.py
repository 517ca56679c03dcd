"""Kills training with SIGKILL at random moments, restarts it, and compares it with an unbroken run.

    python experiments/faults.py --kills 100

Each kill has a fresh run. A third of them fall anywhere in the life of the process, which is mostly start-up,
a third anywhere after the run folder appears, and a third just as a checkpoint is being written.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax
import orbax.checkpoint as ocp

EPOCHS = 4
FLAGS = f"--epochs {EPOCHS} --patience 0 --factors 8 --batch-size 250 --dropout 0.1 --tables sparse --candidates 20"
# Saving after every call puts checkpoints within epochs too.
FLAGS += " --preset fast --iterations 2 --checkpoint-minutes 1e-9 --quiet"


def start(run: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "ncf_jax", "train", "--out", str(run), *FLAGS.split()]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def wait_for(process: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.002)


def outcome(run: Path) -> object:
    """The bytes of every kept checkpoint's weights and optimizer state, and the log without its timings."""
    parts = sorted(run.glob("*/step-*/part-*"))
    arrays = [
        jax.tree.map(lambda leaf: leaf.tobytes(), ocp.PyTreeCheckpointer().restore(part)) for part in parts
    ]
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2, *range(1, EPOCHS + 1)]
    return arrays, [(line["loss"], line["validation"]) for line in lines]


def saving(run: Path) -> bool:
    return any(run.glob("*/.partial-step-*"))


def stage(run: Path) -> str:
    if saving(run):
        return "during a save"
    if not (run / "data").exists():
        return "before the run was written"
    if not (run / "metrics.jsonl").exists() or not any(run.glob("*/step-*")):
        return "before the first checkpoint"
    return (
        "after the last epoch"
        if (run / "metrics.jsonl").read_text().count("\n") == 2 + EPOCHS
        else "in training"
    )


def timed(run: Path) -> tuple[float, float]:
    """Seconds in all, and from the appearance of the run's config."""
    began, process = time.monotonic(), start(run)
    wait_for(process, (run / "config.json").exists)
    appeared = time.monotonic()
    if process.wait():
        raise SystemExit("The unbroken run failed.")
    return time.monotonic() - began, time.monotonic() - appeared


def kill(run: Path, aim: int, spans: tuple[float, float], chance: random.Random) -> bool:
    """Whether the process was still there to be killed."""
    process = start(run)
    if aim:
        wait_for(process, (run / "config.json").exists)
    time.sleep(chance.uniform(0, spans[aim > 0]))
    if aim == 2:
        wait_for(process, lambda: saving(run))
        time.sleep(chance.uniform(0, 0.03))
    process.kill()
    return process.wait() == -9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, stages, identical = random.Random(arguments.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as scratch:
        timed(Path(scratch, "cold"))  # fills the compilation cache, as for all that follow
        spans, expected = timed(Path(scratch, "unbroken")), outcome(Path(scratch, "unbroken"))
        run = Path(scratch, "killed")
        while (done := stages.total()) < arguments.kills:
            shutil.rmtree(run, ignore_errors=True)
            if kill(run, done % 3, spans, chance):
                stages[when := stage(run)] += 1
                same = start(run).wait() == 0 and outcome(run) == expected
                identical += same
                print(f"kill {done + 1}, {when}: {'identical' if same else 'DIFFERENT'}", flush=True)
    print(f"{identical} of {arguments.kills} runs ended bit-identical. Kills: {dict(stages)}")
    sys.exit(identical != arguments.kills)


if __name__ == "__main__":
    main()
