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
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import EventLog
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.signals import SIGNALS
from ncf_jax.ranking.signals.contract import Batch, Fitted, Signal
from ncf_jax.ranking.users import Users

SETTINGS = {"model": "mf", "factors": 8, "epochs": 1, "batch_size": 500, "devices": 1, "quiet": True}
ITEMS, ROWS = 80, np.array([3, 0, UNKNOWN, 7, 3])
every_signal = pytest.mark.parametrize("name", SIGNALS)


def events(rows=4000):
    random = np.random.default_rng(0)
    ids = {"user": random.integers(150, size=rows), "item": random.integers(ITEMS, size=rows)}
    times = 1_700_000_000 + random.integers(60 * 86_400, size=rows)
    return pd.DataFrame(ids | {"time": times, "event": random.choice(["view", "buy"], rows)})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ncf.train(
        events(), folder := tmp_path_factory.mktemp("signals") / "run", horizon="7d", target="buy", **SETTINGS
    )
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
    return replace(dated, split=ncf.split(others[request.param]), counts={})


def signal_for(name, model, rows, least=5, **rules):
    users = Users(model.split, rows)
    batch = Batch(
        model.search, model.second_stage.counts(PARTS), Context.of(users, model.search), users.hidden
    )
    return SIGNALS[name](replace(batch, **rules), least)


def all_pairs(users):
    return Pairs.of(np.arange(users).repeat(ITEMS), np.tile(np.arange(ITEMS), users), users)


@every_signal
def test_it_gives_finite_inputs_under_the_names_that_it_declares(name, model):
    fitted, pairs = SIGNALS[name].fit(EventLog(model.split, PARTS), 1.0), all_pairs(len(ROWS))
    by_pair = signal_for(name, model, ROWS).columns(pairs)
    for columns, length in ((fitted.item_columns, ITEMS), (by_pair, len(pairs))):
        assert all(column.shape == (length,) and np.isfinite(column).all() for column in columns.values())
    assert all(array.ndim == 1 for array in fitted.arrays.values())
    given = [*fitted.item_columns, *by_pair]
    assert given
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
    columns = together.columns(all_pairs(len(ROWS)))
    for line in np.arange(len(ROWS))[:, None]:
        alone = signal_for(name, model, ROWS[line])
        for key, column in alone.columns(all_pairs(1)).items():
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
