"""The train step: gather, score, loss, average, update."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.models.losses import LOSSES, Loss
from ncf_jax.models.network import TABLES, NeuMF
from ncf_jax.parallel import traffic
from ncf_jax.parallel.devices import AXIS, Average, Program
from ncf_jax.parallel.tables import Route
from ncf_jax.training.batch import Batch, check_rows
from ncf_jax.training.objective import Objective, rows_in
from ncf_jax.training.state import TrainState, map_rows


@dataclass(frozen=True, eq=False)
class TrainStep:
    """`on_device` is the algorithm, as one device sees it. Calling the step runs that under `pmap`."""

    objective: Objective
    average: Average
    _programs: dict[Any, Program] = field(default_factory=dict, repr=False)

    def on_device(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        def update(routes: dict[str, Route], carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            return self._update(carry[0], batch, routes)

        return state.placement.tables.visit(rows_in(batch), update, (state, jnp.float32(0)))

    def _update(self, state: TrainState, batch: Batch, routes: dict[str, Route]) -> tuple[TrainState, Array]:
        # Differentiating by the gathered rows, and not by the tables, keeps gradients the size of the batch.
        inputs = state.params | {name: routes[name].gather(state.params[name]) for name in TABLES}
        grads, loss = jax.grad(self.objective, has_aux=True)(inputs, batch, _dropout_keys(state, batch))

        touched = {
            name: routes[name].reduce(state.params[name], grads[name], state.slots[name]) for name in TABLES
        }
        sums = {name: touched[name].gradients for name in TABLES}
        rest = (grads["network"], loss, batch.weights.sum())
        sums, (network, loss, weight) = state.placement.tables.average(sums, rest, self.average)
        # Dividing only now, by the weight over all devices, is what makes uneven shards count rightly.
        scale = jnp.where(weight > 0, 1 / weight, 0)
        grads = jax.tree.map(lambda grad: grad * scale, {"network": network} | sums)

        # The optimizer sees the touched rows as though they were the whole tables.
        seen = map_rows(lambda name, table: touched[name].take(table), (state.opt_state, state.params))
        updates, rows = state.optimizer.update(grads, *seen)
        opt_state = map_rows(lambda name, table, new: touched[name].put(table, new), state.opt_state, rows)
        params = {name: touched[name].add(state.params[name], updates[name]) for name in TABLES}
        params["network"] = optax.apply_updates(state.params["network"], updates["network"])

        slots = {name: touched[name].slots for name in TABLES}
        state = replace(state, step=state.step + 1, params=params, opt_state=opt_state, slots=slots)
        return state, loss * scale

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        return self._pmapped(state, batch)(state, batch)

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        return self._pmapped(state, batch).lower(state, batch)

    def bytes_sent(self, state: TrainState, batch: Batch) -> int:
        """What leaves each device in a step, read from the compiled program. The state may be mere shapes."""
        program = self.lower(state, batch).compile().as_text() or ""
        return traffic.bytes_sent(program, state.placement.devices.count)

    def _pmapped(self, state: TrainState, batch: Batch) -> Program:
        if (
            batch.weights is None
            or batch.items.ndim != 3
            or len(batch.items) != state.placement.devices.local
        ):
            raise DataError(
                f"Pass the batch through shard(batch, devices={state.placement.devices.local}) first."
            )
        check_rows("users", batch.users, self.objective.net.num_users)
        check_rows("items", batch.items, self.objective.net.num_items)
        check_rows("shared negatives", batch.shared, self.objective.net.num_items)
        if (kind := jax.tree.structure(state)) not in self._programs:
            devices, axes = state.placement.devices, state.axes()
            self._programs[kind] = devices.pmap(self.on_device, (axes, 0), (axes, None), donate=True)
        return self._programs[kind]


def _dropout_keys(state: TrainState, batch: Batch) -> Array:
    """A key for each position of the global batch, whichever device it falls to."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), 3), state.step)
    positions = lax.axis_index(AXIS) * len(batch.users) + jnp.arange(len(batch.users))
    return jax.vmap(partial(jax.random.fold_in, key))(positions)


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
        precision: "float32" or "bfloat16", for the scorer's arithmetic. The state and the loss stay float32.
        average: What averages gradients over the devices, called like `lax.pmean(flat_array, axis_name)`.
    """
    if not callable(loss) and loss not in LOSSES:
        raise ConfigError(f"loss must be a function or one of {', '.join(LOSSES)}, not {loss!r}.")
    if precision not in ("float32", "bfloat16"):
        raise ConfigError(f"precision must be float32 or bfloat16, not {precision!r}.")
    return TrainStep(Objective(net, loss if callable(loss) else LOSSES[loss], l2, precision), average)
