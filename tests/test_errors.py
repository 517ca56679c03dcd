from importlib import metadata

import pytest

from ncf_jax import ConfigError
from ncf_jax.errors import require_extra


def test_an_extra_must_be_there_and_new_enough(monkeypatch):
    require_extra("fastapi", "serve")
    with pytest.raises(ConfigError, match=r"needs missing_module.*\[serve\]"):
        require_extra("missing_module", "serve")
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.128.0" if name == "fastapi" else version(name))
    with pytest.raises(ConfigError, match=r"needs fastapi>=0\.1.*0\.128\.0 is installed"):
        require_extra("fastapi", "serve")
    require_extra("faiss", "ann")
