"""Whether a chain of nightly runs stays as good as training from scratch, and what an append costs.

    python experiments/nightly.py weeks transactions.parquet --preset next
    python experiments/nightly.py tenth ratings.csv --preset fast
    python experiments/nightly.py cost --rows 20000000

weeks  Trains on 40 weeks of The Complete Journey, appends 12 more one by one, and evaluates each model on the
       week after its data. Runs from scratch are trained for the weeks of --scratch.
tenth  Trains on the first 90% of ml-latest-small by time, less a random tenth on which every model is evaluated,
       and adds the rest in five nights: with --append, and with plain --init-from.
cost   Times a run on a generated log, and an append of its last 1%, as whole processes.

Everything is kept under --out, so the same command again goes on where it was stopped.
"""

import resource
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from support.common import Row, cached, make_parser, ncf_command, print_rows, run_measured

import ncf_jax as ncf

WEEK = pd.Timedelta(weeks=1)


def against(scratch: Path, chain: Path, later: pd.DataFrame, **protocol: Any) -> Row:
    """Both on the same users, with the paired 95% interval of the ratio."""
    first, second, popularity = ncf.compare([scratch, chain], [10, 100], data=later, **protocol)
    base = first["ndcg@10"]
    return {
        "NDCG@10 from scratch": f"{base:.4f}",
        "Of the chain": f"{second['ndcg@10']:.4f}",
        "Ratio": second["ndcg@10"] / base,
        "95% interval": f"{1 + second['low'] / base:.2f} to {1 + second['high'] / base:.2f}",
        "Ratio at 100": second["ndcg@100"] / first["ndcg@100"],
        "Popularity": f"{popularity['ndcg@10']:.4f}",
    }


def trained(data: pd.DataFrame, run: Path, **settings: Any) -> Path:
    cached(run.with_suffix(".json"), lambda: len(ncf.train(data, run, quiet=True, **settings).history))
    return run


def ndcg(run: Path, later: pd.DataFrame) -> str:
    return f"{ncf.load(run).evaluate(data=later)['ndcg@10']:.4f}"


def weeks(path: str, out: Path, settings: Row, scratch: list[int]) -> list[Row]:
    log = pd.read_parquet(path, columns=["household_id", "product_id", "transaction_timestamp"])
    log.columns = pd.Index(["user", "item", "time"])
    # Counted back from the end, so that the last week to be evaluated on is a whole one.
    week = 53 - (log.time.max() - log.time) // WEEK
    run, rows = trained(log[week <= 40], out / "week-40", **settings), []
    for now in range(41, 53):
        run, later = (
            trained(log[week == now], out / f"week-{now}", init_from=run, append=True),
            log[week == now + 1],
        )
        rows.append(
            {"Week": now, "Of the chain": cached(out / f"next-{now}.json", partial(ndcg, run, later))}
        )
        if now in scratch:
            anew = trained(log[week <= now], out / f"scratch-{now}", **settings)
            rows[-1] |= cached(out / f"against-{now}.json", partial(against, anew, run, later))
    return rows


def tenth(path: str, out: Path, settings: Row, chains: list[str]) -> list[Row]:
    log = pd.read_csv(path).sort_values("timestamp", kind="stable").drop(columns="rating")
    night = np.maximum(np.arange(len(log)) * 50 // len(log) - 44, 0)
    held = (night == 0) & (np.random.RandomState(0).rand(len(log)) < 0.1)
    later, log, night = log[held], log[~held], night[~held]
    base, anew, rows = (
        trained(log[night == 0], out / "base", **settings),
        trained(log, out / "scratch", **settings),
        [],
    )
    rows.append({"Chain": "none"} | cached(out / "none.json", partial(against, anew, base, later)))
    for chain in chains:
        run, append = base, chain == "append"
        for now in range(1, 6):
            data = log[night == now] if append else log[night <= now]
            run = trained(data, out / f"{chain}-{now}", init_from=run, append=append)
        rows.append({"Chain": chain} | cached(out / f"{chain}.json", partial(against, anew, run, later)))
    return rows


def cost(count: int, out: Path, flags: list[str]) -> list[Row]:
    def write() -> None:
        log = ncf.demo(count // 100, count // 400, count)
        assert log.pairs.times is not None
        frame = pd.DataFrame(
            {"user": log.pairs.users(), "item": log.pairs.items, "time": log.pairs.times // 10**6}
        )
        is_new = frame.time > frame.time.quantile(0.99)
        out.mkdir(parents=True, exist_ok=True)
        frame[~is_new].to_parquet(out / "old.parquet")
        frame[is_new].to_parquet(out / "day.parquet")

    def timed(data: str, run: str, *flags: object) -> Row:
        shutil.rmtree(out / run, ignore_errors=True)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        _, seconds, peak = run_measured(ncf_command("train", out / data, "--out", out / run, *flags))
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return {"Wall seconds": seconds, "CPU seconds": used, "Peak GB": peak}

    cached(out / "written.json", write)
    full = cached(out / "full.json", lambda: timed("old.parquet", "full", *flags))
    append = cached(
        out / "append.json", lambda: timed("day.parquet", "append", "--init-from", out / "full", "--append")
    )
    ratio = {name: append[name] / full[name] for name in full}
    return [{"Run": "full"} | full, {"Run": "append"} | append, {"Run": "ratio"} | ratio]


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("study", choices=["weeks", "tenth", "cost"])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, help="of the runs from scratch (default: the preset's)")
    parser.add_argument("--scratch", type=int, nargs="*", default=[52], metavar="WEEK")
    parser.add_argument(
        "--chains", nargs="*", choices=["append", "init-from"], default=["append", "init-from"]
    )
    parser.add_argument("--start", choices=["least-squares", "random"])
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--out", type=Path, default=Path("runs/nightly"))
    arguments = parser.parse_args()
    chosen = {name: getattr(arguments, name) for name in ("preset", "start", "seed", "epochs")}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    out = arguments.out / "-".join(map(str, [arguments.study, *chosen.values()]))
    settings = chosen | {"split": "none", "refit": "none"}
    if arguments.study == "cost":
        flags = [f"--{name}={value}" for name, value in chosen.items()]
        print_rows(cost(arguments.rows, out / str(arguments.rows), flags))
    elif not arguments.data:
        parser.error("this study needs its data")
    elif arguments.study == "weeks":
        print_rows(weeks(arguments.data, out, settings, arguments.scratch))
    else:
        print_rows(tenth(arguments.data, out, settings, arguments.chains))


if __name__ == "__main__":
    main()
