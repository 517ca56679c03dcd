"""Trains the paper's models and the baselines on ML-1M, and writes their table and figure.

    python experiments/reproduce.py ML-1M --out runs/reproduce [--factors 8 16 32 64] [--only paper]

The same command again goes on where it was stopped, so after changing the code choose a new --out. Validation
chooses every checkpoint.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import baselines
from support.common import Row, cached, make_parser, markdown, new_figure

import ncf_jax as ncf

# HR@10 and NDCG@10. docs/results.md says where each was read.
PUBLISHED = {
    "Popularity": (0.4533, 0.2542),
    "EASE": (0.7192, 0.4494),
    "GMF, 32": (0.708, 0.429),
    "MLP, 8": (0.671, 0.399),
    "MLP, 16": (0.684, 0.410),
    "MLP, 32": (0.692, 0.425),
    "MLP, 64": (0.702, 0.426),
    "NeuMF, 8": (0.688, 0.410),
    "NeuMF, 16": (0.696, 0.420),
    "NeuMF, 32": (0.701, 0.425),
    "NeuMF, 64": (0.705, 0.426),
    "NeuMF, 8, pre-trained": (0.684, 0.403),
    "NeuMF, 16, pre-trained": (0.707, 0.426),
    "NeuMF, 32, pre-trained": (0.726, 0.445),
    "NeuMF, 64, pre-trained": (0.730, 0.447),
}
RECIPE: dict[str, Any] = {"preset": "paper", "batch_size": 2048, "patience": 4}
# Plain SGD, as in the paper. Gradients are means over a batch, so the rate grows with it.
AFTER_PRETRAINING: dict[str, Any] = {"optimizer": "sgd", "learning_rate": 0.008, "epochs": 3}
FIGURES = ("HR@10", "NDCG@10", "HR@10, all items", "NDCG@10, all items")


def figures(evaluate: Callable[..., ncf.Evaluation], of: str = "metrics") -> Row:
    results = [getattr(evaluate(candidates=candidates), of) for candidates in ("given", "all")]
    return dict(zip(FIGURES, (each[name] for each in results for name in ("hr@10", "ndcg@10")), strict=True))


def trained(data: str, run: Path, **settings: Any) -> Row:
    return dict(
        cached(run.with_name(f"{run.name}.json"), lambda: figures(ncf.train(data, run, **settings).evaluate))
    )


def paper_rows(data: str, out: Path, sizes: list[int]) -> Iterator[tuple[str, Row]]:
    for factors in sizes:
        recipe = RECIPE | {"factors": factors, "layers": (8 * factors, 4 * factors, 2 * factors, factors)}
        for name in ("GMF", "MLP", "NeuMF"):
            yield f"{name}, {factors}", trained(data, out / f"{name}-{factors}", model=name.lower(), **recipe)
        recipe |= {"pretrained_gmf": out / f"GMF-{factors}", "pretrained_mlp": out / f"MLP-{factors}"}
        fused = trained(data, out / f"fused-{factors}", **recipe | AFTER_PRETRAINING)
        yield f"NeuMF, {factors}, pre-trained", fused


def baseline_rows(data: str, out: Path) -> Iterator[tuple[str, Row]]:
    split = ncf.split(data)

    def evaluated(name: str) -> Row:
        setting = cached(out / f"{name}-setting.json", lambda: baselines.tune(name, split))
        evaluate = partial(ncf.evaluate, baselines.refitted(name, split, setting), split)
        return {name: figures(evaluate), "Popularity": figures(evaluate, "popularity")}

    results = {name: cached(out / f"{name}.json", partial(evaluated, name)) for name in baselines.BASELINES}
    yield "Popularity", results["EASE"]["Popularity"]
    yield from ((name, result[name]) for name, result in results.items())


def draw(results: dict[str, Row], path: Path) -> None:
    names = [name for name in results if name != "Popularity"][::-1]
    figure, axes = new_figure(2, height=1.2 + 0.25 * len(names))
    for column, each in enumerate(axes):
        each.plot([results[name][FIGURES[column]] for name in names], names, "o", label="measured here")
        known = [name for name in names if name in PUBLISHED]
        each.plot([PUBLISHED[name][column] for name in known], known, "k|", markersize=11, label="published")
        each.set(xlabel=f"{FIGURES[column]} against 99 given negatives")
        each.grid(axis="y", alpha=0.3)
    axes[1].tick_params(labelleft=False)
    axes[1].legend(loc="center right")
    figure.savefig(path)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--factors", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--only", nargs="+", choices=["baselines", "paper"])
    arguments = parser.parse_args()
    data, out = arguments.ml_1m, arguments.out
    parts = {
        "baselines": baseline_rows(data, out),
        "paper": paper_rows(data, out, arguments.factors),
    }
    results = {name: row for part in arguments.only or parts for name, row in parts[part]}
    published = {name: "{:.3f} / {:.3f}".format(*pair) for name, pair in PUBLISHED.items()}
    table = markdown(
        [{"Model": name, **row, "Published": published.get(name, "")} for name, row in results.items()]
    )
    (out / "results.md").write_text(table)
    draw(results, out / "results.png")
    print(table)


if __name__ == "__main__":
    main()
