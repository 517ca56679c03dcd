"""Real processes on loopback, with no cluster detection."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import ncf_jax as ncf

FLAGS = [
    "--factors",
    "8",
    "--layers",
    "16",
    "8",
    "4",
    "--batch-size",
    "500",
    "--epochs",
    "4",
    "--dropout",
    "0.2",
]


@pytest.fixture(scope="module")
def store(log, tmp_path_factory):
    try:
        addresses = {entry[4][0] for entry in socket.getaddrinfo(socket.gethostname(), None)}
    except socket.gaierror:
        addresses = set()
    if not addresses or not all(ipaddress.ip_address(address).is_loopback for address in addresses):
        pytest.skip("Gloo listens where the host name resolves, and here that is not loopback")
    folder = tmp_path_factory.mktemp("data") / "store"
    ncf.prepare(log, folder)
    return folder


@pytest.fixture
def launch():
    """Starts one process for each list of arguments, with two devices each."""
    started = []

    def start(*commands, count=2, launcher=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        for rank, arguments in enumerate(commands):
            who = ["--cluster", "slurm"] if launcher else ["--processes", count, "--process-id", rank]
            command = [
                sys.executable,
                "-m",
                "ncf_jax",
                *arguments,
                "--devices",
                2,
                "--coordinator",
                address,
                *who,
            ]
            environment = os.environ | (
                {"SLURM_NTASKS": str(count), "SLURM_PROCID": str(rank)} if launcher else {}
            )
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(subprocess.Popen(list(map(str, command)), text=True, env=environment, **pipes))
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


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=2e-4)


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_two_processes_train_the_same_model_as_one(store, launch, trained, stored, tmp_path, tables):
    command = ["train", store, "--out", tmp_path, *FLAGS, "--tables", tables, "--json"]
    first, second = results(launch(command, command))
    assert (first[0], second) == (0, (0, "", "")), first[2]
    assert "4 virtual cpu devices in 2 processes" in first[2]
    alone = trained(dropout=0.2, tables="dense" if tables == "dense" else "sparse")
    assert_same_weights(stored(tmp_path), stored(alone))
    assert json.loads(first[1])["metrics"] == pytest.approx(ncf.load(tmp_path, devices=1).evaluate().metrics)


def test_a_restart_after_one_was_killed_ends_at_the_same_weights(store, launch, trained, stored, tmp_path):
    command = ["train", store, "--out", tmp_path, *FLAGS, "--tables", "sharded"]
    first, second = launch(command, command)
    wait_for_a_checkpoint(first, tmp_path)
    second.kill()
    ((status, _, errors),) = results([first])
    assert (status, "Lost another process" in errors) == (1, True), errors
    first, second = results(launch(command, command))
    assert (first[0], second[0], "Resuming" in first[2]) == (0, 0, True), first[2]
    assert_same_weights(stored(tmp_path), stored(trained(dropout=0.2, tables="sparse")))
    assert (tmp_path / "metrics.jsonl").read_text().count("\n") == 4


def test_sigterm_to_one_stops_and_saves_all(store, launch, tmp_path):
    command = [
        "train",
        store,
        "--out",
        tmp_path,
        *FLAGS,
        "--tables",
        "sharded",
        "--epochs",
        1000,
        "--patience",
        0,
    ]
    first, second = launch(command, command)
    wait_for_a_checkpoint(first, tmp_path)
    second.terminate()
    first, second = results([first, second])
    assert (first[0], second[0], "Stopped and saved" in first[2]) == (143, 143, True), first[2]


def test_processes_from_a_launcher_recommend_what_one_does(store, launch, trained, tmp_path):
    (tmp_path / "history.csv").write_text("user,item\nu1,i2\nnew,i1\nnew,i5\n")
    command = ["recommend", trained(), "--history", tmp_path / "history.csv", "--json"]
    first, second = results(launch(command, command, launcher=True))
    assert (first[0], second) == (0, (0, "", "")), first[2]
    expected = ncf.load(trained(), devices=1).recommend(history=tmp_path / "history.csv")
    assert [row["item"] for row in json.loads(first[1])["recommendations"]] == expected["item"]


def test_processes_that_differ_refuse_to_start(store, launch, tmp_path):
    command = ["train", "--out", tmp_path / "run"]
    for status, _, errors in results(launch([*command, store], [*command, "--seed", 1])):
        assert status == 2
        assert "--seed: 0 in process 0, 1 in process 1\n  data: " in errors
    assert not (tmp_path / "run").exists()


def test_a_missing_peer_gives_a_clear_time_out(launch, tmp_path):
    ((status, _, errors),) = results(
        launch(["train", "--out", tmp_path / "run", "--peer-timeout", 1], count=3)
    )
    assert (status, "Missing: process 1, 2" in errors) == (2, True)


def test_a_failure_to_write_in_one_ends_both(store, launch, tmp_path):
    command = [
        "train",
        store,
        "--out",
        tmp_path,
        *FLAGS,
        "--tables",
        "dense",
        "--epochs",
        1000,
        "--patience",
        0,
    ]
    processes = launch(command, command)
    wait_for_a_checkpoint(processes[0], tmp_path)
    (tmp_path / "link").symlink_to(tmp_path / "missing/metrics.jsonl")
    (tmp_path / "link").replace(tmp_path / "metrics.jsonl")
    assert [(status, "Cannot write" in errors) for status, _, errors in results(processes)] == [(2, True)] * 2
