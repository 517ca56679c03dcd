"""What fold-in and two stages lose, and what two stages gain for a wide MLP.

    python experiments/fold_in.py ML-1M --out runs/fold-in [--only two-stages speed fold-in]

Runs are kept, so the same command again does not train them twice.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from support.common import Row, make_parser, print_rows, seconds_of

import ncf_jax as ncf

RETRIEVE = (100, 300)
QUICKLY: dict[str, Any] = {"preset": "fast", "start": "random", "epochs": 1, "split": "none"}


def table_of(split: ncf.Split, *parts: str) -> pd.DataFrame:
    tables = []
    for pairs in (getattr(split, part) for part in parts):
        columns = {"user": split.users.ids(pairs.users()), "item": split.items.ids(pairs.items)}
        tables.append(pd.DataFrame(columns | {"time": pairs.times // 10**6}))
    return pd.concat(tables, ignore_index=True)


def scores_of(lists: ncf.Frame, split: ncf.Split) -> np.ndarray:
    """What is not listed ranks last."""
    scores = np.full((len(split.users), len(split.items)), -np.inf, np.float32)
    scores[split.users.rows(lists["user"]), split.items.rows(lists["item"])] = lists["score"]
    return scores


def two_stages(data: str, out: Path) -> list[Row]:
    """Lists leave out all that a run has seen, so these runs are never shown the test items."""
    split = ncf.split(data, preset="fast")
    log = table_of(split, "train", "validation")
    model, retriever = (
        ncf.train(
            log,
            out / f"staged-{name}",
            model=name,
            split="none",
            start="random",
            preset="fast",
            catch_up=False,
        )
        for name in ("neumf", "gmf")
    )

    def ndcg(**options: Any) -> float:
        scores = scores_of(model.recommend(**options), split)
        return ncf.evaluate(scores.__getitem__, split, candidates="all")["ndcg@10"]

    exact, staged = ndcg(), {count: ndcg(retrieve_with=retriever, retrieve=count) for count in RETRIEVE}
    return [
        {"Retrieved": count, "Exact NDCG@10": f"{exact:.4f}", "In two stages": f"{value:.4f}"}
        | {"Lost": f"{1 - value / exact:.1%}"}
        for count, value in staged.items()
    ]


def speed(data: str, out: Path) -> list[Row]:
    generated = ncf.demo(20_000, 100_000, 400_000)
    retriever = ncf.train(generated, out / "wide-gmf", model="gmf", **QUICKLY)
    model = ncf.train(generated, out / "wide-neumf", layers=(256, 128, 64), **QUICKLY)
    users, count = list(model.users)[:2048], 64
    ways = [partial(model.recommend, users[:count])]
    ways += [partial(model.recommend, users, retrieve_with=retriever, retrieve=each) for each in RETRIEVE]
    turns = [[seconds_of(way) for way in ways] for _ in range(4)][1:]  # the first compiles
    exact, *staged = map(statistics.median, zip(*turns, strict=True))
    row: Row = {"Exact, users/s": round(count / exact)}
    ratios = (f"{len(users) / seconds / (count / exact):.1f}x" for seconds in staged)
    return [row | {f"Retrieving {each}": ratio for each, ratio in zip(RETRIEVE, ratios, strict=True)}]


def fold_in(data: str, out: Path) -> list[Row]:
    whole = ncf.train(data, out / "neumf", start="random", preset="fast", catch_up=False)
    split = whole.split
    log, withheld = table_of(split, "train"), list(split.users)[::10]
    without = ncf.train(
        log[~log.user.isin(withheld)],
        out / "withheld",
        split="none",
        start="random",
        preset="fast",
        catch_up=False,
    )
    lists = without.recommend(history=log[log.user.isin(withheld)], k=len(split.items))
    folded = ncf.evaluate(scores_of(lists, split).__getitem__, split)
    trained, folded_in = (
        each.per_user().to_pandas().set_index("user").loc[withheld, "hr@10"].mean()
        for each in (whole.evaluate(), folded)
    )
    row = {"Users withheld": len(withheld), "HR@10 trained in": float(trained), "Folded in": float(folded_in)}
    return [row | {"Share": f"{folded_in / trained:.1%}"}]


PARTS = {"two-stages": two_stages, "speed": speed, "fold-in": fold_in}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/fold-in"))
    parser.add_argument("--only", nargs="+", choices=list(PARTS))
    arguments = parser.parse_args()
    for part in arguments.only or PARTS:
        print_rows(PARTS[part](arguments.ml_1m, arguments.out))


if __name__ == "__main__":
    main()
