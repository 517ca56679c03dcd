"""Builds the training arrays in NumPy and places them on the devices: once, or window by window."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import DataError
from ncf_jax.parallel.devices import Devices, Program
from ncf_jax.parallel.placement import padded
from ncf_jax.training.batch import Batch
from ncf_jax.training.batching import Batching
from ncf_jax.training.sampler import TOTAL_MASS, Distribution, Sampler, Window


def bytes_per_pair(train: Pairs, config: TrainConfig, sequences: bool) -> float:
    """Device memory for one training pair, with its share of what is held for each user."""
    arrays = 2 + config.weighted + bool(config.popularity_power) + sequences
    return 4 * arrays + 8 * train.num_users / len(train)


def check_weights(train: Pairs, config: TrainConfig) -> None:
    if config.recency and train.times is None:
        raise DataError("--recency needs times, and this data has none. Name their column with --time-col.")
    if config.value_weights != "none":
        if train.values is None:
            raise DataError(
                "--value-weights needs values, and this data has none. Name them with --value-col."
            )
        if not (train.values.min() >= 0 and train.values.max() > 0):
            raise DataError("--value-weights needs values above zero. Leave the others out with --min-value.")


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
    ) -> None:
        self._chronology = chronology
        self.batching, self.steps_per_call = batching, steps_per_call
        self._train, self._config, self._devices = train, config, devices
        self._distribution = distribution_of(train, num_items, config.popularity_power)
        self._counts = train.counts()
        self._active = np.flatnonzero(self._counts)
        self._loads: dict[int, Future[Window]] = {}
        self._order = (-1, self._active)
        self._worker = ThreadPoolExecutor(1, "ncf-loader")

        lengths = int(self._counts.max()), longest_guide_gap(self._distribution)
        sampler = Sampler(num_items, config.negatives, config.shared_negatives, *lengths)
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

    def window(self, step: int) -> Window:
        streamed = self.batching.windows > 1
        index = step // self.batching.steps_per_window if streamed else 0
        wanted = (index, index + 1) if streamed else (0,)
        self._loads = {each: load for each, load in self._loads.items() if each in wanted}
        for each in wanted:
            if each not in self._loads:
                self._loads[each] = self._worker.submit(self._load, each)
        return self._loads[index].result()

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._loads.clear()

    def _load(self, index: int) -> Window:
        users = self._members(*divmod(index, self.batching.windows))
        window = host_window(
            self._train, users, self._config, self._distribution, self._most_users(), self.batching.capacity
        )
        if self._chronology and self._train.times is not None:
            order = self._chronology.order(self._train.of_users(users), users).astype(np.int32)
            window = window._replace(order=padded(order, self.batching.capacity))
        return jax.block_until_ready(self._devices.put(window))

    def _members(self, epoch: int, window: int) -> NDArray[np.int64]:
        """The users of one window: each epoch shuffles all users, and cuts them into windows evenly by pairs."""
        if self.batching.windows == 1:
            return self._active
        if self._order[0] != epoch:
            # NumPy promises that this generator's stream never changes.
            self._order = (epoch, np.random.RandomState([self._config.seed, epoch]).permutation(self._active))
        order = self._order[1]
        share = -(-len(self._train) // self.batching.windows)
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


def host_window(
    train: Pairs,
    users: NDArray[np.int64],
    config: TrainConfig,
    distribution: Distribution | None,
    most_users: int,
    most_pairs: int,
) -> Window:
    """The window of the given users, in NumPy."""
    part = (train if config.weighted else train.bare()).of_users(users)
    members, weights, unseen_mass = part.users(), None, None
    if config.value_weights != "none" and part.values is not None:
        weights = np.log1p(part.values) if config.value_weights == "log" else part.values
    if config.recency and part.times is not None:
        decay = 1 / (1 + _ages(part.times, members, part.offsets) / config.recency)
        weights = decay if weights is None else weights * decay
    if distribution is not None:
        running = np.concatenate([[0], np.cumsum(np.diff(distribution.cdf)[part.items], dtype=np.int64)])
        unseen_mass = distribution.cdf[part.items] - (running[:-1] - running[part.offsets[members]])
    return Window(
        users=padded(users.astype(np.int32), most_users),
        offsets=padded(part.offsets.astype(np.int32), most_users + 1, len(part)),
        members=padded(members, most_pairs),
        items=padded(part.items, most_pairs),
        weights=None if weights is None else padded(weights.astype(np.float32), most_pairs),
        distribution=distribution,
        unseen_mass=None if unseen_mass is None else padded(unseen_mass.astype(np.int32), most_pairs),
    )


def _ages(
    times: NDArray[np.int64], members: NDArray[np.int32], offsets: NDArray[np.int64]
) -> NDArray[np.int64]:
    """How many of the same user's pairs are strictly later than each pair."""
    order = np.lexsort((-times, members))
    newer = np.ones(len(order), bool)
    newer[1:] = (np.diff(times[order]) != 0) | (np.diff(members) != 0)
    ages = np.empty(len(order), np.int64)
    ages[order] = np.maximum.accumulate(np.where(newer, np.arange(len(order)), 0)) - offsets[members]
    return ages


def distribution_of(train: Pairs, num_items: int, power: float) -> Distribution | None:
    """Popularity to a power. Whole numbers keep the draw exact, and every item has a mass of at least 1."""
    if not power:
        return None
    share = (np.bincount(train.items, minlength=num_items) + 1.0) ** power
    mass = 1 + (share * ((TOTAL_MASS - num_items) / share.sum())).astype(np.int64)
    cdf = np.concatenate([[0], np.cumsum(mass)]).astype(np.int32)
    stride = max(TOTAL_MASS >> (2 * num_items).bit_length(), 1)  # two to four entries an item
    guide = np.searchsorted(cdf[1:], np.arange(0, TOTAL_MASS + 1, stride, dtype=np.int32), "right")
    return Distribution(cdf, guide.astype(np.int32))


def longest_guide_gap(distribution: Distribution | None) -> int:
    return 0 if distribution is None else int(np.diff(distribution.guide).max())
