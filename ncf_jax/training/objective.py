"""What training minimises, as a function of a batch's rows: encode, score, loss."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ncf_jax.models.encoders import History
from ncf_jax.models.features import encoded, feature_table
from ncf_jax.models.losses import ABSENT, Loss, softmax
from ncf_jax.models.network import FEATURES, ITEMS, OWN_TABLES, USERS, NeuMF, Params
from ncf_jax.models.randomness import bits_of, dropout, mix
from ncf_jax.parallel.tables import PADDING, ByTable
from ncf_jax.shapes import Float
from ncf_jax.training.batch import Batch, all_items, split_items


@dataclass(frozen=True, eq=False)
class Objective:
    net: NeuMF
    loss: Loss
    l2: float
    precision: str = "float32"
    embedding_dropout: float = 0.0
    group: int = 1  # so many positives in a row have one user, whose first is no padding

    def ids(self, batch: Batch) -> ByTable:
        """The rows that a batch needs from each table, in the order in which a call expects them."""
        sides, features = [each.of for each in self.net.features if each.values], batch.features or {}
        return self._own_ids(batch) | {feature_table(side): features[side].values.ravel() for side in sides}

    def _own_ids(self, batch: Batch) -> ByTable:
        """For the tables other than those of features."""
        ids = {ITEMS: all_items(batch)}
        if batch.sequences is None:
            return ids | {USERS: batch.users}
        lookups = jax.vmap(self.net.lookups)(_histories(batch))
        # Padding, and a row that the table lacks, touch nothing.
        real = batch.sequences.users != PADDING
        for name, rows in lookups.items():
            wanted = real.reshape(real.shape + (1,) * (rows.ndim - 2)) & (rows >= 0)
            ids[name] = jnp.where(wanted & (rows < self.net.shapes()[name][0]), rows, PADDING).ravel()
        return ids

    def __call__(self, params: Params, batch: Batch, key: Array, first: Array) -> tuple[Array, Array]:
        """The weighted sum of the positives' losses, with the penalties and without.

        `params` holds the rows that `ids` asked for in place of the tables, and `key` is the same on all devices.
        `first` is the position of the first positive in the global batch.
        """
        # A key for each position, whichever device it falls to.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(len(batch.users)))
        params = params | {
            name: self._vectors(side, params[name], params, batch)
            for side, name in OWN_TABLES.items()
            if name in params
        }
        if self.embedding_dropout:
            params = params | self._dropped(params, batch, bits_of(key))
        items, shared, before = split_items(batch, params[ITEMS])
        if batch.sequences is None:
            return self.of_vectors(params["network"], params[USERS], items, shared, batch, keys)

        sequences, length = batch.sequences.positions.shape
        histories = _histories(batch)._replace(vectors=_preceding(before, items[:, 0]))
        encoder_keys = jax.vmap(jax.random.fold_in, (0, None))(keys[::length], 1)
        users, sown = self.net.encode(self._cast(params), self._cast(histories), encoder_keys)
        users = users.reshape(sequences * length, -1).astype(jnp.float32)
        users = self._vectors("users", users, params, batch)
        total, loss = self.of_vectors(params["network"], users, items, shared, batch, keys)
        return total + batch.weights.reshape(sequences, length).sum(1) @ sown, loss

    def of_vectors(
        self,
        network: Params,
        users: Float[Array, "positives width"],
        items: Float[Array, "positives 1+negatives width"],
        shared: Float[Array, "shared width"] | None,
        batch: Batch,
        keys: Array | None,
    ) -> tuple[Array, Array]:
        present = batch.items != PADDING
        scaled = self.net.scaled_users(users)
        scores, penalties = self._score(network, scaled, items, keys)
        scores = scores if batch.log_q is None else scores - batch.log_q
        negatives = jnp.where(present, scores, ABSENT)[:, 1:]
        if shared is not None:
            negatives = jnp.hstack([negatives, self._shared_scores(network, scaled, shared, batch, keys)])

        loss = batch.weights @ jax.vmap(self.loss)(scores[:, 0], negatives)
        if self.l2:
            penalties += self.l2 * jnp.where(present, (items**2).sum(-1), 0).mean(-1)
        if self.l2 and batch.sequences is None:
            penalties += self.l2 * (users**2).sum(-1)
        return loss + batch.weights @ penalties, loss

    def _shared_scores(
        self, network: Params, users: Array, shared: Array, batch: Batch, keys: Array | None
    ) -> Float[Array, "positives _"]:
        scores, _ = self._score(
            network, users[:: self.group], shared, None if keys is None else keys[:: self.group]
        )
        scores = scores if batch.shared_log_q is None else scores - batch.shared_log_q[None]
        if self.group > 1 and self.loss is softmax:  # which needs only their logsumexp, once for a group
            return jnp.repeat(jax.nn.logsumexp(scores, axis=1, keepdims=True), self.group, axis=0)
        is_the_positive = batch.shared[None] == batch.items[:, :1]
        return jnp.where(is_the_positive, ABSENT, jnp.repeat(scores, self.group, axis=0))

    def _dropped(self, params: Params, batch: Batch, key: Array) -> ByTable:
        """A row's mask follows from its id, so that it is the same wherever the row occurs in a step."""
        drop = jax.vmap(dropout, (0, None, 0))
        return {
            name: drop(params[name], self.embedding_dropout, mix(mix(key, number), ids))
            for number, (name, ids) in enumerate(self._own_ids(batch).items())
        }

    def _vectors(self, side: str, own: Array, params: Params, batch: Batch) -> Float[Array, "ids width"]:
        """The ids' own rows, or their histories' vectors, with their features added."""
        if not batch.features or not self.net.has_features(side):
            return own
        features, projection = batch.features[side], params.get(FEATURES, {}).get(side)
        return encoded(own, features, params.get(feature_table(side)), projection)

    def _score(self, network: Params, users: Array, items: Array, keys: Array | None) -> tuple[Array, Array]:
        network, users, items = self._cast((network, users, self.net.scaled_items(items)))
        scores, sown = self.net.score_with_losses(network, users, items, keys)
        return scores.astype(jnp.float32), sown

    def _cast(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda each: each.astype(self.precision) if jnp.issubdtype(each.dtype, jnp.floating) else each,
            tree,
        )


def _histories(batch: Batch) -> History:
    """The event before each positive."""
    assert batch.sequences is not None
    first, users, positions = batch.sequences
    return History(users, _preceding(first, batch.items[:, 0]), positions)


def _preceding(first: Array, positives: Array) -> Array:
    """Shifts each sequence by one event, so that one gather serves both the inputs and the targets."""
    by_sequence = positives.reshape(len(first), -1, *positives.shape[1:])
    return jnp.concatenate([first[:, None], by_sequence[:, :-1]], axis=1)
