import os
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


def test_what_is_replaced_keeps_its_permissions_and_is_private_until_then(tmp_path):
    (folder := tmp_path / "folder").mkdir(0o750)
    group = 4321 if os.getuid() == 0 else os.getgroups()[-1] if os.getgroups() else os.getgid()
    for path in (file := tmp_path / "file", inner := folder / "inner"):
        path.touch(0o640)
        os.chown(path, -1, group)
        os.utime(path, (0, 0))
    with files.atomic(file) as partial:
        partial.write_text("new")
        assert partial.parent.stat().st_mode & 0o077 == 0
    with files.replacing(folder) as partial:
        partial.mkdir()
        (partial / "inner").write_text("new")
    assert folder.stat().st_mode & 0o777 == 0o750
    for path in (file, inner):
        assert (path.read_text(), path.stat().st_mode & 0o777, path.stat().st_gid) == ("new", 0o640, group)
        assert path.stat().st_mtime > 0
    assert sorted(tmp_path.iterdir()) == [file, folder]
