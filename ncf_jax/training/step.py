"""The train step, as one device sees it: gather, score, loss, average, update."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ncf_jax.parallel.devices import Average
from ncf_jax.parallel.tables import Route
from ncf_jax.training.batch import Batch
from ncf_jax.training.objective import Objective
from ncf_jax.training.state import TrainState, map_rows


def train_step(
    state: TrainState, batch: Batch, route: Route, objective: Objective, average: Average = lax.pmean
) -> tuple[TrainState, Array]:
    # Differentiating by the gathered rows, and not by the tables, keeps gradients the size of the batch.
    rows = route.gather(state.params)
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), 3), state.step)
    grads, loss = jax.grad(objective, has_aux=True)(state.params | rows, batch, key)

    touched = route.reduce(state.params, grads, state.slots)
    sums = {name: each.gradients for name, each in touched.items()}
    rest = {name: grads[name] for name in grads if name not in rows}, loss, batch.weights.sum()
    sums, (dense, loss, weight) = state.placement.tables.average(sums, rest, average)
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
