"""The train step, as one device sees it: gather, score, loss, average, update."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ncf_jax.models.modules import Params
from ncf_jax.models.towers import DENSE
from ncf_jax.parallel.devices import AXIS, Average
from ncf_jax.parallel.tables import ByTable, Route, rows_of
from ncf_jax.training.batch import Batch
from ncf_jax.training.objective import Objective
from ncf_jax.training.state import TrainState, map_rows


def train_step(
    state: TrainState, batch: Batch, route: Route, objective: Objective, average: Average = lax.pmean
) -> tuple[TrainState, Array]:
    """`batch` is a stack of microbatches, and `route` leads to the rows of all of them."""
    rows, places, reduce = route.gather(state.params, state.slots)
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), 3), state.step)
    grads, loss = _accumulated(objective, state.params | rows, places, batch, key)

    touched = reduce({name: grads.pop(name) for name in rows})
    sums = {name: each.gradients for name, each in touched.items()}
    sums, (dense, loss, weight) = state.placement.tables.average(
        sums, (grads, loss, batch.weights.sum()), average
    )
    # Dividing only now, by the weight over all devices, is what makes uneven shards count rightly.
    scale = jnp.where(weight > 0, 1 / weight, 0)
    grads = jax.tree.map(lambda grad: grad * scale, dense | sums)

    # The optimizer sees the touched rows as though they were the whole tables.
    seen = map_rows(lambda name, table: touched[name].take(table), (state.opt_state, state.params))
    updates, moments = state.optimizer.update(grads, *seen)
    opt_state = map_rows(lambda name, table, new: touched[name].put(table, new), state.opt_state, moments)
    params = {name: touched[name].add(state.params[name], updates[name]) for name in rows}
    params |= {name: optax.apply_updates(state.params[name], updates[name]) for name in dense}

    slots = {name: each.slots for name, each in touched.items()}
    return replace(state, step=state.step + 1, params=params, opt_state=opt_state, slots=slots), loss * scale


def _accumulated(
    objective: Objective, params: Params, places: ByTable, batch: Batch, key: Array
) -> tuple[Params, Array]:
    """The gradients by `params` and the loss, summed over the microbatches."""
    count, size = batch.users.shape

    def add(sums: Params, microbatch: tuple[Batch, ByTable, Array]) -> tuple[Params, Array]:
        batch, places, first = microbatch
        # Differentiating by one row for each id keeps the gradients the size of the microbatch.
        rows = {name: rows_of(params[name], at) for name, at in places.items()}
        grads, loss = jax.grad(objective, has_aux=True)(params | rows, batch, key, first)
        tables = {name: sums[name].at[at].add(grads[name], mode="drop") for name, at in places.items()}
        return tables | {
            name: optax.tree.add(sums[name], grads[name]) for name in DENSE if name in sums
        }, loss

    places = {name: each.reshape(count, -1) for name, each in places.items()}
    firsts = (lax.axis_index(AXIS) * count + jnp.arange(count)) * size
    sums, losses = lax.scan(add, optax.tree.zeros_like(params), (batch, places, firsts))
    return sums, losses.sum()
