"""Work on the host, on a thread for each core. NumPy, SciPy, Faiss and XLA all release the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar

import jax
from threadpoolctl import ThreadpoolController

from ncf_jax.parallel.devices import usable_cores

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_THREADS = 8


class cached(Generic[Result]):
    """A `cached_property` without a lock. In Python 3.11 that one makes each batch wait for all others."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, _: Any = None) -> Result:
        value: Result = vars(owner).setdefault(self._compute.__name__, self._compute(owner))
        return value


def in_order(function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """As `map`, with only a few results waiting. The first task runs alone, and so builds what all of them need.

    Several processes take their tasks one by one, since their collectives must come in the same order.
    """
    count = min(usable_cores(), MOST_THREADS) if jax.process_count() == 1 else 1
    alone = 1 if count > 1 and len(tasks) > 2 else len(tasks)
    yield from map(function, tasks[:alone])
    if rest := tasks[alone:]:
        running: deque[Future[Result]] = deque()
        # The libraries' own threads would compete with these. OpenMP keeps its number for each thread.
        # The search for them holds the loader's lock, so in a worker it could deadlock with another's import.
        limit = partial(ThreadpoolController().limit, limits=1)
        pool = ThreadPoolExecutor(count, "ncf-worker", partial(limit, user_api="openmp"))
        with limit(user_api="blas"), pool:
            for task in rest:
                running.append(pool.submit(copy_context().run, function, task))
                if len(running) > count:
                    yield running.popleft().result()
            yield from (future.result() for future in running)
