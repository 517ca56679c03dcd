"""How long one user's top 100 takes with ten new clicks, beside a bare NumPy product and partition.

    python experiments/live.py [--items 10000 1000000] [--presets fast next]

The two are timed in turns. The models are trained for one epoch on a generated log, and kept under --out.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from support.common import Row, make_parser, print_rows, seconds_of

import ncf_jax as ncf

USERS, INTERACTIONS, CLICKS, K = 500, 50_000, 10, 100


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Wall seconds, and the CPU seconds of all threads."""
    started = time.process_time()
    return seconds_of(work), time.process_time() - started


def measure(model: ncf.Recommender, requests: int) -> list[Row]:
    random = np.random.default_rng(0)
    table = random.standard_normal((len(model.items), model.config["factors"]), np.float32)

    def bare(vector: np.ndarray) -> np.ndarray:
        return np.argpartition(table @ vector, -K)[-K:]

    timings = []
    for _ in range(5 + requests):
        user = model.users[int(random.integers(USERS))]
        clicks = [(user, item) for item in model.items.ids(random.integers(len(table), size=CLICKS))]
        request = partial(model.recommend, [user], K, history=clicks)
        vector = table[random.integers(len(table))]
        bare(vector)  # so that the request has not emptied the cache for it
        timings.append([timed(partial(bare, vector)), timed(request)])
    rows = []
    for clock, each in zip(("wall", "CPU"), 1000 * np.moveaxis(np.array(timings[5:]), 2, 0), strict=True):
        (numpy, median), (_, slowest) = np.percentile(each, [50, 99], axis=0)
        figures = {"Median, ms": median, "99th percentile": slowest, "NumPy's median": numpy}
        rows.append({"Clock": clock} | figures | {"Ratio": median / numpy})
    return rows


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--items", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--presets", nargs="+", default=["fast", "next"])
    parser.add_argument("--out", type=Path, default=Path("runs/live"))
    arguments, rows = parser.parse_args(), []
    for items in arguments.items:
        for preset in arguments.presets:
            log, run = ncf.demo(USERS, items, INTERACTIONS), arguments.out / f"{preset}-{items}"
            model = ncf.train(log, run, preset=preset, epochs=1, split="none", quiet=True)
            measured = measure(model, 1000 if items <= 100_000 else 100)
            rows += [{"Items": items, "Preset": preset} | row for row in measured]
    print_rows(rows)


if __name__ == "__main__":
    main()
