"""The ways in which a CPU and an accelerator want different programs. None changes a result beyond rounding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """Work is counted in samples of a small NeuMF.

    Attributes:
        shares_host: Whether the devices divide the host's cores and memory among them.
        dynamic_loops: Whether a loop's length may be left to run time. On a GPU the host would wait at each turn.
        work_per_call: A call should dwarf its own cost, yet end soon enough for a signal to be answered. On a CPU
            that cost is mostly the page faults of fresh scratch memory.
        work_per_collective: It takes about 0.3 ms between two CPU cores. An accelerator's figure is assumed:
            0.1 ms at 100M samples/s.
        samples_per_microbatch: The rows and activations of so many stay in a core's own cache, which about halves
            their cost.
    """

    shares_host: bool
    dynamic_loops: bool
    work_per_call: int
    work_per_collective: int
    samples_per_microbatch: int | None = None


CPU = Hardware(
    shares_host=True,
    dynamic_loops=True,
    work_per_call=2**20,
    work_per_collective=600,
    samples_per_microbatch=1280,
)
ACCELERATOR = Hardware(
    shares_host=False, dynamic_loops=False, work_per_call=2**26, work_per_collective=10_000
)
