"""Real processes on loopback, with no cluster detection."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.config.machine import DeviceConfig
from ncf_jax.parallel import processes as joining
from ncf_jax.parallel.launchers import VisibleGpus
from ncf_jax.parallel.rendezvous import Group, rendezvous

pytestmark = pytest.mark.slow

FLAGS = "--preset fast --start random --factors 8 --layers 16 8 4 --batch-size 500 --epochs 4 --dropout 0.2".split()  # noqa: SIM905
ENDLESS = [*FLAGS, "--tables", "dense", "--epochs", 1000, "--patience", 0]

# Gloo listens wherever the host's name resolves, and JAX has no public setting for that.
ON_LOOPBACK = """
import functools, sys
from jaxlib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
"""
COMMAND = """
from ncf_jax.cli.main import main
sys.exit(main())
"""
EXCHANGE_FOR_EVER = """
from ncf_jax.cli import parser
from ncf_jax.config.machine import DeviceConfig
from ncf_jax.parallel import processes
processes.start(DeviceConfig.pick(vars(parser.build().parse_args())))
print("joined", flush=True)
while True:
    processes.anyone(False)
"""


@pytest.fixture(scope="module")
def store(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "store"
    ncf.prepare(log, folder)
    return folder


@pytest.fixture
def port(monkeypatch):
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def launch(port):
    """Starts one process for each list of arguments."""
    started = []

    def start(*commands, launcher=False, script=COMMAND, devices=2):
        for rank, arguments in enumerate(commands):
            who, environment = ["--processes", len(commands), "--process-id", rank], {"JAX_PLATFORMS": "cpu"}
            if launcher:
                who = ["--cluster", "slurm"]
                environment |= {"SLURM_NTASKS": str(len(commands)), "SLURM_PROCID": str(rank)}
            flags = [*arguments, "--devices", devices, "--coordinator", f"127.0.0.1:{port}", *who]
            command = [sys.executable, "-c", ON_LOOPBACK + script, *map(str, flags)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(subprocess.Popen(command, text=True, env=os.environ | environment, **pipes))
        return started[-len(commands) :]

    yield start
    for process in started:
        with process:
            process.kill()


def results(processes):
    outputs = [process.communicate(timeout=300) for process in processes]
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


def wait_for_a_checkpoint(process, run):
    while process.poll() is None and not any(run.glob("checkpoints/step-*")):
        time.sleep(0.01)


@pytest.mark.parametrize(("tables", "killed"), [("dense", False), ("sparse", False), ("sharded", True)])
def test_two_processes_train_the_same_model_as_one_even_after_a_kill(
    store, launch, trained, stored, tmp_path, tables, killed
):
    command = ["train", store, "--out", tmp_path, *FLAGS, "--tables", tables, "--json"]
    if killed:
        processes = launch(command, command)
        wait_for_a_checkpoint(processes[0], tmp_path)
        for process in processes:
            process.kill()
        assert [status for status, *_ in results(processes)] == [-signal.SIGKILL] * 2
    first, second = results(launch(command, command))
    assert (first[0], second, "Resuming" in first[2]) == (0, (0, "", ""), killed), first[2]
    assert "4 virtual cpu devices in 2 processes" in first[2]
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 4

    found = stored(tmp_path)
    expected = stored(trained(dropout=0.2, tables="dense" if tables == "dense" else "sparse"))
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-4)
    assert json.loads(first[1])["metrics"] == pytest.approx(ncf.load(tmp_path, devices=1).evaluate().metrics)


def test_two_processes_solve_fine_tune_and_refit_the_same_model_as_one(
    store, launch, trained, stored, tmp_path
):
    command = [
        "train",
        store,
        "--out",
        tmp_path,
        *FLAGS,
        "--start",
        "least-squares",
        "--epochs",
        1,
        "--refit",
    ]
    first, second = results(launch(*[[*command, "--tables", "sharded", "--data-memory", 1e-5]] * 2))
    assert (first[0], second[0], "Solving 8 factors in 3 iterations on 4" in first[2]) == (0, 0, True), first[
        2
    ]
    alone = trained(start="least-squares", epochs=0, refit=True)
    for phase in ("least-squares", "refit"):
        for name, values in stored(tmp_path, phase).items():
            np.testing.assert_allclose(values, stored(alone, phase)[name], atol=2e-3)


def test_two_processes_train_the_same_history_encoder_with_features_as_one(
    log, store, launch, command, stored, tmp_path
):
    for noun, ids in [("item", [*log.items, "cold"]), ("user", log.users)]:
        rows = (f"{each},a{n % 3}|b{n % 5}|c{n % 7},{n % 11 / 2}\n" for n, each in enumerate(ids))
        (tmp_path / f"{noun}s.csv").write_text(f"{noun},tags,size\n" + "".join(rows))
    train = [
        "train",
        store,
        "--item-features",
        tmp_path / "items.csv",
        "--user-features",
        tmp_path / "users.csv",
    ]
    train += [
        "--preset",
        "next",
        "--factors",
        8,
        "--encoder-blocks",
        1,
        "--max-history",
        8,
        "--batch-size",
        200,
    ]
    train += ["--shared-negatives", 32, "--feature-slots", 2, "--epochs", 2, "--refit", "none", "--json"]

    processes = launch(*[[*train, "--out", tmp_path / "two", "--tables", "sharded"]] * 2)
    _, alone, _ = command(*train, "--out", tmp_path / "one", "--tables", "sparse", "--devices", 1)
    first, second = results(processes)
    assert (first[0], second) == (0, (0, "", "")), first[2]
    found, expected = stored(tmp_path / "two"), stored(tmp_path / "one")
    assert found.keys() == expected.keys() > {"params/item_feature_table", "params/features.users"}
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-3, err_msg=name)
    assert json.loads(first[1])["metrics"] == pytest.approx(json.loads(alone)["metrics"], abs=0.01)


def test_sigterm_to_one_stops_and_saves_all(store, launch, tmp_path):
    command = ["train", store, "--out", tmp_path, *ENDLESS]
    first, second = launch(command, command)
    wait_for_a_checkpoint(first, tmp_path)
    second.terminate()
    first, second = results([first, second])
    assert (first[0], second[0], "Stopped and saved" in first[2]) == (143, 143, True), first[2]


def test_a_failure_to_write_in_one_ends_both(store, launch, tmp_path):
    command = ["train", store, "--out", tmp_path, *ENDLESS]
    processes = launch(command, command)
    wait_for_a_checkpoint(processes[0], tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "missing/metrics.jsonl")
    (tmp_path / "link").replace(tmp_path / "metrics.jsonl")
    assert [(status, "Cannot write" in errors) for status, _, errors in results(processes)] == [(2, True)] * 2


def test_a_killed_peer_ends_the_others_with_the_cause(store, launch, tmp_path):
    """With several CPU devices, one may be left waiting for another, and then the heartbeat ends the process."""
    command = ["train", store, "--out", tmp_path, *ENDLESS]
    first, second = launch(command, command, devices=1)
    wait_for_a_checkpoint(first, tmp_path)
    second.kill()
    ((status, _, errors),) = results([first])
    assert (status, "Lost another process" in errors) == (1, True), errors


def test_a_frozen_peer_ends_the_others(launch):
    command = ["profile", "--peer-timeout", 5]
    first, second = launch(command, command, script=EXCHANGE_FOR_EVER)
    assert "joined\n" in second.stdout
    second.send_signal(signal.SIGSTOP)
    ((status, _, errors),) = results([first])
    assert (status != 0, "heartbeat" in errors) == (True, True), errors


def test_processes_from_a_launcher_recommend_what_one_does(launch, trained, tmp_path):
    (tmp_path / "history.csv").write_text("user,item\nu1,i2\nnew,i1\nnew,i5\n")
    command = ["recommend", trained(), "--history", tmp_path / "history.csv", "--json"]
    first, second = results(launch(command, command, launcher=True))
    assert (first[0], second) == (0, (0, "", "")), first[2]
    expected = ncf.load(trained(), devices=1).recommend(history=tmp_path / "history.csv")
    assert [row["item"] for row in json.loads(first[1])["recommendations"]] == expected["item"]


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
def test_each_process_writes_the_lists_of_its_own_users(launch, trained, tmp_path):
    command = ["recommend", trained(), "--out", f"{tmp_path}/lists/", "--json"]
    first, second = results(launch(command, command))
    assert (first[0], second[0], json.loads(first[1])["rows"]) == (0, 0, 2000), first[2]
    parts = [pd.read_parquet(path) for path in sorted((tmp_path / "lists").iterdir())]
    expected = ncf.load(trained(), devices=1).recommend().to_pandas()
    for number, part in enumerate(parts):
        own = expected[expected.index // 10 % 2 == number]
        assert (list(part.user), list(part.item)) == (list(own.user), list(own.item))
    assert len(parts) == 2


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
def test_processes_share_a_large_catalogue_exactly_and_approximately(launch, tmp_path):
    settings = {"factors": 8, "layers": (8, 4), "epochs": 1, "split": "none", "devices": 1, "quiet": True}
    model = ncf.train(ncf.demo(4096, 16384, 50_000), tmp_path / "run", **settings)
    expected = model.recommend().to_pandas()
    for flags, share in (([], 0.999), (["--approximate"], 0.9)):
        command = ["recommend", tmp_path / "run", "--out", tmp_path / "lists.csv", *flags]
        first, second = results(launch(command, command))
        assert (first[0], second[0], "search kept" in first[2]) == (0, 0, bool(flags)), first[2]
        found = pd.read_csv(tmp_path / "lists.csv")
        assert len(found.merge(expected, on=["user", "item"])) >= share * len(expected)


def test_processes_that_differ_refuse_to_start(store, launch, tmp_path):
    command = ["train", "--out", tmp_path / "run"]
    for status, _, errors in results(launch([*command, store], [*command, "--seed", 1])):
        assert status == 2
        assert "--seed: 0 in process 0, 1 in process 1\n  data: " in errors
    assert not (tmp_path / "run").exists()


def test_a_missing_peer_gives_a_clear_time_out(command, port, tmp_path):
    flags = ["--coordinator", f"127.0.0.1:{port}", "--processes", 3, "--process-id", 0, "--peer-timeout", 1]
    status, _, errors = command("train", "--out", tmp_path / "run", *flags)
    assert (status, "Missing: process 1, 2" in errors) == (2, True)


def meet(*addresses):
    """What each process gets from a rendezvous, with threads in their place."""
    with ThreadPoolExecutor(len(addresses)) as pool:
        calls = [
            pool.submit(rendezvous, address, len(addresses), rank, 30, f"label {rank}")
            for rank, address in enumerate(addresses)
        ]
        return [call.result() for call in calls]


def test_the_coordinator_listens_at_the_bind_address(port, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", local := f"127.0.0.1:{port}")
    groups = meet("127.0.0.1:1", local, local)  # as behind a forwarded port
    assert groups[0].bind_address == local
    assert [group.labels for group in groups] == [["label 0", "label 1", "label 2"]] * 3


@pytest.mark.parametrize(
    ("own", "name", "listens_at"),
    [
        ("host0", "host0", "0.0.0.0"),
        ("host0", "Host0.lab.test", "0.0.0.0"),
        ("host0", "alias", "alias"),
        ("host0", "127.1", "127.1"),
        ("localhost.localdomain", "localhost", "localhost"),
    ],
)
def test_only_the_hosts_own_name_for_loopback_widens_the_rendezvous(port, monkeypatch, own, name, listens_at):
    asked, create_server = [], socket.create_server

    def on_loopback(address, **options):
        asked.append(address)
        return create_server(("127.0.0.1", port), **options)

    monkeypatch.setattr(socket, "gethostname", lambda: own)
    monkeypatch.setattr(socket, "gethostbyname", lambda host: "127.0.1.1")
    monkeypatch.setattr(socket, "create_server", on_loopback)
    primary, _ = meet(f"{name}:{port}", f"127.0.0.1:{port}")
    assert asked == [(listens_at, port)]
    assert primary.bind_address == f"{name}:{port}"  # since no process came from another host


@pytest.fixture
def visible(tmp_path, monkeypatch):
    """`visible("abcd", "0,1")` is what a process finds that may open GPUs a to d, and is told to use two."""
    (tmp_path / "nvidia-smi").write_text('#!/bin/sh\nfor gpu in $GPUS; do echo "GPU-$gpu"; done\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    def find(gpus, chosen=None):
        monkeypatch.setenv("GPUS", " ".join(gpus))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen or "")
        if chosen is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return VisibleGpus.find()

    return find


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        pytest.param([("abcd",), ("efgh",)], [None, None], id="one task a host"),
        pytest.param([("ab",), ("cd",)] * 2, [[0], [0], [1], [1]], id="one task a GPU, round-robin"),
        pytest.param([("abcdef", "2,3,4,5")] * 2, [[0, 1], [2, 3]], id="two tasks share a job's GPUs"),
        pytest.param([("ab", "0,1"), ("cd", "0,1")], [None, None], id="confined by the launcher"),
        pytest.param([("ab", "0"), ("ab", "1")], [None, None], id="chosen by the user"),
        pytest.param([("ab", "")] * 2, [None, None], id="no GPUs"),
    ],
)
def test_processes_divide_the_gpus_that_they_all_see(visible, tasks, expected):
    found = [visible(*task) for task in tasks]
    labels = [each.label for each in found]
    assert [each.share(labels, rank) for rank, each in enumerate(found)] == expected


def test_a_gpu_task_takes_its_own_gpu_and_no_compilation_cache(visible, monkeypatch):
    labels, told = [visible("ab").label] * 2, {}
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    monkeypatch.setattr(joining, "rendezvous", lambda *_: Group(labels))
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: told.update(options))
    monkeypatch.setattr(jax.config, "update", told.__setitem__)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    joining.start(DeviceConfig(coordinator="127.0.0.1:1", cluster="ompi"))
    assert (told["local_device_ids"], told["jax_enable_compilation_cache"]) == ([1], False)
