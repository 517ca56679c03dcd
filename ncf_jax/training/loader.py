"""Places the training data on the devices, once or window by window, and gives the batches drawn from it."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.config.training import ModelConfig, TrainConfig
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.features import Features
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError
from ncf_jax.parallel.devices import Devices, Program
from ncf_jax.parallel.hardware import CPU
from ncf_jax.parallel.placement import padded
from ncf_jax.training.batch import Batch
from ncf_jax.training.batching import MOST_STEPS_PER_CALL, Batching, in_whole_groups
from ncf_jax.training.feature_slots import FeatureArrays, batch_cost, slots_of
from ncf_jax.training.replay import Replay
from ncf_jax.training.sampler import Sampler, Window
from ncf_jax.training.windows import (
    check_weights,
    distribution_of,
    host_window,
    longest_guide_gap,
    weights_of,
)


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
        chronology = split.chronology if length else None
        self._loader = DeviceLoader(
            split.train, len(split.items), config, batching, steps, place, chronology, split.features
        )
        self._loader.window(0)
        self._indices = [place.put(np.int32(index)) for index in range(steps)]
        self._pick = place.pmap(
            lambda batches, at: jax.tree.map(lambda each: each[at], batches), (0, None), 0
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
            yield from (self._pick(batches, index) for index in self._indices[:count])
            step += count


class DeviceLoader:
    """Gives the batches of any call. With one window, the whole training set is placed on the devices only once."""

    def __init__(
        self,
        train: Pairs,
        num_items: int,
        config: TrainConfig,
        batching: Batching,
        steps_per_call: int,
        devices: Devices,
        chronology: Chronology | None = None,
        features: Mapping[str, Features] = {},
        microbatches: int = 1,
        replay: Replay | None = None,
    ) -> None:
        self._chronology, self._replay = chronology, replay
        self.batching, self.steps_per_call = batching, steps_per_call
        self._train, self._config, self._devices = train, config, devices
        self._counts = in_whole_groups(train.counts(), batching.group)
        self._distribution = distribution_of(
            train, num_items, config.popularity_power, warm_only="items" in features
        )
        self._features = (
            devices.put({side: FeatureArrays.of(each) for side, each in features.items()}) or None
        )
        self._active = np.flatnonzero(self._counts)
        self._loads: dict[int, Future[Window]] = {}
        self._order = (-1, self._active)
        self._worker = ThreadPoolExecutor(1, "ncf-loader")

        lengths = int(self._counts.max()), longest_guide_gap(self._distribution)
        slots = {side: slots_of(each.shape(), config) for side, each in features.items()}
        sampler = Sampler(
            num_items,
            config.negatives,
            config.shared_negatives,
            *lengths,
            slots,
            config.id_dropout,
            microbatches,
        )
        self._draw = draw_program(sampler, batching, steps_per_call, devices)
        self._seeds = devices.put(np.full(devices.local, config.seed, np.uint32), axis=0)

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
        streamed = self.batching.windows > 1 or self.batching.replays
        index = step // self.batching.steps_per_window if streamed else 0
        wanted = (index, index + 1) if streamed else (0,)
        self._loads = {each: load for each, load in self._loads.items() if each in wanted}
        for each in wanted:
            if each not in self._loads:
                self._loads[each] = self._worker.submit(self.load, each)
        return self._loads[index].result()

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._loads.clear()

    def load(self, index: int) -> Window:
        users, capacity = self._members(*divmod(index, self.batching.windows)), self.batching.capacity
        sample = self._replay.sample(index) if self._replay else None
        train = self._train if sample is None else self._train.at(sample)
        window = host_window(train, users, self._config, self._distribution, self._most_users(), capacity)
        if sample is not None and self._weights is not None:
            window = window._replace(weights=padded(self._weights[sample].astype(np.float32), capacity))
        if self._chronology and train.times is not None:
            order = self._chronology.order(train.of_users(users), users).astype(np.int32)
            window = window._replace(order=padded(order, capacity))
        window = jax.block_until_ready(self._devices.put(window))
        return window._replace(features=self._features, whole=self._whole)

    @cached_property
    def _weights(self) -> NDArray[np.floating] | None:
        """Of all pairs, since a pair's recency cannot be told from a sample."""
        return weights_of(self._train, self._config)

    @cached_property
    def _whole(self) -> Window | None:
        if not self.batching.holds_whole:
            return None
        train, users = self._train.bare(), self._active
        window = host_window(train, users, self._config, self._distribution, len(users), len(train))
        whole: Window = self._devices.put(window._replace(members=window.members[:1]))
        return whole

    def _members(self, epoch: int, window: int) -> NDArray[np.int64]:
        """The users of one window: each epoch shuffles all users, and cuts them into windows evenly by pairs."""
        if self.batching.windows == 1:
            return self._active
        if self._order[0] != epoch:
            # NumPy promises that this generator's stream never changes.
            self._order = (epoch, np.random.RandomState([self._config.seed, epoch]).permutation(self._active))
        order = self._order[1]
        share = -(-int(self._counts.sum()) // self.batching.windows)
        first, stop = np.searchsorted(
            np.cumsum(self._counts[order]), [window * share, (window + 1) * share], "right"
        )
        return np.sort(order[first:stop])

    def _most_users(self) -> int:
        """As many users as a window could hold if it got the shortest histories."""
        if self.batching.windows == 1:
            return len(self._active)
        having = np.bincount(self._counts[self._active])
        lengths = np.arange(len(having))
        room = self.batching.capacity - (np.cumsum(having * lengths) - having * lengths)
        return int(np.clip(room // np.maximum(lengths, 1), 0, having).sum())


def draw_program(sampler: Sampler, batching: Batching, steps: int, devices: Devices) -> Program:
    return devices.pmap(partial(sampler.draw, batching, steps), (None, 0, None), 0)
