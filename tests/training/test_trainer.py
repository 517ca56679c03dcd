"""What the compiled training call does, and does not do."""

import jax
import numpy as np
import optax
import pytest

import ncf_jax as ncf
from ncf_jax.config.training import TrainConfig
from ncf_jax.training.plan import Plan
from ncf_jax.training.trainer import Trainer


def trainer_for(log, tables, devices, rows=None):
    config = TrainConfig(batch_size=15, shared_negatives=3)
    net = ncf.NeuMF(rows or len(log.users), rows or len(log.items), dropout=0.1)
    state = ncf.TrainState.create(net, optax.adam(0.01), tables=tables, devices=devices)
    trainer = Trainer(ncf.make_train_step(net), state, log.pairs, config, Plan.make(log.pairs, config, 10**9))
    window = trainer.loader.window(0)
    trainer.loader.close()
    return trainer, state, window


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_calls_move_nothing_from_the_host_and_compile_once(log, tables, compilations):
    trainer, state, window = trainer_for(log, tables, devices=2)
    state = trainer.warm_up(state, window)
    assert compilations
    compilations.clear()
    with jax.transfer_guard("disallow_explicit"):
        for _ in range(3):
            state, loss = trainer.advance(state, window)
    assert not compilations
    assert np.isfinite(loss)
    assert state.step == trainer.plan.steps_per_epoch + trainer.steps_per_call


@pytest.mark.parametrize(("tables", "devices"), [("dense", 2), ("sparse", 1), ("sparse", 2), ("sharded", 2)])
def test_only_dense_tables_need_a_temporary_of_their_size(log, tables, devices):
    trainer, state, window = trainer_for(log, tables, devices, rows=200_000)
    temporary = trainer.lower(state, window).compile().memory_analysis().temp_size_in_bytes
    table = 200_000 * 40 * 4
    assert temporary >= table if tables == "dense" else temporary < table / 50


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_the_call_lowers_for_cuda(log, tables):
    trainer, state, window = trainer_for(log, tables, devices=2)
    exported = jax.export.export(jax.jit(trainer.advance), platforms=["cuda"])(state, window)
    assert exported.platforms == ("cuda",)
    assert "all_reduce" in exported.mlir_module()
