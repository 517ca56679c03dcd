"""How fast lists are made and written, and what approximate search loses.

    python experiments/serving.py --run RUN [--against TREE] [--only exact approximate request writers quality]

TREE is a checkout of an earlier release, which must be able to load RUN. Each tree is timed in a process of its own, on
one device. A rate leaves out compiling and building the index, and the time of the first call is given apart. Pin the
command to one core for rates a core. If RUN does not exist, the default model is trained there on a million generated
users and items, by TREE if that is given. `quality` needs a run without a re-ranker that has not learnt its test.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from support.common import Row, make_parser, print_rows, run_measured, seconds_of

import ncf_jax as ncf

K, SECONDS, USERS_CHECKED, USERS_WRITTEN = 100, 12, 8192, 20_000
TRAIN = "import sys, ncf_jax as ncf; ncf.train(ncf.demo(10**6, 10**6, 10**7), sys.argv[1], preset='fast')"


def some_users(model: ncf.Recommender, count: int, seed: int = 0) -> list[str]:
    return model.users.ids(np.random.default_rng(seed).permutation(len(model.users))[:count])


def lists(model: ncf.Recommender, folder: Path, name: str, **options: Any) -> Row:
    """To Parquet, for as many users as fill `SECONDS`. They go twice, since some need further programs."""

    def seconds(users: list[str]) -> float:
        return seconds_of(
            lambda: model.recommend_to(folder / "lists.parquet", users, K, quiet=True, **options)
        )

    few = some_users(model, 4096 if options else 256)
    first, second = seconds(few), seconds(few)
    many = some_users(model, len(few) * max(round(SECONDS / second), 1), seed=1)
    return {
        f"{name}, users/s": len(many) / min(seconds(many), seconds(many)),
        f"{name}, first call, s": first,
    }


def request(model: ncf.Recommender, folder: Path) -> Row:
    """In turns with a matrix-vector product for as many items, which selects nothing."""
    table = np.random.default_rng(0).random((len(model.items), model.config["factors"]), np.float32)
    users, turns = cycle(some_users(model, 1000)), []
    for _ in range(11):
        ours = [seconds_of(lambda: model.recommend(next(users), K, approximate=True)) for _ in range(30)]
        bare = [seconds_of(lambda: table @ table[0]) for _ in range(5)]
        turns.append((statistics.median(ours), statistics.median(bare)))
    median, product = (1000 * statistics.median(times) for times in zip(*turns[1:], strict=True))
    return {
        "Approximate request, ms": median,
        "NumPy's product, ms": product,
        "Request as a share of that": median / product,
    }


def writers(model: ncf.Recommender, folder: Path) -> Row:
    """The lists of unknown users are the popular items, so nearly all of their time is that of writing."""
    users = [f"visitor-{number}" for number in range(USERS_WRITTEN)]

    def seconds(suffix: str) -> float:
        return seconds_of(lambda: model.recommend_to(folder / f"popular.{suffix}", users, K, quiet=True))

    return {
        f"Popular lists to {name}, rows/s": len(users) * K / min(seconds(name.lower()) for _ in range(3))
        for name in ("Parquet", "CSV")
    }


def quality(model: ncf.Recommender, folder: Path) -> Row:
    """The lists leave out what was known before the test, and are judged by the test items."""
    split, users = model.split, some_users(model, USERS_CHECKED, seed=2)
    rows = split.users.rows(users)
    (owners, known), test = split.matrix("train", "validation")[rows].nonzero(), split.matrix("test")[rows]
    exclude, counts = {"user": split.users.ids(rows[owners]), "item": split.items.ids(known)}, test.getnnz(1)

    def listed(k: int, **options: Any) -> np.ndarray:
        frame = model.recommend(users, k, keep_seen=True, exclude=exclude, quiet=True, **options)
        return split.items.rows(frame["item"]).reshape(len(users), k)

    def ndcg(items: np.ndarray) -> np.ndarray:
        gains = 1 / np.log2(2 + np.arange(items.shape[1]))
        hits = test[np.arange(len(users))[:, None], items].toarray()
        return (hits @ gains / gains.cumsum()[counts.clip(1, len(gains)) - 1])[counts > 0]

    exact, row = listed(K), {}
    for k in (K, 10):
        found = listed(k, approximate=True)
        row[f"Kept of the top {k}"] = float((exact[:, :k, None] == found[:, None]).any(2).mean())
        for cutoff in sorted({k, 10}):
            before, after = ndcg(exact[:, :cutoff]), ndcg(found[:, :cutoff])
            error = (after - before).std() / len(before) ** 0.5 / before.mean()
            change = f"{before.mean():.4f}, {after.mean() / before.mean() - 1:+.1%} ± {error:.1%}"
            row[f"NDCG@{cutoff} of the top {k}: exact, and its change"] = change  # type: ignore[assignment]
    return row


PARTS: dict[str, Any] = {
    "exact": partial(lists, name="Exact"),
    "approximate": partial(lists, name="Approximate", approximate=True),
    "request": request,
    "writers": writers,
    "quality": quality,
}


def in_tree(tree: Path, *arguments: object) -> tuple[str, float, float]:
    environment = os.environ | {"PYTHONPATH": str(tree.resolve())}
    return run_measured([sys.executable, *arguments], env=environment, cwd=tree)


def measured(tree: Path, run: Path, parts: list[str]) -> Row:
    output, _, peak = in_tree(tree, Path(__file__).resolve(), "--run", run, "--here", "--only", *parts)
    return dict(json.loads(output)) | {"Peak resident GB": peak}


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--run", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--against", type=Path, metavar="TREE")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments, this_tree = parser.parse_args(), Path(__file__).parents[1]
    if arguments.here:
        model = ncf.load(arguments.run, devices=1)
        with tempfile.TemporaryDirectory() as folder:
            rows = [PARTS[part](model, Path(folder)) for part in arguments.only]
        return print(json.dumps({name: value for row in rows for name, value in row.items()}))
    if arguments.against and not (arguments.against / "ncf_jax/__init__.py").exists():
        parser.error(f"--against needs a checkout of ncf_jax, and {arguments.against} holds no such package")
    if not arguments.run.exists():
        in_tree(arguments.against or this_tree, "-c", TRAIN, arguments.run)

    ours, theirs = measured(this_tree, arguments.run, arguments.only), {}
    if arguments.against:
        theirs = measured(arguments.against, arguments.run, ["exact", "writers"])
        theirs["Approximate, users/s"] = theirs["Exact, users/s"]
    rows = []
    for name, value in ours.items():
        both = {"This tree": value} | ({"The other": theirs[name]} if name in theirs else {})
        if name.endswith("/s"):
            ratio = {"Ratio": f"{value / theirs[name]:.1f}x"} if name in theirs else {}
            both = {tree: round(rate) for tree, rate in both.items()} | ratio
        rows.append({"Measure": name} | both)
    print_rows(rows)


if __name__ == "__main__":
    main()
