"""History encoders, built in and the user's own, from the batches to the lists."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.models.encoders import linear_recurrence
from ncf_jax.parallel.tables import PADDING
from ncf_jax.training.objective import Objective

NEXT = {
    "preset": "next",
    "max_history": 8,
    "shared_negatives": 32,
    "batch_size": 200,
    "dropout": 0.1,
    "refit": False,
}


class Attention(nn.Module):
    """With a table by item, one by position, and a loss of its own."""

    penalty: float = 0.0
    tables = {"key": ("items", 8), "position": (8, 8)}  # noqa: RUF012

    def lookups(self, history):
        return {"position": history.positions}

    @nn.compact
    def __call__(self, history, train):
        keys = history.rows["key"] + history.rows["position"]
        weights = nn.softmax(nn.Dense(8)(history.vectors) @ keys.T, where=history.mask())
        self.sow("losses", "size", self.penalty * keys**2)
        return weights @ history.vectors


def frame_of(log):
    users, items = log.users.ids(log.pairs.users()), log.items.ids(log.pairs.items)
    return pd.DataFrame({"user": users, "item": items, "time": log.pairs.times // 10**6})


def events_of(split, epoch=0, **settings):
    """One epoch's positives that have a weight: the user, the item before, the item, and the position."""
    rows = []
    for batch in ncf.Loader(split, 200, 0, max_history=8, shared_negatives=1, **settings).epoch(epoch):
        first, users, positions = (np.concatenate(each) for each in batch.sequences)
        items = np.concatenate(batch.items).reshape(users.shape)
        before = np.hstack([first[:, None], items[:, :-1]])
        assert ((positions == 0) == (users != np.roll(users, 1, axis=1)))[:, 1:][
            users[:, 1:] != PADDING
        ].all()
        assert (positions[:, 0] == 0).all()
        counts = np.concatenate(batch.weights).reshape(users.shape) > 0
        rows += np.stack([users, before, items, positions], -1)[counts].tolist()
    return rows


def test_sequences_hold_each_training_event_after_the_one_before_it_and_nothing_held_out(log):
    split = ncf.split(log)
    order = np.lexsort((split.train.times, split.train.users()))
    users, items = split.train.users()[order], split.train.items[order]
    expected = np.stack([users[1:], items[:-1], items[1:]], 1)[users[1:] == users[:-1]].tolist()
    one, three, later = (
        events_of(split, devices=1),
        events_of(split, devices=3),
        events_of(split, 1, devices=1),
    )
    assert one == three != later
    assert sorted(row[:3] for row in one) == sorted(row[:3] for row in later) == sorted(expected)


def test_equal_times_are_ordered_as_the_split_orders_them(log):
    tied = frame_of(log).assign(time=0)
    whole, split = ncf.split(tied, split="none", split_seed=3), ncf.split(tied, split_seed=3)
    steps = {tuple(row[:3]) for row in events_of(whole, devices=1)}
    assert set(zip(split.test.users(), split.validation.items, split.test.items, strict=True)) <= steps


def test_without_times_each_epoch_has_the_histories_in_a_new_order(log):
    split = ncf.split(frame_of(log)[["user", "item"]])
    first, second = ({tuple(row[:3]) for row in events_of(split, epoch, devices=1)} for epoch in (0, 1))
    assert len({(user, item) for user, _, item in first}) == len(split.train) - len(split.users)
    assert split.train.contains(*np.array(sorted(first))[:, [0, 2]].T).all()
    assert len(first & second) < 0.25 * len(first)


def test_the_recurrence_is_the_same_in_order_and_in_parallel(monkeypatch):
    decays, inputs = np.random.default_rng(0).random((2, 11, 3), np.float32)
    expected = [inputs[0]]
    for decay, value in zip(decays[1:], inputs[1:], strict=True):
        expected.append(decay * expected[-1] + value)
    np.testing.assert_allclose(linear_recurrence(decays, inputs), expected, rtol=1e-5)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    np.testing.assert_allclose(linear_recurrence(decays, inputs), expected, rtol=1e-5)


@pytest.mark.parametrize("encoder", [ncf.PoolEncoder(), ncf.RecurrentEncoder(2)], ids=["pool", "recurrent"])
def test_a_prediction_sees_only_its_users_earlier_events_and_serving_computes_the_same(log, encoder):
    split = ncf.split(log)
    net = ncf.NeuMF(200, 120, 8, (), user_encoder=encoder, max_history=8)
    state = ncf.TrainState.create(net, optax.sgd(1.0), devices=1)
    batch = next(ncf.Loader(split, 200, 1, max_history=8, devices=1, popularity_power=0).epoch(0))
    batch = jax.tree.map(lambda each: np.array(each[0]), batch)

    class Watched(Objective):
        def of_vectors(self, network, users, *rest):
            return 0.0, users

    def users_of(params, batch):
        objective = Watched(net, None, 0)
        rows = {name: params[name].at[ids].get(mode="clip") for name, ids in objective.ids(batch).items()}
        on_one_device = jax.vmap(
            lambda _: objective(params | rows, batch, jax.random.key(0), 0), axis_name="devices"
        )
        return on_one_device(jnp.zeros(1))[1].reshape(-1, 8, 8)

    users_of = jax.jit(users_of)
    vectors, (_, users, positions) = np.asarray(users_of(state.params, batch)), batch.sequences
    sequence = np.flatnonzero(
        (positions[:, 3:6] == 0).any(1) & (users != PADDING).all(1) & (positions[:, 2] == 2)
    )[0]
    for target in range(8):
        items = batch.items.copy()
        items[8 * sequence + target, 0] = (items[8 * sequence + target, 0] + 1) % 120
        changed = (np.asarray(users_of(state.params, batch._replace(items=items))) != vectors).any(-1)
        may_change = [at > target and at - positions[sequence, at] <= target + 1 for at in range(8)]
        assert changed[sequence].tolist() == may_change
        assert changed.sum() == sum(may_change)

    model = ncf.Recommender.from_state(net, state, split)
    seen = split.items.ids([batch.sequences.first[sequence], *batch.items[8 * sequence :][:2, 0]])
    lists = model.recommend(
        k=120, history=pd.DataFrame({"user": "new", "item": seen, "time": range(3)}), keep_seen=True
    )
    expected = net.score(state.params["network"], vectors[sequence, 2:3], state.params["item_table"])[0]
    np.testing.assert_allclose(lists["score"], expected[split.items.rows(lists["item"])], atol=1e-6)


def test_next_learns_an_order_that_ids_cannot_show(small):
    """Everyone walks round one ring of items, from a start of their own."""
    rows = [(user, (7 * user + step) % 120, step) for user in range(200) for step in range(20)]
    model = ncf.train(pd.DataFrame(rows, columns=["user", "item", "time"]), **small | NEXT | {"factors": 16})
    assert model.evaluate(k=2)["hr@2"] > 0.9


@pytest.mark.parametrize(
    ("settings", "others"),
    [
        (NEXT | {"tables": "sparse"}, {"tables": "sharded", "devices": 3}),
        ({"user_encoder": "pool", "max_history": 8, "data_memory": 2e-5}, {"devices": 2}),
    ],
    ids=["next on sharded tables", "NeuMF over a streamed pool"],
)
@pytest.mark.slow
def test_other_devices_and_a_resume_train_the_same_weights(
    log, small, trained, stored, tmp_path, settings, others
):
    def stop(epoch):
        if epoch["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ncf.train(log, tmp_path, on_epoch=stop, **small | settings)
    resumed = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-resumed"))
    ncf.train(out=resumed, devices=1, quiet=True)
    np.testing.assert_equal(stored(resumed), expected := stored(trained(**settings)))

    model = ncf.train(out=tmp_path, quiet=True, **others)
    for name, values in stored(tmp_path).items():
        np.testing.assert_allclose(values, expected[name], atol=2e-3, err_msg=name)
    alone = ncf.load(resumed, devices=1)
    np.testing.assert_allclose(
        model.score(list(log.users), "i1"), alone.score(list(log.users), "i1"), atol=2e-2
    )


def test_a_history_model_exports_retrieves_and_starts_another(log, trained, tmp_path):
    run = trained(**NEXT, tables="sparse")
    model = ncf.load(run, devices=1)
    assert model.export(tmp_path / "export")["inner_product"]
    users, items = (np.load(tmp_path / f"export/{side}_vectors.npy") for side in ("user", "item"))
    np.testing.assert_allclose(np.linalg.norm(items, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(
        users[:120] @ items[5], model.score(model.users[:120], model.items[5]), atol=1e-4
    )

    ranker = ncf.load(trained(), devices=1)
    assert set(ranker.recommend("u1", 5, retrieve_with=run, retrieve=5)["item"]) == set(
        model.recommend("u1", 5)["item"]
    )
    started = ncf.train(log, init_from=run, learning_rate=1e-20, epochs=1, devices=1, quiet=True)
    np.testing.assert_allclose(
        started.score("u1", list(log.items)), model.score("u1", list(log.items)), atol=1e-4
    )


def test_an_own_encoder_has_tables_and_a_loss_of_its_own(log, small, stored, tmp_path):
    settings = small | NEXT | {"tables": "sharded", "devices": 2, "epochs": 2}
    sizes = []
    for penalty in (0.0, 100.0):
        ncf.train(log, tmp_path / str(penalty), user_encoder=Attention(penalty), **settings)
        sizes.append(np.abs(stored(tmp_path / str(penalty))["params/key_table"]).mean())
    assert sizes[1] < sizes[0] / 3
    assert len(ncf.load(tmp_path / "0.0", user_encoder=Attention(), devices=2).recommend("u1")) == 10
    with pytest.raises(ncf.ConfigError, match="Attention.*user_encoder="):
        ncf.load(tmp_path / "0.0")


def test_nnx_modules_train_through_the_bridge(log, small):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 cannot import it on JAX 0.12.2

    class Last(nnx.Module):
        def __init__(self, width, rngs):
            self.linear, self.dropout = nnx.Linear(width, width, rngs=rngs), nnx.Dropout(0.1)

        def __call__(self, history):
            return history.vectors + self.linear(history.vectors)

    class Bilinear(nnx.Module):
        def __init__(self, rngs):
            self.linear = nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, user, items):
            return items @ self.linear(user)

    own = {"user_encoder": nnx.bridge.to_linen(Last, 8), "model": nnx.bridge.to_linen(Bilinear)}
    history = ncf.train(log, **small | NEXT | own | {"epochs": 2}).history
    assert history[1]["loss"] < history[0]["loss"]
    with pytest.raises(ncf.ConfigError, match="to_linen"):
        ncf.train(log, user_encoder=Last(8, nnx.Rngs(0)))


class Mistaken(nn.Module):
    mistake: str

    def __call__(self, history):
        return {
            "tuple": lambda: (history.vectors, 0.0),
            "shape": lambda: history.vectors[-1],
            "future": lambda: history.vectors[::-1],
            "neighbour": lambda: jnp.cumsum(history.vectors, axis=0),
        }[self.mistake]()


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("tuple", "sow"),
        ("shape", r"must give \(8, 8\)"),
        ("future", "later event"),
        ("neighbour", "user before"),
    ],
)
def test_a_mistake_in_an_encoder_is_named(log, small, mistake, advice):
    with pytest.raises(ncf.ConfigError, match=advice):
        ncf.train(log, user_encoder=Mistaken(mistake), **small | NEXT)


def test_an_encoder_that_looks_up_the_next_item_is_refused(log, small):
    class Peeking(nn.Module):
        tables = {"context": ("items", 8)}  # noqa: RUF012

        def lookups(self, history):
            return {"context": jnp.roll(history.items, -1)}

        def __call__(self, history):
            return history.rows["context"]

    with pytest.raises(ncf.ConfigError, match="later event"):
        ncf.train(log, user_encoder=Peeking(), **small | NEXT)


def test_next_refuses_a_log_without_times(log, small):
    with pytest.raises(ncf.DataError, match="--preset next.*--time-col.*pool"):
        ncf.train(frame_of(log)[["user", "item"]], **small | NEXT)
