"""What a release has written opens for ever. A new format adds a folder here, and none is ever changed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ncf_jax as ncf

FORMATS = sorted((Path(__file__).parents[1] / "formats").glob("[0-9]*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_an_old_run_recommends_the_same_and_trains_on_from_its_old_store(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    model = ncf.load(folder / "run", devices=1)
    lists = model.recommend(k=3)
    assert (lists["user"], lists["item"]) == (expected["user"], expected["item"])
    assert lists["score"] == pytest.approx(expected["score"], abs=1e-5)

    run = shutil.copytree(folder / "run", tmp_path / "run")
    history = ncf.train(folder / "store", run, epochs=len(model.history) + 1, devices=1, quiet=True).history
    assert history[:-1] == model.history
    assert history[-1]["loss"] == pytest.approx(expected["next_loss"], rel=1e-4)


def test_an_old_run_reads_new_items_as_it_did():
    folder = FORMATS[0].with_name("2")
    arrivals = json.loads((folder / "expected.json").read_text())["arrivals"]
    model = ncf.load(folder / "run", devices=1).with_features(arrivals["features"])
    scores = model.score(arrivals["user"], arrivals["features"]["item"])
    assert scores == pytest.approx(arrivals["score"], abs=1e-5)


def test_an_old_reranker_is_exported_as_it_was(tmp_path):
    """The example lacks the compiled functions, whose bytes change with JAX."""
    kept = FORMATS[0].with_name("exports") / "reranker"
    manifest = ncf.load(FORMATS[0].with_name("3") / "run", devices=1).export(tmp_path)
    assert manifest["reranker"] == json.loads((kept / "export.json").read_text())["reranker"]
    with np.load(tmp_path / "item_counts.npz") as new, np.load(kept / "item_counts.npz") as old:
        np.testing.assert_equal(dict(new), dict(old))
