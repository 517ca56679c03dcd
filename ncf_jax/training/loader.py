"""Places the training data on the devices, once or window by window, and gives the batches drawn from it."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from jax import Array

from ncf_jax.config.training import ModelConfig, TrainConfig
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.hardware import CPU
from ncf_jax.training.batch import Batch, Sizes
from ncf_jax.training.batching import MOST_STEPS_PER_CALL, Batching
from ncf_jax.training.confidence import check_weights
from ncf_jax.training.feature_slots import FeatureArrays, batch_cost
from ncf_jax.training.sampler import Window
from ncf_jax.training.windows import Windows


class Loader:
    """The trainer's own batches, for a training loop of yours.

    It preloads `split.train` into device memory, and draws shuffled positives with their negatives there.

    >>> loader = Loader(split, batch_size=8192, negatives=4, seed=0)
    >>> for batch in loader.epoch(0):
    ...     state, loss = step(state, batch)

    Args:
        split: What `ncf.split` gives.
        batch_size: Positives and their own negatives in a batch, over all devices.
        negatives: Items that the user lacks, for each positive.
        seed: Of the shuffle and the negatives.
        max_history: Make the batches sequences of this many events, for a model with a user encoder.
        devices: How many to shard over. By default all.
        shared_negatives: With `popularity_power`, `value_weights` and `recency`, as for `ncf.train`.
        id_dropout: With `feature_slots`, the same, for a split that has features.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int = 8192,
        negatives: int = 4,
        seed: int = 0,
        *,
        max_history: int | None = None,
        devices: int | None = None,
        shared_negatives: int = 0,
        popularity_power: float = 0.75,
        value_weights: str = "none",
        recency: float = 0.0,
        id_dropout: float = TrainConfig.id_dropout,
        feature_slots: int = TrainConfig.feature_slots,
    ) -> None:
        if not isinstance(split, Split):
            raise ConfigError("Loader takes a split. Make one with ncf.split(data).")
        config = TrainConfig(
            batch_size=batch_size,
            negatives=negatives,
            seed=seed,
            shared_negatives=shared_negatives,
            popularity_power=popularity_power,
            value_weights=value_weights,  # type: ignore[arg-type]
            recency=recency,
            id_dropout=id_dropout,
            feature_slots=feature_slots,
        )
        check_weights(split.train, config)
        length = 0 if max_history is None else ModelConfig(max_history=max_history).max_history
        batching, place = Batching.of(split.train.counts(), config, length=length), Devices.take(devices)
        work = batch_size + batch_cost(split.feature_shapes(), batching.positives, config)[1] // 8
        steps = max(min(CPU.work_per_call // work, MOST_STEPS_PER_CALL, batching.steps_per_window), 1)
        self._loader = DeviceLoader(Windows.of(split, split.train, config, batching), steps, place)
        self._loader.window(0)
        self._sizes = Sizes(len(split.users), len(split.items), split.feature_shapes())
        self._indices = [place.put(np.int32(index)) for index in range(steps)]
        self._pick = place.pmap(
            lambda batches, at: jax.tree.map(lambda array: array[at], batches), (0, None), 0
        )

    def __len__(self) -> int:
        """The batches in an epoch."""
        return self._loader.batching.steps_per_epoch

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        """The sharded batches of an epoch, counted from 0. They follow from the seed and that number alone.

        `start` skips so many of them, so `epoch(*divmod(step, len(loader)))` resumes at any step.
        """
        if number < 0 or not 0 <= start <= len(self):
            raise ConfigError(f"Epochs count from 0, and start lies between 0 and {len(self)}.")
        step = number * len(self) + start
        while step < (number + 1) * len(self):
            batches, count = self._loader.batches(step)
            for index in self._indices[:count]:
                yield self._pick(batches, index)._replace(sizes=self._sizes)
            step += count


class DeviceLoader:
    """Gives the batches of any call. With one window, the whole training set is placed on the devices only once."""

    def __init__(
        self, windows: Windows, steps_per_call: int, devices: Devices, microbatches: int = 1
    ) -> None:
        self.batching, self.steps_per_call = windows.batching, steps_per_call
        self._windows, self._devices = windows, devices
        self._loads: dict[int, Future[Window]] = {}
        self.waited = 0.0  # seconds, for windows
        self._worker = ThreadPoolExecutor(1, "ncf-loader")
        features = {side: FeatureArrays.of(known) for side, known in windows.features.items()}
        self._in_every_window = devices.put({"features": features or None, "whole": windows.whole()})
        draw = partial(windows.sampler(microbatches).draw, self.batching, steps_per_call)
        self._draw = devices.pmap(draw, (None, 0, None), 0)
        self._seeds = devices.put(np.full(devices.local, windows.config.seed, np.uint32), axis=0)

    def batches(self, step: int, on_device: Array | None = None) -> tuple[Batch, int]:
        """The stacked batches of a call from `step` on, and how many of them count: a call ends with its window.

        `on_device` is the same step where the devices hold it already, so that nothing is sent to them.
        """
        batches = self._draw(
            self.window(step), self._seeds, np.int32(step) if on_device is None else on_device
        )
        left = self.batching.steps_per_window - step % self.batching.steps_per_window
        return batches, min(self.steps_per_call, left)

    def compile(self, step: int) -> None:
        self._draw.lower(self.window(step), self._seeds, self._devices.put(np.int32(step))).compile()

    def window(self, step: int) -> Window:
        """That of this step. Where windows change, the next one is loaded meanwhile."""
        index = step // self.batching.steps_per_window
        wanted = (index, index + 1) if self.batching.changes_windows else (0,)
        self._loads = {at: self._loads.get(at) or self._worker.submit(self.load, at) for at in wanted}
        started = time.monotonic()
        window = self._loads[wanted[0]].result()
        self.waited += time.monotonic() - started
        return window

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._loads.clear()

    def load(self, index: int) -> Window:
        window: Window = jax.block_until_ready(self._devices.put(self._windows[index]))
        return window._replace(**self._in_every_window)
