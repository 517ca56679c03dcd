"""Trains the presets on their benchmark sets as whole processes, and prints the test figures and the times.

    python experiments/presets.py --ml-1m FOLDER --ml-1m-sasrec FILE --beauty FILE --yelp FOLDER

Sets that are not named are left out. The same command again goes on where it was stopped, so after changing the
code choose a new --out. The time is that of the last seed, with no compilation cache.
"""

import os
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from support.common import cached, make_parser, print_rows, trained_and_tested


class Case(NamedTuple):
    data: str
    flags: str
    seeds: int = 3
    metrics: tuple[str, str] = ("hr@10", "ndcg@10")


CASES = [
    Case("ml-1m-sasrec", "--preset next"),
    Case("beauty", "--preset next"),
    Case("yelp", "--preset best -k 20", seeds=1, metrics=("recall@20", "ndcg@20")),
    Case("ml-1m", "--preset best"),
    Case("ml-1m", "--preset fast"),
    Case("ml-1m", "--preset paper --refit"),
]


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    for name in dict.fromkeys(case.data for case in CASES):
        parser.add_argument(f"--{name}", dest=name, metavar="DATA")
    parser.add_argument("--only", nargs="+", metavar="PRESET", help="leave out the other presets")
    parser.add_argument("--seeds", type=int, help="train at most so many")
    parser.add_argument("--out", type=Path, default=Path("runs/presets"))
    arguments, rows = parser.parse_args(), []
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    for case in CASES:
        data, flags = getattr(arguments, case.data), case.flags.split()
        if not data or (arguments.only and flags[1] not in arguments.only):
            continue
        results = []
        for seed in range(min(case.seeds, arguments.seeds or case.seeds)):
            run = arguments.out / f"{case.data}-{flags[1]}-{seed}"
            train = partial(trained_and_tested, data, run, *flags, "--seed", seed)
            results.append(cached(run.with_name(f"{run.name}.json"), train))
        means = " / ".join(f"{fmean(each[name] for each in results):.4f}" for name in case.metrics)
        rows.append(
            {"Data": case.data, "Flags": case.flags, "Metrics": " / ".join(case.metrics), "Mean": means}
            | {"Seeds": len(results), "Seconds": round(results[-1]["seconds"])}
        )
    print_rows(rows)


if __name__ == "__main__":
    main()
