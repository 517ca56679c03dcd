"""The ways in which a CPU and an accelerator want different programs. None changes a result beyond rounding."""

from typing import NamedTuple


class Hardware(NamedTuple):
    """Work is counted in samples of a small NeuMF."""

    shares_host: bool  # whether the devices divide the host's cores and memory among them
    dynamic_loops: bool  # on a GPU the host would wait at each turn of a loop whose length is not static
    work_per_call: int  # enough to dwarf a call's own cost, and little enough to answer a signal soon
    work_per_collective: int
    bounds_tile: tuple[int, int]  # the users and items whose scores are bounded together
    pairs_per_chunk: int  # of least squares
    serving_scale: int = 1  # how many times more items or ids one call of serving takes
    samples_per_microbatch: int | None = None  # so many stay in a core's cache, which halves their cost

    @property
    def fits_cache(self) -> bool:
        """Whether work should be cut into pieces that stay in a core's own cache."""
        return self.samples_per_microbatch is not None


# A call's own cost is mostly the page faults of fresh scratch memory, and a collective takes about 0.3 ms.
CPU = Hardware(
    True,
    True,
    work_per_call=2**20,
    work_per_collective=600,
    bounds_tile=(256, 2048),
    pairs_per_chunk=2048,
    samples_per_microbatch=1280,
)
# A collective is assumed to take 0.1 ms, at 100M samples/s.
ACCELERATOR = Hardware(
    False,
    False,
    work_per_call=2**26,
    work_per_collective=10_000,
    bounds_tile=(512, 2**18),
    pairs_per_chunk=2**20,
    serving_scale=32,
)
