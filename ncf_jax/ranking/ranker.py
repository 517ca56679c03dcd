"""Scores on the devices: the exact top K of a whole catalogue, or given pairs. Memory is bounded in both."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.fast_paths import Factors, FastPaths
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import AXIS, all_gather, local_slice
from ncf_jax.parallel.placement import Placement, padded
from ncf_jax.parallel.tables import PADDING, rows_of
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Bias, Lists
from ncf_jax.ranking.products import in_lines
from ncf_jax.shapes import Float, Int

# Takes the network's weights, user vectors `[n, width]` and item vectors `[m, width]` or `[n, m, width]`.
Score = Callable[[Any, Array, Array], Array]

_SCORES_PER_CALL, _ENTRIES_PER_CALL, _MOST_USERS_PER_CALL = 1 << 27, 1 << 17, 1024
_PAIRS_PER_DEVICE, _PAIRS_PER_LINE = 1 << 14, 50
_EXCLUDED_PER_CALL, _EXCLUDED_PER_PIECE = 1 << 18, 512
_GROUP = 16

# Held while a program with collectives runs, since those of two threads could wait for each other.
DEVICES = threading.RLock()


class Excluded(NamedTuple):
    """The pairs that one call leaves out of its lists, by user and padded to a fixed length."""

    offsets: Int[Array | np.ndarray, "users+1"]
    users: Int[Array | np.ndarray, "pairs"]
    items: Int[Array | np.ndarray, "pairs"]

    @classmethod
    def of(cls, pairs: Pairs, num_users: int) -> "Excluded":
        # A power of two keeps the programs few. The last piece may reach beyond the pairs.
        length = max(_EXCLUDED_PER_CALL, 1 << (len(pairs) - 1).bit_length()) + _EXCLUDED_PER_PIECE
        offsets = padded(pairs.offsets.astype(np.int32), num_users + 1, len(pairs))
        return cls(offsets, padded(pairs.users(), length, PADDING), padded(pairs.items, length))


class Ranker:
    """Compiled programs for one model's shape. The weights come with each call, as training changes them."""

    def __init__(
        self,
        score: Score,
        num_items: int,
        placement: Placement,
        tile: tuple[int, int],
        factors: Factors | None = None,
    ) -> None:
        self.score, self.num_items, self.placement = score, num_items, placement
        self.tile, self.factors = tile, factors
        self._programs: dict[Any, Any] = {}

    @staticmethod
    def of(net: NeuMF, placement: Placement, paths: FastPaths) -> "Ranker":
        def score(network: Any, users: Array, items: Array) -> Array:
            if placement.devices.hardware.fits_cache and paths.all_pairs and items.ndim == 2:
                return paths.all_pairs(network, users, items)
            return net.score(network, users, items)

        return Ranker(score, net.num_items, placement, tile_for(net.hidden_units(), placement), paths.factors)

    @staticmethod
    def of_cosines(width: int | None, num_items: int, placement: Placement) -> "Ranker":
        """Ranks items by the cosine of the first `width` numbers of their vectors."""

        def unit(_: Any, vectors: Array) -> Array:
            vectors = vectors[..., :width]
            return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)

        def cosines(_: Any, some: Array, others: Array) -> Array:
            axes = "nw,mw->nm" if others.ndim == 2 else "nw,nmw->nm"
            return jnp.einsum(axes, unit(_, some), unit(_, others))

        return Ranker(cosines, num_items, placement, tile_for(0, placement), Factors.exact(unit, unit))

    def users_per_call(self, k: int) -> int:
        k = min(k, self.num_items)
        users = min(_SCORES_PER_CALL * self.placement.devices.count // self.num_items, _ENTRIES_PER_CALL // k)
        return max(min(users, _MOST_USERS_PER_CALL) // self.tile[0], 1) * self.tile[0]

    def top_k(
        self,
        network: Any,
        items: Array,
        users: Float[np.ndarray, "users width"],
        excluded: Pairs,
        k: int,
        *,
        eligible: NDArray[np.bool_] | None = None,
        bias: Bias = None,
        evaluating: bool = False,
    ) -> tuple[Lists, NDArray[np.float32]]:
        """The best `k` items that are `eligible` and not `excluded`, for each of the given user vectors.

        Equal scores go to the lower row, and NaN comes last. When `evaluating`, NaN comes first, and the
        scores of the excluded pairs are returned too, from the very arithmetic that scored their competitors.
        """
        k = min(k, self.num_items)
        size = self.users_per_call(k)
        program = self.program(self._top, 5, k=k, evaluating=evaluating)
        lists, excluded_scores = Lists.empty(len(users), k), np.empty(len(excluded) * evaluating, np.float32)
        for first, stop in _calls(excluded, size):
            part = excluded.of_users(np.arange(first, stop))
            rows = padded(users[first:stop], size)
            rules = Excluded.of(part, size), eligible, bias
            results = program(items, network, rows, np.int32(stop - first), *rules)
            scores, best, of_excluded = map(np.asarray, results)
            lists.scores[first:stop], lists.items[first:stop] = scores[: stop - first], best[: stop - first]
            if evaluating:
                excluded_scores[excluded.offsets[first] : excluded.offsets[stop]] = of_excluded[: len(part)]
        return lists, excluded_scores

    def pair_scores(
        self, network: Any, items: Array, users: Float[np.ndarray, "users width"], pairs: Pairs
    ) -> NDArray[np.float32]:
        """The score of each pair, whose users number the given user vectors.

        Item `r` is scored on device `r % devices`, where a sharded table holds it, so that only scores are sent.
        """
        count = self.placement.devices.count
        # A user's pairs fill lines of one width, so that the work on the user is shared along each.
        width = 1 if len(pairs) < 16 * pairs.num_users else -(-_PAIRS_PER_LINE // max(count // 2, 1))
        size, program = self._lines_per_call(width), self.program(self._lines, 2)
        shares = [pairs.items % count == device for device in range(count)]
        matrices, owners, cells = zip(*(in_lines(pairs.where(share), width) for share in shares), strict=True)

        results = np.empty((count, -(-max(map(len, owners)) // size) * size, width), np.float32)
        for start in range(0, results.shape[1], size):
            part = slice(start, start + size)
            vectors = users[np.concatenate([padded(rows[part], size) for rows in owners])]
            matrix = np.concatenate([padded(lines[part], size, PADDING) for lines in matrices])
            results[:, part] = np.asarray(program(items, network, vectors, matrix)).reshape(
                count, size, width
            )
        scores = np.empty(len(pairs), np.float32)
        for share, result, filled in zip(shares, results, cells, strict=True):
            scores[share] = result.ravel()[filled]
        return scores

    def _lines_per_call(self, width: int) -> int:
        """For each device."""
        return _PAIRS_PER_DEVICE * min(self.placement.devices.hardware.serving_scale, 16) // width

    def program(self, method: Callable[..., Any], arguments: int, **static: Any) -> Any:
        """`method` under `pmap`. It takes the items, the network and `arguments` more."""
        key, devices = (method.__name__, *static.values()), self.placement.devices
        if key not in self._programs:
            axes = (self.placement.tables.axis, None, *[None] * arguments)
            # A GPU would otherwise round the products' inputs to ten bits.
            exact = jax.default_matmul_precision("highest")(partial(method, **static))
            self._programs[key] = devices.pmap(exact, axes, None)
        return self._programs[key]

    def _lines(self, table: Array, network: Any, users: Array, matrix: Array) -> Array:
        rows = rows_of(table, self.placement.tables.place(local_slice(matrix).ravel()))
        rows = rows.reshape(*local_slice(matrix).shape, -1)
        return all_gather(self.score(network, local_slice(users), rows).astype(jnp.float32))

    def _top(
        self,
        table: Array,
        network: Any,
        users: Array,
        count: Array,
        excluded: Excluded,
        eligible: Array | None,
        bias: Array | None = None,
        *,
        k: int,
        evaluating: bool,
    ) -> tuple[Array, Array, Array]:
        """Each device walks its share of the catalogue tile by tile, and the devices' lists are merged.

        On a GPU, a loop whose bound is known only at run time makes the host wait at every iteration. So there
        all trip counts are static: a call ranks its padding too, and each of its large tiles passes over all
        of its excluded pairs at once. A CPU waits for nobody and has small tiles, so it skips what it can.
        """
        is_dynamic = self.placement.devices.hardware.dynamic_loops
        tables, height = self.placement.tables, self.tile[0]
        first, length = tables.share(self.num_items)
        tiles = -(-length // max(self.tile[1], 16 * k))
        width = min(-(-length // (tiles * _GROUP)) * _GROUP, len(table))

        def one_tile(top: Array, tile: Array, carry: tuple[Lists, Array]) -> tuple[Lists, Array]:
            best, of_excluded = carry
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
            if bias is not None:
                raw += bias.at[ids].get(mode="clip")[None]
            scores = jnp.where(jnp.isnan(raw), jnp.inf if evaluating else LOWEST, jnp.maximum(raw, LOWEST))
            scores = jnp.where(live[None], scores, -jnp.inf)

            def exclude(start: Array | int, size: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                """Takes those of `size` excluded pairs that lie in this tile out of its scores."""
                scores, of_excluded = carry
                user, item = (lax.dynamic_slice_in_dim(array, start, size) for array in excluded[1:])
                row, place = user - top, tables.place(item)
                end = jnp.minimum(left + width, first + length)
                here = (row >= 0) & (row < height) & (place >= wanted) & (place < end)
                row, column = jnp.where(here, row, height), place - left
                if evaluating:
                    spots = jnp.where(here, start + jnp.arange(size), PADDING)
                    of_excluded = of_excluded.at[spots].set(raw.at[row, column].get(mode="clip"), mode="drop")
                return scores.at[row, column].set(-jnp.inf, mode="drop"), of_excluded

            if is_dynamic:
                start, size = excluded.offsets[top], _EXCLUDED_PER_PIECE
                pieces = -(-(excluded.offsets[top + height] - start) // size)
                scores, of_excluded = lax.fori_loop(
                    0,
                    pieces,
                    lambda piece, carry: exclude(start + piece * size, size, carry),
                    (scores, of_excluded),
                )
            else:
                scores, of_excluded = exclude(0, len(excluded.items), (scores, of_excluded))
            return _merged(best, scores, ids), of_excluded

        def one_strip(strip: Array, carry: tuple[Lists, Array]) -> tuple[Lists, Array]:
            lists, of_excluded = carry
            top = strip * height
            best, of_excluded = lax.fori_loop(
                0, tiles, partial(one_tile, top), (_nothing(height, k), of_excluded)
            )
            updated = (
                lax.dynamic_update_slice_in_dim(*pair, top, 0) for pair in zip(lists, best, strict=True)
            )
            return Lists(*updated), of_excluded

        start = (_nothing(len(users), k), jnp.zeros(len(excluded.items) if evaluating else 1))
        strips = -(-count // height) if is_dynamic else len(users) // height
        lists, of_excluded = lax.fori_loop(0, strips, one_strip, start)
        items, scores = best_of_devices(lists, k)
        return scores, items, lax.psum(of_excluded, AXIS) if lax.axis_size(AXIS) > 1 else of_excluded


def tile_for(hidden_units: int, placement: Placement) -> tuple[int, int]:
    """Users by items. On a CPU, a tile's activations should stay in the cache."""
    height, width = (16, 4096) if hidden_units else (128, 131072)
    if placement.devices.hardware.fits_cache:
        return height, max(width * 64 // max(hidden_units, 64), 256)
    return 256, max(2**20 // (8 + hidden_units), 256)


def _calls(excluded: Pairs, most_users: int) -> Iterator[tuple[int, int]]:
    """Ranges of users. One who has more excluded pairs than a call usually holds gets a call alone."""
    first, offsets = 0, excluded.offsets
    while first < excluded.num_users:
        fitting = int(np.searchsorted(offsets, offsets[first] + _EXCLUDED_PER_CALL, "right")) - 1
        stop = min(first + most_users, max(fitting, first + 1))
        yield first, stop
        first = stop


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


def best_of_devices(lists: Lists, k: int) -> Lists:
    items, scores = lists
    if lax.axis_size(AXIS) > 1:
        falling, items = lax.sort((-all_gather(scores, 1), all_gather(items, 1)), num_keys=2)
        scores, items = -falling[:, :k], items[:, :k]
    return Lists(jnp.where(scores == -jnp.inf, NO_ITEM, items), scores)
