"""What a compiled step sends between devices, and a program that sends just that."""

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.parallel.devices import AXIS, Devices

# The name of the scope in which the ids of a whole call are exchanged.
ROUTING = "routing"

_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    size: int  # bytes of its result on each device

    def sent(self, devices: int) -> float:
        """Bytes that leave each device, where a ring carries it out."""
        others = devices - 1
        shares = {"all-reduce": 2 * others / devices, "reduce-scatter": others, "collective-permute": 1}
        return self.size * shares.get(self.kind, others / devices)


def collectives(program: str, steps: int = 1) -> list[Collective]:
    """Those of one step, from the optimised HLO of a call. What precedes its loop is shared among its steps."""
    return [
        Collective(
            kind, sum(_size(*array) for array in _ARRAY.findall(result)) // (steps if ROUTING in line else 1)
        )
        for line in program.splitlines()
        for result, kind in _COLLECTIVE.findall(line)
    ]


def bytes_sent(exchanges: Sequence[Collective], devices: int) -> int:
    return round(sum(collective.sent(devices) for collective in exchanges)) * (devices > 1)


def _size(bits: str, shape: str) -> int:
    return int(bits or 8) // 8 * math.prod(int(length) for length in shape.split(",") if length)


def replay(devices: Devices, exchanges: Sequence[Collective], steps: int) -> Callable[[], Array]:
    """Makes those exchanges `steps` times, one after another and with no work between them."""

    def exchange(collective: Collective, seed: Array) -> Array:
        part = jnp.full(max(collective.size // 4 // devices.count, 1), seed)
        whole = jnp.tile(part, devices.count)
        if collective.kind == "all-gather":
            return lax.all_gather(part, AXIS, tiled=True)
        if collective.kind == "all-to-all":
            return lax.all_to_all(whole, AXIS, 0, 0, tiled=True)
        return lax.pmean(whole, AXIS)

    def one_step(_: Array, seed: Array) -> Array:
        for collective in exchanges:
            seed += lax.optimization_barrier(exchange(collective, seed))[0]
        return seed

    return devices.pmap(lambda: lax.fori_loop(0, steps, one_step, lax.axis_index(AXIS) * 0.0), (), 0)
