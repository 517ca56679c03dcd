"""What features and event types bring, and what they cost.

    python experiments/features.py cold SPLIT --item-features FILE --out FOLDER
    python experiments/features.py warm DATA --item-features FILE --out FOLDER --set preset=next
    python experiments/features.py events LOG LATER --out FOLDER
    python experiments/features.py large --out FOLDER

cold     Recall@20 among the cold test items of a ready split, beside tf-idf kNN and LightFM. With
         --hold-out-items, SPLIT is a log, and a fifth of its items each are held out for validation and for test.
warm     Quality on warm items, and speed, with features and with ids alone.
events   Buys alone, all events alike and weighted events, judged on later purchases.
large    The peak memory of training with the features of many generated items.

Results are kept in FOLDER, so the same command goes on where it was stopped. Times are CPU seconds.
"""

import argparse
import ast
import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, save_npz
from support.common import Row, cached, make_parser, ncf_command, print_rows, run_measured
from support.peers import python_of, run_peer

import ncf_jax as ncf

Scorer = Callable[[np.ndarray], np.ndarray]
# The norm that makes an item's weights 1, the factors, and the epochs after which it is validated.
LIGHTFM = [("l2", 64, [3, 6, 10]), ("l2", 128, [3, 6, 10]), ("l1", 128, [10, 20, 30, 40])]
BEST: Row = {"preset": "best"}
EVENTS = {
    "buys alone": {"buy": 1},
    "all alike": {"view": 1, "cart": 1, "buy": 1},
    "weighted 1, 3, 5": {"view": 1, "cart": 3, "buy": 5},
}


def cold_recall(score: Scorer, split: ncf.Split, on: Any) -> float:
    return ncf.evaluate(score, split, 20, on=on, items="cold")["recall@20"]


def tf_idf(split: ncf.Split) -> Any:
    features = split.features["items"]
    entries, shape = features.entries, (len(split.items), len(features.schema.values))
    return csr_matrix((entries.values, entries.items, entries.offsets), shape)


def knn(split: ncf.Split) -> Row:
    """An item's score is the sum of its cosines with the user's items."""

    def scorer(*parts: str) -> Scorer:
        profiles = split.matrix(*parts) @ tags
        return lambda users: (profiles[users] @ tags.T).toarray()

    tags = tf_idf(split)
    validation, started = cold_recall(scorer("train"), split, "validation"), time.process_time()
    test = cold_recall(scorer("train", "validation"), split, "test")
    return {"validation": validation, "test": test, "CPU seconds": round(time.process_time() - started)}


def lightfm(split: ncf.Split, folder: Path) -> Row:
    """WARP on the same tf-idf weights, tuned on validation and then fitted to it too."""
    python = python_of("lightfm", folder)
    tags = tf_idf(split)
    weights = {"l2": tags, "l1": csr_matrix(tags.multiply(1 / np.maximum(tags.sum(1), 1e-9)))}

    def fit(settings: Row, epochs: list[int], on: str, *parts: str) -> list[Row]:
        save_npz(folder / "features.npz", weights[settings["norm"]])
        save_npz(pairs := folder / "pairs.npz", split.matrix(*parts))
        paths = {
            "pairs": str(pairs),
            "features": str(folder / "features.npz"),
            "out": str(folder / "vectors"),
        }
        seconds, _ = run_peer(
            "lightfm", python, settings={"no_components": settings["factors"]}, epochs=epochs, **paths
        )
        return [
            {"settings": settings, "epochs": count, on: recall_after(count, on), "CPU seconds": round(each)}
            for count, each in zip(epochs, seconds, strict=True)
        ]

    def recall_after(epochs: int, on: str) -> float:
        found = dict(np.load(folder / f"vectors-{epochs}.npz"))
        return cold_recall(
            lambda users: found["users"][users] @ found["items"].T + found["biases"], split, on
        )

    trials = []
    for norm, factors, epochs in LIGHTFM:
        trial = partial(fit, {"norm": norm, "factors": factors}, epochs, "validation", "train")
        trials += cached(folder / f"lightfm-{norm}-{factors}.json", trial)
    best = max(trials, key=lambda trial: trial["validation"])
    return best | fit(best["settings"], [best["epochs"]], "test", "train", "validation")[0]


def hold_out_items(log: str, folder: Path) -> str:
    """Writes a ready split."""
    data = ncf.read(log)
    pairs = pd.DataFrame(
        {"user": data.users.ids(data.pairs.users()), "item": data.items.ids(data.pairs.items)}
    )
    parts = np.random.default_rng(0).choice(["train", "valid", "test"], len(data.items), p=[0.6, 0.2, 0.2])
    folder.mkdir(exist_ok=True)
    for part, rows in pairs.groupby(parts[data.pairs.items]):
        rows.to_csv(folder / f"{part}.csv", index=False)
    return str(folder)


def cold(data: str, settings: Row, out: Path, only: list[str] | None) -> list[Row]:
    def ours() -> Row:
        train = partial(ncf.train, data, out / "run", k=20, items="cold", **(BEST | settings))
        started = time.process_time()
        validation = train(refit="none").evaluate(on="validation")["recall@20"]
        test = train(refit="validation").evaluate()["recall@20"]
        return {"validation": validation, "test": test, "CPU seconds": round(time.process_time() - started)}

    split = ncf.split(data, preset="best", **{name: settings[name] for name in settings if "feature" in name})
    methods: dict[str, Callable[[], Row]] = {
        "ncf_jax": ours,
        "kNN": partial(knn, split),
        "LightFM": partial(lightfm, split, out),
    }
    return [{"model": name} | cached(out / f"{name}.json", methods[name]) for name in only or methods]


def warm(data: str, settings: Row, out: Path) -> list[Row]:
    def trained(settings: Row) -> Row:
        marks: list[tuple[float, Row]] = []
        model = ncf.train(data, on_epoch=lambda epoch: marks.append((time.process_time(), epoch)), **settings)
        # What lies between two epochs' ends also holds validation and saving, in about this share.
        rates = [
            epoch["samples"]
            / (end - start)
            * (1 + epoch.get("validation_seconds", 0) / epoch["train_seconds"])
            for (start, _), (end, epoch) in itertools.pairwise(marks)
        ]
        result = model.evaluate(10, "all", items="warm")
        return {
            "validation ndcg@10": f"{max(each['validation']['ndcg@10'] for each in model.history):.4f}",
            **{name: f"{result[name]:.4f}" for name in ("hr@10", "ndcg@10")},
            "samples a CPU second": round(float(np.median(rates))),
        }

    settings = {"start": "random", "refit": "none", "candidates": "all"} | settings
    variants = {
        "ids": {name: settings[name] for name in settings if "feature" not in name},
        "features": settings,
    }
    return [
        {"model": name} | cached(out / f"{name}.json", partial(trained, each))
        for name, each in variants.items()
    ]


def events(log: str, later: str, settings: Row, out: Path) -> list[Row]:
    """Every other user's later purchases are validation, and the rest are test.

    A list may hold what the user has viewed or put in the cart, but not what they have bought already.
    """
    bought, earlier = ncf.read(later), ncf.read(log, events=["buy"])
    owned = set(
        zip(earlier.users.ids(earlier.pairs.users()), earlier.items.ids(earlier.pairs.items), strict=True)
    )
    users, items = np.array(list(bought.users))[bought.pairs.users()], bought.items.ids(bought.pairs.items)

    def trained(weights: dict[str, int]) -> Row:
        model = ncf.train(log, events=weights, split="none", **(BEST | settings))
        lists = model.recommend(
            list(bought.users), 10 + int(np.bincount(earlier.pairs.users()).max()), keep_seen=True
        )
        ranks: dict[Any, Any] = {}
        for _, pairs in itertools.groupby(
            zip(lists["user"], lists["item"], strict=True), lambda pair: pair[0]
        ):
            ranks.update(zip((pair for pair in pairs if pair not in owned), range(1, 11), strict=False))
        found = np.array([ranks.get(pair, np.inf) for pair in zip(users.tolist(), items, strict=True)])
        halves = {"validation": bought.pairs.users() % 2 == 0, "test": bought.pairs.users() % 2 == 1}
        metrics = {"hr@10": found <= 10, "ndcg@10": 1 / np.log2(found + 1)}
        return {
            f"{on} {name}": float(metrics[name][half].mean())
            for on, half in halves.items()
            for name in metrics
        }

    return [
        {"events": name} | cached(out / f"{name}.json", partial(trained, each))
        for name, each in EVENTS.items()
    ]


def large(items: int, out: Path) -> list[Row]:
    def trained(values: int, longest: int) -> Row:
        random, log, features = np.random.default_rng(0), out / "log.csv", out / "items.csv"
        pairs = np.stack([random.integers(0, 10_000, 100_000), random.integers(0, items, 100_000)], 1)
        np.savetxt(log, pairs, "%d", ",", header="user,item", comments="")
        with features.open("w") as file:
            file.write(f"item,tags\n0,{'|'.join(map(str, range(longest)))}\n")
            for item, first in enumerate(random.integers(0, 100_000, items - 1).tolist(), 1):
                file.write(f"{item},{'|'.join(map(str, range(first, first + 7 * values, 7)))}\n")
        flags = ["--model", "mf", "--factors", 32, "--epochs", 1, "--overwrite", "--quiet"]
        _, _, peak = run_measured(
            ncf_command("train", log, "--item-features", features, "--out", out / "run", *flags)
        )
        return {"items": items, "values each": values, "most values": longest, "peak GB": peak}

    sizes = [(20, 10_000), (5, 5)]
    return [cached(out / f"{items}-{size[0]}-{size[1]}.json", partial(trained, *size)) for size in sizes]


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, value if value.isalpha() else ast.literal_eval(value)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("study", choices=["cold", "warm", "events", "large"])
    parser.add_argument("data", nargs="*", metavar="DATA")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument(
        "--set", nargs="+", type=setting, default=[], metavar="NAME=VALUE", help="of ncf.train"
    )
    parser.add_argument("--only", nargs="+", choices=["ncf_jax", "kNN", "LightFM"], help="for cold")
    parser.add_argument("--hold-out-items", action="store_true", help="for cold")
    parser.add_argument("--items", type=int, default=1_000_000, help="for large")
    for name in ("--item-features", "--user-features"):
        parser.add_argument(name, metavar="FILE", default=argparse.SUPPRESS)
    parser.add_argument("--feature-cols", nargs="+", metavar="NAME", default=argparse.SUPPRESS)
    arguments = parser.parse_args()
    data, out = arguments.data, arguments.out
    if len(data) != {"events": 2, "large": 0}.get(arguments.study, 1):
        parser.error("the usage under --help shows which data each study takes")
    settings = dict(arguments.set) | {
        name: value for name, value in vars(arguments).items() if "feature" in name
    }
    out.mkdir(parents=True, exist_ok=True)
    if arguments.hold_out_items:
        data = [hold_out_items(data[0], out / "split")]
    studies = {
        "cold": lambda: cold(data[0], settings, out, arguments.only),
        "warm": lambda: warm(data[0], settings, out),
        "events": lambda: events(data[0], data[1], settings, out),
        "large": lambda: large(arguments.items, out),
    }
    print_rows(studies[arguments.study]())


if __name__ == "__main__":
    main()
