"""What the default chooses for a log, and the two models of a run that has caught up."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import api
from ncf_jax.config.data import SplitConfig
from ncf_jax.config.derived import resolve
from ncf_jax.config.presets import Size
from ncf_jax.data import auto, splitting
from ncf_jax.runs import resuming

START, DAY = 1_704_067_200, 86_400
QUICK = {"factors": 8, "epochs": 0, "devices": 1, "quiet": True}


def shop(days=60, rows=9000):
    """User n likes the items whose number is n modulo 6, and often has one again."""
    random = np.random.default_rng(0)
    users = random.integers(300, size=rows)
    items = (20 * random.random(rows) ** 2).astype(int) * 6 + users % 6
    return pd.DataFrame(
        {"user": users, "item": items, "time": START + random.integers(days * DAY, size=rows)}
    )


def distinct():
    return shop().drop_duplicates(["user", "item"])


def typed(*types):
    return distinct().assign(event=lambda log: np.resize(types, len(log)))


def sessions(count=90_000):
    """Four events in an hour, of which the last repeats the first."""
    users, steps = np.arange(count).repeat(4), np.tile(np.arange(4), count)
    times = START + users * (30 * DAY / count) + 1200 * steps
    return pd.DataFrame({"user": users, "item": (users + steps % 3) % 500, "time": times.astype(int)})


LOGS = {
    "dates and repeats": (shop, {"horizon": "7d"}),
    "a short log": (lambda: shop(days=10), {"horizon": "24h"}),
    "repeats in order": (
        lambda: shop().assign(time=lambda log: log.time.rank().astype(int)),
        {"horizon": "next"},
    ),
    "baskets": (
        lambda: distinct().assign(time=lambda log: log.time // (20 * DAY) * 20 * DAY),
        {"horizon": "next"},
    ),
    "no repeats": (distinct, {}),
    "one day": (lambda: shop().assign(time=START), {}),
    "no times": (lambda: shop().drop(columns="time"), {}),
    "views and purchases": (lambda: typed("view", "view", "Purchase"), {"target": ("purchase",)}),
    "sessions": (sessions, {"horizon": "next"}),
    "other types": (lambda: typed("view", "like"), {}),
}


@pytest.mark.filterwarnings("ignore:.*seems to have event types")
@pytest.mark.parametrize("name", LOGS)
def test_what_is_chosen(name):
    make, expected = LOGS[name]
    assert auto.choose(ncf.read(make()), {}).settings == expected


@pytest.mark.parametrize(
    "make", [lambda: typed(*["view"] * 99, "buy"), lambda: typed("view", "buy").assign(time=START)]
)
def test_purchases_that_cannot_be_held_out_are_no_target(make):
    with pytest.warns(ncf.NcfWarning, match="every positive row counts alike"):
        assert not ncf.split(make()).task.targets


@pytest.mark.parametrize("word", ["none", ["none"], None])
def test_no_target_is_chosen_as_for_a_log_without_types(word):
    with pytest.warns(ncf.NcfWarning, match="seems to have event types"):
        data = ncf.read(typed("view", "view", "buy"))
    assert auto.choose(data, {"target": word}).settings == {}


@pytest.mark.parametrize("given", [{"split": "last"}, {"horizon": "14d"}, {"preset": "fast"}])
def test_a_flag_wins_over_the_choice(given):
    assert ncf.split(shop()).task.horizon == "7d"
    assert ncf.split(shop(), **given).task.horizon == given.get("horizon")


@pytest.mark.parametrize(
    ("given", "own", "reranks", "catches_up"),
    [
        ({}, (), True, True),
        ({"model": "gmf"}, (), False, True),
        ({"model": "gmf", "horizon": "7d"}, (), True, True),
        ({"user_encoder": "pool"}, (), False, True),
        ({}, ("model",), False, True),
        ({"rerank": False, "catch_up": False}, (), False, False),
        ({"refit": "all"}, (), True, False),
    ],
)
def test_what_is_named_gets_no_reranker(given, own, reranks, catches_up):
    train = resolve(given, own=own, chosen={"horizon": "7d"}).train
    assert (train.rerank, train.catch_up) == (reranks, catches_up)


def test_a_test_of_the_users_own_is_never_learnt():
    assert resolve({"preset": "next"}).train.catch_up
    assert not resolve({"split": "time"}).train.catch_up
    assert not resolve({"preset": "paper"}).train.catch_up
    assert not resolve({}, size=Size(1000, 1000, 50_000, is_split=True)).train.catch_up


def with_hit(takers):
    """In the last week, these users take an item that nobody had before."""
    return pd.concat([shop(), pd.DataFrame({"user": takers, "item": 999, "time": START + 59 * DAY})])


TAKERS = [user for user in range(0, 300, 6) if user % 30]
OTHERS = list(range(0, 300, 30))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ncf.train(with_hit(TAKERS), folder := tmp_path_factory.mktemp("auto") / "run", **QUICK)
    return folder


def test_lists_know_the_latest_events_and_evaluation_does_not(run):
    model = ncf.load(run, devices=1)
    assert model.config["horizon"] == "7d"
    assert model.recommend(OTHERS, 10)["item"].count("999") >= 5
    assert np.isfinite(model.score(OTHERS, 999)).all()
    with pytest.warns(ncf.NcfWarning, match="no scores for 1 item"):
        assert np.isnan(model.tested.score(OTHERS, 999)).all()


@pytest.mark.filterwarnings("ignore::ncf_jax.NcfWarning")
def test_an_export_says_that_it_has_learnt_the_test(run, tmp_path):
    model = ncf.load(run, devices=1)
    assert "caught up" in repr(model)
    assert "caught up" in model.export(tmp_path / "served")["checkpoint"]
    assert "caught up" not in model.tested.export(tmp_path / "tested")["checkpoint"]


@pytest.mark.filterwarnings("ignore::ncf_jax.NcfWarning")
def test_figures_on_validation_come_from_before_the_refit():
    model = ncf.train(distinct(), model="gmf", refit="validation", **QUICK)
    expected = model.history[0]["validation"]["ndcg@10"]

    def score(rows):
        users = model.users.ids(rows.repeat(len(model.items)))
        return model.score(users, list(model.items) * len(rows)).reshape(len(rows), -1)

    for some in (model, model.tested):
        assert some.evaluate(on="validation")["ndcg@10"] == pytest.approx(expected)
    assert ncf.evaluate(score, model.split, on="validation")["ndcg@10"] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    "settings", [{}, {"start": "random", "epochs": 24, "batch_size": 500, "learning_rate": 0.03}]
)
@pytest.mark.filterwarnings("ignore::ncf_jax.NcfWarning")
def test_no_figure_comes_from_the_model_that_learnt_the_test(settings, tmp_path):
    """Every way to a figure gives that of a run which never learnt the test, and the served model gives another."""
    log, settings = distinct(), QUICK | {"model": "gmf"} | settings
    model, never = ncf.train(log, tmp_path / "run", **settings), ncf.train(log, catch_up=False, **settings)
    test, expected = model.split.test, never.evaluate().metrics
    pairs = model.users.ids(test.users()), model.items.ids(test.items)
    leaking = ncf.Recommender(replace(model._model, earlier=None, trained_on=("train",)), model._run)
    assert leaking.evaluate()["ndcg@10"] > expected["ndcg@10"] + 0.01

    model.save(tmp_path / "saved")
    for copy in (ncf.load(tmp_path / "run"), ncf.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert copy.evaluate().metrics == pytest.approx(expected)
        np.testing.assert_allclose(copy.score(*pairs), model.score(*pairs), atol=1e-5)
    assert next(iter(ncf.compare([tmp_path / "run"], devices=1)))["ndcg@10"] == pytest.approx(
        expected["ndcg@10"]
    )

    def score(rows):
        users = model.users.ids(rows.repeat(len(model.items)))
        return model.score(users, list(model.items) * len(rows)).reshape(len(rows), -1)

    assert ncf.evaluate(score, model.split)["ndcg@10"] == pytest.approx(expected["ndcg@10"], abs=0.005)
    labels = np.arange(len(test)) % 2
    assert model.evaluate_pairs(*pairs, labels) == pytest.approx(never.evaluate_pairs(*pairs, labels))
    held_out = log.sort_values("time").groupby("user").tail(1)
    assert model.evaluate(data=held_out).metrics == pytest.approx(never.evaluate(data=held_out).metrics)
    assert [line["phase"] for line in model.history] == [line["phase"] for line in never.history]


@pytest.mark.parametrize("start", ["least-squares", "random"])
def test_an_append_catches_up_with_the_new_rows_that_it_holds_out(start, tmp_path):
    ncf.train(distinct(), tmp_path / "first", **QUICK | {"model": "gmf", "start": start, "epochs": 1})
    day = pd.DataFrame({"user": [1, *TAKERS], "item": [0] + [999] * len(TAKERS), "time": START + 61 * DAY})
    model = ncf.train(day, init_from=tmp_path / "first", append=True, devices=1, quiet=True)
    assert "999" in model.recommend(OTHERS[:1], k=1000)["item"]
    assert "999" not in model.tested.recommend(OTHERS[:1], k=1000)["item"]


def test_appends_keep_the_choice_not_to_catch_up(tmp_path):
    ncf.train(distinct(), tmp_path / "0", **QUICK | {"model": "gmf", "catch_up": False})
    for night in (1, 2):
        day = pd.DataFrame({"user": TAKERS, "item": night, "time": START + (60 + night) * DAY})
        old = tmp_path / str(night - 1)
        model = ncf.train(day, tmp_path / str(night), init_from=old, append=True, devices=1, quiet=True)
        np.testing.assert_array_equal(model.score(TAKERS, night), model.tested.score(TAKERS, night))


def test_more_epochs_catch_up_anew(small, log, tmp_path):
    settings = small | {"catch_up": True}
    before = ncf.train(log, tmp_path, **settings | {"epochs": 1, "schedule": "constant"})
    after = ncf.train(log, tmp_path, **settings | {"epochs": 3, "schedule": "constant"})
    pairs = list(log.users), "i1"
    moved = abs(after.tested.score(*pairs) - before.tested.score(*pairs)).mean()
    assert abs(after.score(*pairs) - after.tested.score(*pairs)).mean() < moved
    assert abs(after.score(*pairs) - before.score(*pairs)).mean() > moved / 2


def test_the_closing_table_has_the_first_stage_also_after_a_refit_on_all(run, command, tmp_path):
    status, table, _ = command("train", "--out", shutil.copytree(run, tmp_path / "run"), "--devices", 1)
    assert status == 0
    assert all(text in table for text in ("first stage", "own history", "recent popularity", "Test: "))
    _, table, _ = command("train", "--out", tmp_path / "run", "--refit", "all", "--devices", 1)
    refit = ncf.load(tmp_path / "run", devices=1)
    assert np.isfinite(refit.tested.score(OTHERS, 999)).all()
    assert not (tmp_path / "run/catch-up").exists()
    assert all(
        text in table for text in ("first stage", "own history", "Validation: ", "fitted to other users")
    )


def test_split_none_takes_a_log_that_is_too_sparse_for_validation():
    data = ncf.read(shop().drop_duplicates("user"))
    split = splitting.split(data, SplitConfig(split="none"), validates=True)
    assert len(split.train) == len(data)


def test_a_refit_cannot_be_taken_back():
    config = resolve({})
    assert config.resumed_with({"refit": "all"}).train.refit == "all"
    with pytest.raises(ncf.ConfigError, match="--refit"):
        config.resumed_with({"refit": "none"})


def test_the_demo_data_of_a_run_without_a_horizon_is_written_again(tmp_path):
    with api._job(None, tmp_path, {"split": "last", "devices": 1}, False, True) as job:
        shutil.rmtree(tmp_path / "data")
        assert job.run.has(resuming.split_of(job.run, None, {})[0])
