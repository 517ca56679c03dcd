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


@pytest.mark.parametrize(("name", "words"), [("a\\b", "backslash"), ("a.__lock", "__lock"), ("logs:", "gs:")])
def test_a_run_cannot_lie_below_a_name_that_tensorstore_misreads(tmp_path, monkeypatch, name, words):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / name)
    with pytest.raises(ConfigError, match=f"holds a .*{words}"):
        files.run_path("run")
