"""Several processes on `jax.distributed`: joining them, and keeping them in agreement.

Every function here also works in a single process, where it exchanges nothing.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ncf_jax import console, errors
from ncf_jax.config.machine import DeviceConfig
from ncf_jax.errors import ConfigError, NcfError
from ncf_jax.parallel import launchers
from ncf_jax.parallel.devices import Devices, request_virtual
from ncf_jax.parallel.rendezvous import rendezvous


def start(config: DeviceConfig) -> Devices:
    """Joins the other processes, if the config names any and that has not happened yet."""
    # Several processes on one host would each take all of its cores.
    count = None if config.devices == "auto" and config.coordinator else config.devices
    request_virtual(count)
    if config.coordinator and not jax.distributed.is_initialized():
        _join(config)
    if not is_primary():
        console.mark_secondary()
    with together():
        devices = Devices.take(count)
    require_same({"--devices": devices.local})
    return devices


def is_primary() -> bool:
    """Whether this is the process that prints and writes."""
    return jax.process_index() == 0


def exchange(value: Any) -> list[Any]:
    """Every process's value, which must be JSON. It waits for all of them."""
    if jax.process_count() == 1:
        return [value]
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.pad(text, (0, -(-longest // 1024) * 1024 - len(text)), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def share_rows(compute: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`compute(rows)`, of which each process does a part. It must treat each row apart from the others."""
    if jax.process_count() == 1:
        return compute(rows)
    parts = np.resize(rows, (jax.process_count(), -(-len(rows) // jax.process_count()), *rows.shape[1:]))
    return multihost_utils.process_allgather(compute(parts[jax.process_index()]), tiled=True)[: len(rows)]


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether any process has raised it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


@contextmanager
def together() -> Iterator[None]:
    """Waits for all at the end of the block. If one met an error in it, all raise, and none is left hanging."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, jax.errors.JaxRuntimeError):  # after which no exchange can be trusted
            exchange([type(error).__name__, str(error)])
        raise
    for process, failure in enumerate(exchange(None)):
        if failure:
            raise getattr(errors, failure[0], NcfError)(f"Process {process}: {failure[1]}")


def require_same(facts: dict[str, Any]) -> None:
    first, *others = exchange(facts)
    differences = [
        f"\n  {name}: {first.get(name)} in process 0, {other.get(name)} in process {process}"
        for process, other in enumerate(others, 1)
        for name in first | other
        if first.get(name) != other.get(name)
    ]
    if differences:
        raise ConfigError(f"The processes differ:{''.join(differences)}\nGive all the same data and flags.")


def _join(config: DeviceConfig) -> None:
    address, processes, rank = config.coordinator, config.processes, config.process_id
    if config.cluster:
        processes, rank = launchers.count_and_rank(config.cluster)
    assert address is not None
    assert processes is not None
    assert rank is not None
    gpus = launchers.VisibleGpus.find()
    group = rendezvous(address, processes, rank, config.peer_timeout, gpus.label)
    chosen = os.getenv("JAX_LOCAL_DEVICE_IDS") or jax.config.values["jax_cuda_visible_devices"] != "all"
    # That service would swallow SIGTERM wherever nobody polls it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            processes,
            rank,
            local_device_ids=None if chosen else gpus.share(group.labels, rank),
            cluster_detection_method="deactivate",
            coordinator_bind_address=group.bind_address,
            initialization_timeout=config.peer_timeout,
            heartbeat_timeout_seconds=config.peer_timeout,
            shutdown_timeout_seconds=config.peer_timeout,
        )
    except RuntimeError as error:
        raise ConfigError(f"Cannot join the other processes: {error}") from error
    if processes > 1 and jax.default_backend() == "gpu":
        # The processes share the autotuning of a program, and only process 0 writes the cache. Were it alone
        # to find a program there, the others would wait for its share for a day.
        jax.config.update("jax_enable_compilation_cache", False)
