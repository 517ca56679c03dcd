"""What the compiled training call does, and does not do."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import ncf_jax as ncf
from ncf_jax.config.training import TrainConfig
from ncf_jax.parallel.devices import Devices
from ncf_jax.training.batching import Batching
from ncf_jax.training.loader import DeviceLoader
from ncf_jax.training.windows import Windows

STEPS = 5


def started(log, tables, devices, rows=None):
    """Seven steps an epoch, so that the second call of five is a short one."""
    config = TrainConfig(batch_size=15, shared_negatives=3)
    net = ncf.NeuMF(rows or len(log.users), rows or len(log.items), dropout=0.1)
    state = ncf.TrainState.create(net, optax.adam(0.01), tables=tables, devices=devices)
    train = log.pairs.where(np.arange(len(log)) % 200 == 0)
    batching = Batching.of(train.counts(), config)
    loader = DeviceLoader(Windows(train, net.num_items, config, batching), STEPS, state.placement.devices)
    loader.window(0)
    return ncf.make_train_step(net), state, loader


@pytest.mark.parametrize(("tables", "on_cpu"), [("dense", True), ("sharded", False)])
def test_calls_move_nothing_from_the_host_and_equal_single_steps(
    log, tables, on_cpu, compilations, monkeypatch
):
    monkeypatch.setattr(Devices, "on_cpu", on_cpu)
    step, state, loader = started(log, tables, devices=2)
    state, _ = step.run(state, *loader.batches(0, state.step))
    step.compile(state, *loader.batches(STEPS, state.step))
    compilations.clear()
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        state, _ = step.run(state, *loader.batches(STEPS, state.step))
    assert not compilations
    assert state.step == 7

    step, single, loader = started(log, tables, devices=2)
    for first in range(7):
        single, _ = step(single, jax.tree.map(lambda each: np.asarray(each)[:, 0], loader.batches(first)[0]))
    close = partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, (state.params, state.opt_state), (single.params, single.opt_state))


@pytest.mark.parametrize(("tables", "devices"), [("dense", 1), ("sparse", 1), ("sparse", 2), ("sharded", 2)])
def test_only_dense_tables_need_a_temporary_of_their_size(log, tables, devices):
    step, state, loader = started(log, tables, devices, rows=200_000)
    temporary = step.lower(state, *loader.batches(0)).compile().memory_analysis().temp_size_in_bytes
    table = 200_000 * 40 * 4
    assert temporary >= table if tables == "dense" else temporary < table / 50
