from pathlib import Path

import pytest

from ncf_jax import ConfigError, files


@pytest.mark.parametrize("path", ["gs://bucket/run", Path("s3://bucket/run"), "hdfs:///run"])
def test_a_url_is_no_output_path(path):
    with pytest.raises(ConfigError, match="is a URL"):
        files.local_path(path)


def test_a_tilde_is_the_home_folder_and_a_colon_is_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert files.run_path("~/run") == tmp_path / "run"
    assert files.local_path("runs/12:30/a") == Path("runs/12:30/a")


def test_a_run_cannot_lie_below_a_backslash(tmp_path, monkeypatch):
    (tmp_path / "a\\b").mkdir()
    monkeypatch.chdir(tmp_path / "a\\b")
    with pytest.raises(ConfigError, match="backslash"):
        files.run_path("run")
