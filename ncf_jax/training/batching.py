"""How a training set is cut into windows, calls and steps."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import ConfigError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.shapes import Int
from ncf_jax.training.feature_slots import batch_cost

# Positions within a window are 32-bit integers.
MOST_PAIRS_IN_A_WINDOW = 2**30
# A call's batches are all in memory at once.
MOST_STEPS_PER_CALL, MOST_SAMPLES_PER_DEVICE = 1024, 2**23
# Fewer parts save less than their small operations cost, unless shared negatives make the scores large.
LEAST_MICROBATCHES = 4


def in_whole_groups(counts: Int[np.ndarray, "users"], group: int) -> Int[np.ndarray, "users"]:
    return counts + -counts % group


@dataclass(frozen=True)
class Batching:
    """Every window takes the same number of steps. This changes the mathematics, so a run stores it."""

    positives: int  # in a batch
    windows: int
    steps_per_window: int
    length: int = 0  # of the sequences that a batch consists of, if it does
    group: int = 1  # otherwise, so many positions in a row belong to one user
    replays: bool = False  # an epoch is one window, of the new pairs and a sample of the old
    holds_whole: bool = False  # and all pairs are on the devices beside it, for the negatives to avoid

    @classmethod
    def of(
        cls,
        counts: Int[np.ndarray, "users"],
        config: TrainConfig,
        pairs_that_fit: float = math.inf,
        length: int = 0,
    ) -> "Batching":
        """For users with `counts` pairs each."""
        group = 1 if length else config.group_size
        counts = in_whole_groups(counts, group)
        pairs = int(counts.sum())
        positives = min(config.batch_size // (1 + config.negatives), pairs)
        positives = max(round(positives / (length or group)), 1) * (length or group)
        windows, capacity = 1, pairs
        if pairs > min(pairs_that_fit, MOST_PAIRS_IN_A_WINDOW):
            # The next window loads while this one trains, and a window ends only where a user does.
            overhang = int(counts.max())
            room = int(min(pairs_that_fit / 2, MOST_PAIRS_IN_A_WINDOW)) - overhang
            if room < max(overhang, positives):
                raise ConfigError(
                    "--data-memory is too small to stream whole batches and whole users (the longest history "
                    f"has {overhang:,} items). Raise it, or leave it out."
                )
            windows = -(-pairs // room)
            capacity = -(-pairs // windows) + overhang
        return cls(positives, windows, -(-capacity // positives), length, group)

    @classmethod
    def replaying(
        cls, sample: int, whole: int, config: TrainConfig, pairs_that_fit: float, length: int
    ) -> "Batching":
        """For epochs of `sample` pairs out of `whole`."""
        fits = whole + 2 * sample <= min(pairs_that_fit, MOST_PAIRS_IN_A_WINDOW)
        batching = cls.of(np.array([sample]), config, length=length)
        return replace(batching, replays=True, holds_whole=fits and config.negatives > 0)

    @property
    def changes_windows(self) -> bool:
        return self.windows > 1 or self.replays

    def pairs_held(self, whole: int) -> int:
        """On a device at once, of a training set with `whole` pairs."""
        return self.capacity * (2 if self.changes_windows else 1) + whole * self.holds_whole

    def share_of(self, whole: int) -> float:
        """What an epoch takes of a training set with `whole` pairs."""
        return min(self.capacity / whole, 1.0) if self.replays else 1.0

    @property
    def unit(self) -> int:
        """The positives that stay together: a sequence, a group or a single one."""
        return self.length or self.group

    @property
    def steps_per_epoch(self) -> int:
        return self.windows * self.steps_per_window

    @property
    def capacity(self) -> int:
        """The most pairs in a window."""
        return self.steps_per_window * self.positives

    def work(self, net: NeuMF, config: TrainConfig) -> float:
        """Roughly what a batch's gradients cost, in samples of a small NeuMF."""
        network = net.hidden_units() / 64
        scores = (1 + config.negatives) * max(network, 1) + 4 * bool(self.length)
        scores += config.shared_negatives * max(network, 1 / 32) / self.group
        return self.positives * scores + batch_cost(net.features, self.positives, config)[0] / 4

    def microbatches(self, config: TrainConfig, devices: Devices) -> int:
        """Into how many parts each device cuts its share of a batch. This changes nothing but the rounding."""
        if not (cached := devices.hardware.samples_per_microbatch):
            return 1
        # Each part gathers all shared negatives again.
        samples = max(cached, 4 * config.shared_negatives)
        units = -(-self.positives // self.unit // devices.count)
        most = max(round(units / max(samples / (self.unit * (1 + config.negatives)), 1)), 1)
        if most < LEAST_MICROBATCHES and not config.shared_negatives:
            return 1
        return min(range(most, 2 * most // 3, -1), key=lambda parts: round(-units % parts / units, 2))

    def steps_per_call(self, net: NeuMF, config: TrainConfig, placement: Placement) -> int:
        """This follows the hardware and changes no result. A window's last call is as full as can be."""
        devices, (_, feature_bytes) = placement.devices, batch_cost(net.features, self.positives, config)
        swept = 0 if placement.tables.touched_only else sum(rows for rows, _ in net.shapes().values())
        work = self.work(net, config) + swept / 32
        budget = devices.hardware.work_per_call * (1 if devices.hardware.shares_host else devices.count)
        samples = self.positives * (1 + config.negatives) + feature_bytes // 8
        fitting = MOST_SAMPLES_PER_DEVICE * devices.count // samples
        most = max(min(int(budget / work), fitting, MOST_STEPS_PER_CALL, self.steps_per_window), 1)
        return min(range(most, most // 2, -1), key=lambda steps: -self.steps_per_window % steps)
