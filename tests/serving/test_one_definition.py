"""Training, scores, batch lists, live requests and the export share one definition of the model and of a history."""

import inspect
import warnings
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import errors
from ncf_jax.config.data import ReadConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.models import losses, scorers
from ncf_jax.models.fast_paths import FastPaths
from ncf_jax.ranking import programs
from ncf_jax.readers import histories
from ncf_jax.training.objective import Objective

ITEMS, NOW = [f"i{n}" for n in range(120)], 1_750_000_000
PRESETS = {
    "fast": {},
    "paper": {"preset": "paper"},
    "best": {"preset": "best", "refit": "none"},
    "next": {"preset": "next", "max_history": 64, "shared_negatives": 16, "refit": "none"},
}
FEATURES = {
    "item_features": pd.DataFrame(
        {
            "item": ITEMS,
            "tags": ["|".join(f"t{d}" for d in range(2, 13) if n % d == 0) for n in range(120)],  # up to 11
            "price": np.linspace(1.5, 9.5, 120),
        }
    ),
    "user_features": pd.DataFrame({"user": [f"u{n}" for n in range(200)], "group": ["a", "b"] * 100}),
}


@pytest.fixture(scope="module", params=[(name, has) for name in PRESETS for has in (False, True)], ids=str)
def model(request, log, small):
    name, has_features = request.param
    return ncf.train(
        log, split="none", **small | PRESETS[name] | {"epochs": 1} | (FEATURES if has_features else {})
    )


def scores_in_training(model):
    """Some pairs and what the objective scores them at, with no dropout. An encoder has read all but the item."""
    net, params, split = model._model.net, model._model.params, model.split
    length = net.max_history if net.user_encoder else None
    loader = ncf.Loader(split, 1024, 1, max_history=length, devices=1, popularity_power=0, id_dropout=0)
    batch = jax.tree.map(lambda array: np.array(array[0]), next(loader.epoch(0)))

    class Scores(Objective):
        def of_vectors(self, network, users, items, *_):
            return 0.0, self._score(network, net.tower("users").scale(users), items, None)[0][:, 0]

    objective = Scores(net.clone(user_encoder=length and net.user_encoder.clone(dropout=0.0)), None, 0)
    rows = {name: params[name].at[ids].get(mode="clip") for name, ids in objective.ids(batch).items()}
    scores = np.asarray(jax.jit(objective.__call__)(params | rows, batch, jax.random.key(0), 0)[1])
    wanted = batch.weights > 0
    if length:  # the users' last items, where the sequence holds their whole history
        counts = split.train.counts()[np.where(wanted, batch.users, 0)]
        wanted &= batch.sequences.positions.ravel() == counts - 2
    return batch.users[wanted], batch.items[wanted, 0], scores[wanted]


def test_every_path_gives_the_same_scores(model, tmp_path):
    users, items, expected = scores_in_training(model)
    assert len(users) >= 5
    if model.config["user_encoder"] != "id":
        train = model.split.train
        is_last = Pairs.of(users, items, 200).contains(train.users(), train.items)
        split = replace(model.split, train=train.where(~is_last))
        model = ncf.Recommender(replace(model._model, split=split), model._run)
    ids, item_ids = model.users.ids(users), model.items.ids(items)
    np.testing.assert_allclose(model.score(ids, item_ids), expected, atol=2e-4)

    def scores_of(frame):
        by_pair = {(row["user"], row["item"]): row["score"] for row in frame}
        return [by_pair[pair] for pair in zip(ids, item_ids, strict=True)]

    np.testing.assert_allclose(scores_of(model.recommend(ids, 120, keep_seen=True)), expected, atol=2e-4)
    live = [row for user in set(ids) for row in model.recommend(user, 120, keep_seen=True)]
    np.testing.assert_allclose(scores_of(live), expected, atol=2e-4)
    np.testing.assert_allclose(exported_scores(model, tmp_path)[users, items], expected, atol=2e-4)


def exported_scores(model, folder):
    model.export(folder)
    scorer = jax.export.deserialize(bytearray((folder / "scorer.jaxexport").read_bytes()))
    return np.asarray(scorer.call(*(np.load(folder / f"{side}_vectors.npy") for side in ("user", "item"))))


@pytest.mark.parametrize("user", ["u3", "new"])
def test_every_form_of_a_history_gives_the_same_list(model, user, tmp_path):
    clicks = ["i5", "i40", "i60", "i5"]

    def timed(time_of):
        return [(user, item, time_of(place)) for place, item in enumerate(clicks)]

    table = pd.DataFrame(timed(lambda n: NOW + n), columns=["user", "item", "time"])
    table[::-1].to_csv(tmp_path / "newest-first.csv", index=False)
    table[["user", "item"]].to_csv(tmp_path / "no-times.csv", index=False)
    forms = [
        clicks[1:],
        np.array(clicks),
        [{"item": item} for item in clicks],
        [(user, item) for item in clicks],
        timed(lambda n: NOW + n + 0.5),
        timed(lambda n: NOW),
        timed(lambda n: 1_100_000_000 + n),  # before all that is stored
        timed(lambda n: 1000 * (NOW + n)),
        [{"user_id": user, "item_id": item} for item in clicks],
        table,
        tmp_path / "newest-first.csv",
        [str(tmp_path / "no-times.csv")],
    ]
    expected = model.recommend(user, history=clicks, refit_users=True)
    assert expected["source"][0] == "history"
    for form in forms:
        assert model.recommend(user, history=form, refit_users=True) == expected, form
    among_others = model.recommend([user, "u9"], history=timed(lambda n: NOW + n), refit_users=True)
    assert among_others["item"][:10] == expected["item"]
    visitors = [("other", item) for item in ITEMS[:50]] + timed(lambda n: NOW + n)
    among_visitors = model.recommend(["other", user], history=visitors, refit_users=True)
    assert among_visitors["score"][10:] == pytest.approx(expected["score"], abs=2e-4)


def test_a_bare_list_needs_no_user_and_takes_no_more_than_one(trained):
    model = ncf.load(trained(), devices=1)
    assert model.recommend(history=["i1", "i2"])["item"] == model.recommend("x", history=["i1", "i2"])["item"]
    with pytest.raises(ncf.ConfigError, match="for one user"):
        model.recommend(["u1", "u2"], history=["i1"])


@pytest.mark.parametrize("events", [None, {"view": 1, "buy": 5}])
def test_plain_rows_are_read_as_the_reader_does(events):
    rows = [
        {"user": user, "item": item, "time": NOW + time, "event": event}
        for user, item, time, event in [
            ("é", 7, 3, "Buy"),
            (1, "b", 2, "view"),
            ("é", "007", 1, "remove"),
            (1, 7, 2, "view"),
        ]
    ]
    with warnings.catch_warnings(action="ignore"):
        quick, general = (
            histories.read(rows, given, ReadConfig(events=events)) for given in ({}, {"layout": "auto"})
        )
    assert (list(quick.users), list(quick.items)) == (list(general.users), list(general.items))
    np.testing.assert_equal(vars(quick.events) | {"types": None}, vars(general.events) | {"types": None})
    assert quick.positive.tolist() == general.positive.tolist() == [True, True, not events, True]


def test_a_change_to_the_scorer_reaches_validation_lists_and_the_export(log, small, tmp_path, monkeypatch):
    source = inspect.getsource(scorers).replace("nn.relu(affine(", "nn.gelu(affine(")
    exec(source, changed := {"__name__": scorers.__name__})
    monkeypatch.setattr(scorers.NeuMFScorer, "_mlp", changed["NeuMFScorer"]._mlp)
    monkeypatch.setattr(programs, "_kept", lambda *_: [])
    model = ncf.train(log, **small | {"epochs": 1, "model": "mlp", "learning_rate": 0.05})

    weights = jax.device_get(model._model.params)
    users, items = np.broadcast_arrays(weights["user_table"][:, None], weights["item_table"][None])
    hidden, network = np.concatenate([users, items], -1), weights["network"]
    for depth in range(2):
        hidden = np.asarray(
            nn.gelu(hidden @ network[f"kernel_{depth}"] + network[f"bias_{depth}"][None, None])
        )
    expected = hidden @ network["output"][:, 0] + network["bias"]

    by_hand = ncf.evaluate(lambda rows: expected[rows], model.split, on="validation")
    assert model.history[0]["validation"]["ndcg@10"] == pytest.approx(by_hand["ndcg@10"], abs=1e-6)
    for users in (["u0"], ["u0", "u1"]):
        listed = model.recommend(users, 120, keep_seen=True)["score"][:120]
        np.testing.assert_allclose(listed, -np.sort(-expected[0]), atol=1e-5)
    np.testing.assert_allclose(exported_scores(model, tmp_path), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("factors", "layers"), [(8, (16, 8, 4)), (64, (32, 16, 8)), (0, (256, 128, 64)), (8, ())]
)
def test_the_built_in_fast_paths_pass_their_check(factors, layers):
    paths = FastPaths.of(ncf.NeuMF(5, 5, factors, layers, bound_gmf=True))
    assert paths.all_pairs
    assert paths.factors
    assert paths.is_inner_product == (not layers)


@pytest.mark.parametrize("encoder", [ncf.PoolEncoder(), ncf.RecurrentEncoder(1)], ids=["pool", "recurrent"])
def test_the_public_encoders_have_a_plain_gradient(encoder):
    history = ncf.History(
        jnp.zeros(4, int), jnp.arange(4), jnp.arange(4), jnp.sin(jnp.arange(32.0)).reshape(4, 8)
    )
    params = encoder.init(jax.random.key(0), history)

    def size(params, history):
        return jnp.cos(encoder.apply(params, history)).sum()

    stacked = jax.tree.map(lambda array: array[None], history)
    mapped = jax.grad(lambda params: jax.vmap(size, (None, 0))(params, stacked).sum())(params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), jax.grad(size)(params, history), mapped
    )


def test_a_loss_that_the_scorer_sows_counts_on_shared_negatives():
    class Penalised(nn.Module):
        @nn.compact
        def __call__(self, user, items):
            self.sow("losses", "size", items**2)
            return jnp.zeros(len(items))

    net = ncf.NeuMF(2, 4, scorer=Penalised())
    state = ncf.TrainState.create(net, optax.sgd(1.0), devices=1)
    before = np.array(state.params["item_table"])
    batch = ncf.Batch(np.array([0]), np.array([[0]]), shared=np.array([1, 2]))
    state, _ = ncf.make_train_step(net)(state, ncf.shard(batch, 1))
    # The penalty is the mean of the squares of the 24 numbers of the three items.
    np.testing.assert_allclose(
        state.params["item_table"], before * np.array([[1 - 2 / 24]] * 3 + [[1]]), rtol=1e-5
    )


def test_a_copy_of_the_softmax_trains_like_the_original(log, small):
    settings = small | {"model": "mf", "negatives": 0, "shared_negatives": 32, "group_size": 4, "epochs": 1}
    own, built_in = (
        ncf.train(log, loss=loss, **settings) for loss in (lambda *a: losses.softmax(*a), "softmax")
    )
    np.testing.assert_array_equal(own.score("u1", ITEMS), built_in.score("u1", ITEMS))
    assert not any(map(losses.needs_only_logsumexp, (losses.bpr, losses.log_loss)))


def test_unknown_ids_can_be_skipped(trained):
    model = ncf.load(trained(), devices=1)
    with pytest.warns(ncf.NcfWarning, match="Skipped 1 item"):
        scores = model.score("u1", ["i1", "gone"], skip_unknown=True)
    np.testing.assert_array_equal(scores, [*model.score("u1", "i1"), np.nan])
    with pytest.warns(ncf.NcfWarning, match="'gone'"):
        assert model.similar_items(["gone", "i1"], skip_unknown=True) == model.similar_items("i1")


def test_warnings_that_hold_ids_are_not_remembered_for_ever():
    with warnings.catch_warnings(record=True, action="default") as shown:
        for number in range(200):
            errors.warn(f"user {number}")
        assert (len(shown), len(errors.__warningregistry__) < 20) == (200, True)
