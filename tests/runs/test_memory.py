"""What a run may use of its machine."""

import gc
import tracemalloc
import weakref

import jax
import numpy as np
import pytest

import ncf_jax as ncf
from ncf_jax import api
from ncf_jax.config.training import TrainConfig
from ncf_jax.parallel import cgroups, devices
from ncf_jax.runs import memory
from ncf_jax.training import windows as windows_module
from ncf_jax.training.batching import Batching
from ncf_jax.training.windows import Windows, bytes_per_pair

V2 = {
    "job/memory.max": "1000",
    "job/memory.stat": "anon 300\nfile 500\nshmem 50",
    "job/cpu.max": "max 100000",
    "cpu.max": "250000 100000",
}
# As in a container, the group's own folder is mounted at the root.
V1 = {
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.stat": "rss 7\ntotal_rss 300\ntotal_cache 500\ntotal_shmem 50",
    "cpu/cpu.cfs_quota_us": "250000",
    "cpu/cpu.cfs_period_us": "100000",
    "cpu/job/cpu.cfs_quota_us": "-1",
    "cpu/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("groups", "files"), [("0::/job", V2), ("4:memory:/job\n2:cpu,cpuacct:/job\n0::/", V1)], ids=["v2", "v1"]
)
def test_a_containers_limits_bound_the_memory_and_the_cores(tmp_path, monkeypatch, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert memory.free_bytes(devices.Devices.take(2)) == (325, 650)

    requested = {}
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_cores", lambda: 8)
        patch.setattr(type(jax.config), "values", {"jax_num_cpu_devices": -1})
        patch.setattr(jax.config, "update", requested.__setitem__)
        devices.request_virtual("auto")
    assert requested == {"jax_num_cpu_devices": 2}


@pytest.mark.parametrize(
    ("settings", "length"), [({"popularity_power": 0}, 0), ({}, 0), ({"recency": 5}, 0), ({}, 32)], ids=str
)
def test_building_a_window_takes_about_what_is_budgeted(settings, length, monkeypatch):
    monkeypatch.setattr(windows_module, "PAIRS_PER_BLOCK", 500)
    split, config = ncf.split(ncf.demo(2000, 300, 50_000), split="none"), TrainConfig(**settings)
    windows = Windows.of(split, split.train, config, Batching.of(split.train.counts(), config, length=length))
    windows.sampler(1)
    tracemalloc.start()
    window = windows[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    budget = bytes_per_pair(split.train, config, bool(length), False)[1] * windows.batching.capacity
    assert peak <= budget < 1.4 * peak
    monkeypatch.setattr(windows_module, "PAIRS_PER_BLOCK", len(split.train))
    np.testing.assert_equal(jax.tree.leaves(window), jax.tree.leaves(windows[0]))


def test_rowwise_adagrad_is_charged_one_number_a_row_beside_the_weights_and_the_slots(log):
    settings = {"start": "random", "devices": 1, "optimizer": "rowwise-adagrad", "tables": "sparse"}
    with api._job(log, None, settings, False, True) as job:
        assert job.needs.parts["tables"] == 4 * (200 + 120) * (80 + 1 + 1)


def test_a_gpus_host_bounds_its_windows_and_the_limit_is_named(log, monkeypatch):
    def plan(free, host, **settings):
        monkeypatch.setattr(memory, "free_bytes", lambda _: (free, host))
        with api._job(
            log, None, {"start": "random", "devices": 1, "batch_size": 500} | settings, False, True
        ) as job:
            return job.run.plan.phase("checkpoints").options["batching"]

    monkeypatch.setattr(devices.Devices, "on_cpu", False)
    assert plan(1e9, 1e9)["windows"] == 1 < plan(1e9, 1e5)["windows"]
    with pytest.raises(ncf.TrainingError, match="on the host.*lower --data-memory"):
        plan(1e9, 4e4, data_memory=1)
    with pytest.raises(ncf.TrainingError, match="JAX's share of the card.*XLA_CLIENT_MEM_FRACTION"):
        plan(1e4, 1e9)
    with pytest.raises(ncf.TrainingError, match="Least squares holds all pairs on the host"):
        plan(1e9, 4e4, start="least-squares")


@pytest.mark.parametrize(("least", "is_released"), [(0, True), (float("inf"), False)])
def test_only_a_large_process_collects_its_cycles(least, is_released, monkeypatch, request):
    monkeypatch.setattr(memory, "RELEASED_FROM", least)
    gc.disable()
    request.addfinalizer(gc.enable)
    cycle = [np.zeros(3)]
    cycle.append(cycle)
    array = weakref.ref(cycle[0])
    del cycle
    memory.release()
    assert (array() is None) == is_released
