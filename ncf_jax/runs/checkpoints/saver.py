"""Writes checkpoints in the background while training goes on."""

import copy
import threading
import time
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ncf_jax.errors import StorageError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import usable_cores
from ncf_jax.parallel.placement import Placement
from ncf_jax.runs.checkpoints import state as stored
from ncf_jax.runs.checkpoints.storage import Checkpoint, Checkpoints, size_of
from ncf_jax.runs.progress import Progress

# A model larger than this holds training up until all but so much of it, or a part for each core, is written.
MOST_BYTES_WAITING = 1 << 27
FEWEST_WRITERS = 4
# The share of the time for which saves that could be left out may hold training up.
SHARE_OF_TIME = 0.02


class NotFiniteError(Exception):
    """The state holds a NaN or an infinity, and was not saved."""


class Saver:
    """The processes take turns at the parts, and the primary process completes the checkpoint."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        net: NeuMF,
        placement: Placement,
        keep: int,
        last: Checkpoint | None = None,
    ) -> None:
        self._checkpoints, self._net, self._placement, self._keep = checkpoints, net, placement, keep
        self._saved_step = last.progress.step if last else None
        self._cores = usable_cores()
        self._writers = ThreadPoolExecutor(max(self._cores, FEWEST_WRITERS), "ncf-saver")
        self._tasks: list[Future[None]] = []
        self._abandoned, self._saved_at = threading.Event(), time.monotonic()
        self._cost = self.waited = 0.0  # seconds that training stood, in the last large save and in all

    def age(self) -> float:
        """The seconds since the last save, or since the start."""
        return time.monotonic() - self._saved_at

    def is_worthwhile(self) -> bool:
        """Whether enough training is at stake. A state that is written wholly in the background always is."""
        return self._cost <= SHARE_OF_TIME * self.age()

    def save(self, state: Any, progress: Progress) -> None:
        """Returns once the state is copied to the host. A failure to write shows at the next `wait`."""
        self.wait()
        if progress.step == self._saved_step:
            return
        started, size = time.monotonic(), 0
        for index, part in enumerate(stored.parts(state, self._net, self._placement)):
            if not all(np.isfinite(values).all() for values in part["params"].values()):
                raise NotFiniteError
            size += size_of(part)
            if index % jax.process_count() == jax.process_index():
                futures.wait(self._tasks[: -max(MOST_BYTES_WAITING // size_of(part) - 1, self._cores)])
                self._tasks.append(
                    self._writers.submit(self._checkpoints.write_part, progress.step, index, part)
                )
        self._tasks.append(self._writers.submit(self._complete, self._tasks.copy(), copy.deepcopy(progress)))
        self._saved_step, self._saved_at = progress.step, time.monotonic()
        self._cost = (self._saved_at - started) * (size > MOST_BYTES_WAITING)
        self.waited += self._saved_at - started

    def wait(self) -> None:
        tasks, self._tasks, started = self._tasks, [], time.monotonic()
        # The parts come first, since the commit would wait long for one that has failed elsewhere.
        for group in (tasks[:-1], tasks[-1:]):
            try:
                with processes.together():
                    for task in group:
                        task.result()
            except StorageError:
                self._abandoned.set()
                raise
        self.waited += time.monotonic() - started

    def close(self) -> None:
        self._writers.shutdown()

    def _complete(self, writes: list[Future[None]], progress: Progress) -> None:
        futures.wait(writes)
        try:
            for write in writes:
                write.result()
            if processes.is_primary():
                self._checkpoints.commit(
                    progress, stored.part_count(self._net), stored.PART_ROWS, self._abandoned
                )
                self._checkpoints.prune(self._keep, progress)
        except StorageError:
            self._checkpoints.abandon(progress.step)  # the disk may need the room
            raise
