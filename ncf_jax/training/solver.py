"""Runs half an iteration of least squares under `pmap`, from preloaded pairs or window by window."""

from functools import partial

import jax
from jax import Array

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.devices import Program
from ncf_jax.parallel.placement import Placement
from ncf_jax.training import least_squares
from ncf_jax.training.least_squares import Problem
from ncf_jax.training.segments import Segmented, Segments


class Solver:
    """Of the table whose rows are the users of `pairs`. It compiles for tables like `solved` and `fixed`."""

    def __init__(
        self, placement: Placement, factors: int, windows: int, pairs: Pairs, solved: Array, fixed: Array
    ) -> None:
        self._devices = devices = placement.devices
        segments = Segments.of(pairs, devices.count, windows, devices.hardware.pairs_per_chunk)
        self._long_rows, self._first = devices.put(segments.long_rows), self._load(segments, 0)
        self._others = [partial(self._load, segments, index) for index in range(1, windows)]
        self._begin, self._solve, self._finish = programs(placement, factors, len(segments.long_rows))
        # Compiled now, so that iterations time solving alone.
        problem = Problem(1.0, 1.0)
        work = self._begin(solved, fixed, problem)
        self._solve.lower(work, self._first, problem).compile()
        self._finish.lower(solved, work, self._long_rows, problem).compile()

    def __call__(self, solved: Array, fixed: Array, problem: Problem) -> tuple[Array, float]:
        """Consumes `solved`, and gives it back improved, with the loss as `least_squares.finish` does."""
        work = self._solve(self._begin(solved, fixed, problem), self._first, problem)
        for load in self._others:
            window = load()  # while the one before it is solved
            work = self._solve(jax.block_until_ready(work), window, problem)
        solved, loss = self._finish(solved, work, self._long_rows, problem)
        return solved, float(loss)

    def _load(self, segments: Segments, index: int) -> Segmented:
        first = jax.process_index() * self._devices.local
        window: Segmented = self._devices.put(
            segments.window(index, slice(first, first + self._devices.local)), 0
        )
        return window


def programs(placement: Placement, factors: int, long_rows: int) -> tuple[Program, Program, Program]:
    """`begin`, `solve` and `finish`."""
    pmap, kind = placement.devices.pmap, placement.tables
    return (
        pmap(partial(least_squares.begin, kind, factors, long_rows), (kind.axis, kind.axis, None), 0),
        pmap(least_squares.solve, (0, 0, None), 0, donate=True),
        pmap(partial(least_squares.finish, kind), (kind.axis, 0, None, None), (kind.axis, None), donate=True),
    )
