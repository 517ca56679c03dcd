"""Runs the train step under `pmap`: for one batch, or in a `lax.scan` over all the batches of a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.models.losses import LOSSES, Loss
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import traffic
from ncf_jax.parallel.devices import AXIS, Average, Program
from ncf_jax.parallel.sharded import bucket_places, bucket_size
from ncf_jax.parallel.tables import ByTable
from ncf_jax.shapes import Bool
from ncf_jax.training.batch import Batch, check_rows
from ncf_jax.training.objective import Objective
from ncf_jax.training.state import TrainState, table_of
from ncf_jax.training.step import train_step

Active = Bool[Array, "devices steps"] | None


@dataclass(frozen=True, eq=False)
class TrainStep:
    """What `make_train_step` gives. Every call consumes the state that it is given."""

    objective: Objective
    average: Average
    _programs: dict[Any, Program] = field(default_factory=dict, repr=False)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        self._check(state, batch)
        return self.run(state, batch)

    def run(self, state: TrainState, batches: Batch, active: Active = None) -> tuple[TrainState, Array]:
        """Takes a step for each active one of the stacked batches, and gives the sum of their losses."""
        places, needed = {}, {}
        if state.placement.tables.axis is not None:
            # The host waits for the fullest bucket here, once, so that the steps need not wait at all.
            places, needed = self.router(state)(batches)
            needed = {
                name: places[name].shape[-1] if isinstance(count, jax.core.Tracer) else int(count)
                for name, count in needed.items()
            }
        return self._trainer(state, places, needed)(state, batches, active, places)

    def compile(self, state: TrainState, batches: Batch, active: Active) -> None:
        if state.placement.tables.axis is not None:
            self.router(state)(batches)
        self.lower(state, batches, active).compile()

    def lower(self, state: TrainState, batch: Batch, active: Active = None) -> jax.stages.Lowered:
        """The usual program of a step or of a call. The arguments may be mere shapes."""
        places = {}
        if state.placement.tables.axis is not None:
            places, _ = jax.eval_shape(self.router(state), batch)
        return self._trainer(state, places, dict.fromkeys(places, 0)).lower(state, batch, active, places)

    def bytes_sent(self, state: TrainState, batch: Batch) -> int:
        """What leaves each device in a step, read from the compiled program. The state may be mere shapes."""
        self._check(state, batch)
        program = self.lower(state, batch).compile().as_text() or ""
        return traffic.bytes_sent(traffic.collectives(program), state.placement.devices.count)

    def router(self, state: TrainState) -> Program:
        """For sharded tables: gives each id's place in its bucket, and the size of each table's fullest one."""

        def route(batches: Batch) -> tuple[ByTable, ByTable]:
            ids = jax.vmap(self.objective.ids)(_stacked(batches))
            places = {name: lax.map(bucket_places, each) for name, each in ids.items()}
            return places, lax.pmax({name: each.max() + 1 for name, each in places.items()}, AXIS)

        devices = state.placement.devices
        return self._cached(devices, lambda: devices.pmap(route, 0, (0, None)))

    def _trainer(self, state: TrainState, places: ByTable, needed: dict[str, int]) -> Program:
        devices, shapes = state.placement.devices, self.objective.net.shapes()
        buckets = {
            name: bucket_size(places[name].shape[-1], shapes[name][0], devices.count, needed[name])
            for name in places
        }

        def program() -> Program:
            axes = state.axes()
            return devices.pmap(partial(self._scan, buckets), (axes, 0, 0, 0), (axes, None), donate=True)

        return self._cached((jax.tree.structure(state), *buckets.values()), program)

    def _scan(
        self, buckets: dict[str, int], state: TrainState, batches: Batch, active: Active, places: ByTable
    ) -> tuple[TrainState, Array]:
        batches, tables = _stacked(batches), state.placement.tables
        with jax.named_scope(traffic.ROUTING):
            routes = tables.route(jax.vmap(self.objective.ids)(batches), places, buckets)

        def one_step(state: TrainState, inputs: Any) -> tuple[TrainState, Array]:
            batch, route, is_active = inputs
            stepped, loss = train_step(state, batch, route, self.objective, self.average)
            if is_active is None:
                return stepped, loss

            # The scan's length is fixed, since a GPU would wait for the host at each turn of any other loop. So
            # a short call ends in batches of padding, which touch no row, and the rest of their step is undone.
            def kept(path: tuple[Any, ...], new: Array, old: Array) -> Array:
                return new if tables.touched_only and table_of(path, new) else jnp.where(is_active, new, old)

            return jax.tree.map_with_path(kept, stepped, state), loss

        state, losses = lax.scan(one_step, state, (batches, routes, active))
        return state, losses.sum()

    def _cached(self, key: Any, make: Callable[[], Program]) -> Program:
        if key not in self._programs:
            self._programs[key] = make()
        return self._programs[key]

    def _check(self, state: TrainState, batch: Batch) -> None:
        net, devices = self.objective.net, state.placement.devices.local
        if batch.weights is None or batch.items.ndim != 3 or len(batch.items) != devices:
            raise DataError(f"Pass the batch through shard(batch, devices={devices}) first.")
        check_rows("users", batch.users, net.num_users)
        check_rows("items", batch.items, net.num_items)
        check_rows("shared negatives", batch.shared, net.num_items)


def _stacked(batches: Batch) -> Batch:
    """On a device: a single batch as a stack of one."""
    return jax.tree.map(lambda each: each[None], batches) if batches.users.ndim == 1 else batches


def make_train_step(
    net: NeuMF,
    *,
    loss: str | Loss = "log",
    l2: float = 0.0,
    precision: str = "float32",
    average: Average = lax.pmean,
) -> TrainStep:
    """Makes `step(state, sharded_batch) -> (state, loss)`, run by `jax.pmap` with the state donated.

    Args:
        net: The model that the state was created for.
        loss: "log", "bpr", "softmax", or a function of one positive's score and its negatives' scores.
        l2: Penalty on the rows in use: `l2 * (|user|² + |item|²)`, averaged over the samples. The loss that
            the step returns leaves it out.
        precision: "float32" or "bfloat16", for the network's arithmetic. The state and the loss stay float32.
        average: What averages gradients over the devices, called like `lax.pmean(flat_array, axis_name)`.
    """
    if not callable(loss) and loss not in LOSSES:
        raise ConfigError(f"loss must be a function or one of {', '.join(LOSSES)}, not {loss!r}.")
    if precision not in ("float32", "bfloat16"):
        raise ConfigError(f"precision must be float32 or bfloat16, not {precision!r}.")
    return TrainStep(Objective(net, loss if callable(loss) else LOSSES[loss], l2, precision), average)
