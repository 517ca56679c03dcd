"""Damage, kills and a full disk."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.runs.folder import FORMAT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def flip(path):
    content = bytearray(path.read_bytes() or b"\0")
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
def test_damage_to_any_file_gives_the_right_result_or_an_error_that_names_it(trained, tmp_path, damage):
    expected, refused = ncf.load(trained(), devices=1).score("u1", "i1"), {}
    for name in files.checksums(trained()):
        run = shutil.copytree(trained(), tmp_path / "run")
        damage(run / name)
        try:
            assert ncf.load(run, devices=1).score("u1", "i1") == expected
        except ncf.StorageError as error:
            refused[name] = str(error)
        shutil.rmtree(run)
    assert all(str(run / name) in message for name, message in refused.items())
    assert {name.split("/")[0] for name in refused} == {"config.json", "data", "checkpoints"}


def test_a_run_that_has_lost_its_last_or_its_best_checkpoint_gives_no_lists_until_it_is_mended(
    log, small, tmp_path
):
    settings = small | {"epochs": 40, "patience": 3, "learning_rate": 0.1, "l2": 0}
    expected = ncf.train(log, tmp_path, **settings).score("u1", "i1")
    for pick in (max, min):
        shutil.rmtree(pick((tmp_path / "checkpoints").glob("step-*")))
        with pytest.raises(ncf.StorageError, match="`ncf train` command again"):
            ncf.load(tmp_path, devices=1)
        with pytest.raises(ncf.StorageError, match="`ncf train` command again"):
            ncf.train(log, init_from=tmp_path, devices=1)
        with warnings.catch_warnings(action="ignore"):
            assert ncf.train(log, tmp_path, **settings).score("u1", "i1") == expected


@pytest.mark.parametrize(
    "name",
    [
        "checkpoints/step-0000000144/part-00000/d/*",
        "checkpoints/step-0000000144/checkpoint.json",
        "data/train.items.npy",
    ],
)
def test_training_again_mends_a_damaged_run(trained, log, small, stored, tmp_path, name):
    run = shutil.copytree(trained(), tmp_path / "run")
    flip(next(run.glob(name)))
    (run / "metrics.jsonl").write_text('{"epoch": 1}\n{"epo')
    with pytest.warns(ncf.NcfWarning, match="damaged"):
        ncf.train(log, run, **small)
    np.testing.assert_equal(stored(run), stored(trained()))
    assert [json.loads(line)["epoch"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [
        1,
        2,
        3,
        4,
    ]


def test_an_empty_step_and_another_runs_step_are_passed_over_in_resuming(trained, tmp_path):
    run = shutil.copytree(trained(), tmp_path / "run")
    (run / "checkpoints/step-0000009999").mkdir()
    shutil.rmtree(run / "checkpoints/step-0000000144")
    shutil.copytree(trained(seed=1) / "checkpoints/step-0000000144", run / "checkpoints/step-0000000144")
    with pytest.warns(ncf.NcfWarning) as caught:
        assert len(ncf.train(out=run, devices=1, quiet=True).history) == 4
    assert ["9999" in str(caught[0].message), "another run" in str(caught[1].message)] == [True, True]


def test_a_newer_format_is_refused(trained, tmp_path):
    run = shutil.copytree(trained(), tmp_path / "run")
    files.write_sealed(
        run / "config.json", files.read_sealed(run / "config.json", newest_format=FORMAT) | {"format": 99}
    )
    with pytest.raises(ncf.StorageError, match="format 99.*Upgrade"):
        ncf.load(run)


def test_a_disk_without_room_gives_a_clear_error_and_damages_nothing(trained, tmp_path):
    run = shutil.copytree(trained(), tmp_path / "run")
    before = files.checksums(run / "checkpoints")
    limited = "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    limited += "; from ncf_jax import __main__"
    arguments = [sys.executable, "-c", limited, "train", "--out", run, "--epochs", "6"]
    result = subprocess.run(
        arguments, capture_output=True, text=True, env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    )
    assert result.returncode == 2
    assert "Free some space" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert files.checksums(run / "checkpoints") == before
    assert len(ncf.train(out=run, devices=1, quiet=True).history) == 6


@pytest.mark.experiments
def test_killed_runs_end_with_the_weights_of_an_unbroken_one():
    arguments = [sys.executable, ROOT / "experiments/faults.py", "--kills", "3"]
    assert "3 of 3" in subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_loading_leaves_logging_to_the_user(trained):
    script = "import logging, sys, ncf_jax; ncf_jax.load(sys.argv[1]); print(logging.root.handlers)"
    assert subprocess.check_output([sys.executable, "-c", script, trained()], text=True) == "[]\n"


def test_a_setting_from_a_later_release_is_refused(trained, tmp_path):
    run = shutil.copytree(trained(), tmp_path / "run")
    config = files.read_sealed(run / "config.json", newest_format=FORMAT)
    files.write_sealed(run / "config.json", config | {"settings": config["settings"] | {"novelty": 1}})
    with pytest.raises(ncf.StorageError, match="novelty.*Upgrade"):
        ncf.load(run)


def test_a_passing_read_error_is_not_taken_for_damage(trained, tmp_path, monkeypatch):
    run, checksum = shutil.copytree(trained(), tmp_path / "run"), files.checksum

    def failing(path):
        if "checkpoints" in path.parts:
            raise OSError(5, "Input/output error")
        return checksum(path)

    monkeypatch.setattr(files, "checksum", failing)
    with pytest.raises(ncf.StorageError, match="Input/output error.*try again"):
        ncf.train(out=run, epochs=5, devices=1)
    assert not list(run.glob("checkpoints/damaged-*"))
