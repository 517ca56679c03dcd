"""A user and an item that have lost their pairs, beside the same weights with all pairs."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import ncf_jax as ncf
from ncf_jax.data import arrays
from ncf_jax.data.interactions import PARTS
from ncf_jax.recommender import unwrap

USER, ITEM = 5, 7
NEXT = {"preset": "next", "max_history": 8, "shared_negatives": 16, "epochs": 2, "refit": "none"}


def without_training(whole):
    model, run = unwrap(whole)
    parts = {part: getattr(whole.split, part) for part in PARTS}
    kept = {
        part: pairs.where((pairs.users() != USER) & (pairs.items != ITEM)) for part, pairs in parts.items()
    }
    return ncf.Recommender(replace(model, split=replace(whole.split, **kept)), run)


def test_they_have_no_scores_and_their_pairs_are_not_evaluated(trained):
    whole = ncf.load(trained(), devices=1)
    model, users, items = without_training(whole), whole.users[3:9], whole.items[3:9]
    expected, labels = whole.score(users, items), [0, 1, 1, 1, 0, 0]
    expected[[USER - 3, ITEM - 3]] = np.nan
    with pytest.warns(ncf.NcfWarning, match="no scores for 1 (user|item) ") as caught:
        np.testing.assert_allclose(model.score(users, items), expected, atol=1e-6)
    assert len(caught) == 2
    with pytest.warns(ncf.NcfWarning, match="no scores"):
        found = model.evaluate_pairs(users, items, labels)
    others = (np.array(column)[~np.isnan(expected)].tolist() for column in (users, items, labels))
    assert found == pytest.approx(whole.evaluate_pairs(*others))


def test_the_export_leaves_them_out(trained, tmp_path):
    whole = ncf.load(trained(), devices=1)
    whole.export(tmp_path / "whole")
    without_training(whole).export(tmp_path / "some")
    manifest = json.loads((tmp_path / "some/export.json").read_text())
    assert (manifest["users"], manifest["items"], manifest["untrained"]) == (
        199,
        119,
        {"users": 1, "items": 1},
    )
    for side, row in (("user", USER), ("item", ITEM)):
        for name in (f"{side}_ids.npy", f"{side}_vectors.npy"):
            np.testing.assert_equal(
                np.load(tmp_path / "some" / name), np.delete(np.load(tmp_path / "whole" / name), row, 0)
            )
        assert len(np.load(tmp_path / f"some/{side}_search_vectors.npy")) == manifest[f"{side}s"]


def test_the_exported_encoder_takes_the_exports_own_rows(trained, tmp_path):
    model = without_training(ncf.load(trained(**NEXT), devices=1))
    model.export(tmp_path)
    ids, clicks = np.load(tmp_path / "item_ids.npy").tolist(), model.items.ids([2, 40, 119])
    encoder = jax.export.deserialize(bytearray((tmp_path / "encoder.jaxexport").read_bytes()))
    history = np.array([*map(ids.index, clicks), *[-1] * 5], np.int32)
    vector = encoder.call(dict(np.load(tmp_path / "encoder_weights.npz")), history, np.int32(-1))
    listed = model.recommend(history=clicks)
    scorer = jax.export.deserialize(bytearray((tmp_path / "scorer.jaxexport").read_bytes()))
    scores = np.asarray(scorer.call(vector[None], np.load(tmp_path / "item_vectors.npy")))[0]
    assert len(ids) == 119
    np.testing.assert_allclose(scores[list(map(ids.index, listed["item"]))], listed["score"], atol=1e-3)


def test_the_exported_counts_go_by_the_exports_own_rows(small, tmp_path):
    whole = ncf.train(ncf.demo(200, 120, 4000, repeats=0.5), horizon="4w", **small)

    def counts_by_id(model, folder):
        model.export(folder)
        ids, named = np.load(folder / "item_ids.npy"), dict(np.load(folder / "item_counts.npz"))
        pairs = arrays.pairs_in(named, "neighbours")
        neighbours = set(zip(ids[pairs.users()], ids[pairs.items], pairs.values, strict=True))
        return set(zip(ids, named["recent"], named["demand_1"], strict=True)) | neighbours

    before = counts_by_id(whole, tmp_path / "whole")
    unwrap(whole)[0].trained_items[ITEM] = False
    expected = {row for row in before if whole.items[ITEM] not in row}
    assert counts_by_id(whole, tmp_path / "some") == expected < before
