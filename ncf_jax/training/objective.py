"""What training minimises, as a function of a batch's rows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from ncf_jax.models.losses import ABSENT, Loss
from ncf_jax.models.network import ITEMS, USERS, NeuMF, Params
from ncf_jax.parallel.tables import PADDING, ByTable
from ncf_jax.training.batch import Batch


@dataclass(frozen=True, eq=False)
class Objective:
    net: NeuMF
    loss: Loss
    l2: float
    precision: str = "float32"

    def ids(self, batch: Batch) -> ByTable:
        """The rows that a batch needs from each table, in the order in which a call expects them."""
        items = batch.items.ravel()
        return {USERS: batch.users, ITEMS: items if batch.shared is None else jnp.append(items, batch.shared)}

    def __call__(self, inputs: Params, batch: Batch, keys: Array | None) -> tuple[Array, Array]:
        """The weighted sum of the positives' losses, with the L2 penalty and without."""
        users, (items, shared) = inputs[USERS], jnp.split(inputs[ITEMS], [batch.items.size])
        items = items.reshape(*batch.items.shape, -1)
        present = batch.items != PADDING

        scores = self._score(inputs["network"], users, items, keys)
        scores = scores if batch.log_q is None else scores - batch.log_q
        negatives = jnp.where(present, scores, ABSENT)[:, 1:]
        if batch.shared is not None:
            more = self._score(inputs["network"], users, shared, keys)
            more = more if batch.shared_log_q is None else more - batch.shared_log_q[None]
            is_the_positive = batch.shared[None] == batch.items[:, :1]
            negatives = jnp.hstack([negatives, jnp.where(is_the_positive, ABSENT, more)])

        loss = batch.weights @ jax.vmap(self.loss)(scores[:, 0], negatives)
        if not self.l2:
            return loss, loss
        squares = (users**2).sum(-1) + jnp.where(present, (items**2).sum(-1), 0).mean(-1)
        return loss + self.l2 * (batch.weights @ squares), loss

    def _score(self, network: Params, users: Array, items: Array, keys: Array | None) -> Array:
        network, users, items = jax.tree.map(
            lambda each: each.astype(self.precision), (network, users, items)
        )
        return self.net.score(network, users, items, keys).astype(jnp.float32)
