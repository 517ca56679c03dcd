"""One user's vector and list, from programs whose shapes depend on the model alone.

Each program runs on one device and none holds a collective, so any number of threads may call them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.models.encoders import History
from ncf_jax.models.network import ENCODER, ITEMS, USERS, NeuMF, Params
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.tables import PADDING
from ncf_jax.serving.lists import LOWEST, Lists
from ncf_jax.serving.ranker import Ranker
from ncf_jax.shapes import AnyArray, Bool, Float, Int

_exact = jax.default_matmul_precision("highest")
take = jax.jit(
    lambda table, rows: jnp.take(table.reshape(-1, table.shape[-1]), rows, 0, mode="fill", fill_value=0)
)


def history_of(items: Int[AnyArray, "length"], user: Int[AnyArray, ""]) -> History:
    """One user's sequence. `items` ends in -1 as padding, and a `user` of -1 is a new one."""
    users = jnp.where((items >= 0) & (user >= 0), user, PADDING)
    positions = jnp.where(items >= 0, jnp.arange(len(items)), 0)
    return History(users, jnp.where(items >= 0, items, PADDING), positions)


def lookups(net: NeuMF, items: Int[AnyArray, "length"], user: Int[AnyArray, ""]) -> dict[str, Array]:
    """The rows that `encoded` needs from each table. That of the users holds their features' vectors."""
    history = history_of(items, user)
    own = {USERS: jnp.where(user >= 0, user, PADDING)[None]} if net.has_features("users") else {}
    return {name: ids.ravel() for name, ids in net.lookups(history).items()} | own | {ITEMS: history.items}


@_exact
def encoded(net: NeuMF, encoder: Params, rows: Params, history: History) -> Float[Array, "width"]:
    """The user's vector after the last event."""
    sequence = jax.tree.map(lambda each: each[None], history._replace(vectors=rows[ITEMS]))
    vectors, count = net.encode(rows | {ENCODER: encoder}, sequence)[0][0], (history.items != PADDING).sum()
    vector = jnp.where(count > 0, vectors[count - 1], 0)
    return net.scaled_users(vector + rows[USERS][0] if USERS in rows else vector)


class Programs:
    """For one model's shape."""

    def __init__(self, net: NeuMF, placement: Placement) -> None:
        self.scaled = jax.jit(net.scaled_users)
        self.lookups = jax.jit(lambda items, user: lookups(net, items, user))
        self.encoded = jax.jit(
            lambda encoder, rows, *events: encoded(net, encoder, rows, history_of(*events))
        )
        score = _exact(Ranker.of(net, placement).score)
        self.scores = jax.jit(
            lambda network, user, items: score(network, user[None], items.reshape(-1, items.shape[-1]))
        )


class Live:
    """Reads the tables where they lie: row `r` of one that is sharded over `n` devices is on device `r % n`."""

    def __init__(
        self, net: NeuMF, tables: Params, items: Array, placement: Placement, programs: Programs
    ) -> None:
        def shards(array: Array) -> list[Array]:
            count = 1 if placement.tables.axis is None else placement.devices.count
            return [each.data for each in sorted(array.addressable_shards, key=lambda each: each.index)][
                :count
            ]

        def on(shard: Array, weights: Params) -> Params:
            copied: Params = jax.device_put(jax.device_get(weights), shard.sharding)
            return copied

        self._net, self._programs = net, programs
        self._tables = {name: shards(each) for name, each in tables.items() if isinstance(each, Array)}
        self._items = [(on(each, tables["network"]), each) for each in shards(items)]
        self._encoder = on(self._items[0][1], tables.get(ENCODER, {}))

    def stored_vector(self, user: int) -> Float[np.ndarray, "width"]:
        row = self._rows(USERS, np.array([user], np.int32))[0]
        return np.array(self._programs.scaled(row)) if self._net.temperature else row

    def encoded_vector(self, history: NDArray[np.int32], user: int) -> Float[np.ndarray, "width"]:
        """`history` stands oldest first, and a `user` of -1 is a new one."""
        items, latest = np.full(self._net.max_history, -1, np.int32), history[-self._net.max_history :]
        items[: len(latest)] = latest
        wanted = self._programs.lookups(items, np.int32(user))
        rows = {name: self._rows(name, np.asarray(ids)) for name, ids in wanted.items()}
        return np.array(self._programs.encoded(self._encoder, rows, items, np.int32(user)))

    def top_k(
        self,
        user: Float[np.ndarray, "width"],
        excluded: NDArray[np.int32],
        k: int,
        eligible: Bool[np.ndarray, "items"] | None,
    ) -> Lists:
        """As `Ranker.top_k`: equal scores go to the lower row, and NaN comes last."""
        parts = [self._programs.scores(network, user, items) for network, items in self._items]
        scores = np.fmax(
            np.stack([np.asarray(each)[0] for each in parts], 1).ravel()[: self._net.num_items], LOWEST
        )
        scores[excluded] = -np.inf
        if eligible is not None:
            scores[~eligible] = -np.inf
        lists = Lists.empty(1, k := min(k, len(scores)))
        best = np.flatnonzero(scores >= max(np.partition(scores, -k)[-k], LOWEST))
        best = best[np.argsort(-scores[best], kind="stable")[:k]]
        lists.items[0, : len(best)], lists.scores[0, : len(best)] = best, scores[best]
        return lists

    def _rows(self, table: str, rows: NDArray[np.int32]) -> Float[np.ndarray, "rows width"]:
        """A row that the table lacks is zero."""
        shards = self._tables[table]
        if len(shards) == 1:
            return np.asarray(take(shards[0], rows))
        places, owners = np.divmod(rows, len(shards))
        wanted = (np.where(owners == number, places, PADDING) for number in range(len(shards)))
        taken = [take(shard, each) for shard, each in zip(shards, wanted, strict=True)]
        return np.sum([np.asarray(each).reshape(len(rows), -1) for each in taken], axis=0)
