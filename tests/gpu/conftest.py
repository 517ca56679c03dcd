"""XLA's GPU compiler needs no card, only JAX's CUDA plugin and ptxas, which `make test-gpu-compile` installs."""

from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

from ncf_jax.parallel.devices import Devices


def h100s(count):
    """Devices that programs can be compiled for, and not run on."""
    target = Path(__file__).with_name("h100.textproto").read_text()
    found = topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}")
    return Devices(count, tuple(found.devices))


@pytest.fixture(scope="session")
def h100():
    return h100s


@pytest.fixture(autouse=True)
def as_in_real_use():
    with jax.default_matmul_precision(None), jax._src.config.enable_compilation_cache(False):
        yield
