"""What training minimises, as a function of a batch's rows: encode, score, loss."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
from jax import Array

from ncf_jax.models.encoders import History
from ncf_jax.models.losses import ABSENT, Loss, needs_only_logsumexp
from ncf_jax.models.modules import Params, cast
from ncf_jax.models.network import NeuMF
from ncf_jax.models.randomness import bits_of, dropout, mix
from ncf_jax.models.towers import Inputs
from ncf_jax.parallel.tables import ByTable
from ncf_jax.shapes import PADDING, Float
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
        users, items = _inputs(batch)
        return self.net.tower("items").lookups(items) | self.net.tower("users").lookups(users)

    def __call__(self, params: Params, batch: Batch, key: Array, first: Array) -> tuple[Array, Array]:
        """The weighted sum of the positives' losses, with the penalties and without.

        `params` holds the rows that `ids` asked for in place of the tables, and `key` is the same on all devices.
        `first` is the position of the first positive in the global batch.
        """
        # A key for each position, whichever device it falls to.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(len(batch.users)))
        user_tower, item_tower, (users, items) = (
            self.net.tower("users"),
            self.net.tower("items"),
            _inputs(batch),
        )
        item_vectors = self._drop(item_tower.vectors(params, items)[0], items.ids, key, table=0)
        own, shared, first_items = split_items(batch, item_vectors)
        if users.histories is None:
            user_vectors = self._drop(user_tower.vectors(params, users)[0], users.ids, key, table=1)
            return self.of_vectors(params["network"], user_vectors, own, shared, batch, keys)

        ids, length = user_tower.lookups(users), users.histories.items.shape[1]
        for number, name in enumerate(user_tower.encoder_tables(), 1):
            params = params | {name: self._drop(params[name], ids[name], key, table=number)}
        users = users._replace(histories=users.histories._replace(vectors=_preceding(first_items, own[:, 0])))
        encoder_keys = jax.vmap(jax.random.fold_in, (0, None))(keys[::length], 1)
        user_vectors, sown = user_tower.vectors(params, users, encoder_keys, self.precision)
        total, loss = self.of_vectors(params["network"], user_vectors, own, shared, batch, keys)
        return total + batch.weights.reshape(-1, length).sum(1) @ sown, loss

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
        scaled = self.net.tower("users").scale(users)
        scores, penalties = self._score(network, scaled, items, keys)
        scores = scores if batch.log_q is None else scores - batch.log_q
        negatives = jnp.where(present, scores, ABSENT)[:, 1:]
        if shared is not None:
            shared_scores, sown = self._shared_scores(network, scaled, shared, batch, keys)
            negatives = jnp.hstack([negatives, shared_scores])
            # What a scorer sows is averaged over all the items that it met.
            penalties += (sown - penalties) * (len(shared) / (len(shared) + items.shape[1]))

        loss = batch.weights @ jax.vmap(self.loss)(scores[:, 0], negatives)
        if self.l2:
            penalties += self.l2 * jnp.where(present, (items**2).sum(-1), 0).mean(-1)
        if self.l2 and batch.sequences is None:
            penalties += self.l2 * (users**2).sum(-1)
        return loss + batch.weights @ penalties, loss

    def _shared_scores(
        self, network: Params, users: Array, shared: Array, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, "positives _"], Float[Array, "positives"]]:
        scores, sown = self._score(
            network, users[:: self.group], shared, None if keys is None else keys[:: self.group]
        )
        scores = scores if batch.shared_log_q is None else scores - batch.shared_log_q[None]
        sown = jnp.repeat(sown, self.group)
        if self._shares_logsumexp:
            return jnp.repeat(jax.nn.logsumexp(scores, axis=1, keepdims=True), self.group, axis=0), sown
        is_the_positive = batch.shared[None] == batch.items[:, :1]
        return jnp.where(is_the_positive, ABSENT, jnp.repeat(scores, self.group, axis=0)), sown

    @cached_property
    def _shares_logsumexp(self) -> bool:
        return self.group > 1 and needs_only_logsumexp(self.loss)

    def _drop(self, vectors: Array, ids: Array, key: Array, table: int) -> Array:
        """A row's mask follows from its id, so that it is the same wherever the row occurs in a step."""
        if not self.embedding_dropout:
            return vectors
        return jax.vmap(dropout, (0, None, 0))(
            vectors, self.embedding_dropout, mix(mix(bits_of(key), table), ids)
        )

    def _score(self, network: Params, users: Array, items: Array, keys: Array | None) -> tuple[Array, Array]:
        network, users, items = cast((network, users, self.net.tower("items").scale(items)), self.precision)
        scores, sown = self.net.score_with_losses(network, users, items, keys)
        return scores.astype(jnp.float32), sown


def _inputs(batch: Batch) -> tuple[Inputs, Inputs]:
    """Of the user tower and of the item tower. A history holds the event before each positive."""
    features, histories = batch.features or {}, None
    if batch.sequences is not None:
        first, users, positions = batch.sequences
        histories = History(users, _preceding(first, batch.items[:, 0]), positions)
    return Inputs(batch.users, features.get("users"), histories), Inputs(
        all_items(batch), features.get("items")
    )


def _preceding(first: Array, positives: Array) -> Array:
    """Shifts each sequence by one event, so that one gather serves both the inputs and the targets."""
    by_sequence = positives.reshape(len(first), -1, *positives.shape[1:])
    return jnp.concatenate([first[:, None], by_sequence[:, :-1]], axis=1)
