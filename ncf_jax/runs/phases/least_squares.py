"""Solves the factors of both tables by alternating least squares."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax import console
from ncf_jax.data.pairs import Pairs
from ncf_jax.models.modules import Params
from ncf_jax.models.scorers import MFScorer
from ncf_jax.models.towers import ITEMS, USERS
from ncf_jax.runs import memory
from ncf_jax.runs.phases.contract import Phase, Weights
from ncf_jax.training import segments
from ncf_jax.training.confidence import Confidence
from ncf_jax.training.least_squares import BIAS, TARGET, Problem
from ncf_jax.training.solver import Solver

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
        return self._needs.with_data(
            memory.SOLVED_BYTES_HELD * self._share / self._windows, memory.SOLVED_BYTES_BUILT * self._pairs
        )

    def is_validated(self) -> bool:
        """Otherwise its result is no model, and must not be chosen."""
        return self.job.net.is_factorisation()

    def begin(self, params: Params, step: int) -> Weights:
        job, config = self.job, self.job.run.config.train
        data = "preloaded" if self._windows == 1 else f"streamed in {self._windows} windows"
        count, devices = self.length * self.steps_per_epoch, job.placement.devices
        console.note(f"Solving {self._factors} factors in {count} iterations on {devices}: data {data}")
        pairs = Confidence.of(job.split, self.plan.parts, config).of_all()
        self._empty_loss = TARGET**2 * float(len(pairs) + np.asarray(pairs.values).sum(dtype=float))
        make = partial(Solver, job.placement, self._factors, self._windows)
        users, items = self._users(params), params[ITEMS]
        with ThreadPoolExecutor(1) as pool:  # sorting and compiling release the interpreter's lock
            by_item = pool.submit(segments.by_item, pairs, job.net.num_items)
            self._solvers = [make(pairs, users, items), make(by_item.result(), items, users)]
        return Weights(params if step else self._first_params(params, pairs))

    def advance(self, state: Weights, step: int) -> tuple[Weights, int, float]:
        config, params, (of_users, of_items) = self.job.run.config.train, state.params, self._solvers
        plain = Problem(TARGET * (config.ridge or 1.0), relaxation=1.0)
        problem = plain._replace(relaxation=RELAXATION) if step else plain
        users, _ = of_users(self._users(params), params[ITEMS], problem if USERS in params else plain)
        items, loss = of_items(params[ITEMS], users, problem)
        tables = {USERS: users, ITEMS: items}
        return (
            Weights({name: tables.get(name, old) for name, old in params.items()}),
            1,
            1 + loss / self._empty_loss,
        )

    def close(self) -> None:
        self._solvers = []

    def _users(self, params: Params) -> Array:
        """Under a history encoder they have no table, and are solved anew in each iteration."""
        return (
            params[USERS]
            if USERS in params
            else self.job.placement.zeros(self.job.net.num_users, self._factors)
        )

    def _first_params(self, params: Params, pairs: Pairs) -> Params:
        """Those of a model whose score is the product of its factors. A row without pairs has none.

        Random item factors get a length that grows with their popularity, as solved ones do. That saves iterations.
        """
        job, factors, kind = self.job, self._factors, self.job.placement.tables
        counts = np.bincount(pairs.items, minlength=job.net.num_items)
        gains: Params = {USERS: pairs.counts() > 0, ITEMS: counts > 0}
        if not self.plan.options["is_warm"]:
            lengths = np.sqrt(TARGET * counts / counts.mean())
            gains = {USERS: np.zeros(pairs.num_users), ITEMS: lengths / (0.01 * factors**0.5)}
        rest = float(type(job.net.scorer) is not MFScorer)

        def scaled(tables: Params, gains: Params) -> Params:
            def one(table: Array, gain: Array) -> Array:
                gain = gain.at[kind.held(len(gain))].get(mode="fill", fill_value=0)
                return table * jnp.where(jnp.arange(table.shape[1])[None] < factors, gain[:, None], rest)

            return {name: one(table, gains[name]) for name, table in tables.items()}

        tables = {name: params[name] for name in gains if name in params}
        gains = jax.tree.map(lambda gain: gain.astype(np.float32), gains)
        params = params | job.placement.devices.pmap(scaled, (kind.axis, None), kind.axis, donate=True)(
            tables, gains
        )
        if job.net.scorer is None:
            output = np.arange(len(params["network"]["output"]))[:, None] < factors
            head = {"output": output.astype(np.float32), "bias": np.float32(BIAS)}
            params["network"] = params["network"] | job.placement.devices.put(head)
        return params

    @property
    def _factors(self) -> int:
        return min(self.job.net.factors, *self.job.net.widths())

    @property
    def _pairs(self) -> int:
        return self.samples // self.steps_per_epoch

    @property
    def _share(self) -> float:
        return self._pairs / self.job.placement.devices.count

    @cached_property
    def _needs(self) -> memory.Estimate:
        return self.job.needs.for_least_squares(self.job.net, self.job.placement)

    @cached_property
    def _windows(self) -> int:
        """They change nothing but the rounding."""
        fitting = self._needs.pairs_that_fit(self.job.run.plan.data_memory, memory.SOLVED_BYTES_HELD, 1e-9)
        return max(math.ceil(self._share / fitting), 1)
