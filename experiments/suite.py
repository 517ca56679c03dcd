"""The presets, the baselines and implicit's ALS on the real sets, in one table and one plot.

    python experiments/suite.py FOLDER --plot suite.png

FOLDER holds the sets under the names in SETS, and those that it lacks are left out. Each set gets the default
unless it consists of sessions. --presets adds presets without the re-ranker, and --first-stage shows only
what the gradient steps add to least squares, with a sample of the sessions. Each run is a whole process of
`ncf train`, and the same command again goes on where it was stopped, so after changing the code choose a new --out.
"""

import itertools
import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import baselines
import numpy as np
from support.common import Row, cached, make_parser, ncf_command, new_figure, print_rows, run_measured

import ncf_jax as ncf


class Set(NamedTuple):
    """`flags` say how it is read and split, and `protocol` holds the arguments of `evaluate`.

    `chosen` has what `auto` finds by itself, and any other preset must be told.
    """

    path: str
    flags: str = ""
    preset: str = "auto"
    metrics: tuple[str, ...] = ("ndcg@10",)
    protocol: dict[str, Any] = {}  # noqa: RUF012
    chosen: str = ""


REPEATS, SESSIONS = {"keep_seen": True}, ("hr@20", "mrr@20")
SETS = {
    "complete-journey": Set("complete-journey/transactions.parquet", protocol=REPEATS, chosen="--horizon 7d"),
    "online-retail": Set("online-retail/log.csv.gz", "--horizon 14d", protocol=REPEATS),
    "deskdrop": Set("deskdrop/log.csv.gz", protocol=REPEATS, chosen="--horizon 7d"),
    "tafeng": Set("tafeng/log.csv.gz", metrics=("recall@10",), protocol=REPEATS, chosen="--horizon next"),
    "diginetica": Set("diginetica", "--horizon next", "next", SESSIONS, REPEATS | {"successive": 1}),
    "retailrocket-sessions": Set(
        "retailrocket-sessions", "--horizon next", "next", SESSIONS, REPEATS | {"successive": 2}
    ),
    "tmall": Set(
        "tmall/events.csv.gz",
        "--split none",
        metrics=("hr@10",),
        protocol={"data": "tmall/later-purchases.csv"},
        chosen="--target buy",
    ),
    "ml-1m-sasrec": Set("ml-1m-sasrec/log.csv.gz", metrics=("hr@10", "ndcg@10")),
    "amazon-beauty": Set("amazon-beauty/log.csv.gz", metrics=("hr@10", "ndcg@10")),
    "yelp2018": Set("yelp2018", "-k 20", metrics=("recall@20", "ndcg@20")),
    "ml-1m-he": Set("ml-1m-he", metrics=("hr@10", "ndcg@10")),
    "ml-100k": Set("ml-100k/u.data"),
    "ml-latest-small": Set("ml-latest-small/ratings.csv"),
    "lastfm": Set("lastfm/user_artists.dat"),
}
ALS_GRID: dict[str, Any] = {"factors": (64,), "regularization": (10, 60), "alpha": (2, 8)}


def measure(folder: Path, case: Set, run: Path, flags: list[str]) -> Row:
    """The seconds are the CPU's, and are None for a run that was resumed."""
    is_new, before = not run.exists(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    flags = flags if "auto" in flags else [*flags, *case.chosen.split()]
    run_measured(ncf_command("train", folder / case.path, "--out", run, *case.flags.split(), *flags))
    seconds = round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) if is_new else None
    protocol = case.protocol | ({"data": folder / case.protocol["data"]} if "data" in case.protocol else {})
    k = int(case.metrics[0].partition("@")[2])
    model = ncf.load(run)
    return {"seconds": seconds, "history": model.history} | model.evaluate(k, **protocol).to_dict()


def first_stage(name: str, case: Set, run: Row) -> Row:
    """What the gradient steps add to their start on validation, and the test figure of the better."""
    metric, row = case.metrics[0], {"Data": name}
    for phase in ("least-squares", "sgd"):
        lines = [
            line["validation"] for line in run["history"] if line["phase"] == phase and "validation" in line
        ]
        ndcgs = [value for line in lines for key, value in line.items() if key.startswith("ndcg@")]
        row[f"Validation NDCG, {phase}"] = f"{max(ndcgs):.4f}" if ndcgs else ""
    row |= {"Test metric": metric, "Test": f"{run['metrics'][metric]:.3f}"}
    return row | {
        "95%": "{:.3f} to {:.3f}".format(*run["intervals"][metric]),
        "CPU seconds": run["seconds"] or "",
    }


def als(case: Set, run: Path) -> Row:
    """Tuned on validation for all items and for new ones, and fitted again with it. It has no vector for a session."""
    split, k, results = ncf.load(run).split, int(case.metrics[0].partition("@")[2]), {}
    grid = [dict(zip(ALS_GRID, values, strict=True)) for values in itertools.product(*ALS_GRID.values())]
    scorers = [baselines.als(split.matrix(), **setting) for setting in grid]
    for keep_seen in {False, case.protocol.get("keep_seen", False)}:
        evaluate = partial(ncf.evaluate, split=split, k=k, keep_seen=keep_seen)
        best = np.argmax([evaluate(scorer, on="validation")[f"ndcg@{k}"] for scorer in scorers])
        results["all" if keep_seen else "new"] = evaluate(
            baselines.refitted("ALS", split, grid[best])
        ).metrics
    return results


def rows_of(
    name: str, case: Set, runs: dict[str, Row], peer: Row
) -> Iterator[tuple[str, dict[str, Row | None]]]:
    """A line for all items and, where there are repeats, one for the new ones. Each has the metrics by method."""
    first = next(iter(runs.values()))
    for kind in ["all", *["new"] * ("new" in first["breakdown"])]:
        found = {label: run if kind == "all" else run["breakdown"]["new"] for label, run in runs.items()}
        result = next(iter(found.values()))
        methods = {label: run["metrics"] for label, run in found.items()} | {
            "Popularity": result["popularity"]
        }
        methods |= {"Recent popularity": result["baselines"]["recent_popularity"]}
        methods |= {
            "Own history": result["baselines"].get("own_history"),
            "ALS": peer.get(kind, peer.get("new")),
        }
        yield name + ", new items" * (kind == "new"), methods


def plot(ratios: dict[str, dict[str, float]], path: Path) -> None:
    figure, axes = new_figure(height=1.2 + 0.32 * len(ratios))
    figure.set_figwidth(9)
    methods = dict.fromkeys(method for line in ratios.values() for method in line)
    for method, marker in zip(methods, itertools.cycle("osD^vP*X"), strict=False):
        points = [(line[method], place) for place, line in enumerate(ratios.values()) if method in line]
        axes.scatter(*zip(*points, strict=True), label=method, marker=marker, zorder=2)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(xlabel="The first metric, as a share of that of ncf_jax", xlim=(-0.02, None))
    axes.axvline(1, color="grey", linewidth=1)
    axes.grid(axis="y", alpha=0.3)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=5)
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS), metavar="SET")
    parser.add_argument("--presets", nargs="+", default=[], choices=["fast", "best", "next", "paper"])
    parser.add_argument("--first-stage", action="store_true", help="only `fast`, without the re-ranker")
    parser.add_argument("--seed", type=int, default=0, help="each seed needs an --out of its own")
    parser.add_argument("--no-als", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/suite"))
    parser.add_argument("--plot", type=Path)
    arguments, table, ratios = parser.parse_args(), [], {}
    for name, case in SETS.items():
        if name not in arguments.only or not (arguments.folder / case.path).exists():
            continue
        case = case._replace(flags=f"{case.flags} --seed {arguments.seed}")
        if arguments.first_stage:
            run = arguments.out / f"{name}-fast"
            case = case._replace(protocol=case.protocol | {"quick": "successive" in case.protocol})
            result = cached(
                run.with_suffix(".json"),
                partial(measure, arguments.folder, case, run, ["--preset", "fast", "--no-rerank"]),
            )
            table.append(first_stage(name, case, result))
            continue
        flags = {"ncf_jax": ["--preset", case.preset]}
        flags |= {f"`{preset}` alone": ["--preset", preset, "--no-rerank"] for preset in arguments.presets}
        runs, peer = {}, {}
        for number, (label, own) in enumerate(flags.items()):
            run = arguments.out / (name + f"-{own[1]}" * bool(number))
            try:
                runs[label] = cached(
                    run.with_name(f"{run.name}.json"), partial(measure, arguments.folder, case, run, own)
                )
            except SystemExit:  # as where `next` refuses a set without times
                if not number:
                    raise
        if not (arguments.no_als or case.protocol.keys() & {"successive", "data"}):
            peer = cached(arguments.out / f"{name}-als.json", partial(als, case, arguments.out / name))
        for line, methods in rows_of(name, case, runs, peer):
            cells = {
                method: " / ".join(f"{found[metric]:.3f}" for metric in case.metrics)
                for method, found in methods.items()
                if found
            }
            head = {"Data": line, "Metrics": " / ".join(case.metrics), "Preset": f"`{case.preset}`"}
            table.append(head | {"CPU seconds": (line == name and runs["ncf_jax"]["seconds"]) or ""} | cells)
            ours, *others = ((method, found[case.metrics[0]]) for method, found in methods.items() if found)
            ratios[line] = {method: value / ours[1] for method, value in others}
    print_rows(table)
    if arguments.plot:
        plot(ratios, arguments.plot)


if __name__ == "__main__":
    main()
