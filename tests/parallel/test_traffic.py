import json
from functools import partial

import jax
import numpy as np
import optax
import pytest

import ncf_jax as ncf
from ncf_jax.parallel import traffic
from ncf_jax.runs.profiling import Profile


def bytes_sent(tables, users, devices=8):
    net = ncf.NeuMF(users, users // 10)
    state = jax.eval_shape(
        lambda: ncf.TrainState.create(net, optax.adam(0.1), tables=tables, devices=devices)
    )
    batch = ncf.shard(ncf.Batch(np.zeros(13_107, int), np.zeros((13_107, 5), int)), devices)
    return ncf.make_train_step(net).bytes_sent(state, batch)


def test_dense_tables_send_all_their_gradients_twice_round_the_ring():
    assert bytes_sent("dense", 10**7) == pytest.approx(2 * 7 / 8 * 11e6 * 40 * 4, rel=1e-4)


@pytest.mark.parametrize(("tables", "rows"), [("sparse", 2 * 13_112 * 6), ("sharded", 2 * 1.21 * 1639 * 6)])
def test_touched_rows_send_the_same_whatever_the_size_of_the_tables(tables, rows):
    sent = bytes_sent(tables, 10**7)
    assert sent == bytes_sent(tables, 10**6)
    assert sent == pytest.approx(7 / 8 * rows * 40 * 4, rel=0.05)
    assert sent < 0.02 * 2 * 7 / 8 * 11e6 * 40 * 4


def test_sparse_tables_send_no_more_than_all_their_rows():
    ids = 7 / 8 * 13_112 * 6 * 4
    assert bytes_sent("sparse", 1000) == pytest.approx(bytes_sent("dense", 1000) + ids, rel=0.01)


def test_sharded_tables_send_a_repeated_id_once_and_compile_again_only_for_a_fuller_bucket():
    traces = []

    def loss(positive, negatives):
        traces.append(1)
        return (negatives - positive).sum()

    net = ncf.NeuMF(10_000, 10_000, layers=())
    state = ncf.TrainState.create(net, optax.sgd(0.1), tables="sharded", devices=2)
    step, sent = ncf.make_train_step(net, loss=loss), []
    for distinct in (200, 220, 100, 2000, 200):
        ids = np.arange(4000) % distinct
        program = step.compile(state, ncf.shard(ncf.Batch(ids, np.c_[ids, ids]), 2), 1)
        sent.append(traffic.bytes_sent(traffic.collectives(program.as_text()), 2))
    assert sent[0] == sent[1] == sent[2] == sent[4] < sent[3] / 5
    assert len(traces) == 2


def test_an_exchange_in_bfloat16_sends_half_for_nearly_the_same_loss(log, small, tmp_path, monkeypatch):
    monkeypatch.setattr("ncf_jax.runs.profiling.SECONDS_FOR_STEPS", 0)
    settings = small | {"tables": "sharded", "devices": 2, "model": "gmf", "factors": 32, "split": "none"}
    full, half = (settings | {"exchange_precision": each, "epochs": 1} for each in ("float32", "bfloat16"))
    sent = ncf.profile(log, **half).bytes_per_step / ncf.profile(log, **full).bytes_per_step
    assert sent == pytest.approx(0.5, abs=0.05)
    losses = [ncf.train(log, **each).history[0]["loss"] for each in (full, half)]
    assert 0 < abs(losses[1] / losses[0] - 1) < 1e-3


def test_an_exchange_precision_without_effect_warns_and_may_change_on_resuming(log, small, tmp_path):
    with pytest.warns(UserWarning, match="--exchange-precision has no effect"):
        ncf.train(log, tmp_path / "run", **small | {"epochs": 1, "exchange_precision": "bfloat16"})
    resumed = ncf.train(log, tmp_path / "run", epochs=2, exchange_precision="float32")
    assert len(resumed.history) == 2


@pytest.mark.parametrize("tables", ["dense", "sparse"])
def test_a_step_has_one_all_reduce_unless_it_is_large_and_trains_the_same_either_way(tables, monkeypatch):
    net = ncf.NeuMF(30, 20)
    batch = ncf.shard(ncf.Batch(np.arange(9), np.arange(18).reshape(9, 2)), 2)

    def stepped():
        step = ncf.make_train_step(net)
        state = ncf.TrainState.create(net, optax.sgd(1.0), tables=tables, devices=2)
        return step.lower(state, batch).as_text().count("stablehlo.all_reduce"), step(state, batch)[0].params

    packed_count, packed = stepped()
    monkeypatch.setattr("ncf_jax.parallel.devices.LARGEST_PACKED", 100)
    apart_count, apart = stepped()
    assert packed_count == 1 < apart_count
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-7), packed, apart)


@pytest.mark.slow
def test_the_profile_has_every_part_and_writes_a_trace(command, tmp_path, monkeypatch):
    monkeypatch.setattr("ncf_jax.runs.profiling.SECONDS_FOR_STEPS", 0)
    flags = ["--factors", 8, "--devices", 2, "--tables", "sharded", "--candidates", 20, "--trace", tmp_path]
    status, output, _ = command("profile", *flags, "--json")
    profile = json.loads(output)
    assert list(profile["seconds"]) == [
        "waiting for data",
        "sampling",
        "compute",
        "exchange",
        "validation",
        "saving",
    ]
    assert (status, profile["seconds"][profile["bottleneck"]]) == (0, max(profile["seconds"].values()))
    # Each device asks the other for at most its half of the 3,000 rows, and sends back their gradients.
    assert 3000 / 4 * 24 * 4 < profile["bytes_per_step"] < 1.1 * 3000 * 24 * 4
    assert list(tmp_path.rglob("perfetto_trace.json.gz"))


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_sparse_tables_are_told_to_be_sharded_before_adding_devices(tables):
    profile = Profile({"compute": 2.0, "exchange": 1.0}, 1e6, 0, 0, "1 cpu device", tables)
    assert ("--tables sharded" in profile.advice) == (tables == "sparse")
