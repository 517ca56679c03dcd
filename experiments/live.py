"""How long one live request takes, beside a bare NumPy product and partition, in the process and over HTTP.

    python experiments/live.py [--only kinds steering http large memory] [--large-run RUN]
    python experiments/live.py --only reranked --against OTHER-CHECKOUT

What is compared is timed in turns. The models are trained briefly on generated logs, and kept under --out.
`memory` and `reranked` need naming. The service listens on loopback, and the clients share the machine with it.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from support.common import Row, make_parser, ncf_command, print_rows, seconds_of

import ncf_jax as ncf

USERS, INTERACTIONS, ITEMS, CLICKS, K, BRANDS = 500, 50_000, 10_000, 10, 100, 200
MODELS: dict[str, dict[str, Any]] = {
    "default": {"horizon": "4w"},
    "solved": {"rerank": False},
    "fast": {"preset": "fast", "start": "random", "epochs": 1},
    "next": {"preset": "next", "epochs": 1},
}
ALLOWED = 1000  # the items of an allow list that comes with a request
CALLS = 25  # in a turn
RANDOM = np.random.default_rng(0)


def trained(out: Path, name: str, items: int = ITEMS) -> Path:
    log, run = ncf.demo(USERS, items, INTERACTIONS), out / f"{name}-{items}"
    ncf.train(log, run, split="none", quiet=True, **MODELS[name])
    return run


def write_catalogue(out: Path) -> Path:
    (path := out / "items.csv").write_text(
        "item,brand\n" + "".join(f"i{n},b{n % BRANDS}\n" for n in range(ITEMS))
    )
    return path


def some(ids: Any, count: int = 1) -> list[str]:
    return ids.ids(RANDOM.integers(len(ids), size=count))


def bare_numpy(model: ncf.Recommender) -> Callable[[], object]:
    table = RANDOM.standard_normal((len(model.items), model.config["factors"]), np.float32)
    return lambda: np.argpartition(table @ table[RANDOM.integers(len(table))], -K)[-K:]


def medians(kinds: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """In milliseconds. Each has a turn of several calls, so that the others have not emptied the cache for it."""
    seconds = [
        [[seconds_of(work) for _ in range(CALLS)] for work in kinds.values()] for _ in range(1 + turns)
    ]
    return dict(zip(kinds, (1000 * np.median(seconds[1:], axis=(0, 2))).tolist(), strict=True))


def kinds(arguments: argparse.Namespace) -> list[Row]:
    return [row for name in arguments.models for row in kinds_of(arguments.out, name)]


def kinds_of(out: Path, name: str) -> list[Row]:
    model, catalogue, stock = ncf.load(trained(out, name)), write_catalogue(out), out / "stock.txt"
    stock.write_text("".join(f"i{n}\n" for n in range(0, ITEMS, 2)))

    def known(**rules: Any) -> object:
        return model.recommend(some(model.users), K, **rules)

    timed = medians(
        {
            "bare NumPy": bare_numpy(model),
            "a known user": known,
            f"with {CLICKS} new clicks": lambda: known(history=some(model.items, CLICKS)),
            f"a visitor with {CLICKS} clicks": lambda: model.recommend(
                k=K, history=some(model.items, CLICKS)
            ),
            "a stock list": partial(known, allow=stock),
            "a filter": partial(known, where={"brand": ["b1", "b2", "b3"]}, item_features=catalogue),
            "a cap": partial(known, cap={"brand": 2}, item_features=catalogue),
            "an item's neighbours": lambda: model.similar_items(some(model.items), K),
        },
        turns=12,
    )
    return [
        {"Model": name, "Request": kind, "Median, ms": median}
        | {"To NumPy": median / timed["bare NumPy"], "To a known user": median / timed["a known user"]}
        for kind, median in timed.items()
    ]


def large(arguments: argparse.Namespace) -> list[Row]:
    model = ncf.load(arguments.large_run or trained(arguments.out, "fast", 1_000_000))
    ways = {"bare NumPy": bare_numpy(model)}
    ways["--approximate"] = lambda: model.recommend(some(model.users), K, approximate=True)
    timed = medians(ways, turns=6)
    return [
        {"Items": len(model.items), "Request": kind, "Median, ms": ms, "To NumPy": ms / timed["bare NumPy"]}
        for kind, ms in timed.items()
    ]


@contextmanager
def service(run: Path, *flags: object) -> Iterator[tuple[int, psutil.Process]]:
    command, environment = ncf_command("serve", run, "--port", 0, *flags), os.environ | {"NCF_API_KEY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            log = "".join(
                itertools.takewhile(lambda line: not line.startswith("Serving"), process.stderr or ())
            )
            yield int(re.findall(r"http://127\.0\.0\.1:(\d+)", log)[0]), psutil.Process(process.pid)
        finally:
            process.terminate()


def post(connection: HTTPConnection, body: dict[str, Any]) -> None:
    connection.request("POST", "/v1/recommendations", json.dumps(body).encode())
    response = connection.getresponse()
    answer = response.read()
    assert response.status == 200, answer


def posted(port: int, bodies: list[dict[str, Any]], clients: int) -> list[float]:
    """The seconds that each request took. A client sends its next one as soon as it has an answer."""

    def client(number: int) -> list[float]:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            return [seconds_of(partial(post, connection, body)) for body in bodies[number::clients]]

    with ThreadPoolExecutor(clients) as pool:
        return list(itertools.chain(*pool.map(client, range(clients))))


def http(arguments: argparse.Namespace) -> list[Row]:
    """The top 10 of known users."""
    model = ncf.load(run := trained(arguments.out, "fast"))
    users = some(model.users, 400)
    with service(run) as (port, _):
        ways = {"in the process": lambda: [seconds_of(partial(model.recommend, user)) for user in users]}
        for clients in (1, 2, 8):
            ways[f"HTTP, {clients} at a time"] = partial(
                posted, port, [{"user": user} for user in users], clients
            )
        rates: dict[str, list[float]] = {name: [] for name in ways}
        latencies: dict[str, list[float]] = {name: [] for name in ways}
        for _, (name, way) in itertools.product(range(5), ways.items()):
            started = time.perf_counter()
            latencies[name] += way()
            rates[name].append(len(users) / (time.perf_counter() - started))
    return [
        {"Way": name, "Requests a second": round(np.median(rates[name]))}
        | {"To the process": float(np.median(rates[name]) / np.median(rates["in the process"]))}
        | {"90th percentile, ms": 1000 * float(np.percentile(latencies[name], 90))}
        for name in ways
    ]


def steering(arguments: argparse.Namespace) -> list[Row]:
    return [row for name in arguments.models for row in steering_of(arguments.out, name)]


def steering_of(out: Path, name: str) -> list[Row]:
    """A known user's list with pins, boosts, an allow list and novelty at once, against a plain one."""
    model, catalogue = ncf.load(run := trained(out, name)), write_catalogue(out)
    allow = some(model.items, ALLOWED)
    controls: Row = {
        "pin": allow[:3],
        "boost": {"brand": {"b1": 2, "b2": 0.5}},
        "allow": allow,
        "novelty": 0.3,
    }

    def in_process(k: int, options: Row) -> object:
        return model.recommend(some(model.users), k, **options)

    def over_http(k: int, options: Row) -> None:
        post(connection, {"user": some(model.users)[0], "k": k} | options)

    rows = []
    ways = {"Python": (in_process, controls | {"item_features": catalogue}), "HTTP": (over_http, controls)}
    with (
        service(run, "--item-features", catalogue) as (port, _),
        closing(HTTPConnection("127.0.0.1", port)) as connection,
    ):
        for (way, (ask, options)), k in itertools.product(reversed(ways.items()), (10, K)):
            timed = medians(
                {"Plain, ms": partial(ask, k, {}), "Steered, ms": partial(ask, k, options)}, turns=5
            )
            rows.append(
                {"Model": name, "Way": way, "k": k}
                | timed
                | {"Ratio": timed["Steered, ms"] / timed["Plain, ms"]}
            )
    return rows


def reranked(arguments: argparse.Namespace) -> list[Row]:
    """A plain re-ranked request, with this code and with that of --against. Each trains its own default model."""
    trees = {"this": Path(__file__).parents[1]} | ({"other": arguments.against} if arguments.against else {})
    found: dict[str, list[list[float]]] = {name: [] for name in trees}
    for _, (name, tree) in itertools.product(range(3), trees.items()):
        command = [sys.executable, __file__, "--time-reranked", arguments.out / f"reranked-{name}"]
        environment = os.environ | {"PYTHONPATH": str(tree.resolve())}
        found[name].append(json.loads(subprocess.check_output(command, env=environment)))
    return [
        {"Code": name}
        | {f"Top {k}, ms": ms for k, ms in zip((10, K), np.median(rounds, 0).tolist(), strict=True)}
        for name, rounds in found.items()
    ]


def time_reranked(run: Path) -> list[float]:
    if not run.exists():
        ncf.train(ncf.demo(USERS, ITEMS, INTERACTIONS), run, horizon="4w", epochs=1, quiet=True)
    model = ncf.load(run)

    def ask(k: int) -> object:
        return model.recommend(some(model.users), k)

    return list(medians({str(k): partial(ask, k) for k in (10, K)}, turns=8).values())


def memory(arguments: argparse.Namespace) -> list[Row]:
    """Each request has a new user id, and every tenth also has clicks, one of them on a new item id."""
    sizes = {}
    with service(trained(arguments.out, "fast")) as (port, process):
        for first, stop in ((0, 10_000), (10_000, 100_000)):
            bodies = [
                {"user": f"new{n}", "history": [f"i{n % 9973}", f"new{n}"] * (n % 10 == 0)}
                for n in range(first, stop)
            ]
            posted(port, bodies, clients=8)
            sizes[stop] = process.memory_info().rss
    return [
        {"Requests": n, "Resident, MB": size / 1e6, "Ratio": size / sizes[10_000]}
        for n, size in sizes.items()
    ]


PARTS = {part.__name__: part for part in (kinds, steering, http, large, memory, reranked)}


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument(
        "--only", nargs="+", choices=list(PARTS), default=["kinds", "steering", "http", "large"]
    )
    parser.add_argument(
        "--models", nargs="+", choices=list(MODELS), default=list(MODELS), help="for `kinds` and `steering`"
    )
    parser.add_argument("--large-run", type=Path, help="for `large`, in place of a run that is trained here")
    parser.add_argument("--out", type=Path, default=Path("runs/live"))
    parser.add_argument("--against", type=Path, help="for `reranked`, another checkout to time in turns")
    parser.add_argument("--time-reranked", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "A pin does not|There are no similar")
    if arguments.time_reranked:
        print(json.dumps(time_reranked(arguments.time_reranked)))
        return
    for part in arguments.only:
        print_rows(PARTS[part](arguments))


if __name__ == "__main__":
    main()
