"""How a run spreads over cores and microbatches, neither of which may change what it learns."""

import os
import subprocess
import sys
import warnings
from functools import partial

import jax
import numpy as np
import optax
import pytest

import ncf_jax as ncf
from ncf_jax import api
from ncf_jax.runs import memory
from ncf_jax.training.batching import Batching

SHARED = {"loss": "softmax", "shared_negatives": 8, "group_size": 2, "embedding_dropout": 0.1}
SEQUENCES = {"user_encoder": "recurrent", "encoder_blocks": 1, "max_history": 8}


@pytest.mark.parametrize(
    "settings",
    [{"tables": "dense"} | SEQUENCES, {"tables": "sparse"}, {"tables": "sharded", "devices": 2} | SHARED],
    ids=["dense", "sparse", "sharded"],
)
@pytest.mark.slow
def test_microbatches_train_the_same_weights(log, small, stored, tmp_path, monkeypatch, settings):
    settings = small | settings | {"epochs": 1, "optimizer": "sgd", "learning_rate": 1.0, "split": "none"}
    for count in (1, 3):
        monkeypatch.setattr(Batching, "microbatches", lambda *_, count=count: count)
        ncf.train(log, tmp_path / str(count), **settings)
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-5), stored(tmp_path / "1"), stored(tmp_path / "3")
    )


def devices_taken(log, **settings):
    settings = {"start": "random"} | settings
    with warnings.catch_warnings(action="error"), api._job(log, None, settings, False, True) as job:
        return job.placement.devices.count


def test_auto_takes_the_cores_that_the_batch_and_the_memory_allow(log, monkeypatch):
    assert devices_taken(log, devices="auto", batch_size=1000) == 1
    assert devices_taken(log, devices="auto", batch_size=2400) == 3
    assert devices_taken(log, devices="auto", batch_size=4000, tables="sharded") == 2
    settings = {"start": "random", "devices": "auto", "batch_size": 4000, "data_memory": 1}
    with api._job(log, None, settings | {"devices": 1}, False, True) as job:
        enough_for_one = job.needs.total + job.needs.building + 1000
    monkeypatch.setattr(memory, "free_bytes", lambda _: (enough_for_one,) * 2)
    assert devices_taken(log, **settings) == 1


def test_auto_takes_more_cores_for_least_squares_than_a_small_batch_would_pay_for():
    large, settings = ncf.demo(20_000, 2000, 500_000), {"devices": "auto", "batch_size": 500}
    assert [devices_taken(large, **settings, start=start) for start in ("random", "least-squares")] == [1, 2]


def test_auto_keeps_sparse_tables_on_one_core(log):
    assert devices_taken(log, devices="auto", batch_size=4000, tables="sparse") == 1


def test_auto_spreads_large_tables_only_where_the_optimizer_lets_them_be_sharded():
    large, settings = ncf.demo(40_000, 2000, 200_000), {"devices": "auto", "batch_size": 8192}
    assert devices_taken(large, **settings) > 1
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01))
    assert devices_taken(large, **settings, optimizer=clipped) == 1


def test_auto_charges_each_core_for_its_share_of_sharded_tables(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: (0.4 * memory.GB,) * 2)  # the tables take half
    assert devices_taken(ncf.demo(200_000, 2000, 200_000), devices="auto", batch_size=8192, split="none") == 4


def test_exchange_precision_is_judged_on_the_devices_that_auto_takes(log):
    settings = {"devices": "auto", "tables": "sharded", "exchange_precision": "bfloat16"}
    assert devices_taken(log, **settings, batch_size=4000) == 2
    with pytest.raises(ncf.NcfWarning, match="--exchange-precision has no effect"):
        devices_taken(log, **settings, batch_size=1000)


def test_a_batch_too_small_for_the_devices_is_told_a_size_that_pays(log):
    with pytest.raises(
        ncf.NcfWarning, match=r"too small for 4 virtual cpu devices.*--batch-size of about 4096"
    ):
        devices_taken(log, devices=4, batch_size=1000)
    assert devices_taken(log, devices=4, batch_size=4096) == 4


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.slow
def test_the_command_makes_a_device_for_each_core(log, tmp_path):
    ncf.prepare(log, tmp_path / "store")
    flags = ["--out", tmp_path / "run", "--epochs", "1", "--split", "none", "--batch-size", "3000"]
    command = [sys.executable, "-m", "ncf_jax", "train", tmp_path / "store", *flags]
    assert (
        "on 2 virtual cpu devices"
        in subprocess.run(command, capture_output=True, text=True, check=True).stderr
    )
