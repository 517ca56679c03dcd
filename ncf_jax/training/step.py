"""The train step: gather, score, loss, average, update."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.models.losses import ABSENT, LOSSES, Loss
from ncf_jax.models.network import ITEMS, TABLES, USERS, NeuMF, Params
from ncf_jax.parallel.devices import AXIS, Average, mean
from ncf_jax.parallel.tables import PADDING, Route
from ncf_jax.training.batch import Batch, check_rows
from ncf_jax.training.state import TrainState, map_rows


@dataclass(frozen=True, eq=False)
class TrainStep:
    """`on_device` is the algorithm, as one device sees it. Calling the step runs that under `pmap`."""

    net: NeuMF
    loss: Loss
    l2: float
    average: Average

    def on_device(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        items = batch.items.T.ravel()
        ids = {USERS: batch.users, ITEMS: items if batch.shared is None else jnp.append(items, batch.shared)}
        return state.tables.visit(ids, partial(self._update, state, batch))

    def _update(self, state: TrainState, batch: Batch, routes: dict[str, Route]) -> tuple[TrainState, Array]:
        # Differentiating by the gathered rows, and not by the tables, keeps gradients the size of the batch.
        inputs = state.params | {name: routes[name].gather(state.params[name]) for name in TABLES}
        grads, loss = jax.grad(self._objective, has_aux=True)(inputs, batch, _dropout_keys(state, batch))

        network, loss, weight = mean((grads["network"], loss, batch.weights.sum()), self.average)
        touched = {
            name: routes[name].reduce(state.params[name], grads[name], state.slots[name], self.average)
            for name in TABLES
        }
        # Dividing only now, by the weight over all devices, is what makes uneven shards count rightly.
        scale = jnp.where(weight > 0, 1 / weight, 0)
        grads = {"network": network} | {name: touched[name].gradients for name in TABLES}
        grads = jax.tree.map(lambda grad: grad * scale, grads)

        # The optimizer sees the touched rows as though they were the whole tables.
        whole = (state.params, state.opt_state)
        params, opt_state = map_rows(lambda name, table: touched[name].take(table), whole)
        updates, opt_state = state.optimizer.update(grads, opt_state, params)
        updated = (optax.apply_updates(params, updates), opt_state)
        params, opt_state = map_rows(lambda name, table, rows: touched[name].put(table, rows), whole, updated)

        slots = {name: touched[name].slots for name in TABLES}
        return replace(state, step=state.step + 1, params=params, opt_state=opt_state, slots=slots), loss * scale

    def _objective(self, inputs: Params, batch: Batch, keys: Array) -> tuple[Array, Array]:
        """The weighted sum of this device's losses, with the L2 penalty and without."""
        users, (items, shared) = inputs[USERS], jnp.split(inputs[ITEMS], [batch.items.size])
        items = items.reshape(-1, len(users), items.shape[-1]).swapaxes(0, 1)
        present = batch.items != PADDING

        scores = self.net.score(inputs["network"], users, items, keys)
        scores = scores if batch.log_q is None else scores - batch.log_q
        negatives = jnp.where(present, scores, ABSENT)[:, 1:]
        if batch.shared is not None:
            more = self.net.score(inputs["network"], users, shared, keys)
            more = more if batch.shared_log_q is None else more - batch.shared_log_q[None]
            negatives = jnp.hstack([negatives, jnp.where(batch.shared[None] == batch.items[:, :1], ABSENT, more)])

        loss = batch.weights @ jax.vmap(self.loss)(scores[:, 0], negatives)
        if not self.l2:
            return loss, loss
        squares = (users**2).sum(-1) + jnp.where(present, (items**2).sum(-1), 0).mean(-1)
        return loss + self.l2 * (batch.weights @ squares), loss

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        return self._pmapped(state, batch)(state, batch)

    def lower(self, state: TrainState, batch: Batch) -> jax.stages.Lowered:
        return self._pmapped(state, batch).lower(state, batch)

    def _pmapped(self, state: TrainState, batch: Batch) -> Any:
        if batch.weights is None or batch.items.ndim != 3 or len(batch.items) != state.devices.local:
            raise DataError(f"Pass the batch through shard(batch, devices={state.devices.local}) first.")
        check_rows("users", batch.users, self.net.num_users)
        check_rows("items", batch.items, self.net.num_items)
        check_rows("shared negatives", batch.shared, self.net.num_items)
        return state.devices.pmap(self._function, (state.axes(), 0), (state.axes(), None), donate=True)

    @cached_property
    def _function(self) -> Any:
        """JAX caches compiled code by the function's identity, and a bound method is new each time."""
        return partial(self.on_device)


def _dropout_keys(state: TrainState, batch: Batch) -> Array:
    """A key for each position of the global batch, whichever device it falls to."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), 3), state.step)
    positions = lax.axis_index(AXIS) * len(batch.users) + jnp.arange(len(batch.users))
    return jax.vmap(partial(jax.random.fold_in, key))(positions)


def make_train_step(
    net: NeuMF, *, loss: str | Loss = "log", l2: float = 0.0, average: Average = lax.pmean
) -> TrainStep:
    """Makes `step(state, sharded_batch) -> (state, loss)`, run by `jax.pmap` with the state donated.

    Args:
        net: The model that the state was created for.
        loss: "log", "bpr", "softmax", or a function of one positive's score and its negatives' scores.
        l2: Penalty on the rows in use: `l2 * (|user|² + |item|²)`, averaged over the samples. The loss that
            the step returns leaves it out.
        average: What averages gradients over the devices, called like `lax.pmean(flat_array, axis_name)`.
    """
    if not callable(loss) and loss not in LOSSES:
        raise ConfigError(f"loss must be a function or one of {', '.join(LOSSES)}, not {loss!r}.")
    return TrainStep(net, loss if callable(loss) else LOSSES[loss], l2, average)
