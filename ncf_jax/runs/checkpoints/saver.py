"""Writes checkpoints in the background while training goes on."""

import copy
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import numpy as np

from ncf_jax.errors import StorageError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.runs.checkpoints import state as stored
from ncf_jax.runs.checkpoints.storage import Checkpoints, size_of
from ncf_jax.runs.progress import Progress
from ncf_jax.training.state import TrainState

# A model larger than this holds training up until all but so much of it is written.
MOST_BYTES_WAITING = 1 << 30


class NotFiniteError(Exception):
    """The state holds a NaN or an infinity, and was not saved."""


class Saver:
    """The processes take turns at the parts, and the primary process completes the checkpoint."""

    def __init__(self, checkpoints: Checkpoints, net: NeuMF, keep: int, saved_step: int) -> None:
        self._checkpoints, self._net, self._keep, self._saved_step = checkpoints, net, keep, saved_step
        self._worker = ThreadPoolExecutor(1, "ncf-saver")
        self._tasks: list[Future[None]] = []
        self._abandoned, self._saved_at = threading.Event(), time.monotonic()

    def age(self) -> float:
        """The seconds since the last save, or since the start."""
        return time.monotonic() - self._saved_at

    def save(self, state: TrainState, progress: Progress) -> None:
        """Returns once the state is copied to the host. A failure to write shows at the next `wait`."""
        self.wait()
        if progress.step == self._saved_step:
            return
        for index, part in enumerate(stored.parts(state, self._net)):
            if not all(np.isfinite(values).all() for values in part["params"].values()):
                raise NotFiniteError
            if index % jax.process_count() == jax.process_index():
                futures.wait(self._tasks[: -max(MOST_BYTES_WAITING // size_of(part), 1)])
                self._submit(progress.step, partial(self._checkpoints.write_part, progress.step, index, part))
        if processes.is_primary():
            self._submit(progress.step, partial(self._commit, copy.deepcopy(progress)))
        self._saved_step, self._saved_at = progress.step, time.monotonic()

    def wait(self) -> None:
        tasks, self._tasks = self._tasks, []
        # The parts come first, since the commit would wait long for one that has failed elsewhere.
        parts = len(tasks) - processes.is_primary()
        for group in (tasks[:parts], tasks[parts:]):
            try:
                with processes.together():
                    for task in group:
                        task.result()
            except StorageError:
                self._abandoned.set()
                raise

    def close(self) -> None:
        self._worker.shutdown()

    def _submit(self, step: int, write: Callable[[], None]) -> None:
        before = self._tasks[-1:]

        def task() -> None:
            try:
                for earlier in before:
                    earlier.result()
                write()
            except StorageError:
                self._checkpoints.abandon(step)  # the disk may need the room
                raise

        self._tasks.append(self._worker.submit(task))

    def _commit(self, progress: Progress) -> None:
        parts = stored.part_count(self._net)
        self._checkpoints.commit(progress, parts, stored.PART_ROWS, self._abandoned)
        self._checkpoints.prune(self._keep, progress)
