"""The devices of this process, and the one way in which work is spread over them."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ncf_jax.errors import ConfigError
from ncf_jax.parallel import cgroups
from ncf_jax.parallel.hardware import ACCELERATOR, CPU, Hardware

AXIS = "devices"
MOST_VIRTUAL_DEVICES, MOST_CORES_USED = 64, 16
LARGEST_PACKED = 2**23

# Takes an array and the axis name, like `lax.pmean`.
Average = Callable[[jax.Array, str], jax.Array]
Count = int | Literal["auto"] | None


def request_virtual(count: Count) -> None:
    """Asks for `count` CPU devices, unless JAX has started or the user has already chosen a number."""
    if count == "auto":  # one CPU device makes little use of a second core
        count = usable_cores()
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.getenv(
        "XLA_FLAGS", ""
    )
    if count and 1 < count <= MOST_VIRTUAL_DEVICES and not chosen:
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)


def usable_cores() -> int:
    return min(_cores(), *cgroups.cpu_quotas(), MOST_CORES_USED)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Program:
    """A function under `jax.pmap`, which is compiled at its first call and freed with this object."""

    def __init__(
        self, function: Callable[..., Any], devices: "Devices", in_axes: Any, out_axes: Any, donate: bool
    ) -> None:
        # With several processes `pmap` hashes its out_axes, so a tree with dicts in it goes through flat.
        self._outline: Any
        axes, self._outline = jax.tree.flatten(out_axes, is_leaf=lambda axis: axis is None)
        self._function, self._devices, this = function, devices, weakref.proxy(self)
        # `pmap` insists on a mapped argument. Where the function has none, it gets one that it never sees.
        self._is_mapped = bool(jax.tree.leaves(in_axes))

        def flat(*arguments: Any) -> tuple[Any, ...]:
            results = this._function(*(arguments if this._is_mapped else arguments[:-1]))
            return tuple(this._outline.flatten_up_to(results))

        self._mapped: Any = jax.pmap(
            flat,
            AXIS,
            in_axes=in_axes if self._is_mapped else (*in_axes, 0),
            out_axes=tuple(axes),
            devices=devices.members,
            donate_argnums=(0,) * donate,
        )
        weakref.finalize(self, _evict, flat).atexit = False

    def __call__(self, *arguments: Any) -> Any:
        return self._outline.unflatten(self._mapped(*arguments, *self._unused))

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        unused = [] if self._is_mapped else [jax.ShapeDtypeStruct((self._devices.local,), np.int32)]
        return self._mapped.lower(*arguments, *unused)

    @cached_property
    def _unused(self) -> list[jax.Array]:
        return [] if self._is_mapped else [self._devices.put(np.zeros(self._devices.local, np.int32), axis=0)]


def _evict(function: Callable[..., Any]) -> None:
    """`pmap` keeps every function and its executables for ever, and JAX's public remedy clears all caches."""
    with suppress(AttributeError, KeyError):  # a private function, which may move
        cache = sys.modules["jax._src.pmap"]._cached_shard_map
        (getattr(cache, "evict_weakref", None) or cache.evict_function)(function)  # the name since JAX 0.12


@dataclass(frozen=True)
class Devices:
    """The first `local` devices of each process. Every array is local to its process, as `pmap` expects."""

    local: int
    members: tuple[jax.Device, ...]  # of all processes

    @classmethod
    def take(cls, count: Count = None) -> "Devices":
        """`count` devices, or all that there are. On a CPU they are virtual, and "auto" makes one for each core."""
        request_virtual(count)
        count = None if count == "auto" else count
        if count is not None and count < 1:
            raise ConfigError(f"--devices must be at least 1, not {count}.")
        present, platform = jax.local_device_count(), jax.default_backend()
        if count is not None and count > present:
            remedy = "Ask for fewer, or leave the flag out to use them all."
            if platform == "cpu":
                remedy = (
                    f"A CPU can stand in for up to {MOST_VIRTUAL_DEVICES}, but their number is fixed when JAX "
                    "starts, or by JAX_NUM_CPU_DEVICES or XLA_FLAGS where those are set."
                )
            raise ConfigError(
                f"--devices {count} asks for more than the {present} here ({platform}). {remedy}"
            )
        local, processes = count or present, range(jax.process_count())
        return cls(local, tuple(device for rank in processes for device in jax.local_devices(rank)[:local]))

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def on_cpu(self) -> bool:
        return self.members[0].platform == "cpu"

    @property
    def hardware(self) -> Hardware:
        return CPU if self.on_cpu else ACCELERATOR

    def __str__(self) -> str:
        kind = self.members[0].device_kind
        virtual = "virtual " if self.on_cpu and self.local > 1 else ""
        processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
        return f"{self.count} {virtual}{kind} device{'s' * (self.count > 1)}{processes}"

    def pmap(
        self, function: Callable[..., Any], in_axes: Any, out_axes: Any, donate: bool = False
    ) -> Program:
        """`jax.pmap`. An axis of None means the same on every device, and all may be None.

        `donate` gives up the first argument.
        """
        return Program(function, self, in_axes, out_axes, donate)

    def put(self, tree: Any, axis: int | None = None) -> Any:
        """Places arrays just as `pmap` wants them, so that a call neither copies them nor compiles again."""
        mesh = Mesh(np.array(jax.local_devices()[: self.local]), (AXIS,))
        return jax.device_put(
            tree, NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(AXIS))
        )


def mean(tree: Any, average: Average = lax.pmean) -> Any:
    """The mean of a tree over the devices. Its leaves share one exchange, but for those too large to copy."""
    if lax.axis_size(AXIS) == 1:
        return tree
    outline: Any
    leaves, outline = jax.tree.flatten(tree)
    flat, unravel = ravel_pytree([leaf if leaf.size <= LARGEST_PACKED else None for leaf in leaves])
    return outline.unflatten(
        average(leaf.ravel(), AXIS).reshape(leaf.shape) if packed is None else packed
        for leaf, packed in zip(leaves, unravel(average(flat, AXIS)), strict=True)
    )


def local_slice(whole: jax.Array) -> jax.Array:
    """This device's part of an array that all of them have."""
    return whole.reshape(lax.axis_size(AXIS), -1, *whole.shape[1:])[lax.axis_index(AXIS)]


def all_gather(part: jax.Array, axis: int = 0) -> jax.Array:
    """The inverse of `local_slice`."""
    return part if lax.axis_size(AXIS) == 1 else lax.all_gather(part, AXIS, axis=axis, tiled=True)
