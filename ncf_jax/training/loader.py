"""Builds the training arrays in NumPy and places them on the devices: once, or window by window."""

from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import DataError
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import padded
from ncf_jax.training.plan import Plan
from ncf_jax.training.sampler import TICKETS, Tickets, Window


def bytes_per_pair(train: Pairs, config: TrainConfig) -> float:
    """Device memory for one training pair, with its share of what is held for each user."""
    arrays = 2 + config.weighted + bool(config.popularity_power)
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


class Loader:
    """Gives the window of any step. With one window, that is the whole training set, placed only once."""

    def __init__(
        self, train: Pairs, num_items: int, config: TrainConfig, plan: Plan, devices: Devices
    ) -> None:
        self._train, self._config, self._plan, self._devices = train, config, plan, devices
        self._tickets = deal_tickets(train, num_items, config.popularity_power)
        self._counts = train.counts()
        self._active = np.flatnonzero(self._counts)
        self._loads: dict[int, Future[Window]] = {}
        self._order = (-1, self._active)
        self._worker = ThreadPoolExecutor(1, "ncf-loader")

    def window(self, step: int) -> Window:
        streamed = self._plan.windows > 1
        visit = step // self._plan.steps_per_window if streamed else 0
        wanted = (visit, visit + 1) if streamed else (0,)
        self._loads = {each: load for each, load in self._loads.items() if each in wanted}
        for each in wanted:
            if each not in self._loads:
                self._loads[each] = self._worker.submit(self._load, each)
        return self._loads[visit].result()

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._loads.clear()

    def _load(self, visit: int) -> Window:
        users = self._members(*divmod(visit, self._plan.windows))
        window = host_window(
            self._train, users, self._config, self._tickets, self._most_users(), self._plan.capacity
        )
        return jax.block_until_ready(self._devices.put(window))

    def _members(self, epoch: int, window: int) -> NDArray[np.int64]:
        """The users of one window: each epoch lines all of them up anew, and cuts the line evenly by pairs."""
        if self._plan.windows == 1:
            return self._active
        if self._order[0] != epoch:
            # NumPy promises that this generator's stream never changes.
            self._order = (epoch, np.random.RandomState([self._config.seed, epoch]).permutation(self._active))
        line = self._order[1]
        share = -(-len(self._train) // self._plan.windows)
        first, stop = np.searchsorted(
            np.cumsum(self._counts[line]), [window * share, (window + 1) * share], "right"
        )
        return np.sort(line[first:stop])

    def _most_users(self) -> int:
        """As many users as a window could hold if it got the shortest histories."""
        if self._plan.windows == 1:
            return len(self._active)
        having = np.bincount(self._counts[self._active])
        lengths = np.arange(len(having))
        room = self._plan.capacity - (np.cumsum(having * lengths) - having * lengths)
        return int(np.clip(room // np.maximum(lengths, 1), 0, having).sum())


def host_window(
    train: Pairs,
    users: NDArray[np.int64],
    config: TrainConfig,
    tickets: Tickets | None,
    most_users: int,
    most_pairs: int,
) -> Window:
    """The window of the given users, in NumPy."""
    part = (train if config.weighted else train.bare()).of_users(users)
    members, weights, free_tickets = part.users(), None, None
    if config.value_weights != "none" and part.values is not None:
        weights = np.log1p(part.values) if config.value_weights == "log" else part.values
    if config.recency and part.times is not None:
        decay = 1 / (1 + _ages(part.times, members, part.offsets) / config.recency)
        weights = decay if weights is None else weights * decay
    if tickets is not None:
        running = np.concatenate([[0], np.cumsum(np.diff(tickets.starts)[part.items], dtype=np.int64)])
        free_tickets = tickets.starts[part.items] - (running[:-1] - running[part.offsets[members]])
    return Window(
        users=padded(users.astype(np.int32), most_users),
        offsets=padded(part.offsets.astype(np.int32), most_users + 1, len(part)),
        members=padded(members, most_pairs),
        items=padded(part.items, most_pairs),
        weights=None if weights is None else padded(weights.astype(np.float32), most_pairs),
        tickets=tickets,
        free_tickets=None if free_tickets is None else padded(free_tickets.astype(np.int32), most_pairs),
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


def deal_tickets(train: Pairs, num_items: int, power: float) -> Tickets | None:
    """Each item's share. Whole numbers keep the draw exact, and every item has at least one."""
    if not power:
        return None
    mass = (np.bincount(train.items, minlength=num_items) + 1.0) ** power
    held = 1 + (mass * ((TICKETS - num_items) / mass.sum())).astype(np.int64)
    starts = np.concatenate([[0], np.cumsum(held)]).astype(np.int32)
    stride = max(TICKETS >> (2 * num_items).bit_length(), 1)  # two to four signposts an item
    signposts = np.searchsorted(starts[1:], np.arange(0, TICKETS + 1, stride, dtype=np.int32), "right")
    return Tickets(starts, signposts.astype(np.int32))
