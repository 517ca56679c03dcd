"""Runs least squares and its start under `pmap`, from pairs that are on the devices or are sent stack by stack."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.parallel.devices import Devices, Program, all_gather
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.tables import rows_of
from ncf_jax.training import least_squares, spectral
from ncf_jax.training.least_squares import DIVIDED, Fixed, Problem
from ncf_jax.training.segments import Chunk, Segments

Both = tuple[Array, Array]  # the tables of the users and of the items


class Programs:
    """For tables with these numbers of rows. From `whiten` on, each consumes its first argument and gives it anew."""

    def __init__(self, devices: Devices, factors: int, counts: tuple[int, int]) -> None:
        def pmap(function: Callable[..., Any], *in_axes: int | None) -> Program:
            return devices.pmap(function, in_axes, 0, donate=True)

        def allocate() -> list[Fixed]:
            shapes = [(devices.count, -(-count // devices.count), factors) for count in counts]
            return [Fixed(jnp.zeros(shape), jnp.eye(factors), jnp.eye(factors)) for shape in shapes]

        def divide(tables: Both) -> tuple[Array, ...]:
            if devices.count == 1:
                return tables
            return tuple(rows_of(table, DIVIDED.held(len(table)), "fill") for table in tables)

        def join(shares: Both) -> tuple[Array, ...]:
            whole = [all_gather(share[:, None], axis=1).reshape(-1, share.shape[1]) for share in shares]
            return tuple(table[:count] for table, count in zip(whole, counts, strict=True))

        self.allocate = devices.pmap(allocate, (), 0)
        self.divide, self.join = (
            devices.pmap(function, (axis,), out_axis, donate=devices.count == 1)
            for function, axis, out_axis in ((divide, None, 0), (join, 0, None))
        )
        self.whiten = pmap(least_squares.whiten, 0, 0, None)
        self.improve = pmap(least_squares.improve, 0, 0, 0, None)
        self.accumulate = pmap(least_squares.accumulate, 0, 0, 0)
        self.finish = pmap(least_squares.finish, 0, 0, 0, None, None)
        self.multiply = pmap(spectral.multiply, 0, 0, 0)
        self.accumulate_sums = pmap(spectral.accumulate, 0, 0, 0)
        self.finish_sums = pmap(spectral.finish, 0, 0, None)
        self.share_users = pmap(spectral.share_users, 0, 0, 0)
        self.shift_items = pmap(spectral.shift_items, 0, 0, 0, None, None)
        self.adopt = pmap(spectral.adopt, 0, 0, None)


_programs = lru_cache(1)(Programs)  # so that the later phases of a run do not compile again


@dataclass
class _Side:
    """The pairs of the users or of the items, and the memory for the other side's factors."""

    pairs: Segments
    fixed: Fixed


class Solver:
    """Its methods consume the tables that they are given."""

    def __init__(
        self, placement: Placement, factors: int, sides: tuple[Segments, Segments], counts: tuple[int, int]
    ) -> None:
        self._devices, self._is_divided = placement.devices, placement.tables.axis is not None
        self._factors, self._programs = factors, _programs(placement.devices, factors, counts)
        self._users, self._items = map(_Side, sides, self._programs.allocate()[::-1])
        self._call: Callable[..., Any] = Program.__call__

    def compile(self, tables: Both, pool: Executor, with_start: bool) -> Both:
        """Goes through an iteration without computing anything, so that the real ones time solving alone."""
        tasks: dict[tuple[Any, ...], Future[Any]] = {}

        def lower(program: Program, *arguments: Any) -> Any:
            if (key := (program, *map(np.shape, jax.tree.leaves(arguments)))) not in tasks:
                tasks[key] = pool.submit(
                    program.lower(*arguments).compile
                )  # which releases the interpreter's lock
            return arguments[0]

        self._call = lower
        tables, _ = self.iterate(self.start(tables, 1.0, 1.0) if with_start else tables, *[Problem(1.0)] * 2)
        self._call = Program.__call__
        for task in tasks.values():
            task.result()
        return tables

    def start(self, tables: Both, ridge: float, mean_degree: float) -> Both:
        """Turns random item factors into those of `spectral`. The users' factors are of no use afterwards."""
        (users, items), programs, call = self._divide(tables), self._programs, self._call
        of_users, of_items, shift = self._users, self._items, self._zeros()
        degrees = self._devices.put((of_users.pairs.degrees, of_items.pairs.degrees + mean_degree), 0)
        for number in range(1, spectral.ROUNDS + 1):
            of_users.fixed = call(programs.whiten, of_users.fixed, items, 0.0)
            users = self._multiply(of_users, users)
            of_items.fixed = call(programs.share_users, of_items.fixed, users, degrees[0])
            items = self._multiply(of_items, items)
            share, power = spectral.SHIFT * (number > 1), spectral.POPULARITY * (number == spectral.ROUNDS)
            items, shift = call(
                programs.shift_items, (items, shift), of_users.fixed, degrees[1], share, power
            )
        of_users.fixed = call(programs.whiten, of_users.fixed, items, 0.0)
        return self._join((users, call(programs.adopt, items, of_users.fixed, ridge)))

    def iterate(self, tables: Both, of_users: Problem, of_items: Problem) -> tuple[Both, float]:
        """Solves the users and then the items. The loss is that between the two, as `least_squares.finish` has it."""
        users, items = self._divide(tables)
        users, _ = self._improve(self._users, users, items, of_users)
        items, loss = self._improve(self._items, items, users, of_items)
        return self._join((users, items)), float(np.asarray(loss)[0])

    def _improve(self, side: _Side, table: Array, other: Array, problem: Problem) -> Both:
        programs, pairs = self._programs, side.pairs
        side.fixed = self._call(programs.whiten, side.fixed, other, problem.ridge)
        solved = self._sweep(programs.improve, (table, self._zeros()), side.fixed, pairs.short, problem)
        equations = self._zeros(len(pairs.long_rows), self._factors + 1, self._factors)
        equations = self._sweep(programs.accumulate, equations, side.fixed, pairs.long)
        result: Both = self._call(programs.finish, solved, side.fixed, equations, pairs.long_rows, problem)
        return result

    def _multiply(self, side: _Side, table: Array) -> Array:
        programs, pairs = self._programs, side.pairs
        table = self._sweep(programs.multiply, table, side.fixed, pairs.short)
        if pairs.long:
            sums = self._zeros(len(pairs.long_rows), self._factors)
            sums = self._sweep(programs.accumulate_sums, sums, side.fixed, pairs.long)
            table = self._call(programs.finish_sums, table, sums, pairs.long_rows)
        return table

    def _sweep(self, program: Program, state: Any, fixed: Fixed, stacks: list[Chunk], *others: Any) -> Any:
        for stack in stacks:
            placed = self._devices.put(stack, 0)  # a streamed one travels while the one before it is solved
            # Streamed stacks would pile up, and many queued calls starve the collectives of CPU devices.
            if isinstance(stack.rows, np.ndarray) or self._devices.on_cpu:
                jax.block_until_ready(state)
            state = self._call(program, state, fixed, placed, *others)
        return state

    def _zeros(self, *shape: int) -> Array:
        zeros: Array = self._devices.put(np.zeros((self._devices.local, *shape), np.float32), 0)
        return zeros

    def _divide(self, tables: Both) -> Both:
        return tables if self._is_divided else self._programs.divide(tables)

    def _join(self, tables: Both) -> Both:
        return tables if self._is_divided else self._programs.join(tables)
