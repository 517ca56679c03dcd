"""Times the least-squares phase beside the ALS of implicit and of irspack, as quality against wall time.

    python experiments/least_squares.py ML-1M YELP2018 --scale 0.1 [--only quality whole cores growth]

quality  On each DATA and on the generated log: when each tool reaches the validation figure at which the faster
         peer levels off. The peers are tuned on validation. Only iterations are timed, with ncf_jax's start, and no
         compiling or set-up. The generated log has one round, and its peers are searched on a tenth of it.
whole    On the generated log: the whole process of `ncf train` against implicit's fit of 7 iterations, and the
         recall of the next day's events.
cores    The phase on two cores against one.
growth   The phase on the generated log against a tenth of it.

The log is that of night.py, where scale 0.1 is 1M users, 100,000 items and 10M events. OUT keeps the stores and the
peers' validation figures, so the same command goes on where it was stopped, and later only repeats the timings.
"""

import json
import os
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from support import als
from support.als import METRIC, PEERS
from support.common import (
    Row,
    cached,
    history_of,
    make_parser,
    ncf_command,
    new_figure,
    print_rows,
    run_measured,
    save_pairs,
)

import ncf_jax as ncf
from ncf_jax.runs.folder import Run

# Without recency, all tools solve the same problem.
PHASE, PHASE_ALONE = "least-squares", ("--recency", 0, "--epochs", 0, "--iterations")
LEVEL = 0.99  # a peer has levelled off at this share of its best figure
UNTUNED = {"factors": 64, "alpha": 40, "reg": 10}  # implicit's settings in night.py
RECALL_AT, USERS_FOR_RECALL = (10, 100), 10_000
Tuned = tuple[Row, list[float]]  # a setting, and its figure after each iteration


class Data(NamedTuple):
    """`folder` holds its store, and all that is cached for it."""

    name: str
    folder: Path
    flags: tuple[str, ...] = ()
    scale: float = 0.0  # of a generated log


class Curve(NamedTuple):
    """The seconds up to the end of each iteration, and the validation figure there."""

    seconds: np.ndarray
    figures: list[float]

    @classmethod
    def of(cls, rounds: list[list[float]], figures: list[float]) -> "Curve":
        return cls(np.median(np.cumsum(rounds, axis=1), axis=0), figures)

    def seconds_to(self, target: float) -> float:
        reached = self.seconds[np.array(self.figures) >= target]
        return float(reached[0]) if len(reached) else np.inf


def stored(source: Path, out: Path) -> Data:
    if not (out / source.name / "store").exists():
        run_measured(ncf_command("prepare", source, "--out", out / source.name / "store"))
    return Data(source.name, out / source.name)


def generated(scale: float, out: Path) -> Data:
    if not ((folder := out / f"scale-{scale:g}") / "store").exists():
        night = Path(__file__).with_name("night.py")
        run_measured([sys.executable, night, "--scale", scale, "--out", out, "--only", "generate"])
        run_measured(ncf_command("prepare", folder / "log.csv", "--out", folder / "store"))
    return Data(f"{round(scale * 10**7):,} generated users", folder, ("--split", "last"), scale)


def train(data: Data, *flags: object, prefix: Sequence[object] = ()) -> tuple[float, float]:
    """The wall seconds and the peak gigabytes of a whole process, which writes the run in the data's folder."""
    flags = (
        data.folder / "store",
        "--out",
        data.folder / "run",
        "--overwrite",
        *("--preset", "fast", "--no-catch-up"),
        "--quiet",
        *flags,
    )
    return run_measured([*prefix, *ncf_command("train", *flags)])[1:]


def run_phase(
    data: Data, iterations: int, *flags: object, prefix: Sequence[object] = ()
) -> tuple[list[Row], float]:
    """The phase's lines of the log, and the peak gigabytes."""
    _, peak = train(data, *data.flags, *PHASE_ALONE, iterations, *flags, prefix=prefix)
    lines = history_of(data.folder / "run")
    return [line for line in lines if line.get("phase") == PHASE and "validation" in line], peak


def seconds_an_iteration(lines: list[Row]) -> float:
    return float(statistics.median(line["train_seconds"] for line in lines))


def describe(setting: Row) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in setting.items())


def validation_of(data: Data) -> tuple[als.Validation, int]:
    """That of the run in the data's folder, and the run's width."""
    run = Run.open(data.folder / "run")
    return als.Validation.of(run, data.folder / "train.npz"), run.config.model.factors


def search_tenth(data: Data, candidates: str | int, width: int, options: Any) -> dict[str, als.Place]:
    """Each peer's best place. The log's genres grow with the root of its size, so the width does too."""
    tenth = generated(data.scale / 10, options.out)
    run_phase(tenth, 1, "--candidates", candidates)
    validation, narrow = validation_of(tenth)[0], round(width / 10**0.5)
    found = {tool: als.tune(tool, validation, [narrow], options.tuning_iterations) for tool in PEERS}
    return {tool: (width, *place[1:]) for tool, place in found.items()}


def tuned_peers(data: Data, validation: als.Validation, width: int, options: Any) -> dict[str, Tuned]:
    def with_figures(tool: str, place: als.Place) -> Tuned:
        setting = als.setting_at(tool, validation.split, *place)
        measure = partial(validation.figures, tool, setting, range(1, options.iterations + 1))
        name = f"curve-{als.name_of(tool, setting, options.iterations)}.json"
        return setting, cached(validation.cache / name, measure)

    if data.scale:
        search = partial(search_tenth, data, validation.candidates, width, options)
        places = cached(validation.cache / f"search-{width}-{options.tuning_iterations}.json", search)
    else:
        widths = options.peer_factors or [width]
        places = {tool: als.tune(tool, validation, widths, options.tuning_iterations) for tool in PEERS}
    return {tool: with_figures(tool, places[tool]) for tool in PEERS}


def measure_curves(data: Data, options: Any) -> tuple[dict[str, Curve], dict[str, Row]]:
    """Each tool's curve and its setting. The tools take turns, and a curve has the median of their rounds."""
    own_iterations = -(-options.iterations // 2)
    lines, _ = run_phase(data, own_iterations)
    validation, width = validation_of(data)
    settings, figures = (
        {"ncf_jax": {"factors": width}},
        {"ncf_jax": [line["validation"][METRIC] for line in lines]},
    )
    for tool, tuned in tuned_peers(data, validation, width, options).items():
        settings[tool], figures[tool] = tuned
        (data.folder / f"{tool}.json").write_text(json.dumps(settings[tool]))

    times: dict[str, list[list[float]]] = {tool: [] for tool in settings}
    for number in range(1 if data.scale else options.rounds):
        lines = run_phase(data, own_iterations)[0] if number else lines
        times["ncf_jax"].append([line["train_seconds"] for line in lines])
        for tool in PEERS:
            setting = settings[tool] | {"iterations": options.iterations}
            with als.fit(tool, validation.pairs, setting, validation.rows) as fit:
                times[tool].append(fit.seconds)
    print(f"{data.name}: {len(validation.rows):,} validation users, and {validation.candidates} candidates\n")
    return {tool: Curve.of(times[tool], figures[tool]) for tool in settings}, settings


def faster_peer(curves: dict[str, Curve]) -> tuple[str, float]:
    """The one that levels off first, and its figure there."""
    levels = {tool: LEVEL * max(curves[tool].figures) for tool in PEERS}
    tool = min(PEERS, key=lambda tool: curves[tool].seconds_to(levels[tool]))
    return tool, levels[tool]


def quality(sets: list[Data], options: Any) -> None:
    figure, panels = new_figure(len(sets))
    for data, axes in zip(sets, np.atleast_1d(panels), strict=True):
        curves, settings = measure_curves(data, options)
        peer, target = faster_peer(curves)
        rows = []
        for tool, curve in curves.items():
            seconds = curve.seconds_to(target)
            rows.append(
                {
                    "Tool": tool,
                    "Setting": describe(settings[tool]),
                }
                | {f"Best {METRIC}": f"{max(curve.figures):.4f}"}
                | {"Seconds an iteration": float(np.median(np.diff(curve.seconds, prepend=0)))}
                | {f"Seconds to {target:.4f}": seconds if np.isfinite(seconds) else "never"}
                | {f"Times as soon as {peer}": f"{curves[peer].seconds_to(target) / seconds:.2f}"}
            )
            axes.plot(curve.seconds, curve.figures, marker=".", label=tool)
        print_rows(rows)
        axes.axhline(target, color="grey", linewidth=1)
        axes.set(title=data.name, xlabel="seconds", ylabel=f"validation {METRIC}", xlim=(0, None))
        axes.set_ylim(0.8 * target, 1.02 * max(max(curve.figures) for curve in curves.values()))
        axes.legend(loc="lower right")
    figure.savefig(options.out / "least-squares.png")


def recall(lists: pd.DataFrame, day: pd.DataFrame) -> Row:
    ranks = day.merge(lists, on=["user", "item"])["rank"]
    return {f"Recall@{k}": f"{(ranks <= k).sum() / len(day):.4f}" for k in RECALL_AT}


def lists_of(fit: als.Fit, iteration: int, split: ncf.Split) -> pd.DataFrame:
    (users, items), seen, k, best = fit.factors(iteration), split.matrix()[fit.rows], max(RECALL_AT), []
    for block in np.array_split(np.arange(len(users)), len(users) // 256 + 1):
        scores = users[block] @ items.T
        scores[seen[block].nonzero()] = -np.inf
        found = np.argpartition(-scores, k - 1)[:, :k]
        best.append(np.take_along_axis(found, np.argsort(-np.take_along_axis(scores, found, 1)), 1))
    ids = {"user": split.users.ids(fit.rows.repeat(k)), "item": split.items.ids(np.concatenate(best).ravel())}
    return pd.DataFrame(ids | {"rank": np.tile(np.arange(1, k + 1), len(users))})


def whole(data: Data) -> None:
    """implicit is handed a matrix of the whole log, and only its fit is timed. `quality` adds a tuned one."""
    split, day = ncf.split(data.folder / "store", split="none"), pd.read_csv(data.folder / "day.csv")
    save_pairs(pairs := data.folder / "all.npz", split)
    known = np.unique(split.users.rows(list(day["user"])))
    rows = np.sort(np.random.default_rng(0).permutation(known[known >= 0])[:USERS_FOR_RECALL])
    users = list(split.users.ids(rows))
    day = day[day["user"].isin(users)]
    settings, table = [UNTUNED], list[Row]()
    if (tuned := data.folder / "implicit.json").exists():
        settings.append(json.loads(tuned.read_text()))
    for setting in settings:
        with als.fit("implicit", pairs, setting | {"iterations": 7}, rows, [7]) as fit:
            row = {
                "Tool": f"implicit, {describe(setting)}",
                "Seconds": fit.whole_seconds,
                "Peak GB": fit.peak,
            }
            table.append(row | recall(lists_of(fit, 7, split), day))
    for flags in ((), ("--split", "none")):
        seconds, peak = train(data, *flags)
        lists = ncf.load(data.folder / "run").recommend(users, max(RECALL_AT), quiet=True).to_pandas()
        table.append(
            {"Tool": " ".join(["ncf train", *flags]), "Seconds": seconds, "Peak GB": peak}
            | recall(lists, day)
            | {"Times the first row's seconds": f"{seconds / table[0]['Seconds']:.2f}"}
        )
    print(f"{data.name}: the next day's {len(day):,} events of {len(users):,} users\n")
    print_rows(table)


def cores(data: Data, rounds: int) -> Row:
    def seconds_on(count: int) -> float:
        allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))
        return seconds_an_iteration(run_phase(data, 3, prefix=["taskset", "-c", allowed])[0])

    one, two = np.median([[seconds_on(1), seconds_on(2)] for _ in range(rounds)], axis=0).tolist()
    return {
        "Data": data.name,
        "Seconds an iteration, one core": one,
        "Two cores": two,
        "Ratio": f"{one / two:.2f}",
    }


def growth(smaller: Data, larger: Data) -> None:
    """At one width, since the default one follows the data."""
    runs = [run_phase(data, 3, "--factors", 64) for data in (smaller, larger)]
    figures = np.array([[seconds_an_iteration(lines), peak] for lines, peak in runs])
    rows = zip((smaller.name, larger.name, "Ratio"), [*figures, figures[1] / figures[0]], strict=True)
    print_rows(
        [{"Data": name, "Seconds an iteration": seconds, "Peak GB": peak} for name, (seconds, peak) in rows]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser, parts = make_parser(__doc__, ml_1m=False), ["quality", "whole", "cores", "growth"]
    parser.add_argument(
        "data", metavar="DATA", nargs="*", type=Path, help="ready splits, such as He et al.'s"
    )
    parser.add_argument("--scale", type=float, default=0.1, help="of the generated log; 0 leaves it out")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--out", type=Path, default=Path("runs/least-squares"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--iterations", type=int, default=8, help="of a peer's curve; ncf_jax takes half as many"
    )
    parser.add_argument("--tuning-iterations", type=int, default=5, help="of each fit in a peer's search")
    parser.add_argument(
        "--peer-factors", type=int, nargs="+", help="widths for the peers to choose from on DATA"
    )
    parser.add_argument(
        "--alpha", type=float, help="for ncf_jax on the generated log, in place of its rule's"
    )
    options = parser.parse_args(arguments)
    if not options.data and not options.scale:
        parser.error("name some DATA, or a --scale above 0")
    sets = [stored(source, options.out) for source in options.data]
    sets += [generated(options.scale, options.out)] if options.scale else []
    if options.scale and options.alpha:
        sets[-1] = sets[-1]._replace(flags=(*sets[-1].flags, "--alpha", str(options.alpha)))
    if "quality" in options.only:
        quality(sets, options)
    if "whole" in options.only and options.scale:
        whole(sets[-1])
    if "cores" in options.only and sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1:
        print_rows([cores(data, options.rounds) for data in sets])
    elif "cores" in options.only:
        print("Two cores against one needs Linux and two cores.", file=sys.stderr)
    if "growth" in options.only and options.scale:
        growth(generated(options.scale / 10, options.out), sets[-1])


if __name__ == "__main__":
    main()
