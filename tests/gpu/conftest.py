"""XLA's GPU compiler needs no card, only JAX's CUDA plugin and ptxas, which `make test-gpu-compile` installs."""

from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

from ncf_jax.parallel.devices import Devices


@pytest.fixture(scope="session")
def h100():
    """`h100(8)` gives eight devices that programs can be compiled for, and not run on."""
    target = Path(__file__).with_name("h100.textproto").read_text()
    members = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x8").devices
    return lambda count: Devices(count, tuple(members[:count]))


@pytest.fixture(autouse=True)
def as_in_real_use():
    with jax.default_matmul_precision(None), jax._src.config.enable_compilation_cache(False):
        yield
