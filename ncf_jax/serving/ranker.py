"""Scores on the devices: the exact top K of a whole catalogue, or given pairs. Memory is bounded in both."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import AXIS, all_gather, local_slice
from ncf_jax.parallel.placement import Placement, padded
from ncf_jax.parallel.tables import PADDING
from ncf_jax.serving.lists import LOWEST, NO_ITEM, Lists

# Takes the network's weights, user rows `[n, width]` and item rows `[m, width]` or `[n, m, width]`.
Score = Callable[[Any, Array, Array], Array]

_PAIRS_PER_CALL, _PLACES_PER_CALL, _MOST_USERS_PER_CALL = 1 << 27, 1 << 17, 1024
_LINE_CELLS_PER_DEVICE = 1 << 14
_GROUP = 16
_RANKERS_KEPT = 4
_CELLS_PER_CALL, _CELLS_AT_ONCE = 1 << 18, 512


class Cells(NamedTuple):
    """Pairs to leave out of the lists, flat and padded."""

    offsets: Any  # [users + 1]
    users: Any
    items: Any


class Ranker:
    """Compiled programs for one model's shape. The weights come with each call, as training changes them."""

    def __init__(self, score: Score, num_items: int, placement: Placement, tile: tuple[int, int]) -> None:
        self.score, self.num_items, self.placement = score, num_items, placement
        self.tile = tile
        self._programs: dict[Any, Any] = {}

    @staticmethod
    def of(net: NeuMF, placement: Placement) -> "Ranker":
        """The same ranker for the same model, so that nothing is compiled twice."""
        return _of_net(_Key(net), placement)

    @staticmethod
    @lru_cache(_RANKERS_KEPT)
    def of_cosines(width: int | None, num_items: int, placement: Placement) -> "Ranker":
        """Ranks items by the cosine of the first `width` numbers of their vectors."""

        def unit(vectors: Array) -> Array:
            vectors = vectors[:, :width]
            return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

        def cosines(_: Any, some: Array, others: Array) -> Array:
            return unit(some) @ unit(others).T

        return Ranker(cosines, num_items, placement, tile_for(0, placement))

    def users_per_call(self, k: int) -> int:
        k = min(k, self.num_items)
        users = min(_PAIRS_PER_CALL * self.placement.devices.count // self.num_items, _PLACES_PER_CALL // k)
        return max(min(users, _MOST_USERS_PER_CALL) // self.tile[0], 1) * self.tile[0]

    def top_k(
        self,
        network: Any,
        items: Array,
        users: NDArray[np.float32],
        excluded: Pairs,
        k: int,
        *,
        eligible: NDArray[np.bool_] | None = None,
        evaluating: bool = False,
    ) -> tuple[Lists, NDArray[np.float32]]:
        """The best `k` items that are `eligible` and not `excluded`, for each of the given user rows.

        Equal scores go to the lower row, and NaN comes last. When `evaluating`, NaN comes first, and the
        scores of the excluded pairs are returned too, from the very arithmetic that scored their competitors.
        """
        k = min(k, self.num_items)
        size = self.users_per_call(k)
        program = self._program(self._top, 4, k=k, evaluating=evaluating)
        capacity = max(_CELLS_PER_CALL, 1 << int(excluded.counts().max(initial=0)).bit_length())
        lists, excluded_scores = Lists.empty(len(users), k), np.empty(len(excluded) * evaluating, np.float32)
        for first, stop in _calls(excluded, size, capacity):
            part = excluded.of_users(np.arange(first, stop))
            cells = Cells(
                padded(part.offsets.astype(np.int32), size + 1, len(part)),
                padded(part.users(), capacity + _CELLS_AT_ONCE, PADDING),
                padded(part.items, capacity + _CELLS_AT_ONCE),
            )
            rows = padded(users[first:stop], size)
            results = program(items, network, rows, np.int32(stop - first), cells, eligible)
            scores, best, of_cells = map(np.asarray, results)
            lists.scores[first:stop], lists.items[first:stop] = scores[: stop - first], best[: stop - first]
            if evaluating:
                excluded_scores[excluded.offsets[first] : excluded.offsets[stop]] = of_cells[: len(part)]
        return lists, excluded_scores

    def pair_scores(
        self, network: Any, items: Array, users: NDArray[np.float32], pairs: Pairs
    ) -> NDArray[np.float32]:
        """The score of each pair, whose users number the given user rows."""
        # A user's pairs fill lines of one width, so that the work on the user is shared along each.
        width = 1 if len(pairs) < 16 * pairs.num_users else 50
        lines = -(-pairs.counts() // width)
        owners = np.repeat(np.arange(pairs.num_users), lines)
        cells = np.arange(len(pairs)) + np.repeat(
            (np.cumsum(lines) - lines) * width - pairs.offsets[:-1], pairs.counts()
        )
        grid = np.full((len(owners), width), PADDING, np.int32)
        grid.flat[cells] = pairs.items

        devices = self.placement.devices
        size = _LINE_CELLS_PER_DEVICE * (1 if devices.on_cpu else 16) // width * devices.count
        program, scores = self._program(self._lines, 2), np.empty(grid.shape, np.float32)
        for start in range(0, len(grid), size):
            part = slice(start, start + size)
            result = program(
                items, network, padded(users[owners[part]], size), padded(grid[part], size, PADDING)
            )
            scores[part] = np.asarray(result)[: len(grid[part])]
        return scores.ravel()[cells]

    def _program(self, method: Callable[..., Any], arguments: int, **static: Any) -> Any:
        """`method(item_table, network, *arguments)` under `pmap`, with all but the table the same everywhere."""
        key, devices = (method.__name__, *static.values()), self.placement.devices
        if key not in self._programs:
            axes = (0, self.placement.tables.axis, None, *[None] * arguments)
            # A GPU would otherwise round the products' inputs to ten bits.
            exact = jax.default_matmul_precision("highest")(partial(method, **static))
            program = devices.pmap(lambda _, *rest: exact(*rest), axes, None)
            self._programs[key] = partial(program, devices.anchor())
        return self._programs[key]

    def _lines(self, table: Array, network: Any, users: Array, grid: Array) -> Array:
        rows = self.placement.tables.gather(table, local_slice(grid).ravel())
        rows = rows.reshape(*local_slice(grid).shape, -1)
        return all_gather(self.score(network, local_slice(users), rows).astype(jnp.float32))

    def _top(
        self,
        table: Array,
        network: Any,
        users: Array,
        count: Array,
        cells: Cells,
        eligible: Array | None,
        *,
        k: int,
        evaluating: bool,
    ) -> tuple[Array, Array, Array]:
        """Each device walks its share of the catalogue tile by tile, and the devices' lists are merged."""
        tables, height = self.placement.tables, self.tile[0]
        first, length = tables.share(self.num_items)
        tiles = -(-length // max(self.tile[1], 16 * k))
        width = min(-(-length // (tiles * _GROUP)) * _GROUP, len(table))

        def one_tile(top: Array, tile: Array, carry: tuple[Lists, Array]) -> tuple[Lists, Array]:
            best, of_cells = carry
            # The last tile slides back to stay inside the table; what it sees twice is ruled out.
            wanted = first + tile * width
            left = jnp.clip(wanted, 0, len(table) - width)
            places = left + jnp.arange(width)
            ids = tables.ids(places)
            live = (places >= wanted) & (places < first + length) & (ids < self.num_items)
            if eligible is not None:
                live &= eligible.at[ids].get(mode="clip")

            rows = lax.dynamic_slice_in_dim(users, top, height)
            raw = self.score(network, rows, lax.dynamic_slice_in_dim(table, left, width))
            scores = jnp.where(jnp.isnan(raw), jnp.inf if evaluating else LOWEST, jnp.maximum(raw, LOWEST))
            scores = jnp.where(live[None], scores, -jnp.inf)

            start, stop = cells.offsets[top], cells.offsets[top + height]

            def hide(piece: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                scores, of_cells = carry
                at = start + piece * _CELLS_AT_ONCE
                user, item = (lax.dynamic_slice_in_dim(each, at, _CELLS_AT_ONCE) for each in cells[1:])
                row, place = user - top, tables.place(item)
                here = (
                    (row < height) & (place >= wanted) & (place < jnp.minimum(left + width, first + length))
                )
                row, column = jnp.where(here, row, height), place - left
                if evaluating:
                    spots = jnp.where(here, at + jnp.arange(_CELLS_AT_ONCE), PADDING)
                    of_cells = of_cells.at[spots].set(raw.at[row, column].get(mode="clip"), mode="drop")
                return scores.at[row, column].set(-jnp.inf, mode="drop"), of_cells

            pieces = -(-(stop - start) // _CELLS_AT_ONCE)
            scores, of_cells = lax.fori_loop(0, pieces, hide, (scores, of_cells))
            return _merged(best, scores, ids), of_cells

        def one_strip(strip: Array, carry: tuple[Lists, Array]) -> tuple[Lists, Array]:
            lists, of_cells = carry
            top = strip * height
            best, of_cells = lax.fori_loop(0, tiles, partial(one_tile, top), (_nothing(height, k), of_cells))
            updated = (
                lax.dynamic_update_slice_in_dim(*pair, top, 0) for pair in zip(lists, best, strict=True)
            )
            return Lists(*updated), of_cells

        start = (_nothing(len(users), k), jnp.zeros(len(cells.items) if evaluating else 1))
        (items, scores), of_cells = lax.fori_loop(0, -(-count // height), one_strip, start)
        if lax.axis_size(AXIS) > 1:
            falling, items = lax.sort((-all_gather(scores, 1), all_gather(items, 1)), num_keys=2)
            scores, items, of_cells = -falling[:, :k], items[:, :k], lax.psum(of_cells, AXIS)
        return scores, jnp.where(scores == -jnp.inf, NO_ITEM, items), of_cells


class _Key:
    """A model as a cache's key. One with an unhashable field, such as a list, equals only itself."""

    def __init__(self, net: NeuMF) -> None:
        self.net = net
        try:
            hash(net)
            self._value: Any = net
        except TypeError:
            self._value = id(net)

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._value == other._value


@lru_cache(_RANKERS_KEPT)
def _of_net(key: _Key, placement: Placement) -> Ranker:
    return Ranker(key.net.score, key.net.num_items, placement, tile_for(key.net.hidden_units(), placement))


def tile_for(hidden_units: int, placement: Placement) -> tuple[int, int]:
    """Users by items. On a CPU, a tile's activations should stay in the cache."""
    height, width = (16, 4096) if hidden_units else (128, 131072)
    if placement.devices.on_cpu:
        return height, max(width * 64 // max(hidden_units, 64), 256)
    return 256, max(2**20 // (8 + hidden_units), 256)


def _calls(excluded: Pairs, most_users: int, most_pairs: int) -> Iterator[tuple[int, int]]:
    first = 0
    while first < excluded.num_users:
        fitting = int(np.searchsorted(excluded.offsets, excluded.offsets[first] + most_pairs, "right")) - 1
        yield first, (first := min(first + most_users, fitting))


def _nothing(users: int, k: int) -> Lists:
    return Lists(jnp.full((users, k), NO_ITEM), jnp.full((users, k), -jnp.inf, jnp.float32))


def _merged(best: Lists, scores: Array, ids: Array) -> Lists:
    """The best of a list and of a tile's `scores`. Equal ones keep their order, as in `top_k`."""
    (height, width), k = scores.shape, best.items.shape[1]
    if width >= 4 * k * _GROUP:
        # The best k lie in the k groups with the highest maxima, which are far cheaper to find.
        scores = jnp.pad(scores, [(0, 0), (0, -width % _GROUP)], constant_values=-jnp.inf)
        scores = scores.reshape(height, -1, _GROUP)
        groups = jnp.sort(lax.top_k(scores.max(2), k)[1])
        scores, places = lax.top_k(jnp.take_along_axis(scores, groups[..., None], 1).reshape(height, -1), k)
        columns = jnp.take_along_axis(groups, places // _GROUP, 1) * _GROUP + places % _GROUP
    else:
        scores, columns = lax.top_k(scores, min(k, width))
    scores, order = lax.top_k(jnp.hstack([best.scores, scores]), k)
    return Lists(jnp.take_along_axis(jnp.hstack([best.items, ids[columns]]), order, 1), scores)
