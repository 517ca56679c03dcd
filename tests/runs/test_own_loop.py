"""A hand-made loop over the public loader, and models that have no run."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import ncf_jax as ncf


def test_a_hand_made_loop_becomes_a_model_that_can_be_saved(log, tmp_path):
    split, net = ncf.split(log), ncf.NeuMF(200, 120, layers=(16, 8))
    loader, step = ncf.Loader(split, 500, devices=2), ncf.make_train_step(net)
    state = ncf.TrainState.create(net, optax.adam(0.03), devices=2)
    for epoch in range(3):
        for batch in loader.epoch(epoch):
            state, _ = step(state, batch)
    assert state.step == 3 * len(loader) == 108
    jax.tree.map(np.testing.assert_array_equal, next(loader.epoch(*divmod(107, len(loader)))), batch)

    model, expected = (
        ncf.Recommender.from_state(net, state, split),
        net.apply({"params": state.params}, *np.eye(2, dtype=int)),
    )
    step(state, batch)
    np.testing.assert_allclose(
        model.score(split.users.ids([1, 0]), split.items.ids([0, 1])), expected, atol=1e-6
    )
    result = model.evaluate()
    assert result["ndcg@10"] > result.popularity["ndcg@10"]
    model.save(tmp_path / "kept")
    assert ncf.load(tmp_path / "kept", devices=2).evaluate().metrics == pytest.approx(result.metrics)
    with pytest.raises(ncf.ConfigError, match="len.split.users"):
        ncf.Recommender.from_state(net.clone(num_users=3), state, split)


@pytest.mark.parametrize(("sizes", "words"), [((10, 120), "200 users"), ((200, 119), "120 items")])
def test_the_step_refuses_a_loaders_batch_with_rows_that_the_model_lacks(log, sizes, words):
    net, batch = ncf.NeuMF(*sizes), next(ncf.Loader(ncf.split(log), 500, devices=2).epoch(0))
    with pytest.raises(ncf.DataError, match=words):
        ncf.make_train_step(net)(ncf.TrainState.create(net, optax.sgd(0.1), devices=2), batch)


def test_a_saved_model_keeps_its_facts_replaces_only_its_like_and_cannot_resume(trained, log, tmp_path):
    run, out = trained(refit=True, recency=True), tmp_path / "kept"
    model = ncf.load(run, devices=1)
    model.save(out)
    again = ncf.load(out, devices=1)
    assert (again.recommend("u1"), again.history, again.config) == (
        model.recommend("u1"),
        model.history,
        model.config,
    )
    with pytest.raises(ncf.DataError, match="refit"):
        again.evaluate(on="validation")

    again.save(out, overwrite=True)
    for place, options in ((out, {}), (run, {"overwrite": True})):
        with pytest.raises(ncf.StorageError, match="holds a model"):
            model.save(place, **options)
    with pytest.raises(ncf.ConfigError, match="--init-from"):
        ncf.train(out=out, epochs=9)
    started = ncf.train(log, init_from=out, learning_rate=1e-20, epochs=1, devices=1, quiet=True, refit=False)
    np.testing.assert_allclose(started.score("u1", "i1"), model.score("u1", "i1"), atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="pins a process to one core")
@pytest.mark.slow
def test_a_hand_made_loop_ends_with_four_devices_on_one_core():
    script = """
import itertools, os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import optax, ncf_jax as ncf
split = ncf.split(ncf.demo(20_000, 2000, 200_000))
net, loader = ncf.NeuMF(len(split.users), len(split.items)), ncf.Loader(split, 1024, devices=4)
state, step = ncf.TrainState.create(net, optax.adam(0.01)), ncf.make_train_step(net)
for batch in itertools.islice(loader.epoch(0), 150):
    state, _ = step(state, batch)
print(state.step)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300) == "150\n"
