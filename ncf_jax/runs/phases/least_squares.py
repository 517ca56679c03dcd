"""Solves the factors of both tables by alternating least squares."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax import console
from ncf_jax.data.interactions import counted
from ncf_jax.models.modules import Params
from ncf_jax.models.scorers import MFScorer
from ncf_jax.models.towers import ITEMS, USERS
from ncf_jax.parallel.devices import usable_cores
from ncf_jax.runs import memory
from ncf_jax.runs.phases.contract import Phase, Weights
from ncf_jax.training import segments
from ncf_jax.training.confidence import Confidence
from ncf_jax.training.least_squares import BIAS, TARGET, Problem
from ncf_jax.training.solver import Both, Solver

RELAXATION = 1.3


class LeastSquares(Phase):
    """A step is an iteration. Its options are the `steps` for each line of the log, and `is_warm`, with which it
    goes on from the factors that it is given.
    """

    @property
    def label(self) -> str:
        return f"{super().label} by " * bool(self.plan.refits) + "least squares"

    @property
    def steps_per_epoch(self) -> int:
        return int(self.plan.options["steps"])

    def estimate(self) -> memory.Estimate:
        devices, built = (
            self.job.placement.devices,
            memory.SOLVED_BYTES_BUILT * self.samples / self.steps_per_epoch,
        )
        if self._streams:
            return self._needs.with_data(
                memory.STREAMED_BYTES, built + self._data_bytes * devices.local / devices.count
            )
        return self._needs.with_data(self._data_bytes / devices.count, built)

    def is_validated(self) -> bool:
        """Otherwise its result is no model, and must not be chosen."""
        return self.job.net.is_factorisation()

    def begin(self, params: Params, step: int) -> Weights:
        job, config, devices = self.job, self.job.run.config.train, self.job.placement.devices
        data, count = "streamed" if self._streams else "preloaded", self.length * self.steps_per_epoch
        console.note(
            f"Solving {self._factors} factors in {counted(count, 'iteration')} on {devices}: data {data}"
        )
        with ThreadPoolExecutor(usable_cores()) as pool:  # NumPy releases the interpreter's lock
            first = jax.process_index() * devices.local
            keep = (lambda stack: stack) if self._streams else partial(devices.put, axis=0)
            local = range(first, first + devices.local)
            arrange = segments.Arranger(pool, devices.count, local, devices.hardware.pairs_per_chunk, keep)
            pairs = Confidence.of(job.split, self.plan.parts, config).of_all(pool)
            weight, has_pairs = float(np.asarray(pairs.values).sum(dtype=float)), {USERS: pairs.counts() > 0}
            self._empty_loss, of_users = TARGET**2 * (len(pairs) + weight), arrange(pairs)
            pairs = segments.by_item(pairs, job.net.num_items, pool)
            has_pairs[ITEMS], of_items = pairs.counts() > 0, arrange(pairs)
            del pairs  # before the solver takes its memory
            self._mean_degree = weight / int(np.count_nonzero(has_pairs[ITEMS]))

            params = params if step else jax.block_until_ready(self._first_params(params, has_pairs))
            memory.release()
            counts = job.net.num_users, job.net.num_items
            self._solver = Solver(job.placement, self._factors, (of_users, of_items), counts)
            return _with_tables(params, self._solver.compile(self._tables(params), pool, self._starts(step)))

    def advance(self, state: Weights, step: int) -> tuple[Weights, int, float]:
        tables, ridge = self._tables(state.params), TARGET * (self.job.run.config.train.ridge or 1.0)
        of_users = of_items = Problem(ridge, RELAXATION if step else 1.0)
        if self._starts(step):
            tables = self._solver.start(tables, ridge, self._mean_degree)
        if self._starts(step) or USERS not in state.params:
            of_users = Problem(ridge, kept=0.0)
        tables, loss = self._solver.iterate(tables, of_users, of_items)
        if step + 1 == self.length * self.steps_per_epoch:
            self.close()  # so that validating and saving have its memory
        memory.release()
        return _with_tables(state.params, tables), 1, 1 + loss / self._empty_loss

    def close(self) -> None:
        vars(self).pop("_solver", None)

    def _starts(self, step: int) -> bool:
        return not (step or self.plan.options["is_warm"])

    def _tables(self, params: Params) -> Both:
        """Under a history encoder the users have none, and are solved anew in each iteration."""
        if USERS in params:
            return params[USERS], params[ITEMS]
        return self.job.placement.zeros(self.job.net.num_users, self._factors), params[ITEMS]

    def _first_params(self, params: Params, has_pairs: Params) -> Params:
        """Those of a model whose score is the product of its factors. A row without pairs has none."""
        job, factors, kind = self.job, self._factors, self.job.placement.tables
        rest = type(job.net.scorer) is not MFScorer

        def clear(table: Array, has_pairs: Array) -> Array:
            has_pairs = has_pairs.at[kind.held(len(has_pairs))].get(mode="fill", fill_value=False)
            return table * jnp.where(jnp.arange(table.shape[1])[None] < factors, has_pairs[:, None], rest)

        tables = {name: params[name] for name in has_pairs if name in params}
        program = job.placement.devices.pmap(partial(jax.tree.map, clear), (kind.axis, None), kind.axis, True)
        params = params | program(tables, {name: has_pairs[name] for name in tables})
        if job.net.scorer is None:
            output = np.arange(len(params["network"]["output"]))[:, None] < factors
            head = {"output": output.astype(np.float32), "bias": np.float32(BIAS)}
            params["network"] = params["network"] | job.placement.devices.put(head)
        return params

    @property
    def _factors(self) -> int:
        return min(self.job.net.factors, *self.job.net.widths())

    @property
    def _data_bytes(self) -> float:
        return memory.solved_bytes(self.samples // self.steps_per_epoch, self.job.net)

    @cached_property
    def _needs(self) -> memory.Estimate:
        return self.job.needs.for_least_squares(self.job.net, self.job.placement)

    @cached_property
    def _streams(self) -> bool:
        """Which changes no result."""
        fitting = self._needs.pairs_that_fit(self.job.run.plan.data_memory, held=1, built=1e-9)
        return self._data_bytes / self.job.placement.devices.count > fitting


def _with_tables(params: Params, tables: Both) -> Weights:
    solved = dict(zip((USERS, ITEMS), tables, strict=True))
    return Weights({name: solved.get(name, old) for name, old in params.items()})
