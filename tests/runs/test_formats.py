"""What a release has written opens for ever. tests/formats/README.md says how an example is added."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ncf_jax as ncf

KEPT = Path(__file__).parents[1] / "formats"
FORMATS = sorted(KEPT.glob("[0-9]"))
EXAMPLES = [
    (path.stem, name, expected)
    for path in sorted(KEPT.glob("*.json"))
    for name, expected in json.loads(path.read_text()).items()
]
pytestmark = pytest.mark.filterwarnings("ignore:The lists have collapsed")


def examples_that_were(action):
    return [
        pytest.param(release, name, expected, id=f"{release}-{name}")
        for release, name, expected in EXAMPLES
        if action in expected
    ]


@pytest.fixture
def unpacked(release, tmp_path, monkeypatch):
    shutil.unpack_archive(KEPT / f"{release}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def losses(model):
    return [line.get("loss") for line in model.history]


def assert_lists(model, expected, tolerance):
    lists = model.recommend([f"u{number}" for number in range(5)], k=3)
    assert lists["item"] == expected["item"]
    assert lists["score"] == pytest.approx(expected["score"], rel=tolerance, abs=tolerance)


@pytest.mark.filterwarnings("ignore:.*is fitted when training ends")
@pytest.mark.parametrize(("release", "name", "expected"), examples_that_were("opened"))
def test_what_a_release_stored_gives_its_lists_and_stays_as_it_is(unpacked, name, expected):
    before, checkpoint = contents("."), None
    if "resumed" in expected:  # the release listed from its best checkpoint, which must now be named
        with pytest.raises(ncf.StorageError, match="not finished|lacks its re-ranker"):
            ncf.load(name)
        manifest = max(Path(name).glob("checkpoints/step-*")) / "checkpoint.json"
        progress = json.loads(manifest.read_text())["progress"]
        validated = [line for line in progress["history"] if "validation" in line]
        best = max(validated, key=lambda line: line["validation"]["ndcg@10"], default=progress)
        checkpoint = f"checkpoints/step-{best['step']:010d}"
    model = ncf.load(name, checkpoint=checkpoint, devices=1)
    assert_lists(model, expected["opened"], 1e-5)
    assert losses(model) == expected["opened"]["loss"][: len(model.history) if checkpoint else None]
    assert {line["phase"] for line in model.history} <= {"sgd", "least-squares"}
    assert contents(".") == before


@pytest.mark.parametrize(("release", "name", "expected"), examples_that_were("cart"))
def test_a_chain_that_a_release_stored_has_its_carts_and_its_record(unpacked, name, expected):
    assert ncf.load(name, devices=1).recommend(k=3, cart=["i0"])["item"] == expected["cart"]
    assert ncf.status(name)["rows"] == expected["rows"]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name", "expected"), examples_that_were("resumed"))
def test_a_run_that_a_release_stopped_resumes_to_its_losses(unpacked, name, expected):
    source = contents("refit")
    model = ncf.train(expected["data"], name, **expected["settings"], devices=1, quiet=True)
    assert losses(model) == pytest.approx(expected["resumed"]["loss"], rel=1e-4)
    assert contents("refit") == source
    if expected["settings"].get("rerank"):  # it is fitted only now, to today's inputs
        assert "reranker" in model.export("export")
    else:
        assert_lists(model, expected["resumed"], 1e-3)


@pytest.mark.parametrize("release", sorted({release for release, _, _ in EXAMPLES}))
def test_the_command_of_a_finished_refit_trains_nothing(unpacked):
    before, epochs = ncf.load("refit", devices=1), []
    after = ncf.train("log.csv", "refit", on_epoch=epochs.append, devices=1, quiet=True)
    assert (epochs, after.history) == ([], before.history)
    assert after.recommend()["item"] == before.recommend()["item"]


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
    folder = KEPT / "2"
    arrivals = json.loads((folder / "expected.json").read_text())["arrivals"]
    model = ncf.load(folder / "run", devices=1).with_features(arrivals["features"])
    scores = model.score(arrivals["user"], arrivals["features"]["item"])
    assert scores == pytest.approx(arrivals["score"], abs=1e-5)


def test_an_old_reranker_is_exported_as_it_was(tmp_path):
    """The example lacks the compiled functions, whose bytes change with JAX."""
    kept = KEPT / "exports/reranker"
    manifest = ncf.load(KEPT / "3/run", devices=1).export(tmp_path)
    assert manifest["reranker"] == json.loads((kept / "export.json").read_text())["reranker"]
    with np.load(tmp_path / "item_counts.npz") as new, np.load(kept / "item_counts.npz") as old:
        np.testing.assert_equal(dict(new), dict(old))
