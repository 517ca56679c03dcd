"""Runs the train step under `pmap`: for one batch, or in a loop over all the batches of a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.models.losses import LOSSES, Loss
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import traffic
from ncf_jax.parallel.devices import AXIS, Average, Program
from ncf_jax.parallel.sharded import bucket_places, bucket_size
from ncf_jax.parallel.tables import ByTable
from ncf_jax.training.batch import Batch, Sizes, check_rows
from ncf_jax.training.objective import Objective
from ncf_jax.training.state import TrainState
from ncf_jax.training.step import train_step


@dataclass(frozen=True, eq=False)
class TrainStep:
    """What `make_train_step` gives. Every call consumes the state that it is given."""

    objective: Objective
    average: Average
    microbatches: int = 1  # so many entries of a stack of batches make one step
    _cache: dict[Any, Any] = field(default_factory=dict, repr=False)
    _used_buckets: dict[Any, list[dict[str, int]]] = field(default_factory=dict, repr=False)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        self._check(state, batch)
        devices = state.placement.devices
        if devices.hardware.shares_host and devices.count > 1:
            # Queued steps would take the threads that the all-reduce of an earlier one waits for.
            jax.block_until_ready(state.step)
        return self.run(state, batch, 1)

    def run(self, state: TrainState, batches: Batch, steps: int) -> tuple[TrainState, Array]:
        """Takes a step on each of the first `steps` of the stacked batches, and gives the sum of their losses."""
        program, arguments = self._choose_program(state, batches, steps, *self._buckets(state, batches))
        return program(*arguments)

    def compile(self, state: TrainState, batches: Batch, steps: int) -> jax.stages.Compiled:
        program, arguments = self._choose_program(state, batches, steps, *self._buckets(state, batches))
        return program.lower(*arguments).compile()

    def lower(self, state: TrainState, batch: Batch, steps: int = 1) -> jax.stages.Lowered:
        """The program of a step or of a call whose ids do not repeat. The arguments may be mere shapes."""
        places = {} if state.placement.tables.axis is None else jax.eval_shape(self.router(state), batch)[0]
        buckets = {name: self._bucket_size(state, name, at) for name, at in places.items()}
        program, arguments = self._choose_program(state, batch, steps, places, buckets)
        return program.lower(*arguments)

    def bytes_sent(self, state: TrainState, batch: Batch) -> int:
        """What leaves each device in a step whose ids do not repeat, read from the compiled program."""
        self._check(state, batch)
        program = self.lower(state, batch).compile().as_text() or ""
        return traffic.bytes_sent(traffic.collectives(program), state.placement.devices.count)

    def router(self, state: TrainState) -> Program:
        """For sharded tables: gives each id's place in its bucket, and the size of each table's fullest one."""

        def route(batches: Batch) -> tuple[ByTable, ByTable]:
            ids = self._ids(batches)
            places = {name: lax.map(bucket_places, rows) for name, rows in ids.items()}
            return places, lax.pmax({name: at.max() + 1 for name, at in places.items()}, AXIS)

        devices = state.placement.devices
        return self._cached(devices, lambda: devices.pmap(route, 0, (0, None)))

    def _buckets(self, state: TrainState, batches: Batch) -> tuple[ByTable, dict[str, int]]:
        """The ids' places in their buckets, and the smallest sizes used so far that hold them, or new ones."""
        if state.placement.tables.axis is None:
            return {}, {}
        places, fullest = self.router(state)(batches)
        # The host waits for the fullest buckets here, once, so that the steps need not wait at all.
        needed = {
            name: places[name].shape[-1] if isinstance(count, jax.core.Tracer) else int(count)
            for name, count in fullest.items()
        }
        key = state.placement.devices, *(at.shape[-1] for at in places.values())
        used = self._used_buckets.setdefault(key, [])
        fitting = [sizes for sizes in used if all(sizes[name] >= needed[name] for name in needed)]
        if not fitting:
            fitting = [{name: self._bucket_size(state, name, places[name], needed[name]) for name in needed}]
            used += fitting
        return places, min(fitting, key=lambda sizes: sum(sizes.values()))

    def _bucket_size(self, state: TrainState, table: str, places: Array, fullest: int | None = None) -> int:
        rows, _ = self.objective.net.shapes()[table]
        return bucket_size(places.shape[-1], rows, state.placement.devices.count, fullest)

    def _choose_program(
        self, state: TrainState, batches: Batch, steps: int, places: ByTable, buckets: dict[str, int]
    ) -> tuple[Program, tuple[Any, ...]]:
        """The program for this call, and its arguments."""
        devices = state.placement.devices
        # A loop of dynamic length needs no second program for a window's last and shorter call.
        static, dynamic = steps, None
        if devices.hardware.dynamic_loops and batches.users.ndim == 3:
            static, dynamic = 0, self._cached((devices, steps), lambda: devices.put(np.int32(steps)))

        def program() -> Program:
            axes, function = state.axes(), partial(self._steps, buckets, static)
            return devices.pmap(function, (axes, 0, 0, None), (axes, None), donate=True)

        key = jax.tree.structure(state), static, *buckets.values()
        return self._cached(key, program), (state, batches, places, dynamic)

    def _steps(
        self,
        buckets: dict[str, int],
        static: int,
        state: TrainState,
        batches: Batch,
        places: ByTable,
        dynamic: Array | None,
    ) -> tuple[TrainState, Array]:
        with jax.named_scope(traffic.ROUTING):
            routes = state.placement.tables.route(self._ids(batches), places, buckets)
        count = self.microbatches
        batches = jax.tree.map(
            lambda array: array.reshape(len(array) // count, count, *array.shape[1:]), _stacked(batches)
        )

        def one_step(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            batch, route = jax.tree.map(lambda array: array[index], (batches, routes))
            state, loss = train_step(carry[0], batch, route, self.objective, self.average)
            return state, carry[1] + loss

        return lax.fori_loop(0, static or dynamic, one_step, (state, jnp.float32(0)))

    def _ids(self, batches: Batch) -> ByTable:
        """Of each table, `[steps, ids]`."""
        ids = jax.vmap(self.objective.ids)(_stacked(batches))
        return {name: rows.reshape(len(rows) // self.microbatches, -1) for name, rows in ids.items()}

    def _cached(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _check(self, state: TrainState, batch: Batch) -> None:
        net, devices = self.objective.net, state.placement.devices.local
        if batch.weights is None or batch.items.ndim != 3 or len(batch.items) != devices:
            raise DataError(f"Pass the batch through shard(batch, devices={devices}) first.")
        if (batch.sequences is None) != (net.user_encoder is None):
            raise DataError(
                "A model with a user encoder trains on the batches of Loader(split, max_history=N), and no other does."
            )
        if any(shape.of not in (batch.features or {}) for shape in net.features):
            raise DataError(
                "A model with features trains on the batches of a Loader, from a split that has them."
            )
        drawn = batch.sizes.by_name() if batch.sizes else {}
        for name, count in Sizes(net.num_users, net.num_items, net.features).by_name().items():
            if drawn.get(name, 0) > count:
                raise DataError(
                    f"The Loader's split has {drawn[name]:,} {name}, but the model has rows for {count:,}. Make it "
                    "with len(split.users), len(split.items) and split.feature_shapes()."
                )
        check_rows("users", batch.users, net.num_users)
        check_rows("items", batch.items, net.num_items)
        check_rows("shared negatives", batch.shared, net.num_items)


def _stacked(batches: Batch) -> Batch:
    """On a device: a single batch as a stack of one."""
    return jax.tree.map(lambda array: array[None], batches) if batches.users.ndim == 1 else batches


def make_train_step(
    net: NeuMF,
    *,
    loss: str | Loss = "log",
    l2: float = 0.0,
    embedding_dropout: float = 0.0,
    precision: str = "float32",
    average: Average = lax.pmean,
) -> TrainStep:
    """Makes `step(state, sharded_batch) -> (state, loss)`, run by `jax.pmap` with the state donated.

    `step.bytes_sent(state, sharded_batch)` gives what each device sends in a step whose ids do not repeat. Its
    state may be mere shapes, from `jax.eval_shape`.

    Args:
        net: The model that the state was created for.
        loss: "log", "bpr", "softmax", or a function of one positive's score and its negatives' scores.
        l2: Penalty on the rows in use: `l2 * (|user|² + |item|²)`, averaged over the samples. The loss that
            the step returns leaves it out.
        embedding_dropout: The share of the numbers in the gathered rows that is dropped in training.
        precision: "float32" or "bfloat16", for the network's arithmetic. The state and the loss stay float32.
        average: What averages gradients over the devices, called like `lax.pmean(flat_array, axis_name)`.
    """
    if not callable(loss) and loss not in LOSSES:
        raise ConfigError(f"loss must be a function or one of {', '.join(LOSSES)}, not {loss!r}.")
    if precision not in ("float32", "bfloat16"):
        raise ConfigError(f"precision must be float32 or bfloat16, not {precision!r}.")
    return TrainStep(
        Objective(net, loss if callable(loss) else LOSSES[loss], l2, precision, embedding_dropout), average
    )
