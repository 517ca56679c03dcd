"""Whole runs that start from least squares."""

import json
import shutil

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.config.derived import resolve
from ncf_jax.config.presets import Size

SOLVED = {"start": "least-squares", "epochs": 0}
ONE = {"preset": "fast", "catch_up": False, "devices": 1, "quiet": True}


class Dot(nn.Module):
    def __call__(self, user, items):
        return items @ user


def phases_of(model):
    return [line["phase"] for line in model.history]


def test_the_default_solves_and_then_fine_tunes_and_beats_popularity(log):
    model = ncf.train(log, **ONE)
    assert phases_of(model) == ["least-squares", "sgd", "sgd"]
    assert (model.history[0]["step"], all("validation" in line for line in model.history)) == (3, True)
    result = model.evaluate()
    assert result["ndcg@10"] > 1.5 * result.popularity["ndcg@10"]


@pytest.mark.parametrize(
    ("given", "own", "start"),
    [
        ({}, (), "least-squares"),
        ({"model": "gmf"}, (), "least-squares"),
        ({"model": "mf", "horizon": "7d"}, ("reranker",), "least-squares"),
        ({"start": "least-squares"}, ("model",), "least-squares"),
        *[
            (given, (), "random")
            for given in ({"model": "mlp"}, {"user_encoder": "pool"}, {"temperature": 0.1})
        ],
        *[({"preset": preset}, (), "random") for preset in ("paper", "next")],
        *[({}, (own,), "random") for own in ("model", "optimizer", "loss", "items")],
    ],
    ids=str,
)
def test_which_runs_start_from_least_squares(given, own, start):
    assert resolve(given, own=own).train.start == start


def test_best_is_solved_unless_the_log_is_large_and_sparse_and_has_no_times_or_the_model_needs_steps():
    def recipe(size, own=(), **given):
        config = resolve({"preset": "best"} | given, size=size, own=own)
        return config.train.start, config.model.factors, config.model.temperature

    sparse = Size(30_000, 40_000, 1_500_000)
    timed, cosines = sparse._replace(has_times=True), ("random", 128, 0.11)
    assert recipe(timed) == recipe(Size(6040, 3706, 10**6)) == ("least-squares", 256, None)
    assert recipe(sparse) == recipe(timed, own=["items"]) == recipe(timed, start="random") == cosines


def test_a_random_start_has_the_settings_of_the_preset():
    config = resolve({"start": "random"}, size=Size(6040, 3706, 10**6, has_times=True))
    assert (config.model.factors, config.train.epochs, config.train.recency) == (64, 16, 0)
    assert (config.train.alpha, config.train.epoch_size) == (None, None)


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 3},
        {"devices": 4, "tables": "sharded"},
        {"devices": 2, "tables": "sparse", "data_memory": 1e-5},
    ],
    ids=str,
)
def test_any_devices_tables_and_windows_solve_the_same_model(trained, stored, settings):
    expected, found = (
        stored(run, "least-squares") for run in (trained(**SOLVED), trained(**SOLVED | settings))
    )
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-3, err_msg=name)


@pytest.mark.parametrize("model", ["neumf", "gmf", "mf"])
def test_the_solved_model_scores_by_the_product_of_its_factors(trained, stored, model):
    run = trained(**SOLVED, **{"model": model} if model != "neumf" else {})
    users, items = (stored(run, "least-squares")[f"params/{side}_table"][:, :8] for side in ("user", "item"))
    loaded = ncf.load(run, devices=1)
    scores = loaded.score(list(loaded.users)[:100], list(loaded.items)[:100])
    assert np.ptp(scores - (users[:100] * items[:100]).sum(1)) < 1e-4 < 1 < np.ptp(scores)


def test_gradient_steps_that_harm_lose_to_their_start_and_are_left_out_of_the_refit(trained, tmp_path):
    run = shutil.copytree(trained(**SOLVED), tmp_path / "run")
    harmed = ncf.load(trained(**SOLVED | {"epochs": 1, "learning_rate": 3.0, "refit": True}), devices=1)
    assert phases_of(harmed) == ["least-squares", "sgd", "least-squares"]
    assert "least squares, the best by validation" in harmed.evaluate().protocol["checkpoint"]
    assert harmed.recommend()["score"] == ncf.train(out=run, refit=True, **ONE).recommend()["score"]


def test_epochs_can_be_added_to_a_run_that_had_none(trained, stored, tmp_path):
    run = shutil.copytree(trained(**SOLVED), tmp_path / "run")
    assert phases_of(ncf.train(out=run, epochs=2, **ONE))[-3:] == ["least-squares", "sgd", "sgd"]
    np.testing.assert_equal(stored(run), stored(trained(**SOLVED | {"epochs": 2})))


def test_each_of_a_given_number_of_iterations_is_validated(trained):
    history = ncf.load(trained(**SOLVED, iterations=4), devices=1).history
    assert [line["step"] for line in history if "validation" in line] == [1, 2, 3, 4]
    assert history[3]["loss"] < history[1]["loss"] < history[0]["loss"]


def test_a_run_with_a_random_start_is_not_continued_by_least_squares(trained, log):
    with pytest.raises(ncf.ConfigError, match="started so"):
        ncf.train(log, init_from=trained(), start="least-squares", **ONE)


def test_features_that_are_added_to_a_solved_run_get_a_whole_training(trained, log):
    shelves = {"item": list(log.items), "shelf": ["a", "b"] * 60}
    model = ncf.train(log, init_from=trained(**SOLVED), item_features=shelves, **ONE)
    assert phases_of(model) == ["sgd"] * 16
    assert (model.config["learning_rate"], model.config["recency"]) == (0.007, 0)


@pytest.mark.parametrize("epochs", [0, 1])
def test_fewer_epochs_than_a_run_has_are_refused_and_change_nothing(trained, tmp_path, epochs):
    run = shutil.copytree(trained(**SOLVED | {"epochs": 2}), tmp_path / "run")
    before = files.checksums(run)
    with pytest.raises(ncf.ConfigError, match="2 epochs already"):
        ncf.train(out=run, epochs=epochs, **ONE)
    assert files.checksums(run) == before


def test_a_derived_recency_is_not_handed_to_a_log_without_times(trained, log):
    pairs = {"user": log.users.ids(log.pairs.users()), "item": log.items.ids(log.pairs.items)}
    assert ncf.train(pairs, init_from=trained(**SOLVED), split="none", **ONE).config["recency"] == 0


def test_without_validation_there_is_no_fine_tuning_unless_it_is_asked_for(log):
    assert phases_of(ncf.train(log, split="none", **ONE)) == ["least-squares"]
    assert phases_of(ncf.train(log, split="none", epochs=1, **ONE)) == ["least-squares", "sgd"]


def test_a_large_log_is_fine_tuned_on_a_sample(trained):
    model = ncf.load(trained(**SOLVED | {"epochs": 1, "epoch_size": 1000}), devices=1)
    assert [line["samples"] for line in model.history[-2:]] == [3600 * 3, 1000 * 5]
    assert resolve({}, size=Size(10**6, 10**5, 10**7)).train.epoch_size < 10**6
    assert resolve({"epochs": 3}, size=Size(10**6, 10**5, 10**7)).train.epoch_size is None


@pytest.mark.parametrize("pick", [np.argmin, np.argmax], ids=["fewer items than factors", "more"])
def test_a_visitor_with_a_users_history_gets_that_users_list(trained, pick):
    model = ncf.load(trained(**SOLVED, split="none", iterations=30), devices=1)
    row = np.array([pick(model.split.train.counts())])
    own = model.recommend(model.users.ids(row))
    visitor = model.recommend("visitor", history=list(model.items.ids(model.split.events(users=row).items)))
    assert visitor["item"] == own["item"]
    assert visitor["score"] == pytest.approx(own["score"], abs=0.02)


@pytest.mark.parametrize("cause", ["repeats", "age", "value"])
def test_repeats_age_and_values_raise_a_pairs_confidence(cause):
    """The user `both` has one item of each of two tastes, and more confidence in the first."""
    rows = [
        (f"{taste}{user}", f"{taste}{item}", 1, 1)
        for taste in "ab"
        for user in range(20)
        for item in range(5)
    ]
    for first, second in ("ab", "ba"):
        own = [
            ("both", f"{first}0", 1 + (cause == "age"), 9 if cause == "value" else 1),
            ("both", f"{second}0", 1, 1),
        ]
        repeats = [("both", f"{first}0", 0, 1)] * (cause == "repeats")
        log = pd.DataFrame(rows + own + repeats, columns=["user", "item", "time", "plays"])
        settings = {"value_col": "plays", "value_weights": "linear"} if cause == "value" else {}
        model = ncf.train(log, split="none", epochs=0, factors=8, iterations=20, **settings, **ONE)
        assert model.score("both", f"{first}1") > model.score("both", f"{second}1") + 0.02


def test_an_append_iterates_from_the_old_factors_and_learns_the_new_ids(trained, log, tmp_path):
    like = ncf.load(old := trained(**SOLVED, split="none", iterations=30), devices=1)
    items = list(like.items.ids(like.split.events(users=like.users.rows(["u7"])).items))
    day = {"user": ["twin"] * len(items), "item": items, "time": 1_735_689_600 + np.arange(len(items))}
    model = ncf.train(day, tmp_path, init_from=old, append=True, **ONE)
    assert [(line["phase"], line["step"]) for line in model.history] == [("least-squares", 2)]
    assert model.history[0]["loss"] == pytest.approx(like.history[-1]["loss"], rel=0.02)
    assert len(set(model.recommend("twin")["item"]) & set(model.recommend("u7")["item"])) >= 9
    assert model.config["ridge"] == pytest.approx(like.config["ridge"], rel=0.02)


@pytest.mark.parametrize("own", [{"model": Dot()}, {"user_encoder": "pool", "max_history": 8}], ids=list)
def test_another_model_can_ask_for_solved_tables_and_is_then_what_the_steps_made(trained, own):
    settings = own | {"epochs": 1, "learning_rate": 1e-3}
    solved, random = (
        json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        for run in (trained(**settings, start="least-squares"), trained(**settings))
    )
    assert solved["validation"]["ndcg@10"] > 1.3 * random["validation"]["ndcg@10"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": "random", "epochs": 0}, "untrained"),
        ({"optimizer": optax.adam(0.1), "epochs": 0}, "untrained"),
        ({"start": "least-squares", "user_encoder": "pool", "epochs": 0}, "untrained"),
        ({"start": "least-squares", "model": "mlp"}, "mlp has none"),
        ({"preset": "paper", "ridge": 3}, "--ridge applies to least squares"),
    ],
    ids=["random", "own optimizer", "encoder", "mlp", "ridge"],
)
def test_a_start_that_gives_no_model_is_refused(log, tmp_path, settings, message):
    with pytest.raises(ncf.ConfigError, match=message):
        ncf.train(log, tmp_path / "run", **ONE | settings)
    assert not (tmp_path / "run").exists()
