"""Stopping and going on: on other devices, with other flags, and beside other processes."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.runs.checkpoints import saver, state as checkpoint_state
from ncf_jax.training import batching, loop

pytestmark = pytest.mark.slow


def stop_after(epoch, number=signal.SIGINT):
    return lambda line: line["epoch"] == epoch and os.kill(os.getpid(), number)


def lines_of(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{name: value for name, value in line.items() if "seconds" not in name} for line in lines]


@pytest.fixture
def finished(trained, tmp_path):
    return shutil.copytree(trained(), tmp_path / "run")


@pytest.mark.parametrize("settings", [{}, {"data_memory": 1e-5}, {"refit": True}], ids=str)
def test_a_run_interrupted_within_every_epoch_ends_as_an_unbroken_one(
    log, small, stored, tmp_path, monkeypatch, settings
):
    monkeypatch.setattr(batching, "MOST_STEPS_PER_CALL", 5)
    settings = small | {"epochs": 2, "dropout": 0.1} | settings
    ncf.train(log, tmp_path / "whole", **settings)

    advance, calls = loop.TrainStep.run, []

    def interrupted(self, *arguments):
        calls.append(1)
        if len(calls) % 7 == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return advance(self, *arguments)

    monkeypatch.setattr(loop.TrainStep, "run", interrupted)
    for stops in range(20):
        try:
            # The window plan is the run's, whatever the budget is later.
            ncf.train(log, tmp_path / "broken", **settings | ({"data_memory": None} if stops else {}))
            break
        except KeyboardInterrupt:
            pass
    assert stops >= 2
    folder = "refit" if "refit" in settings else "checkpoints"
    np.testing.assert_equal(stored(tmp_path / "broken", folder), stored(tmp_path / "whole", folder))
    assert lines_of(tmp_path / "broken") == lines_of(tmp_path / "whole")


def test_long_epochs_are_saved_on_the_way(log, small, tmp_path, monkeypatch):
    monkeypatch.setattr(batching, "MOST_STEPS_PER_CALL", 12)
    ncf.train(log, tmp_path, **small | {"epochs": 1, "checkpoint_minutes": 1e-9, "keep_checkpoints": 9})
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == [12, 24, 36]


@pytest.mark.parametrize("split", ["none", "last"])
def test_dear_saves_are_left_out_but_for_the_best_epoch_and_the_last(
    log, small, tmp_path, monkeypatch, split
):
    monkeypatch.setattr(checkpoint_state, "PART_ROWS", 64)
    monkeypatch.setattr(saver, "MOST_BYTES_WAITING", 1)
    monkeypatch.setattr(saver, "SHARE_OF_TIME", 0)
    history = ncf.train(log, tmp_path, **small, split=split, keep_checkpoints=9).history
    ndcg = [line.get("validation", {}).get("ndcg@10", 0) for line in history]
    wanted = {0, 3} | {epoch for epoch in (1, 2) if ndcg[epoch] > max(ndcg[:epoch])}
    saved = {int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()}
    assert saved == {history[epoch]["step"] for epoch in wanted}


@pytest.mark.parametrize(
    ("devices", "tables", "settings"),
    [(1, "sparse", {}), (3, "sparse", {"optimizer": "rowwise-adagrad"}), (3, "sharded", {})],
    ids=str,
)
def test_stopped_on_four_devices_and_finished_on_others(
    log, small, trained, stored, tmp_path, monkeypatch, devices, tables, settings
):
    expected = stored(trained(dropout=0.2, tables="sparse", **settings))
    monkeypatch.setattr(checkpoint_state, "PART_ROWS", 64)
    with pytest.raises(SystemExit, match="143"):
        ncf.train(
            log,
            tmp_path,
            **small | {"devices": 4} | settings,
            dropout=0.2,
            tables="sharded",
            on_epoch=stop_after(2, signal.SIGTERM),
        )
    assert len(lines_of(tmp_path)) == 2
    ncf.train(out=tmp_path, devices=devices, tables=tables, quiet=True)
    assert [line["devices"] for line in lines_of(tmp_path)] == [4, 4, devices, devices]
    for name, values in stored(tmp_path).items():
        np.testing.assert_allclose(values, expected.pop(name), atol=2e-4)
    assert not expected


def test_more_epochs_go_on_at_the_final_rate(finished, command):
    before = lines_of(finished)
    status, _, errors = command("train", "--out", finished, "--epochs", 5, "--devices", 1)
    assert (status, lines_of(finished)[:-1]) == (0, before)
    assert "final rate" in errors
    assert "finished already" in command("train", "--out", finished, "--devices", 1)[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"factors": 9, "seed": 1}, "--factors: the run has 8, not 9\n  --seed: the run has 0, not 1"),
        ({"tables": "sparse"}, "updates every row"),
        ({"epochs": 2}, "4 epochs already"),
        ({"data": ncf.demo(200, 120, 4001)}, "interactions: the run has 4000, not 4001"),
        ({"data": ncf.demo(200, 120, 4000, seed=1)}, "fingerprint"),
        ({"overwrite": True, "data": "no-such-file.csv"}, "no-such-file"),
        ({"overwrite": True, "dropout": 2}, "--dropout"),
    ],
    ids=str,
)
def test_what_cannot_resume_is_refused_with_the_difference_and_changes_nothing(finished, settings, message):
    before = files.checksums(finished)
    with pytest.raises(ncf.NcfError, match=message):
        ncf.train(out=finished, **settings, devices=1)
    assert files.checksums(finished) == before


def test_the_same_rows_in_another_order_and_form_resume(small, tmp_path):
    rows = [(f"u{user}", f"i{user * item % 11}") for user in range(1, 9) for item in range(6)]
    (tmp_path / "a.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in rows))
    (tmp_path / "b.tsv").write_text(
        "item\tuser\n" + "".join(f"{item}\t{user}\n" for user, item in rows[::-1])
    )
    ncf.train(tmp_path / "a.csv", tmp_path / "run", **small | {"epochs": 1})
    assert len(ncf.train(tmp_path / "b.tsv", tmp_path / "run", **small | {"epochs": 2}).history) == 2
    for data in (None, shutil.copy(tmp_path / "a.csv", tmp_path / "run/data")):
        with pytest.raises(ncf.ConfigError, match="--overwrite"):
            ncf.train(data, tmp_path / "run", overwrite=True)


def test_overwrite_starts_anew_and_spares_the_users_own_files(finished, log, small):
    (finished / "notes.txt").write_text("mine")
    ncf.load(finished, devices=1).export(finished / "export")
    model = ncf.train(log, finished, overwrite=True, **small | {"epochs": 1, "seed": 3})
    assert (len(model.history), len(lines_of(finished)), model.config["seed"]) == (1, 1, 3)
    assert (finished / "notes.txt").read_text() == "mine"
    assert not (finished / "export").exists()


def test_a_refit_is_planned_from_the_runs_own_data_memory(trained, tmp_path):
    run = shutil.copytree(trained(learning_rate=0.03, data_memory=1e-5), tmp_path / "run")
    ncf.train(out=run, refit=True, devices=1, quiet=True)
    assert (
        json.loads((run / "config.json").read_text())["plan"]["phases"][-1]["options"]["batching"]["windows"]
        > 1
    )


@pytest.mark.parametrize("out", ["gs://bucket/run", "a\\b"])
def test_a_place_where_checkpoints_cannot_go_is_refused_before_training(log, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ncf.ConfigError, match="URL|backslash"):
        ncf.train(log, out)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_is_not_a_run_is_never_written_into(log, tmp_path, overwrite):
    (tmp_path / "data").mkdir()
    for name in ("config.json", "data/split.json"):
        (tmp_path / name).write_text("{}")
    before = files.checksums(tmp_path)
    for out in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(ncf.StorageError, match="new or empty folder"):
            ncf.train(log, out, overwrite=overwrite)
    assert files.checksums(tmp_path) == before


def test_while_a_run_trains_it_gives_lists_only_from_a_named_checkpoint_and_cannot_be_written(
    log, small, tmp_path
):
    lists = []

    def visit(line):
        with pytest.raises(ncf.StorageError, match="Another process"):
            ncf.train(log, tmp_path, overwrite=True, **small)
        if line["epoch"] in (2, 3):
            name = f"checkpoints/step-{line['step'] - 36:010d}"
            with pytest.raises(ncf.StorageError, match=f"not finished.*--checkpoint.*{name}"):
                ncf.load(tmp_path, devices=1)
            lists.append(ncf.load(tmp_path, checkpoint=name, devices=1).recommend("u1"))

    ncf.train(log, tmp_path, on_epoch=visit, **small)
    assert [len(each) for each in lists] == [10, 10]
