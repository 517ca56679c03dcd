"""Times ncf_jax, a tuned PyTorch loop and RecBole in turns, on the same model, data and batch size.

    python experiments/benchmark.py ML-1M --out runs/benchmark [--rounds 5] [--only batch-256 top-10]

Every turn is a fresh process. Sampling and shuffling count for all, and compiling for none. Each PyTorch
variant has a trial turn and the best two have three; the fastest then takes the turns. Where its Adam follows
another rule than ncf_jax's choice, ncf_jax also takes turns with that rule. The peers are installed into OUT.
"""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import (
    NVIDIA_FACTORS,
    NVIDIA_LAYERS,
    NVIDIA_ROWS,
    Row,
    make_parser,
    markdown,
    new_figure,
    print_rows,
    rate_of,
    run_measured,
    save_pairs,
    seconds_of,
)
from peers import python_of, run_peer

import ncf_jax as ncf

OPTIMIZERS = ("fused Adam", "SparseAdam", "compiled, fused Adam", "compiled, SparseAdam")
BLOCKS = ("blocks of 4", "blocks of 16", "blocks of 64", "compiled, blocks of 20")
RULES = {"dense": "dense Adam", "sparse": "Adam on touched rows"}


@dataclass(frozen=True)
class Case:
    batch_size: int
    generated: tuple[int, int, int] | None = None  # users, items and interactions, in place of ML-1M
    factors: int = 8
    layers: tuple[int, ...] = (64, 32, 16, 8)
    ranking: bool = False

    def operations(self, items: int) -> float:
        """Floating-point operations in the MLP's products for a sample, or for a user's list."""
        half, deeper = self.layers[0] // 2 * self.layers[1], sum(a * b for a, b in pairwise(self.layers[1:]))
        return 2 * deeper * items if self.ranking else 6 * (deeper + half + half / 5)


CASES = {
    "batch-256": Case(256),
    "batch-4096": Case(4096),
    "nvidia-shape": Case(2048, (*NVIDIA_ROWS, 277_000), NVIDIA_FACTORS, NVIDIA_LAYERS),
    "2m-users": Case(4096, (2_000_000, 200_000, 3_000_000)),
    "top-10": Case(4096, ranking=True),
}


class Turn(NamedTuple):
    rate: float
    peak: float
    how: str


def own_turn(case: Case, store: str, tables: str) -> None:
    """In a process of its own, which ends before anything is loaded back."""
    settings: dict[str, Any] = {
        "preset": "paper",
        "split": "none",
        "epochs": 1,
        "tables": tables,
        "quiet": True,
    }
    settings |= {"factors": case.factors, "layers": case.layers, "batch_size": case.batch_size}
    if case.ranking:
        model = ncf.train(store, f"{store}-run", **settings)
        print(
            json.dumps(
                [len(model.users) / min(seconds_of(model.recommend) for _ in range(3)), "lists of ids"]
            )
        )
        return

    def stop(epoch: Row) -> None:
        print(json.dumps([rate_of([epoch]), RULES[epoch["tables"]]]))
        sys.exit()

    ncf.train(store, on_epoch=stop, **settings)


def ncf_turn(name: str, store: Path, tables: str) -> Turn:
    cache = {"JAX_COMPILATION_CACHE_DIR": str(store.with_name("compiled"))}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    output, _, peak = run_measured(
        [sys.executable, __file__, store, "--turn", name, tables], env=os.environ | cache
    )
    rate, how = json.loads(output)
    return Turn(rate, peak, how)


def torch_turn(case: Case, store: Path, variant: str) -> Turn:
    request = {
        "pairs": f"{store}.npz",
        "factors": case.factors,
        "layers": case.layers,
        "batch_size": case.batch_size,
    }
    (rate,), peak = run_peer("torch", python_of("torch", store.parent), **request, variant=variant)
    return Turn(rate, peak, variant)


def recbole_turn(case: Case, store: Path) -> Turn:
    settings = {
        "mf_embedding_size": case.factors,
        "mlp_embedding_size": case.layers[0] // 2,
        "dropout_prob": 0,
    }
    request = settings | {"mlp_hidden_size": case.layers[1:], "train_batch_size": case.batch_size}
    (rate,), peak = run_peer(
        "recbole", python_of("recbole", store.parent), pairs=f"{store}.npz", settings=request
    )
    return Turn(rate, peak, RULES["dense"])


def product_rate() -> float:
    """Operations a second in a large float32 matrix product, on all cores."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(seconds_of(lambda: matrix @ matrix) for _ in range(3))


def fastest_variant(name: str, store: Path) -> str:
    case = CASES[name]
    trials = {each: [torch_turn(case, store, each).rate] for each in (BLOCKS if case.ranking else OPTIMIZERS)}
    finalists = sorted(trials, key=trials.__getitem__)[-2:]
    for each in 2 * finalists:
        trials[each].append(torch_turn(case, store, each).rate)
    for each, rates in trials.items():
        print(f"{name}: PyTorch's trials with {each}:", *map(round, rates), file=sys.stderr)
    return max(finalists, key=lambda each: statistics.median(trials[each]))


def compare(name: str, store: Path, rounds: int) -> list[Row]:
    case, best = CASES[name], fastest_variant(name, store)
    sides: dict[str, Callable[[], Turn]] = {
        "ncf_jax": partial(ncf_turn, name, store, "auto"),
        "PyTorch": partial(torch_turn, case, store, best),
    }
    turns = {side: [take()] for side, take in sides.items()}
    alike = "sparse" if "SparseAdam" in best else "dense"
    if not case.ranking and turns["ncf_jax"][0].how != RULES[alike]:
        sides["ncf_jax, like for like"] = partial(ncf_turn, name, store, alike)
    if name == "batch-256":
        sides["RecBole"] = partial(recbole_turn, case, store)
    products = []
    for done in range(rounds):
        for side, take in sides.items():
            if len(turns.setdefault(side, [])) == done:
                turns[side].append(take())
        products.append(product_rate())

    medians = {side: statistics.median(each.rate for each in taken) for side, taken in turns.items()}
    share = case.operations(len(ncf.read(store).items)) / statistics.median(products)
    return [
        {"Case": name, "Tool": side, "How": taken[0].how, "Median": round(medians[side])}
        | {"Range": f"{min(taken).rate:,.0f} to {max(taken).rate:,.0f}"}
        | {"Times PyTorch": round(medians[side] / medians["PyTorch"], 2)}
        | {
            "Peak GB": f"{max(each.peak for each in taken):.1f}",
            "Of the product rate": f"{medians[side] * share:.0%}",
        }
        for side, taken in turns.items()
    ]


def draw(rows: list[Row], path: Path) -> None:
    ours = [row for row in rows if row["Tool"].startswith("ncf_jax")][::-1]
    figure, axes = new_figure(height=3)
    names = [row["Case"] + row["Tool"].removeprefix("ncf_jax") for row in ours]
    axes.bar_label(axes.barh(names, [row["Times PyTorch"] for row in ours]), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="speed of ncf_jax, where the tuned PyTorch loop is 1")
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", nargs="+", choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turn", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.turn:
        return own_turn(CASES[arguments.turn[0]], arguments.ml_1m, arguments.turn[1])

    rows = []
    for name in arguments.only or CASES:
        generated = CASES[name].generated
        store = arguments.out.resolve() / (name if generated else "ml-1m")
        data = ncf.prepare(ncf.demo(*generated) if generated else arguments.ml_1m, store, overwrite=True)
        save_pairs(Path(f"{store}.npz"), data)
        rows += (found := compare(name, store, arguments.rounds))
        print(markdown(found), file=sys.stderr)
    print("Samples a second, or for top-10 users a second.\n")
    print_rows([row | {"Times PyTorch": f"{row['Times PyTorch']:.2f}"} for row in rows])
    draw(rows, arguments.out / "benchmark.png")


if __name__ == "__main__":
    main()
