"""The re-ranker as a part of a run, on a generated shop with repeats and seasons."""

import pickle
import shutil
from collections import Counter

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.users import Users

SETTINGS = {
    "preset": "fast",
    "catch_up": False,
    "horizon": "21d",
    "model": "mf",
    "factors": 8,
    "epochs": 3,
    "batch_size": 500,
    "devices": 1,
    "quiet": True,
}
DAY = 86_400


@pytest.fixture(scope="module")
def shop():
    data = ncf.demo(400, 600, 8000, repeats=0.5)
    events = data.events()
    columns = {"user": data.users.ids(events.users()), "item": data.items.ids(events.items)}
    return pd.DataFrame(columns | {"time": events.times // 10**6})


@pytest.fixture(scope="module")
def run(shop, tmp_path_factory):
    ncf.train(shop, folder := tmp_path_factory.mktemp("shop") / "run", **SETTINGS)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return ncf.load(run, devices=1)


def test_it_beats_the_model_alone_and_keeps_up_with_counting(shop, model):
    alone = ncf.train(shop, rerank=False, **SETTINGS)
    found = model.evaluate(keep_seen=True)
    assert found["ndcg@10"] > 1.5 * alone.evaluate(keep_seen=True)["ndcg@10"]
    assert found["ndcg@10"] > 0.95 * found.baselines["own_history"]["ndcg@10"]
    items = model.items.ids(np.flatnonzero(model._model.trained_items))
    np.testing.assert_allclose(model.score("u1", items), alone.score("u1", items), atol=1e-6)


def test_evaluation_batch_lists_and_live_requests_are_the_same(model, shop, compilations):
    later = shop.groupby("user").sample(1, random_state=0).assign(time=shop.time.max() + DAY)
    lists = model.recommend(list(later.user), keep_seen=True).to_pandas()
    found = model.evaluate(data=later, keep_seen=True)
    assert found["hr@10"] == pytest.approx(len(lists.merge(later, on=["user", "item"])) / len(later))

    clicks = [(user, item) for user in ("u1", "u2", "u3") for item in ("i7", "i9")]
    together = model.recommend(k=20, history=clicks, keep_seen=True).to_pandas()
    model.recommend("u9", history=["i1"])
    compilations.clear()
    for user, expected in together.groupby("user"):
        live = model.recommend(user, 20, history=["i7", "i9"], keep_seen=True)
        assert live["score"] == pytest.approx(list(expected.score), abs=1e-4)
    assert not compilations
    clicked, plain = (
        model.recommend("u1", 600, keep_seen=True, history=some)["item"] for some in (["i7"], [])
    )
    assert clicked.index("i7") < plain.index("i7") / 2, "a fresh click is likely to be repeated"


def test_the_rules_apply_before_the_candidates_are_cut(model, shop):
    had = set(shop.item[shop.user == "u1"])
    everything = model.recommend("u1", 600)["item"]
    assert set(everything) == set(model.items) - had
    worst = everything[-12:]
    assert set(model.recommend("u1", 10, allow=worst)["item"]) < set(worst)
    assert not {everything[0]} & set(model.recommend("u1", exclude=[("u1", everything[0])])["item"])
    shelves = pd.DataFrame(
        {"item": list(model.items), "shelf": ["rare" if item in worst else "usual" for item in model.items]}
    )
    capped = model.recommend("u1", 6, cap={"shelf": 3}, item_features=shelves)["item"]
    assert Counter(item in worst for item in capped) == {True: 3, False: 3}


def test_a_user_without_a_history_gets_what_is_popular_now(model, shop):
    with pytest.warns(ncf.NcfWarning, match="Popular items"):
        lists = model.recommend("nobody", 5, explain=True)
    ages = (shop.time.max() - shop.time) / (21 * DAY)
    weights = 0.5 ** (ages / model._model.reranker.half_life)
    counts = weights.groupby([shop.item, shop.user]).max().groupby("item").sum()
    assert (lists["item"], set(lists["reason"])) == (list(counts.nlargest(5).index), {"in demand now"})


def test_reasons(model, shop, trained):
    rows = model.recommend([f"u{n}" for n in range(40)], 30, keep_seen=True, explain=True).to_pandas()
    had = set(zip(shop.user, shop.item, strict=True))
    assert set(rows.reason) == {"bought before", "in demand now", "goes with"}
    for row in rows.itertuples():
        assert ((row.user, row.item) in had) == (row.reason == "bought before")
        assert ((row.user, row.because_of) in had) == (row.reason == "goes with")
    assert "i3" in ncf.load(trained(), devices=1).recommend("new", history=["i3"], explain=True)["because_of"]


def test_it_is_fitted_again_after_a_kill_and_survives_saving_and_appending(run, model, shop, tmp_path):
    expected, copy = model.recommend(["u1", "u2"], keep_seen=True), shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "reranker")
    with pytest.raises(ncf.StorageError, match="lacks its re-ranker"):
        ncf.load(copy, devices=1)
    model.save(tmp_path / "saved")
    others = (
        ncf.train(out=copy, devices=1, quiet=True),
        ncf.load(tmp_path / "saved", devices=1),
        pickle.loads(pickle.dumps(model)),
    )
    for other in others:
        assert other.recommend(["u1", "u2"], keep_seen=True) == expected

    day = [(f"u{n}", "arrival" if n % 9 else "i1", shop.time.max() + DAY) for n in range(100, 400)]
    new = ncf.train(day, init_from=run, append=True, devices=1, quiet=True)
    np.testing.assert_equal(new._model.reranker.params, model._model.reranker.params)
    assert (len(new.split.validation), len(new.split.test)) == (0, 0)
    assert "arrival" in new.recommend("u1", 50)["item"]


def test_the_export_holds_the_reranker_and_the_counts(model, tmp_path):
    names, listed = model.export(tmp_path)["reranker"]["inputs"], model.recommend("u1")
    stages, rows = model._model.second_stage, model.items.rows(listed["item"])
    context = stages.user_vectors(Users(model.split, model.users.rows(["u1"])))
    inputs = stages.pair_inputs(context, Pairs(np.array([0, 10]), rows))
    reranker = jax.export.deserialize(bytearray((tmp_path / "reranker.jaxexport").read_bytes()))
    np.testing.assert_allclose(reranker.call(inputs), listed["score"], atol=1e-4)
    places = list(map(np.load(tmp_path / "item_ids.npy").tolist().index, listed["item"]))
    demand = np.load(tmp_path / "item_counts.npz")["demand_1"]
    np.testing.assert_array_equal(demand[places], inputs[:, names.index("demand_1")])


def test_a_reranker_of_ones_own_is_checked_when_it_is_loaded(shop, tmp_path):
    class Linear(nn.Module):
        sign: float = 1.0

        @nn.compact
        def __call__(self, inputs):
            return self.sign * nn.Dense(1)(inputs)[:, 0]

    model = ncf.train(shop, tmp_path, reranker=Linear(), **SETTINGS | {"epochs": 1, "split": "none"})
    assert (len(model.split.test), model.config["refit"]) == (0, "all")
    assert ncf.load(tmp_path, reranker=Linear(), devices=1).recommend("u1") == model.recommend("u1")
    for wrong in (None, Linear(-1.0)):
        with pytest.raises(ncf.ConfigError, match="Linear.*reranker="):
            ncf.load(tmp_path, reranker=wrong, devices=1)


def test_only_target_events_count_as_seen():
    random = np.random.default_rng(0)
    views = pd.DataFrame(
        {"user": random.integers(300, size=3000), "item": random.integers(200, size=3000), "event": "view"}
    )
    carts = views.sample(900, random_state=0).assign(event="cart")
    log = pd.concat([views, carts, carts[:600].assign(event="buy")])
    model = ncf.train(log, target="buy", **SETTINGS | {"horizon": None})
    found = model.evaluate(2)
    assert found["hr@2"] > 1.1 * found.baselines["own_history"]["hr@2"], "only it tells carts from views"
    waiting = carts[600:].astype(str).merge(log[log.event == "buy"].astype(str), "left", ["user", "item"])
    waiting = waiting[waiting.event_y.isna()]
    firsts = model.recommend(waiting.user.unique(), 1).to_pandas()
    assert len(firsts.merge(waiting.drop_duplicates(["user", "item"]))) > 0.9 * len(firsts)
    history = [
        {"item": "1", "event": "buy"},
        {"item": "2"},
        {"item": "3", "event": "cart"},
        {"item": "4", "event": "view"},
    ]
    lists = model.recommend("new", 200, history=history, explain=True)
    assert (lists["item"][0], lists["reason"][0], {"1", "2"} & set(lists["item"])) == (
        "3",
        "viewed before",
        set(),
    )


def test_a_user_who_came_after_training_is_ranked_from_the_stored_events(shop):
    late = [("late", f"i{n}", shop.time.max()) for n in (7, 7, 9)]
    model = ncf.train(pd.concat([shop, pd.DataFrame(late, columns=shop.columns)]), **SETTINGS)
    assert {"i7", "i9"} <= set(model.recommend("late", 20, keep_seen=True)["item"])


def test_a_horizon_brings_a_reranker_to_a_run_that_had_none(shop, tmp_path):
    ncf.train(shop, tmp_path / "old", **SETTINGS | {"horizon": None, "epochs": 1})
    new = ncf.train(shop, init_from=tmp_path / "old", horizon="21d", devices=1, quiet=True)
    assert new._model.reranker
    assert new.config["refit"] == "validation"


def test_a_horizon_without_validation_trains_on_everything(shop):
    with pytest.warns(ncf.NcfWarning, match="re-ranker"):
        model = ncf.train(shop, split="none", validation_share=0, **SETTINGS)
    assert len(model.split.events("train")) == len(shop)


def test_figures_on_the_data_that_it_was_fitted_to_come_with_a_warning(shop):
    model = ncf.train(shop, refit="none", **SETTINGS)
    with pytest.warns(ncf.NcfWarning, match="fitted to the validation data"):
        model.evaluate(on="validation")
