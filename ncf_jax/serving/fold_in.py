"""Fits rows for users that the model has not seen, against its frozen items and network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.models.losses import LOSSES
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.randomness import below, mix
from ncf_jax.models.towers import ITEMS, USERS
from ncf_jax.parallel.devices import all_gather, local_slice
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.tables import PADDING
from ncf_jax.training.batch import Batch
from ncf_jax.training.objective import Objective
from ncf_jax.training.sampler import Sampler, Window
from ncf_jax.training.windows import distribution_of, host_window, longest_guide_gap

STEPS, POSITIVES = 100, 16  # for each user
NEGATIVES_FOR_SHARED = 16  # stand in for a batch's shared negatives
RATE = 0.3  # in units of the spread of the trained rows
USERS_PER_DEVICE = 64
_TYPICAL_USERS = 4096


class FoldIn:
    """Minimises the run's own loss by Adam, from the mean of the trained rows.

    All users get the same random numbers, so a user's row does not depend on who is fitted beside them.
    """

    def __init__(
        self, net: NeuMF, params: Params, config: TrainConfig, train: Pairs, placement: Placement
    ) -> None:
        self._params, self._config, self._placement = params, config, placement
        self._objective = Objective(net, LOSSES[config.loss], config.l2)
        self._distribution = distribution_of(train, net.num_items, config.popularity_power)
        negatives = max(config.negatives, NEGATIVES_FOR_SHARED * bool(config.shared_negatives))
        self._sampler = Sampler(
            net.num_items, negatives, 0, net.num_items, longest_guide_gap(self._distribution)
        )

        trained = np.flatnonzero(train.counts())
        rows = placement.read(params[USERS], trained[:: -(-len(trained) // _TYPICAL_USERS)])
        self._start, self._spread = rows.mean(0), np.maximum(rows.std(0), 0.01)
        axes = (placement.tables.axis, None, None)
        self.program = placement.devices.pmap(self._on_device, axes, None)

    def __call__(self, histories: Pairs) -> NDArray[np.float32]:
        """A row for each user, who must have an item."""
        size, rows = USERS_PER_DEVICE * self._placement.devices.count, []
        for first in range(0, histories.num_users, size):
            users = np.arange(first, min(first + size, histories.num_users))
            pairs = max(1 << 16, 1 << int(histories.counts()[users].sum()).bit_length())
            window = host_window(histories, users, self._config, self._distribution, size, pairs)
            fitted = self.program(self._params[ITEMS], self._params["network"], window)
            rows.append(np.asarray(fitted)[: len(users)])
        return np.concatenate(rows)

    def _on_device(self, table: Array, network: Params, window: Window) -> Array:
        members = local_slice(jnp.arange(len(window.users)))
        optimizer = optax.adam(optax.linear_schedule(RATE, 0, STEPS))

        def loss(shift: Array, items: Array, batch: Batch) -> Array:
            users = jnp.repeat(self._rows(shift), POSITIVES, axis=0)
            items = items.reshape(*batch.items.shape, -1)
            return self._objective.of_vectors(network, users, items, None, batch, None)[0]

        def one_step(step: Array, carry: Any) -> Any:
            (shift, state), batch = carry, self._draw(window, members, mix(jnp.uint32(0), step))
            items = self._placement.tables.gather(table, batch.items.ravel())
            updates, state = optimizer.update(jax.grad(loss)(shift, items, batch), state)
            return shift + updates, state

        shift = jnp.zeros((len(members), len(self._start)))
        shift, _ = lax.fori_loop(0, STEPS, one_step, (shift, optimizer.init(shift)))
        return all_gather(self._objective.net.tower("users").scale(self._rows(shift)))

    def _rows(self, shift: Array) -> Array:
        return self._start[None] + self._spread[None] * shift

    def _draw(self, window: Window, members: Array, key: Array) -> Batch:
        start, count = window.offsets[members, None], jnp.diff(window.offsets)[members, None]
        positions = jnp.arange(POSITIVES)[None]
        pair = start + below(count, mix(key, 0), positions)
        draws = jnp.broadcast_to(mix(mix(key, 1), positions), pair.shape)
        negatives = self._sampler.unseen(
            window, jnp.broadcast_to(members[:, None], pair.shape), jnp.uint32(0), draws
        )
        items = jnp.concatenate([window.items[pair][..., None], negatives], axis=-1)
        items = jnp.where(count[..., None] > 0, items, PADDING).reshape(pair.size, -1)
        weights = jnp.ones(pair.shape) if window.weights is None else window.weights[pair]
        return Batch(None, items, weights.ravel(), log_q=self._sampler.log_q(window, items))
