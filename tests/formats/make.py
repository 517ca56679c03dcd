"""Writes NAME.tar.xz and NAME.json beside this file, with the ncf_jax that Python imports. See README.md."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import warnings
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np

import ncf_jax as ncf
from ncf_jax import console, files

NEUMF = {
    "preset": "fast",
    "catch_up": False,
    "factors": 4,
    "layers": [8, 4],
    "batch_size": 200,
    "epochs": 3,
    "learning_rate": 0.1,
    "popularity_power": 0,
}
BEST = {
    "preset": "best",
    "start": "random",
    "factors": 4,
    "shared_negatives": 16,
    "epochs": 2,
    "catch_up": False,
}
REFIT, USERS = {"refit": "validation"}, [f"u{number}" for number in range(5)]

# The data, the settings, and where to press Ctrl-C: the start of a progress bar's label, and after how many reports.
RUNS = {
    "refit": ("log.csv", NEUMF | REFIT, None),
    "stopped-in-epoch": ("log.csv", NEUMF | REFIT, ("epoch 2/", 1)),
    "stopped-in-least-squares": ("log.csv", NEUMF | REFIT, ("least squares", 2)),
    "stopped-in-refit": ("log.csv", NEUMF | REFIT, ("refit by least squares", 1)),
    "stopped-init-from": ("longer.csv", {"init_from": "refit", "epochs": 2}, ("epoch 1/", 1)),
    "stopped-append": ("day.csv", {"init_from": "refit", "append": True, "epochs": 2}, ("epoch 1/", 0)),
    "stopped-with-returns": ("store", NEUMF, ("epoch 1/", 1)),
    "gmf": ("log.csv", NEUMF | {"model": "gmf", "start": "random", "epochs": 1}, None),
    "mlp": ("log.csv", NEUMF | {"model": "mlp", "epochs": 1}, None),
    "stopped-pretrained": (
        "log.csv",
        NEUMF | {"pretrained_gmf": "gmf", "pretrained_mlp": "mlp"},
        ("epoch 1/", 0),
    ),
    "reranked": ("log.csv", NEUMF | REFIT | {"rerank": True}, None),
    "stopped-before-reranker": ("log.csv", NEUMF | REFIT | {"rerank": True}, ("Finding candidates", 0)),
    "popularity": ("no-taste.csv", BEST, None),
    "stopped-popularity": ("no-taste.csv", BEST, ("refit 1/", 1)),
    "auto": ("shop.csv", {"factors": 4, "epochs": 0}, None),
    "stopped-in-catch-up": ("log.csv", NEUMF | {"catch_up": True}, ("catch-up", 0)),
}
SAVED = ("refit", "reranked", "popularity", "auto")


def write_logs():
    """Users of log.csv like one of three genres. In no-taste.csv there is nothing to learn but popularity."""
    random = np.random.default_rng(0)

    def rows(users, count, first_day):
        return [
            f"u{user},i{3 * item + user % 3},{1_700_000_000 + 86_400 * (first_day + day) + user}\n"
            for user in range(users)
            for day, item in enumerate(random.choice(15, count, replace=False))
        ]

    log, day = rows(60, 8, 0), rows(63, 1, 8)
    pairs = zip(random.integers(400, size=4000), (2000 * random.random(4000) ** 4).astype(int), strict=True)
    no_taste = [f"u{user},i{item},{1_700_000_000 + time}\n" for time, (user, item) in enumerate(pairs)]
    orders = [
        f"u{user},i{3 * item + user % 3},{1_700_000_000 + 4000 * order}\n"
        for order, user in enumerate(random.integers(110, size=1500))
        for item in random.choice(8, 2, replace=False)
    ]
    logs = {"log": log, "day": day, "longer": log + day, "no-taste": no_taste}
    for name, lines in (logs | {"shop": orders[:-40], "shop-day": orders[-40:]}).items():
        Path(f"{name}.csv").write_text("user_id,item_id,timestamp\n" + "".join(lines))
    sales = [row.replace("\n", ",2\n") for row in log] + [row.replace("\n", ",-2\n") for row in log[::7]]
    Path("returns.csv").write_text("user_id,item_id,timestamp,quantity\n" + "".join(sales))
    ncf.prepare("returns.csv", "store")


@contextmanager
def interrupted(label, reports):
    """Presses Ctrl-C at that place. Calls are cut to two steps, so that an epoch has several."""
    original = console.progress

    @contextmanager
    def progress(text, *arguments, **options):
        seen = []

        def report(*details):
            seen.append(details)
            if text.startswith(label) and len(seen) == reports:
                signal.raise_signal(signal.SIGINT)

        if text.startswith(label) and not reports:
            raise KeyboardInterrupt
        with original(text, *arguments, **options):
            yield report

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(mock.patch.object(console, "progress", progress))
        for name, module in list(sys.modules.items()):
            if name.startswith("ncf_jax.training") and hasattr(module, "MOST_STEPS_PER_CALL"):
                stack.enter_context(mock.patch.object(module, "MOST_STEPS_PER_CALL", 2))
        yield
        sys.exit(f"No progress bar was labelled {label!r}.")


def describe(model):
    lists = model.recommend(USERS, k=3)
    return {
        "item": list(lists["item"]),
        "score": [round(float(score), 6) for score in lists["score"]],
        "loss": [line.get("loss") for line in model.history],
    }


def make_runs():
    """Gives what the release says of each. One that it has no setting for is left out."""
    expected = {}
    for name, (data, settings, stop) in RUNS.items():
        arguments = settings | {"devices": 1, "quiet": True}
        try:
            if stop:
                with interrupted(*stop):
                    ncf.train(data, name, **arguments)
            else:
                ncf.train(data, name, **arguments)
        except ncf.ConfigError as error:
            print(f"{name} is left out: {str(error).partition('.')[0]}")
            continue
        expected[name] = {}
        if not stop:
            expected[name]["opened"] = describe(model := ncf.load(name, devices=1))
        if stop:
            resumed = ncf.train(data, shutil.copytree(name, "copy"), **arguments)
            expected[name] |= {"data": data, "settings": settings, "resumed": describe(resumed)}
            shutil.rmtree("copy")
        if name in SAVED and hasattr(model, "save"):
            model.save(f"saved-{name}")
            expected[f"saved-{name}"] = {"opened": describe(ncf.load(f"saved-{name}", devices=1))}
    if "auto" in expected:
        Path("current").symlink_to("auto")
        ncf.update("current", "shop-day.csv", devices=1, quiet=True)
        expected["current"] = {"opened": describe(model := ncf.load("current", devices=1))}
        expected["current"] |= {
            "cart": model.recommend(k=3, cart=["i0"])["item"],
            "rows": ncf.status("current")["rows"],
        }
    return expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the release")
    parser.add_argument("--without", nargs="+", default=[], choices=RUNS, help="runs to leave out")
    arguments = parser.parse_args()
    out, write_sealed = Path(__file__).resolve().parent / arguments.name, files.write_sealed
    for name in arguments.without:
        del RUNS[name]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
        here = str(Path.cwd())

        def write_as_if_moved(path, content):
            """A run stores the absolute path of the run that it starts from."""
            write_sealed(path, json.loads(json.dumps(content).replace(here, "/examples")))

        write_logs()
        with mock.patch.object(files, "write_sealed", write_as_if_moved):
            expected = make_runs()
        for path in Path().rglob("*"):
            assert path.is_dir() or here.encode() not in path.read_bytes(), path
        shutil.make_archive(str(out), "xztar")
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in expected.items()]
    Path(f"{out}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
