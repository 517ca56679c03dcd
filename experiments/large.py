"""One streamed epoch over 10M users, 1M items and 100M generated interactions, killed and resumed once.

    python experiments/large.py ML-1M --out runs/large

It needs about 20 GB of disk. The same model and batch are timed on ML-1M before and after.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support.common import gigabytes, history_of, make_parser, ncf_command, print_rows, rate_of, run_measured

FLAGS = ["--preset", "paper", "--tables", "sparse", "--batch-size", 8192]
GENERATE = "import sys, ncf_jax as ncf; ncf.prepare(ncf.demo(*map(int, sys.argv[2:])), sys.argv[1])"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/large"))
    parser.add_argument("--users", type=int, default=10_000_000)
    parser.add_argument("--kill-after", type=float, default=2.0, metavar="MINUTES")
    arguments = parser.parse_args()
    users, store, run = arguments.users, arguments.out / "store", arguments.out / "run"
    if not store.exists():
        run_measured([sys.executable, "-c", GENERATE, store, users, users // 10, 10 * users])
    shutil.rmtree(run, ignore_errors=True)

    def on_ml_1m() -> float:
        small = arguments.out / "ml-1m"
        run_measured(
            ncf_command("train", arguments.ml_1m, "--out", small, "--overwrite", "--epochs", 3, *FLAGS)
        )
        return rate_of(history_of(small))

    before = on_ml_1m()
    command = ncf_command("train", store, "--out", run, "--epochs", 1, "--data-memory", users * 2e-8, *FLAGS)
    started = time.perf_counter()
    with subprocess.Popen([*command, "--checkpoint-minutes", str(arguments.kill_after)]) as process:
        while not any(run.glob("checkpoints/step-*")):
            if process.poll() is not None:
                sys.exit("Training ended before it could be killed.")
            time.sleep(0.2)
        process.kill()
        first_peak, first_seconds = (
            gigabytes(os.wait4(process.pid, 0)[2].ru_maxrss),
            time.perf_counter() - started,
        )
    if (run / "metrics.jsonl").exists() and history_of(run):
        sys.exit("The epoch had ended before the kill. Lower --kill-after.")
    table, seconds, peak = run_measured(command)
    print(table)
    rate, small_rate = rate_of(history_of(run)), (before + on_ml_1m()) / 2
    row = {"Seconds until the kill": round(first_seconds), "After it": round(seconds)}
    figures = {"Peak GB": max(first_peak, peak), "M samples/s": rate / 1e6, "On ML-1M": small_rate / 1e6}
    print_rows([row | figures | {"Ratio": f"{rate / small_rate:.2f}"}])


if __name__ == "__main__":
    main()
