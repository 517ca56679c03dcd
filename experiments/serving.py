"""How fast lists are made and written, and what approximate search loses.

    python experiments/serving.py --run RUN [--against TREE] [--only exact approximate request writers quality]

TREE is a checkout of an earlier release, which must be able to load RUN. Each tree is timed in a process of its own, on
one device. A rate leaves out compiling and building the index, and the time of the first call is given apart. Pin the
command to one core for rates a core. If RUN does not exist, the default model is trained there on a million generated
users and items, by TREE if that is given.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from support.common import Row, make_parser, print_rows, run_measured, seconds_of

import ncf_jax as ncf

K, SECONDS, USERS_CHECKED, USERS_PER_BLOCK = 100, 12, 8192, 4096
TRAIN = "import sys, ncf_jax as ncf; ncf.train(ncf.demo(10**6, 10**6, 10**7), sys.argv[1])"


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
    """From arrays of items and scores to a file. The items follow the log, and are more varied than in real lists."""
    from ncf_jax.ranking.lists import Lists

    random, owners = np.random.default_rng(0), some_users(model, USERS_PER_BLOCK)
    shape, columns = (len(owners), K), ["user", "item", "rank", "score"]
    ranked = Lists(
        random.choice(model.split.train.items, shape), -np.sort(random.normal(size=shape).astype("f"))
    )
    try:
        module = import_module("ncf_jax.serving.output")
        block = partial(import_module("ncf_jax.serving.blocks").Block, columns)
    except ModuleNotFoundError:  # the release whose writers took frames
        module = import_module("ncf_jax.serving.writing")
        block = partial(import_module("ncf_jax.serving.recommendations").as_frame, "user")

    def seconds(suffix: str, count: int) -> float:
        blocks: Iterator[Any] = (block(owners, ranked, model.items, None) for _ in range(count))
        return seconds_of(lambda: module.streamed(blocks, folder / f"rows.{suffix}", columns, False, False))

    row = {}
    for name in ("Parquet", "CSV"):
        seconds(name.lower(), 1)
        row[f"{name}, rows/s"] = 5 * ranked.items.size / seconds(name.lower(), 5)
    return row


def quality(model: ncf.Recommender, folder: Path) -> Row:
    """The lists leave out what was known before the test, and are judged by the test items."""
    split, users = model.split, some_users(model, USERS_CHECKED, seed=2)
    rows = split.users.rows(users)
    known, test = split.train.of_users(rows).union(split.validation.of_users(rows)), split.test.of_users(rows)
    exclude = {"user": split.users.ids(rows[known.users()]), "item": split.items.ids(known.items)}

    def listed(k: int, **options: Any) -> np.ndarray:
        frame = model.recommend(users, k, keep_seen=True, exclude=exclude, quiet=True, **options)
        return split.items.rows(frame["item"]).reshape(len(users), k)

    def ndcg(items: np.ndarray) -> np.ndarray:
        gains = 1 / np.log2(2 + np.arange(items.shape[1]))
        ideal = gains.cumsum()[test.counts().clip(1, len(gains)) - 1]
        return (test.contains(np.arange(len(users))[:, None], items) @ gains / ideal)[test.counts() > 0]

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
    # Where these are set, they slow NumPy and Faiss.
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    return run_measured(
        [sys.executable, *arguments], env=kept | {"PYTHONPATH": str(tree.resolve())}, cwd=tree
    )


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
