import os
from pathlib import Path

import numpy as np
import pytest

from ncf_jax.config.data import ReadConfig
from ncf_jax.readers import reading


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch, tmp_path):
    """A MovieLens name can reach neither the network nor the user's cache."""
    monkeypatch.setenv("NCF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NCF_MOVIELENS_URL", (tmp_path / "no-mirror").as_uri())


@pytest.fixture
def shared():
    if not os.environ.get("NCF_SHARED"):
        pytest.skip("NCF_SHARED does not name the folder of real data")
    return Path(os.environ["NCF_SHARED"])


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes under a name, and returns the path."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read(write):
    """Reads a source with the given settings. Text or bytes are the content of a file."""

    def read(source, **settings):
        return reading.read(
            write(source) if isinstance(source, str | bytes) else source, ReadConfig(**settings)
        )

    return read


@pytest.fixture
def content():
    """{(user, item): (Unix seconds, value)} for the data's pairs, or for other pairs over its ids."""

    def content(data, pairs=None):
        pairs = data.pairs if pairs is None else pairs
        ids = zip(data.users.ids(pairs.users()), data.items.ids(pairs.items), strict=True)
        nothing = np.full(len(pairs), None)
        times = nothing if pairs.times is None else pairs.times / 1e6
        values = nothing if pairs.values is None else pairs.values
        return dict(zip(ids, zip(times.tolist(), values.tolist(), strict=True), strict=True))

    return content
