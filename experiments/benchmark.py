"""Times ncf_jax, a tuned PyTorch loop and RecBole in turns, on the same model, data and batch size.

    python experiments/benchmark.py ML-1M --out runs/benchmark [--rounds 5] [--only batch-256 top-10]
    python experiments/benchmark.py ML-1M --no-peers            # ncf_jax alone
    python experiments/benchmark.py ML-1M --against TREE        # this checkout of ncf_jax against another
    python experiments/benchmark.py ML-1M --least-squares ...   # against implicit and irspack: least_squares.py

Every timing is a fresh process. Sampling and shuffling count for all, and compiling for none. Each PyTorch
variant has one trial and the best two have three; the fastest is then timed. Where its Adam follows another
rule than ncf_jax's choice, ncf_jax is also timed with that rule. The peers and the generated data are kept in
OUT. Every tool trains for a few seconds only, ncf_jax through `ncf profile`.
"""

import argparse
import json
import os
import statistics
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.common import (
    NVIDIA_FACTORS,
    NVIDIA_LAYERS,
    NVIDIA_ROWS,
    Row,
    make_parser,
    markdown,
    ncf_command,
    new_figure,
    print_rows,
    run_measured,
    save_pairs,
    seconds_of,
)
from support.peers import python_of, run_peer

import ncf_jax as ncf

ROOT = Path(__file__).resolve().parents[1]
OPTIMIZERS = ("fused Adam", "SparseAdam", "compiled, fused Adam", "compiled, SparseAdam")
BLOCKS = ("blocks of 4", "blocks of 16", "blocks of 64", "compiled, blocks of 20")
RULES = {"dense": "dense Adam", "sparse": "Adam on touched rows", "sharded": "Adam on touched rows"}


@dataclass(frozen=True)
class Case:
    batch_size: int
    generated: tuple[int, int, int] | None = None  # users, items and interactions, in place of ML-1M
    factors: int = 8
    layers: tuple[int, ...] = (64, 32, 16, 8)
    ranking: bool = False

    def operations(self, items: int) -> float:
        """Floating-point operations in the MLP's matmuls for a sample, or for a user's list."""
        half, deeper = self.layers[0] // 2 * self.layers[1], sum(a * b for a, b in pairwise(self.layers[1:]))
        return 2 * deeper * items if self.ranking else 6 * (deeper + half + half / 5)


CASES = {
    "batch-256": Case(256),
    "batch-4096": Case(4096),
    "nvidia-shape": Case(2048, (*NVIDIA_ROWS, 20 * NVIDIA_ROWS[0]), NVIDIA_FACTORS, NVIDIA_LAYERS),
    "2m-users": Case(4096, (2_000_000, 200_000, 40_000_000)),
    "top-10": Case(4096, ranking=True),
}


class Timing(NamedTuple):
    rate: float
    peak: float
    how: str


Tools = dict[str, Callable[[], Timing]]


def ranking_rate(run: str) -> float:
    """Users a second, on a device for each core. This runs in a process of its own."""
    model = ncf.load(run, devices=os.cpu_count())
    return len(model.users) / min(seconds_of(model.recommend) for _ in range(3))


def time_ncf(name: str, store: Path, tables: str = "auto", tree: Path = ROOT) -> Timing:
    case, environment = CASES[name], os.environ | {"PYTHONPATH": str(tree), "NCF_CACHE": str(store.parent)}
    run_there = partial(run_measured, env=environment, cwd=tree)
    flags = [
        store,
        "--preset",
        "paper",
        "--split",
        "none",
        "--tables",
        tables,
        "--batch-size",
        case.batch_size,
    ]
    flags += ["--factors", case.factors, "--layers", *case.layers, "--quiet"]
    if case.ranking:
        if not (run := Path(f"{store}-run-{zlib.crc32(bytes(tree)):08x}")).exists():
            run_there(ncf_command("train", *flags, "--epochs", 1, "--out", run))
        output, _, peak = run_there([sys.executable, Path(__file__).resolve(), run, "--rank"])
        return Timing(float(output), peak, "lists of ids")
    output, _, peak = run_there(ncf_command("profile", *flags, "--json"))
    profile = json.loads(output)
    return Timing(profile["samples_per_second"], peak, RULES[profile["tables"]])


def time_torch(case: Case, store: Path, variant: str) -> Timing:
    request = {
        "pairs": f"{store}.npz",
        "factors": case.factors,
        "layers": case.layers,
        "batch_size": case.batch_size,
    }
    (rate,), peak = run_peer("torch", python_of("torch", store.parent), **request, variant=variant)
    return Timing(rate, peak, variant)


def time_recbole(case: Case, store: Path) -> Timing:
    settings = {
        "mf_embedding_size": case.factors,
        "mlp_embedding_size": case.layers[0] // 2,
        "dropout_prob": 0,
    }
    request = settings | {"mlp_hidden_size": case.layers[1:], "train_batch_size": case.batch_size}
    (rate,), peak = run_peer(
        "recbole", python_of("recbole", store.parent), pairs=f"{store}.npz", settings=request
    )
    return Timing(rate, peak, RULES["dense"])


def matmul_peak() -> float:
    """Operations a second in a large float32 matrix product, on all cores."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(seconds_of(lambda: matrix @ matrix) for _ in range(3))


def fastest_variant(name: str, store: Path) -> str:
    case = CASES[name]
    trials = {each: [time_torch(case, store, each).rate] for each in (BLOCKS if case.ranking else OPTIMIZERS)}
    finalists = sorted(trials, key=trials.__getitem__)[-2:]
    for each in 2 * finalists:
        trials[each].append(time_torch(case, store, each).rate)
    for each, rates in trials.items():
        print(f"{name}: PyTorch's trials with {each}:", *map(round, rates), file=sys.stderr)
    return max(finalists, key=lambda each: statistics.median(trials[each]))


def with_peers(name: str, store: Path) -> Tools:
    case, best = CASES[name], fastest_variant(name, store)
    tools: Tools = {
        "ncf_jax": partial(time_ncf, name, store),
        "PyTorch": partial(time_torch, case, store, best),
    }
    alike = "sparse" if "SparseAdam" in best else "dense"
    if not case.ranking and tools["ncf_jax"]().how != RULES[alike]:
        tools["ncf_jax, like for like"] = partial(time_ncf, name, store, alike)
    if name == "batch-256":
        tools["RecBole"] = partial(time_recbole, case, store)
    return tools


def compare(name: str, store: Path, tools: Tools, rounds: int, baseline: str | None) -> list[Row]:
    timings: dict[str, list[Timing]] = {tool: [] for tool in tools}
    peaks = []
    for number in range(rounds):
        # The order alternates, so that a machine whose speed drifts favours no tool.
        for tool in reversed(tools) if number % 2 else tools:
            timings[tool].append(tools[tool]())
        peaks.append(matmul_peak())

    medians = {tool: statistics.median(each.rate for each in taken) for tool, taken in timings.items()}
    share = CASES[name].operations(len(ncf.read(store).items)) / statistics.median(peaks)
    return [
        {"Case": name, "Tool": tool, "How": taken[0].how, "Median": round(medians[tool])}
        | {"Range": f"{min(taken).rate:,.0f} to {max(taken).rate:,.0f}"}
        | ({f"Times {baseline}": f"{medians[tool] / medians[baseline]:.2f}"} if baseline else {})
        | {"Peak GB": f"{max(each.peak for each in taken):.1f}"}
        | {"Of the matmul peak": f"{medians[tool] * share:.0%}"}
        for tool, taken in timings.items()
    ]


def store_of(case: Case, ml_1m: str, out: Path, against: Path | None) -> Path:
    """Any other tree writes it last, since an older one cannot open a newer format."""
    tree = (against or ROOT).resolve()
    run_there = partial(run_measured, env=os.environ | {"PYTHONPATH": str(tree)}, cwd=tree)
    if not case.generated:
        ncf.prepare(ml_1m, store := out / "ml-1m", overwrite=True)
        if against:
            run_there(ncf_command("prepare", Path(ml_1m).resolve(), "--out", store, "--overwrite"))
    elif not (store := out / "demo-{}-{}-{}".format(*case.generated)).exists():
        code = f"import sys, ncf_jax as ncf; ncf.prepare(ncf.demo{case.generated}, sys.argv[1])"
        run_there([sys.executable, "-c", code, store])
    return store


def draw(rows: list[Row], path: Path) -> None:
    ours = [row for row in rows if row["Tool"].startswith("ncf_jax")][::-1]
    figure, axes = new_figure(height=3)
    names = [row["Case"] + row["Tool"].removeprefix("ncf_jax") for row in ours]
    axes.bar_label(axes.barh(names, [float(row["Times PyTorch"]) for row in ours]), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="speed of ncf_jax, where the tuned PyTorch loop is 1")
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", nargs="+", choices=list(CASES), help="these cases alone")
    parser.add_argument("--rounds", type=int, default=5)
    against = parser.add_mutually_exclusive_group()
    against.add_argument("--no-peers", action="store_true", help="time ncf_jax alone")
    against.add_argument(
        "--against", type=Path, metavar="TREE", help="time the ncf_jax of this checkout in place of the peers"
    )
    against.add_argument(
        "--least-squares", nargs=argparse.REMAINDER, help="run least_squares.py on ML-1M, with what follows"
    )
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.least_squares is not None:
        import least_squares  # which alone needs pandas

        return least_squares.main([arguments.ml_1m, *arguments.least_squares])
    if arguments.rank:
        return print(ranking_rate(arguments.ml_1m))
    if arguments.against and not (arguments.against / "ncf_jax/__init__.py").exists():
        parser.error(f"--against needs a checkout of ncf_jax, and {arguments.against} holds no such package")

    baseline = None if arguments.no_peers else "the other tree" if arguments.against else "PyTorch"
    rows = []
    for name in arguments.only or CASES:
        store = store_of(CASES[name], arguments.ml_1m, arguments.out.resolve(), arguments.against)
        tools: Tools = {"ncf_jax": partial(time_ncf, name, store)}
        if arguments.against:
            tools["the other tree"] = partial(time_ncf, name, store, tree=arguments.against.resolve())
        elif not arguments.no_peers:
            save_pairs(Path(f"{store}.npz"), ncf.read(store))
            tools = with_peers(name, store)
        rows += (found := compare(name, store, tools, arguments.rounds, baseline))
        print(markdown(found), file=sys.stderr)
    print("Samples a second, or for top-10 users a second.\n")
    print_rows(rows)
    if baseline == "PyTorch":
        draw(rows, arguments.out / "benchmark.png")


if __name__ == "__main__":
    main()
