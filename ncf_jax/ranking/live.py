"""One user's vector and list, from programs whose shapes depend on the model alone.

Each program runs on one device and none holds a collective, so any number of threads may call them.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import ENCODER, USERS, Inputs
from ncf_jax.parallel.placement import Placement, padded
from ncf_jax.ranking.lists import LOWEST, Bias, Lists, Rows
from ncf_jax.ranking.ranker import Ranker
from ncf_jax.ranking.towers import lookups, pack, vectors_of
from ncf_jax.shapes import PADDING, Bool, Float

ITEMS_PER_CALL = 512
MOST_GATHERED = 1 / 8  # of the items. Where more are eligible, it is faster to score all.

take = jax.jit(
    lambda table, rows: jnp.take(table.reshape(-1, table.shape[-1]), rows, 0, mode="fill", fill_value=0)
)


class LivePrograms:
    """For one model's shape."""

    def __init__(self, net: NeuMF, ranker: Ranker) -> None:
        tower, score = net.tower("users").precomputed(), jax.default_matmul_precision("highest")(ranker.score)
        self.scale = jax.jit(lambda rows: tower.scale(rows))
        self.lookups, self.vectors = jax.jit(partial(lookups, tower)), jax.jit(partial(vectors_of, tower))
        self.scores = jax.jit(
            lambda network, user, items: score(network, user[None], items.reshape(-1, items.shape[-1]))
        )


class Live:
    """Reads the tables where they lie: row `r` of one that is sharded over `n` devices is on device `r % n`."""

    def __init__(
        self, net: NeuMF, tables: Params, items: Array, placement: Placement, programs: LivePrograms
    ) -> None:
        def shards(array: Array) -> list[Array]:
            count = 1 if placement.tables.axis is None else placement.devices.count
            in_order = sorted(array.addressable_shards, key=lambda shard: shard.index)
            return [shard.data for shard in in_order[:count]]

        def on(shard: Array, weights: Params) -> Params:
            copied: Params = jax.device_put(jax.device_get(weights), shard.sharding)
            return copied

        self._net, self._programs, self._hardware = net, programs, placement.devices.hardware
        self._tables = {name: shards(table) for name, table in tables.items() if isinstance(table, Array)}
        self._items = [(on(shard, tables["network"]), shard) for shard in shards(items)]
        self._has_gathered = False
        self._encoder = on(self._items[0][1], tables.get(ENCODER, {}))

    def stored_vector(self, user: Rows) -> Float[np.ndarray, "1 width"]:
        row = self._rows(self._tables[USERS], user.astype(np.int32))
        return np.array(self._programs.scale(row) if self._net.temperature else row)

    def encoded_vector(self, history: Events, user: Rows) -> Float[np.ndarray, "1 width"]:
        sequence, end = pack(history, user, self._net.max_history)
        inputs = Inputs(sequence.users.ravel(), histories=sequence)
        rows = {
            name: self._rows(self._tables[name], np.asarray(ids))
            for name, ids in self._programs.lookups(inputs).items()
        }
        return np.asarray(self._programs.vectors(rows | {ENCODER: self._encoder}, inputs))[end]

    def item_vectors(self, items: Rows) -> Float[np.ndarray, "items width"]:
        return self._rows([shard for _, shard in self._items], items.astype(np.int32))

    def scores(self, user: Float[np.ndarray, "width"], items: Rows | None) -> Float[np.ndarray, "items"]:
        """Of these items, or of all."""
        if items is None:
            if not self._has_gathered:  # so that the first narrow filter does not wait for a compilation
                self.scores(user, np.zeros(1, np.int32))
            parts = [self._programs.scores(network, user, shard) for network, shard in self._items]
            return np.stack([np.asarray(part)[0] for part in parts], 1).ravel()[: self._net.num_items]
        pieces, self._has_gathered = [], self._has_gathered or bool(len(items))
        for first in range(0, len(items), ITEMS_PER_CALL):
            rows = self.item_vectors(padded(items[first : first + ITEMS_PER_CALL], ITEMS_PER_CALL))
            pieces.append(self._programs.scores(self._items[0][0], user, rows))
        return np.hstack([np.zeros((1, 0), np.float32), *map(np.asarray, pieces)])[0, : len(items)]

    def _rows(self, shards: list[Array], rows: NDArray[np.int32]) -> Float[np.ndarray, "rows width"]:
        """A row that the table lacks is zero."""
        if len(shards) == 1:
            return self._take(shards[0], rows)
        places, owners = np.divmod(rows, len(shards))
        parts = [self._take(shard, np.where(owners == n, places, PADDING)) for n, shard in enumerate(shards)]
        return np.sum(parts, axis=0)

    def _take(self, shard: Array, rows: NDArray[np.int32]) -> Float[np.ndarray, "rows width"]:
        """NumPy reads a table in the host's memory in place, in a tenth of the time that a program's call takes."""
        if not self._hardware.shares_host:
            return np.asarray(take(shard, rows))
        table = np.asarray(shard).reshape(-1, shard.shape[-1])
        taken: NDArray[np.float32] = table.take(rows, 0, mode="clip")
        taken[rows >= len(table)] = 0
        return taken


def top_k_of_one(
    score: Callable[[Rows | None], Float[np.ndarray, "items"]],
    count: int,
    excluded: NDArray[np.int32],
    k: int,
    eligible: Bool[np.ndarray, "items"] | None,
    bias: Bias,
) -> Lists:
    """As `Ranker.top_k` among `count` items: equal scores go to the lower row, and NaN comes last."""
    # Taking the eligible ones is faster than masking the others, whose equal scores slow the partition.
    rows = None if eligible is None or eligible.all() else np.flatnonzero(eligible)
    if rows is not None and len(rows) <= MOST_GATHERED * count:
        scores = np.empty(count, np.float32)
        scores[rows] = np.fmax(score(rows), LOWEST)
    else:
        scores = np.fmax(score(None), LOWEST)
    scores[excluded] = -np.inf
    lists, scores = Lists.empty(1, min(k, count)), scores if rows is None else scores[rows]
    if bias is not None:
        scores += bias if rows is None else bias[rows]
    least = np.partition(scores, -k)[-k] if k < len(scores) else LOWEST
    best = np.flatnonzero(scores >= max(least, LOWEST))
    best = best[np.argsort(-scores[best], kind="stable")[:k]]
    lists.items[0, : len(best)] = best if rows is None else rows[best]
    lists.scores[0, : len(best)] = scores[best]
    return lists
