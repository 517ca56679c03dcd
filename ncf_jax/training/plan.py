"""What is decided once, at a run's first launch, because it changes the mathematics."""

from dataclasses import dataclass

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError

# Positions within a window are 32-bit integers.
MOST_PAIRS_IN_A_WINDOW = 2**30


def positives_per_batch(train: Pairs, config: TrainConfig) -> int:
    return min(config.batch_size // (1 + config.negatives), len(train))


@dataclass(frozen=True)
class Plan:
    """How the training set is cut into steps. Every window takes the same number of them."""

    positives: int  # in a batch
    windows: int
    steps_per_window: int
    schedule_epochs: int

    @classmethod
    def make(cls, train: Pairs, config: TrainConfig, pairs_that_fit: int) -> "Plan":
        positives = positives_per_batch(train, config)
        windows, capacity = 1, len(train)
        if len(train) > min(pairs_that_fit, MOST_PAIRS_IN_A_WINDOW):
            # The next window loads while this one trains, and a window ends only where a user does.
            overhang = int(train.counts().max())
            room = min(pairs_that_fit // 2, MOST_PAIRS_IN_A_WINDOW) - overhang
            if room < max(overhang, positives):
                raise ConfigError(
                    "--data-memory is too small to stream whole batches and whole users (the longest history "
                    f"has {overhang:,} items). Raise it, or leave it out."
                )
            windows = -(-len(train) // room)
            capacity = -(-len(train) // windows) + overhang
        return cls(positives, windows, -(-capacity // positives), config.epochs)

    @property
    def steps_per_epoch(self) -> int:
        return self.windows * self.steps_per_window

    @property
    def capacity(self) -> int:
        """The most pairs in a window."""
        return self.steps_per_window * self.positives
