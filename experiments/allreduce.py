"""Ring all-reduce from `lax.ppermute`, passed to the train step in place of `lax.pmean`.

    python experiments/allreduce.py [--devices 2 4 8]

Of d bytes of gradient on m devices, the naive ring sends (m-1)d from each, and reduce-scatter followed by
all-gather 2(m-1)d/m. On a CPU the devices are virtual and share its cores, so the times show copying alone.
"""

import os
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from support.common import Row, make_parser, print_rows

import ncf_jax as ncf

NET = ncf.NeuMF(num_users=6040, num_items=3706)


def pass_on(values: Array, axis: str) -> Array:
    devices = lax.axis_size(axis)
    return lax.ppermute(values, axis, [(device, (device + 1) % devices) for device in range(devices)])


def naive_ring(values: Array, axis: str) -> Array:
    """Every device's whole array goes round the ring. Each adds in its own order, so replicas may drift."""
    total = values
    for _ in range(lax.axis_size(axis) - 1):
        values = pass_on(values, axis)
        total += values
    return total / lax.axis_size(axis)


def ring(values: Array, axis: str) -> Array:
    """Each of m chunks goes round once to be summed, and once more to be handed out."""
    devices, index = lax.axis_size(axis), lax.axis_index(axis)
    chunks = jnp.pad(values, (0, -len(values) % devices)).reshape(devices, -1)
    chunk = chunks[index]
    for hop in range(1, devices):
        chunk = pass_on(chunk, axis) + chunks[(index - hop) % devices]
    chunks = chunks.at[(index + 1) % devices].set(chunk)
    for hop in range(1, devices):
        chunk = pass_on(chunk, axis)
        chunks = chunks.at[(index + 1 - hop) % devices].set(chunk)
    return chunks.ravel()[: len(values)] / devices


def compare(devices: int, steps: int) -> list[Row]:
    random, rows, weights = np.random.default_rng(0), [], []
    batches = [
        ncf.shard(ncf.Batch(random.integers(0, 6040, 800), random.integers(0, 3706, (800, 5))), devices)
        for _ in range(steps)
    ]
    for average in (lax.pmean, naive_ring, ring):
        # SGD, because Adam would hide a gradient of the wrong scale.
        state = ncf.TrainState.create(NET, optax.sgd(0.5), devices=devices)
        step, size = (
            ncf.make_train_step(NET, average=average),
            sum(x.nbytes for x in jax.tree.leaves(state.params)),
        )
        sent, seconds = step.bytes_sent(state, batches[0]), []
        for batch in batches:
            started = time.perf_counter()
            state, _ = jax.block_until_ready(step(state, batch))
            seconds.append(time.perf_counter() - started)
        weights.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(state.params)]))
        np.testing.assert_allclose(weights[-1], weights[0], atol=1e-5)
        theory = (devices - 1) * size * (1 if average is naive_ring else 2 / devices)
        rows.append(
            {
                "Devices": devices,
                "Average": average.__name__,
                "MB sent": sent / 1e6,
                "In theory": theory / 1e6,
            }
            | {"ms a step": f"{1e3 * statistics.median(seconds):.1f}"}
            | {"Largest difference from pmean": f"{np.abs(weights[-1] - weights[0]).max():.0e}"}
        )
    return rows


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("--devices", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", max(arguments.devices))
    print_rows([row for devices in arguments.devices for row in compare(devices, arguments.steps)])


if __name__ == "__main__":
    main()
