"""Projects the speed-up on many H100s from the programs compiled for them. Run it with `make projection`.

The bytes, collectives and host waits are read from the programs, and a checkpoint's size from the state.
Everything else is assumed.
"""

import jax
from conftest import h100s
from test_compile import SIZES, Case, compiled, host_waits, solving

from ncf_jax.parallel import traffic
from ncf_jax.runs.planning import ITERATIONS

# The flags, and the samples in each GPU's batch.
RUNS = [("fast", "float32", 2**18), ("fast", "bfloat16", 2**18), ("next", "float32", 2**16)]
EVENTS_A_SECOND = 20e6  # that one GPU gets through on its own
GPUS_IN_A_HOST, BYTES_A_SECOND_IN_A_HOST, BYTES_A_SECOND_BETWEEN_HOSTS = 8, 200e9, 25e9
SECONDS_A_COLLECTIVE = SECONDS_A_HOST_WAIT = 50e-6
# What no further GPU shortens: a run builds its one window, and saves after its first epoch and its last.
WINDOW_EVENTS_A_SECOND, SAVES, SAVED_BYTES_A_SECOND = 10e6, 2, 0.5e9
SOLVED_PAIRS_A_SECOND = 100e6  # in an iteration on one GPU
SEGMENTED_PAIRS_A_SECOND = 5e6  # that the host arranges for least squares


def link_of(gpus):
    return BYTES_A_SECOND_IN_A_HOST if gpus <= GPUS_IN_A_HOST else BYTES_A_SECOND_BETWEEN_HOSTS


def least_squares_row(gpus):
    """A step is an iteration, and a run saves once."""
    case = Case("10M", gpus, "sharded")
    (programs, _, net, _), pairs = solving(case, h100s), SIZES[case.size][2]
    exchanges = [found for program in programs for found in traffic.collectives(program.as_text())]
    sent, waits = (
        traffic.bytes_sent(exchanges, gpus),
        sum(map(host_waits, programs)) + 2,
    )  # for the two losses
    alone = pairs / SOLVED_PAIRS_A_SECOND
    step = (
        alone / gpus
        + sent / link_of(gpus)
        + len(exchanges) * SECONDS_A_COLLECTIVE
        + waits * SECONDS_A_HOST_WAIT
    )
    saved_bytes = sum(4 * rows * width for rows, width in net.shapes().values())
    overhead = pairs / SEGMENTED_PAIRS_A_SECOND + saved_bytes / SAVED_BYTES_A_SECOND
    whole = (ITERATIONS * alone + overhead) / (ITERATIONS * step + overhead)
    figures = f"{sent / 1e6:,.1f}", f"{sent * gpus / pairs:,.0f}", f"{len(exchanges):.2f}", f"{waits:.2f}"
    return [
        "Least squares",
        "float32",
        str(gpus),
        *figures,
        f"{alone / step:.1f}",
        f"{overhead:.0f}",
        f"{whole:.1f}",
    ]


def row(preset, precision, samples, gpus):
    settings = {"preset": preset, "exchange_precision": precision, "batch_size": gpus * samples}
    case = Case("10M", gpus, "sharded", settings)
    config, net, placement = case.made(h100s)
    batching, steps, state, _, programs = compiled(case, config, net, placement)
    exchanges, events = traffic.collectives(programs[0].as_text(), steps), batching.positives / gpus
    sent = traffic.bytes_sent(exchanges, gpus)
    # For each call, the ids are exchanged once, and the host reads the fullest bucket and the loss.
    collectives, waits = len(exchanges) - 1 + 1 / steps, sum(map(host_waits, programs)) + 2 / steps

    alone = events / EVENTS_A_SECOND
    step = alone + sent / link_of(gpus) + collectives * SECONDS_A_COLLECTIVE + waits * SECONDS_A_HOST_WAIT
    figures = f"{sent / 1e6:.1f}", f"{sent / events:,.0f}", f"{collectives:.2f}", f"{waits:.2f}"

    logged_events = SIZES[case.size][2]
    saved_bytes = sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((state.params, state.opt_state))
    )
    overhead = logged_events / WINDOW_EVENTS_A_SECOND + SAVES * saved_bytes / SAVED_BYTES_A_SECOND
    training, gain = config.train.epochs * logged_events / EVENTS_A_SECOND, gpus * alone / step
    gains = f"{gain:.1f}", f"{overhead:.0f}", f"{(training + overhead) / (training / gain + overhead):.1f}"
    return [f"`{preset}`", precision, str(gpus), *figures, *gains]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    names = [
        "Preset",
        "Exchange",
        "GPUs",
        "MB a step",
        "Bytes an event",
        "Collectives",
        "Host waits",
        "Speed-up of the steps",
        "Seconds for saves and the window",
        "Speed-up of a run",
    ]
    for cells in [
        names,
        ["---"] * len(names),
        *map(least_squares_row, (8, 16, 64)),
        *(row(*each, gpus) for each in RUNS for gpus in (8, 16, 64)),
    ]:
        print("|", " | ".join(cells), "|")
