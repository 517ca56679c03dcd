"""Trains and serves small models on JAX's default devices, and measures how far two such results are apart."""

import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ncf_jax as ncf
from support.common import Row

# The root mean square of the scores' differences, as a share of their standard deviation.
FLOAT32, COARSE = 0.02, 0.2
# An entry of a list differs if its item does, or its score by this share of the deviation. Near ties explain a few.
SCORE_STEP, MOST_DIFFERING = 1e-3, 0.01

LOG, SHOP = partial(ncf.demo, 200, 120, 4000), partial(ncf.demo, 200, 120, 4000, repeats=0.5)
LARGE = partial(ncf.demo, 4096, 20_000, 100_000)  # lists for so many users and items are found by bounds
STEP: Row = {
    "start": "random",
    "l2": 0.0,
    "factors": 8,
    "batch_size": 500,
    "learning_rate": 0.02,
    "epochs": 8,
}
SOLVED: Row = {"start": "least-squares", "factors": 8, "iterations": 4, "epochs": 0}
ENCODER: Row = {"preset": "next", "factors": 16, "max_history": 16, "batch_size": 500, "epochs": 8}


class Case(NamedTuple):
    """It is compared with the CPU's run of the same case, or of the case that `reference` names."""

    data: Any
    settings: Row
    reference: str | None = None
    matmul: str = "highest"


CASES = {
    "least squares": Case(LOG, SOLVED),
    "least squares, TF32": Case(LOG, SOLVED, "least squares", "tensorfloat32"),
    "dense": Case(LOG, STEP | {"tables": "dense"}),
    "dense, TF32": Case(LOG, STEP | {"tables": "dense"}, "dense", "tensorfloat32"),
    "dense, bfloat16": Case(LOG, STEP | {"tables": "dense", "precision": "bfloat16"}, "dense"),
    "sparse": Case(LOG, STEP | {"tables": "sparse"}),
    "sharded": Case(LOG, STEP | {"tables": "sharded"}),
    "recurrent encoder": Case(LOG, ENCODER),
    "pool encoder": Case(LOG, ENCODER | {"user_encoder": "pool"}),
    "re-ranker": Case(SHOP, STEP | {"horizon": "28d", "rerank": True}),
    "top-K by bounds": Case(LARGE, STEP | {"factors": 64, "batch_size": 8192, "epochs": 4}),
}


class StoppedError(Exception):
    """Ends the first part of a run that is to be resumed."""


def stop(line: Row) -> None:
    raise StoppedError


def train(case: Case, run: Path, resumed: bool) -> ncf.Recommender:
    """Validation chooses nothing but for the re-ranker, since rounding could tip its choice of an epoch."""
    held_out = {} if "horizon" in case.settings else {"split": "last", "validation_share": 0}
    settings: Row = {"rerank": False, "refit": "none", "quiet": True} | held_out | case.settings
    if resumed := resumed and settings["epochs"] > 0:
        with suppress(StoppedError):
            ncf.train(case.data(), run, on_epoch=stop, **settings)
    lines: list[Row] = []
    model = ncf.train(case.data(), run, on_epoch=lines.append, **settings)
    if resumed and len(lines) != len(model.history) - 1:
        sys.exit(f"{run.name}: the run did not resume after its first epoch.")
    return model


def scores_of(model: ncf.Recommender) -> list[float]:
    users, items = list(model.users)[:100], list(model.items)[:100]
    return list(model.score([user for user in users for _ in items], items * len(users)).tolist())


def lists_of(model: ncf.Recommender) -> Row:
    """For everyone, for single users, and from further histories, which a model of ids folds in."""
    users, by_ids = list(model.users)[:20], model.config["user_encoder"] == "id"
    history = (
        ncf.demo(len(users), len(model.items), 10 * len(users), seed=1) if len(model.items) < 200 else None
    )
    frames = {
        "Lists": model.recommend(quiet=True),
        "Requests": ncf.Frame.joined([model.recommend(user) for user in users]),
    } | ({"Histories": model.recommend(history=history, refit_users=by_ids, quiet=True)} if history else {})
    return {name: {"item": frame["item"], "score": frame["score"]} for name, frame in frames.items()}


def run_cases(names: list[str], folder: str, is_reference: bool) -> Row:
    """The reference goes first. Both sides train, and both serve the reference's runs at JAX's default precision."""
    import jax

    results: Row = {}
    for name in names:
        if (case := CASES[name]).reference and is_reference:
            continue
        jax.config.update("jax_default_matmul_precision", case.matmul)
        model = train(case, Path(folder, "reference" if is_reference else "checked", name), not is_reference)
        results[name] = {"scores": scores_of(model)}
        if is_reference and name in ("least squares", "dense"):
            found = model.evaluate()
            if not found["ndcg@10"] > found.popularity["ndcg@10"]:
                sys.exit(f"{name}: the model has learnt too little for a comparison to say anything.")
        if not case.reference:
            jax.config.update("jax_default_matmul_precision", None)
            results[name]["lists"] = lists_of(ncf.load(Path(folder, "reference", name)))
    return results


def compare(name: str, found: Row, reference: Row) -> tuple[Row, bool]:
    """A row of the table, and whether all of it is within the tolerances. NaN is not."""
    case, ours = CASES[name], found[name]
    expected, limit = reference[case.reference or name], COARSE if case.reference else FLOAT32
    gap = np.sqrt(np.mean(np.subtract(ours["scores"], expected["scores"]) ** 2)) / np.std(expected["scores"])
    row, agrees = {"Case": name, "Trained scores": f"{gap:.0e}", "Their limit": f"{limit:g}"}, gap <= limit
    for kind, lists in ours.get("lists", {}).items():
        other, share = expected["lists"][kind], 1.0
        if len(lists["item"]) == len(other["item"]):
            is_near = abs(np.subtract(lists["score"], other["score"])) <= SCORE_STEP * np.std(other["score"])
            share = 1 - np.mean(is_near & (np.array(lists["item"]) == other["item"]))
        row[f"{kind} that differ"], agrees = f"{share:.2%}", agrees and share <= MOST_DIFFERING
    return row | {"Agrees": "yes" if agrees else "NO"}, bool(agrees)
