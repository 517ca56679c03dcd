"""Projects the speed-up on many H100s from the programs compiled for them. Run it with `make projection`.

The bytes, collectives and host waits are read from the programs. Everything else is assumed.
"""

import jax
from conftest import h100s
from test_compile import Case, compiled, host_waits

from ncf_jax.parallel import traffic

# The flags, and the samples in each GPU's batch.
RUNS = [("fast", "float32", 2**18), ("fast", "bfloat16", 2**18), ("next", "float32", 2**16)]
EVENTS_A_SECOND = 20e6  # that one GPU gets through on its own
GPUS_IN_A_HOST, BYTES_A_SECOND_IN_A_HOST, BYTES_A_SECOND_BETWEEN_HOSTS = 8, 200e9, 25e9
SECONDS_A_COLLECTIVE = SECONDS_A_HOST_WAIT = 50e-6


def row(preset, precision, samples, gpus):
    settings = {"preset": preset, "exchange_precision": precision, "batch_size": gpus * samples}
    case = Case("10M", gpus, "sharded", settings)
    batching, steps, _, _, programs = compiled(case, *case.made(h100s))
    exchanges, events = traffic.collectives(programs[0].as_text(), steps), batching.positives / gpus
    sent = traffic.bytes_sent(exchanges, gpus)
    # For each call, the ids are exchanged once, and the host reads the fullest bucket and the loss.
    collectives, waits = len(exchanges) - 1 + 1 / steps, sum(map(host_waits, programs)) + 2 / steps

    link = BYTES_A_SECOND_IN_A_HOST if gpus <= GPUS_IN_A_HOST else BYTES_A_SECOND_BETWEEN_HOSTS
    alone = events / EVENTS_A_SECOND
    step = alone + sent / link + collectives * SECONDS_A_COLLECTIVE + waits * SECONDS_A_HOST_WAIT
    figures = f"{sent / 1e6:.1f}", f"{sent / events:,.0f}", f"{collectives:.2f}", f"{waits:.2f}"
    return [f"`{preset}`", precision, str(gpus), *figures, f"{gpus * alone / step:.1f}"]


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
        "Projected speed-up",
    ]
    for cells in [
        names,
        ["---"] * len(names),
        *(row(*each, gpus) for each in RUNS for gpus in (8, 16, 64)),
    ]:
        print("|", " | ".join(cells), "|")
