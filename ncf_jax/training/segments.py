"""Arranges the pairs of one side for least squares, in NumPy and on all cores.

A program needs fixed shapes, and histories have any length. So each row's pairs are cut into segments of one of a few
lengths, and the segments are packed into chunks that hold whole rows and fit in a core's cache. A call takes a stack
of chunks. All sizes are rounded, so that a phase with somewhat more pairs can use the same programs.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.shapes import PADDING, AnyArray, Float, Int

# Rows with up to so many pairs are cut into segments of this length. Longer ones are summed over all devices.
LENGTHS = {48: 8, 8192: 32}
LONG_SEGMENT = 1024
FEWEST_ROWS = 8192  # for which a shorter length is worth compiling
SLOTS_IN_A_STACK = PAIRS_SORTED_AT_ONCE = 1 << 20


class Chunk(NamedTuple):
    """Stacked, each array has the axes `devices` and `chunks` in front, and any empty chunks come last."""

    rows: Int[AnyArray, "rows"]  # their places on this device or among the long rows, or PADDING
    owners: Int[AnyArray, "segments"]  # each segment's place in `rows`, or PADDING
    others: Int[AnyArray, "segments length"]  # rows of the other table
    weights: Float[AnyArray, "segments length"]  # 0 where there is no pair


class Segments(NamedTuple):
    """The stacks of one side, and each row's sum of weights. Row `r` is at `[r % devices, r // devices]`."""

    short: list[Chunk]
    long: list[Chunk]
    long_rows: NDArray[np.int32]
    degrees: Float[np.ndarray, "devices rows"]


class _Spans(NamedTuple):
    """One device's rows, or pieces of long rows: where each lies among the pairs, and its entry in `Chunk.rows`."""

    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class Arranger:
    """Makes the stacks of the `local` ones of all `devices`, and hands each to `keep` as soon as it is filled."""

    pool: Executor
    devices: int
    local: range
    chunk_pairs: int
    keep: Callable[[Chunk], Chunk]

    def __call__(self, pairs: Pairs) -> Segments:
        """The users of `pairs` are the rows to solve, and its values are the weights."""
        counts, short, fewest = pairs.counts(), [], 0
        for most, length in LENGTHS.items():
            is_taken = (counts > fewest) & (counts <= most)
            if np.count_nonzero(is_taken) > FEWEST_ROWS * (most < max(LENGTHS)):
                shares = self.pool.map(partial(self._own_rows, pairs, is_taken), range(self.devices))
                short += self._stacks(pairs, list(shares), length)
                fewest = most
        rows = np.flatnonzero(counts > max(LENGTHS)).astype(np.int32)
        long = self._stacks(pairs, self._dealt_pieces(pairs, rows), LONG_SEGMENT) if len(rows) else []

        degrees = np.zeros(-(-len(counts) // self.devices) * self.devices, np.float32)
        filled = np.flatnonzero(counts)
        degrees[filled] = np.add.reduceat(np.asarray(pairs.values), pairs.offsets[filled])
        return Segments(short, long, rows, degrees.reshape(-1, self.devices).T[self.local])

    def _own_rows(self, pairs: Pairs, is_taken: NDArray[np.bool_], device: int) -> _Spans:
        places = np.flatnonzero(is_taken[device :: self.devices])
        starts, ends = (pairs.offsets[first :: self.devices][places] for first in (device, device + 1))
        return _Spans(starts, ends - starts, places)

    def _dealt_pieces(self, pairs: Pairs, rows: NDArray[np.int32]) -> list[_Spans]:
        """The devices take turns, so that none has more than its share of a long row."""
        pieces = -(-(pairs.offsets[rows + 1] - pairs.offsets[rows]) // LONG_SEGMENT)
        labels = np.arange(len(rows)).repeat(pieces)
        starts = pairs.offsets[rows][labels] + LONG_SEGMENT * _ranges(np.zeros_like(pieces), pieces)
        columns = starts, np.minimum(pairs.offsets[rows + 1][labels] - starts, LONG_SEGMENT), labels
        return [
            _Spans(*(column[device :: self.devices] for column in columns)) for device in range(self.devices)
        ]

    def _stacks(self, pairs: Pairs, shares: list[_Spans], length: int) -> list[Chunk]:
        firsts = list(
            self.pool.map(lambda spans: np.append(0, np.cumsum(-(-spans.counts // length))), shares)
        )
        size, width = self._chunk_shape(shares, firsts, length)
        ends = [_pack(bounds, size, width) for bounds in firsts]
        chunks = max(map(len, ends)) - 1
        depth = min(_power_above(chunks, 4), max(SLOTS_IN_A_STACK // max(size * length, self.chunk_pairs), 1))

        def stack(first: int) -> Chunk:
            shape = len(self.local), depth
            result = Chunk(
                *(np.full((*shape, count), PADDING, np.int32) for count in (width, size)),
                *(np.zeros((*shape, size, length), kind) for kind in (np.int32, np.float32)),
            )
            for place, device in enumerate(self.local):
                if len(bounds := ends[device][first : first + depth + 1]) > 1:
                    _fill(Chunk(*(array[place] for array in result)), pairs, shares[device], bounds)
            return self.keep(result)

        return list(self.pool.map(stack, range(0, chunks, depth)))

    def _chunk_shape(self, shares: list[_Spans], firsts: list[AnyArray], length: int) -> tuple[int, int]:
        """Its segments, which the longest row must fit in, and its rows, which are enough for most chunks."""
        longest = max(spans.counts.max(initial=0) for spans in shares)
        size = min(self.chunk_pairs // length, _power_above(max(bounds[-1] for bounds in firsts), 4))
        size = max(size, _power_above(longest / length, 2))
        starts = (bounds[:-1].searchsorted(range(0, bounds[-1] + size, size)) for bounds in firsts)
        rows = np.quantile(np.concatenate([*map(np.diff, starts)]), 0.75, method="higher")
        step = max(_power_above(rows, 2) // 4, 1)
        return size, max(math.ceil(rows / step), 1) * step


def by_item(pairs: Pairs, num_items: int, pool: Executor) -> Pairs:
    """The same pairs with the two sides exchanged. Each block is sorted, and written behind the earlier ones' pairs."""
    size = max(PAIRS_SORTED_AT_ONCE, 4 * num_items)  # so that the counts stay small beside the pairs
    cuts = [*pairs.offsets.searchsorted(range(0, len(pairs), size)), pairs.num_users]
    items = [pairs.items[pairs.offsets[first] : pairs.offsets[stop]] for first, stop in pairwise(cuts)]
    counts = np.stack(
        [*pool.map(lambda some: np.bincount(some, minlength=num_items).astype(np.int32), items)]
    )
    offsets, ends = np.append(0, np.cumsum(counts.sum(0))), counts.cumsum(0)
    users, values = np.empty(len(pairs), np.int32), np.empty(len(pairs), np.float32)

    def write(block: int) -> None:
        first, stop = cuts[block : block + 2]
        order = items[block].astype(np.int64) << 32
        order |= np.arange(len(order))
        order.sort()  # which is several times as fast as an argsort
        order &= (1 << 32) - 1
        places = _ranges(offsets[:-1] + ends[block] - counts[block], counts[block])
        owners = np.arange(first, stop, dtype=np.int32).repeat(np.diff(pairs.offsets[first : stop + 1]))
        users[places] = owners[order]
        values[places] = np.asarray(pairs.values)[pairs.offsets[first] :][order]

    list(pool.map(write, range(len(items))))
    return Pairs(offsets, users, values=values)


def _pack(firsts: NDArray[np.int64], size: int, width: int) -> NDArray[np.int64]:
    """The first row of each chunk, and the end of the last. `firsts` holds each row's first segment."""
    ends = [0]
    while (first := ends[-1]) < len(firsts) - 1:
        ends.append(min(int(firsts.searchsorted(firsts[first] + size, "right")) - 1, first + width))
    return np.array(ends)


def _fill(stack: Chunk, pairs: Pairs, spans: _Spans, bounds: NDArray[np.int64]) -> None:
    """Writes the spans between each two `bounds` into a chunk of one device's stack."""
    starts, counts, labels = (column[bounds[0] : bounds[-1]] for column in spans)
    (_, size, length), bounds = stack.others.shape, bounds - bounds[0]
    chunks = np.arange(len(bounds) - 1).repeat(np.diff(bounds))
    places, segments = np.arange(len(chunks)) - bounds[chunks], -(-counts // length)
    firsts = np.cumsum(segments) - segments
    firsts += chunks * size - firsts[bounds[chunks]]
    stack.rows[chunks, places] = labels
    stack.owners.ravel()[_ranges(firsts, segments)] = places.repeat(segments)
    sources, slots = _ranges(starts, counts), _ranges(firsts * length, counts)
    stack.others.ravel()[slots] = pairs.items[sources]
    stack.weights.ravel()[slots] = np.asarray(pairs.values)[sources]


def _ranges(starts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """`counts` numbers from each of `starts` on, one range after another."""
    numbers = np.repeat(starts + counts - np.cumsum(counts), counts)
    numbers += np.arange(len(numbers))
    return numbers


def _power_above(number: float, base: int) -> int:
    return int(base ** math.ceil(math.log2(max(number, 1)) / math.log2(base)))
