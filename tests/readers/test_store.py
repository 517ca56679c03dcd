import dataclasses
import json
import sys

import numpy as np
import pytest

from ncf_jax import files
from ncf_jax.config.data import ReadConfig, SplitConfig
from ncf_jax.data import store
from ncf_jax.data.demo import demo
from ncf_jax.data.splitting import split
from ncf_jax.errors import ConfigError, DataError, StorageError
from ncf_jax.readers import numbering, reading

LOG = "user,item,rating,time\nZoë,7,4,1704153600\nZoë,007,5,1704153601\nb,7,1,1704153602\n"


@pytest.fixture
def prepare(write, tmp_path):
    def prepare(source=LOG, overwrite=False, out=tmp_path / "out[1]" / "store", **settings):
        source = write(source) if isinstance(source, str) else source
        return reading.prepare(source, out, ReadConfig(**settings), overwrite=overwrite)

    prepare.out = tmp_path / "out[1]" / "store"
    return prepare


def test_a_store_holds_what_was_read_and_opens_without_duckdb(prepare, read, content, monkeypatch):
    direct = read(LOG, min_value=2)
    prepare(min_value=2)
    monkeypatch.setitem(sys.modules, "duckdb", None)
    stored = read(prepare.out)
    stored.verify()
    assert content(stored) == content(direct)
    assert stored.fingerprint() == direct.fingerprint()
    assert stored.summary() == direct.summary() | {"source": str(prepare.out)}
    assert not stored.pairs.items.flags.owndata
    assert np.load(prepare.out / "pairs.values.npy").tolist() == [4, 5]
    assert [path.name for path in prepare.out.parent.iterdir()] == ["store"]

    assert read(prepare.out, min_value=2).read_config.min_value == 2
    for source in (prepare.out, direct):
        with pytest.raises(ConfigError, match="--min-value cannot be applied"):
            read(source, min_value=3)


@pytest.mark.parametrize(("old", "new"), [("b,7", "c,7"), ("b,7", "b,007"), (",1,", ",2,"), ("602", "603")])
def test_the_fingerprint_sees_every_column(read, old, new):
    assert read(LOG).fingerprint() != read(LOG.replace(old, new)).fingerprint()


def test_only_a_store_is_replaced_and_only_when_asked(prepare, tmp_path):
    prepare(demo(10, 20, 30))
    with pytest.raises(StorageError, match="--overwrite"):
        prepare()
    assert len(prepare(prepare.out, overwrite=True)) == 30
    assert len(prepare(overwrite=True)) == 3
    (prepare.out / "notes.txt").write_text("mine")
    for out in (prepare.out, prepare.out / "notes.txt", prepare.out / "notes.txt" / "below", tmp_path):
        with pytest.raises(StorageError, match="another place"):
            prepare(overwrite=True, out=out)
    assert (prepare.out / "notes.txt").read_text() == "mine"


def test_a_failure_leaves_the_old_store_and_nothing_else(prepare, read, monkeypatch):
    before = prepare().fingerprint()
    with pytest.raises(DataError):
        prepare(LOG + "short\n", overwrite=True)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(numbering, "_merged", interrupt)
    with pytest.raises(KeyboardInterrupt):
        prepare(LOG + "c,7,1,1704153602\n", overwrite=True)
    read(prepare.out).verify()
    assert read(prepare.out).fingerprint() == before
    assert [path.name for path in prepare.out.parent.iterdir()] == ["store"]


def test_a_split_comes_back(content, tmp_path):
    parts = split(demo(20, 30, 200), SplitConfig(validation_share=0))
    store.save_split(parts, tmp_path / "split")
    opened = store.open_split(tmp_path / "split")
    for side in ("train", "validation", "test"):
        assert content(opened, getattr(opened, side)) == content(parts, getattr(parts, side))
    assert (opened.fingerprint(), opened.describe()) == (parts.fingerprint(), parts.describe())
    assert dataclasses.replace(opened, test=opened.validation).fingerprint() != opened.fingerprint()


@pytest.mark.parametrize("kind", ["store", "split", "split in memory"])
def test_damage_to_any_file_is_found(prepare, read, kind):
    if kind == "store":
        prepare()
    else:
        store.save_split(split(demo(20, 30, 200), SplitConfig()), prepare.out)
    for path in sorted(prepare.out.iterdir()):
        whole = path.read_bytes()
        for damaged in (whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:], whole[:-4], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(files.DamagedError, match=path.name):
                read(prepare.out).verify() if kind == "store" else store.open_split(
                    prepare.out, in_memory="memory" in kind
                )
        path.write_bytes(whole)


def test_a_split_in_memory_outlives_its_files(content, tmp_path):
    parts = split(demo(20, 30, 200), SplitConfig())
    store.save_split(parts, tmp_path / "split")
    opened = store.open_split(tmp_path / "split", in_memory=True)
    for path in (tmp_path / "split").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    assert content(opened, opened.train) == content(parts, parts.train)


def test_a_newer_format_is_refused(prepare, read):
    prepare()
    manifest = json.loads((prepare.out / "store.json").read_text())
    del manifest["checksum"]
    files.write_sealed(prepare.out / "store.json", manifest | {"format": store.STORE_FORMAT + 1})
    with pytest.raises(StorageError, match="Upgrade"):
        read(prepare.out)


def test_format_1_opens_with_the_arrays_that_are_still_written(prepare, read, content, tmp_path):
    named = {
        "users.text": np.frombuffer("bZoë".encode(), "u1"),
        "users.offsets": np.array([0, 1, 5], "<i8"),
        "items.text": np.frombuffer(b"7007", "u1"),
        "items.offsets": np.array([0, 1, 4], "<i8"),
        "pairs.offsets": np.array([0, 1, 3], "<i8"),
        "pairs.items": np.array([0, 0, 1], "<i4"),
        "pairs.times": np.array([1704153602, 1704153600, 1704153601], "<i8") * 10**6,
        "pairs.values": np.array([1, 4, 5], "<f4"),
    }
    (folder := tmp_path / "old").mkdir()
    for name, array in named.items():
        np.save(folder / f"{name}.npy", array)
    report = {"rows": 3, "form": "", "columns": {}, "merged": 0, "left_out": {}, "notes": []}
    manifest = {
        "format": 1,
        "arrays": {name: {"dtype": array.dtype.str, "length": len(array)} for name, array in named.items()},
        "checksums": files.checksums(folder),
        "source": "log.csv",
        "read_config": {"min_value": 1.0},
        "report": report | {"first_time": None, "last_time": None, "parts": None, "synthetic": False},
    }
    files.write_sealed(folder / "store.json", manifest)
    assert content(read(folder)) == content(read(LOG))
    assert read(folder).fingerprint() == prepare().fingerprint()
