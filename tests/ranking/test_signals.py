"""The contract that every signal of the re-ranker keeps, and how a run stores its signals."""

import shutil
from dataclasses import replace
from fnmatch import filter as matching

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.ranking import neighbours, signals
from ncf_jax.ranking.counts import EventLog
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.signals import SIGNALS
from ncf_jax.ranking.signals.contract import Batch, Fitted, Signal, look_up
from ncf_jax.ranking.users import Users
from ncf_jax.runs import reranker_fit

SETTINGS = {
    "preset": "fast",
    "catch_up": False,
    "model": "mf",
    "factors": 8,
    "epochs": 1,
    "batch_size": 500,
    "devices": 1,
    "quiet": True,
}
ITEMS, ROWS = 80, np.array([3, 0, UNKNOWN, 7, 3])
CATALOGUE = pd.DataFrame({"item": range(ITEMS), "aisle": [f"a{item % 8}" for item in range(ITEMS)]})
every_signal = pytest.mark.parametrize("name", SIGNALS)


def events(rows=4000):
    random = np.random.default_rng(0)
    ids = {"user": random.integers(150, size=rows), "item": random.integers(ITEMS, size=rows)}
    times = 1_700_000_000 + random.integers(60 * 86_400, size=rows)
    return pd.DataFrame(ids | {"time": times, "event": random.choice(["view", "buy"], rows)})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals") / "run"
    ncf.train(events(), folder, horizon="7d", target="buy", item_features=CATALOGUE, **SETTINGS)
    return folder


@pytest.fixture(scope="module", params=["dates", "positions", "no times"])
def model(request, run):
    """The same weights on each kind of log."""
    dated, log = ncf.load(run, devices=1)._model, events().drop(columns="event")
    others = {
        "positions": log.assign(time=log.time.rank(method="first").astype(int)),
        "no times": log[["user", "item"]],
    }
    if request.param == "dates":
        return dated
    return replace(
        dated, split=ncf.split(others[request.param], preset="fast", item_features=CATALOGUE), counts={}
    )


def signal_for(name, model, rows, least=5, **rules):
    users = Users(model.split, rows)
    batch = Batch(
        model.search, model.second_stage.counts(PARTS), Context.of(users, model.search), users.hidden
    )
    return SIGNALS[name](replace(batch, **rules), least)


def all_pairs(users):
    return Pairs.of(np.arange(users).repeat(ITEMS), np.tile(np.arange(ITEMS), users), users)


def inputs_of(signal, pairs):
    """All that depend on the user, by pair."""
    of_users = {name: column[pairs.users()] for name, column in signal.of_users().items()}
    of_own = look_up(signal.of_own_items(), signal.batch.context.users.own.pairs, pairs)
    return signal.columns(pairs) | of_users | of_own


@every_signal
def test_it_gives_finite_inputs_under_the_names_that_it_declares(name, model):
    fitted, pairs = SIGNALS[name].fit(EventLog(model.split, PARTS), 1.0), all_pairs(len(ROWS))
    by_pair = inputs_of(signal_for(name, model, ROWS), pairs)
    for columns, length in ((fitted.item_columns, ITEMS), (by_pair, len(pairs))):
        assert all(column.shape == (length,) and np.isfinite(column).all() for column in columns.values())
    assert all(array.ndim == 1 for array in fitted.arrays.values())
    given = [*fitted.item_columns, *by_pair]
    assert given or (name == "repeats" and model.split.train.times is None)
    assert not signals.unknown({name: 0}, given)
    assert signals.unknown({other: 0 for other in SIGNALS if other != name}, given) == given
    if model.split.has_dates:
        assert all(matching(given, pattern) for pattern in SIGNALS[name].inputs)


def test_no_two_store_an_array_under_one_name(model):
    names = [name for kind in SIGNALS.values() for name in kind.fit(EventLog(model.split, PARTS), 1.0).arrays]
    assert len({*names, "columns", "scaling"}) == len(names) + 2


@every_signal
def test_a_user_gets_the_same_alone_as_in_a_batch(name, model):
    together = signal_for(name, model, ROWS)
    columns = inputs_of(together, all_pairs(len(ROWS)))
    for line in np.arange(len(ROWS))[:, None]:
        alone = signal_for(name, model, ROWS[line])
        for key, column in inputs_of(alone, all_pairs(1)).items():
            np.testing.assert_allclose(column, columns[key].reshape(-1, ITEMS)[line[0]], atol=1e-5)
        if alone.candidates:
            np.testing.assert_array_equal(alone.propose().items, together.propose().of_users(line).items)


@pytest.mark.parametrize("name", [name for name, kind in SIGNALS.items() if kind.candidates])
def test_the_rules_apply_before_a_proposal_is_cut(name, model):
    nothing = Pairs.of([], [], len(ROWS))
    first = signal_for(name, model, ROWS, 2, excluded=nothing).propose()
    rules = {"excluded": first, "eligible": np.arange(ITEMS) % 4 > 0}
    found = signal_for(name, model, ROWS, 2, **rules).propose()
    assert not first.contains(found.users(), found.items).any()
    assert rules["eligible"][found.items].all()
    np.testing.assert_array_equal(found.counts(), first.counts())
    assert found.counts().max() == (0 if name == "covisits" and model.split.train.times is None else 2)


def test_neighbours_are_the_normalised_products(model):
    had = neighbours.matrix(model.split.events(*PARTS).bare().merged(), ITEMS).toarray()
    degrees, between = had.sum(0), had.T @ (had / had.sum(1, keepdims=True))
    expected = had[[3, 7]] * degrees**-0.6 @ (between * (1 - np.eye(ITEMS))) * degrees**-0.5
    found = signal_for("neighbours", model, np.array([3, 7])).columns(all_pairs(2))["neighbours"]
    np.testing.assert_allclose(np.expm1(found) / 1000, expected.ravel(), rtol=1e-3)


def test_one_users_neighbour_sums_are_those_of_a_batch_to_the_bit(model):
    histories = model.split.train.bare()
    weights = np.random.default_rng(0).random(len(histories), np.float32)
    nearest = neighbours.nearest(Pairs(histories.offsets, histories.items, values=weights), ITEMS, 20)
    together = neighbours.sums(histories, nearest, ITEMS)
    for user in np.arange(10)[:, None]:
        alone, expected = neighbours.sums(histories.of_users(user), nearest, ITEMS), together.of_users(user)
        assert len(alone) > 0
        assert (alone.items.tolist(), alone.values.tolist()) == (
            expected.items.tolist(),
            expected.values.tolist(),
        )


def test_each_item_keeps_its_nearest_neighbours(monkeypatch):
    monkeypatch.setattr(neighbours, "PRODUCTS_AT_ONCE", 3)
    sets = Pairs.of([0, 0, 0, 1, 1, 2, 2, 3], [0, 1, 2, 0, 1, 2, 3, 2], 4)
    nearest = neighbours.nearest(sets, 5, 1)
    assert (nearest.users().tolist(), nearest.items.tolist()) == ([0, 1, 2, 3], [1, 0, 3, 2])
    assert nearest.values.tolist() == [2, 2, 1, 1]


def test_gaps_and_categories_of_a_hand_worked_history(run):
    days = [(0, 0), (0, 7), (0, 28), (8, 28), (1, 42)]
    log = pd.DataFrame(
        [(1, item, 1_700_000_000 + 86_400 * day) for item, day in days], columns=["user", "item", "time"]
    )
    split = ncf.split(log, horizon="7d", split="none", validation_share=0, item_features=CATALOGUE)
    counts = signals.count(dict.fromkeys(["demand", "categories"], 0), EventLog(split, PARTS), 1.0)
    batch = Batch(None, counts, Context(Users(split, np.array([0])), None), Pairs.empty(1))
    own = SIGNALS["repeats"](batch, 0).of_own_items()
    # Item 0 has gaps of one and three weeks, and was last had two weeks ago, in the basket before the last.
    assert own["own_longest_gap"][0] == pytest.approx(np.log1p(3))
    assert own["own_past_usual_gap"][0] == pytest.approx(np.log(2.25 / 2.75))
    assert [round(np.expm1(own[f"own_in_last_{count}"][0])) for count in (1, 3, 10)] == [0, 2, 3]
    same_aisle = Pairs.of([0], split.items.rows(["16"]), 1)
    found = SIGNALS["categories"](batch, 0).columns(same_aisle)
    assert [round(np.expm1(found[f"category_{name}"][0])) for name in ("events", "repeats", "last")] == [
        4,
        2,
        2,
    ]


def test_the_network_by_parts_is_the_module(model):
    stage, pairs = model.second_stage, all_pairs(len(ROWS))
    context = Context.of(Users(model.split, ROWS), model.search)
    expected = stage.reranker.scores(stage.pair_inputs(context, pairs))
    assert expected.std() > 0.05
    np.testing.assert_allclose(stage.pair_scores(context, pairs), expected, atol=1e-4)


def test_the_first_ten_do_not_depend_on_the_length(run):
    model = ncf.load(run, devices=1)
    longest = model.recommend(k=100).to_pandas().query("rank <= 10")
    assert longest["item"].tolist() == model.recommend(k=10)["item"]


def test_a_large_run_keeps_only_the_costly_signals_that_help(monkeypatch):
    monkeypatch.setattr(reranker_fit, "MANY_USERS", 100)
    starts = np.random.default_rng(0).integers(200, size=1000)
    log = [(user, (start + 7 * step) % 200, step) for user, start in enumerate(starts) for step in range(5)]
    model = ncf.train(
        pd.DataFrame(log, columns=["user", "item", "time"]), **SETTINGS | {"rerank": True, "epochs": 0}
    )
    assert "covisits" in model._model.reranker.signals
    assert not {"neighbours", "similarity"} & model._model.reranker.signals.keys()
    assert model._model.reranker.signals["demand"] == 0
    assert model.evaluate(1)["hr@1"] > 0.9


class Successor(Signal):
    """The item whose id follows that of the user's last one."""

    inputs, candidates = ("is_successor",), 1

    @staticmethod
    def fit(log, half_life):
        ids = log.split.items
        return Fitted(arrays={"successors": ids.rows([str((int(item) + 1) % len(ids)) for item in ids])})

    def propose(self):
        return self.best(self._next, np.ones(len(self._next)), self.batch.excluded)

    def columns(self, pairs):
        return {"is_successor": self._next.contains(pairs.users(), pairs.items)}

    @property
    def _next(self):
        last = self.batch.latest.latest(1)
        return Pairs(last.offsets, self.batch.counts.arrays["successors"][last.items])


def test_a_new_signal_is_fitted_and_stored_and_leaves_older_runs_alone(run, monkeypatch, tmp_path):
    before = ncf.load(run, devices=1).recommend()
    monkeypatch.setitem(SIGNALS, "successor", Successor)
    # Every step is taken once, and the last two of each user are held out, so counting cannot foresee them.
    log = [(user, 4 * user + step, step) for user in range(200) for step in range(4)]
    ncf.train(pd.DataFrame(log, columns=["user", "item", "time"]), tmp_path, horizon="next", **SETTINGS)
    assert ncf.load(tmp_path, devices=1).evaluate(1)["hr@1"] > 0.9
    assert ncf.load(run, devices=1).recommend() == before
    monkeypatch.delitem(SIGNALS, "successor")
    with pytest.raises(ncf.StorageError, match="'successor', which is no signal or input"):
        ncf.load(tmp_path, devices=1)


def test_an_unknown_input_is_refused(run, tmp_path):
    path = shutil.copytree(run, tmp_path / "run") / "reranker/reranker.json"
    manifest = files.read_sealed(path, newest_format=2)
    files.write_sealed(path, manifest | {"inputs": [*manifest["inputs"][:-1], "own_price"]})
    with pytest.raises(ncf.StorageError, match="'own_price', which is no signal or input"):
        ncf.load(tmp_path / "run", devices=1)
