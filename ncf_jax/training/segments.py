"""Arranges the pairs of one side for least squares, in NumPy.

A program needs fixed shapes, and histories have any length. So each row's pairs are cut into segments of one of a few
lengths, and the segments are packed into chunks that hold whole rows and fit in a core's cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.shapes import PADDING, AnyArray, Float, Int

# Rows with up to so many pairs are cut into segments of this length. Longer ones are summed over all devices.
LENGTHS = {16: 4, 256: 16, 8192: 64}
LONG_SEGMENT = 1024
# A length with a smaller share of the pairs is not worth compiling for.
LEAST_SHARE = 0.03
SLOTS_AT_ONCE = 1 << 18


class Chunk(NamedTuple):
    rows: Int[AnyArray, "rows"]  # their places on this device, or PADDING
    owners: Int[AnyArray, "segments"]  # each segment's place in `rows`, or among the long rows
    others: Int[AnyArray, "segments length"]  # rows of the other table
    weights: Float[AnyArray, "segments length"]  # 0 where there is no pair


class Segmented(NamedTuple):
    """A window, with stacked chunks for each length of segment."""

    short: tuple[Chunk, ...]
    long: Chunk | None


class _Layout(NamedTuple):
    """Chunks `[devices, chunks, ...]` that say only where their segments lie among the pairs."""

    length: int
    rows: NDArray[np.int32]
    owners: NDArray[np.int32]
    starts: NDArray[np.int64]
    counts: NDArray[np.int16]

    @property
    def segments(self) -> tuple[AnyArray, ...]:
        return self.owners, self.starts, self.counts


@dataclass(frozen=True)
class Segments:
    """Of `pairs`, whose users are the rows to solve and whose values are the weights."""

    pairs: Pairs
    long_rows: NDArray[np.int32]
    short: list[_Layout]
    long: _Layout | None
    windows: int

    @classmethod
    def of(cls, pairs: Pairs, devices: int, windows: int, chunk_pairs: int) -> "Segments":
        counts, short, fewest = pairs.counts(), [], 0
        for most, length in LENGTHS.items():
            rows = np.flatnonzero((counts > fewest) & (counts <= most))
            if counts[rows].sum() > LEAST_SHARE * len(pairs) * (most < max(LENGTHS)):
                shares = [rows[rows % devices == device] for device in range(devices)]
                short.append(_short_layout(pairs.offsets, shares, length, chunk_pairs // length, windows))
                fewest = most
        rows = np.flatnonzero(counts > max(LENGTHS))
        long = _long_layout(pairs.offsets, rows, devices, chunk_pairs, windows) if len(rows) else None
        return cls(pairs, rows.astype(np.int32), short, long, windows)

    def window(self, index: int, devices: slice) -> Segmented:
        """For these devices. All windows have the same shapes."""

        def filled(layout: _Layout) -> Chunk:
            rows, owners, starts, counts = (array[devices, index :: self.windows] for array in layout[1:])
            return Chunk(rows, owners, *self._slots(starts, counts, layout.length))

        return Segmented(tuple(map(filled, self.short)), filled(self.long) if self.long else None)

    def _slots(self, starts: AnyArray, counts: AnyArray, length: int) -> tuple[AnyArray, AnyArray]:
        assert self.pairs.values is not None
        shape, starts, counts, slots = (
            (*starts.shape, length),
            starts.ravel(),
            counts.ravel(),
            np.arange(length),
        )
        others, weights = (np.empty((len(starts), length), kind) for kind in (np.int32, np.float32))
        for first in range(0, len(starts), SLOTS_AT_ONCE // length):
            block = slice(first, first + SLOTS_AT_ONCE // length)
            is_pair = slots < counts[block, None]
            places = (starts[block, None] + slots) * is_pair
            others[block], weights[block] = self.pairs.items[places], self.pairs.values[places] * is_pair
        return others.reshape(shape), weights.reshape(shape)


def by_item(pairs: Pairs, num_items: int) -> Pairs:
    """The same pairs with the two sides exchanged."""
    assert pairs.values is not None
    bits = len(pairs).bit_length()
    order = pairs.items.astype(np.int64) << bits
    order |= np.arange(len(pairs))
    order.sort()  # which is several times as fast as an argsort
    offsets = order.searchsorted(np.arange(num_items + 1) << bits)
    order &= (1 << bits) - 1
    return Pairs(offsets, pairs.users()[order], values=pairs.values[order])


def _cut(offsets: AnyArray, rows: AnyArray, length: int) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """Each row's first segment; and each segment's place in `rows`, first pair and number of pairs."""
    segments = -(-(offsets[rows + 1] - offsets[rows]) // length)
    firsts, owners = np.append(0, np.cumsum(segments)), np.arange(len(rows)).repeat(segments)
    starts = (offsets[rows] - firsts[:-1] * length)[owners] + np.arange(len(owners)) * length
    return firsts, owners, starts, np.minimum(offsets[rows + 1][owners] - starts, length)


def _short_layout(offsets: AnyArray, shares: list[AnyArray], length: int, size: int, windows: int) -> _Layout:
    """`shares` holds each device's rows, and a chunk has about `size` segments."""
    cut = [_cut(offsets, rows, length) for rows in shares]
    size = min(size, -(-max(firsts[-1] for firsts, *_ in cut) // windows))
    size = max(size, *(np.diff(firsts).max(initial=0) for firsts, *_ in cut))
    bounds = [_pack(firsts, size) for firsts, *_ in cut]
    shape = len(shares), -(-(max(map(len, bounds)) - 1) // windows) * windows
    width = max(np.diff(ends).max(initial=1) for ends in bounds)
    layout = _empty(length, shape, width, size, width - 1)
    for device, (rows, (firsts, owners, starts, counts), ends) in enumerate(
        zip(shares, cut, bounds, strict=True)
    ):
        chunks = np.arange(len(ends) - 1).repeat(np.diff(ends))
        places = np.arange(len(rows)) - ends[chunks]
        layout.rows[device, chunks, places] = rows // len(shares)
        at = (chunks * size - firsts[ends[chunks]])[owners] + np.arange(len(owners))
        for array, values in zip(layout.segments, (places[owners], starts, counts), strict=True):
            array[device].ravel()[at] = values
    return layout


def _pack(firsts: AnyArray, size: int) -> AnyArray:
    """The first row of each chunk, and the end of the last."""
    ends = [0]
    while ends[-1] < len(firsts) - 1:
        ends.append(firsts.searchsorted(firsts[ends[-1]] + size, "right") - 1)
    return np.array(ends)


def _long_layout(offsets: AnyArray, rows: AnyArray, devices: int, chunk_pairs: int, windows: int) -> _Layout:
    """These rows' segments are dealt to the devices in turn, so that no device has more than its share."""
    _, *columns = _cut(offsets, rows, LONG_SEGMENT)
    share = -(-len(columns[0]) // (devices * windows))
    size = min(max(chunk_pairs // LONG_SEGMENT, 1), share)
    layout = _empty(LONG_SEGMENT, (devices, -(-share // size) * windows), 1, size, PADDING)
    at, device = np.divmod(np.arange(len(columns[0])), devices)
    for array, values in zip(layout.segments, columns, strict=True):
        array.reshape(devices, -1)[device, at] = values
    return layout


def _empty(length: int, shape: tuple[int, int], width: int, size: int, owner: int) -> _Layout:
    rows, owners = np.full((*shape, width), PADDING, np.int32), np.full((*shape, size), owner, np.int32)
    return _Layout(length, rows, owners, np.zeros(owners.shape, np.int64), np.zeros(owners.shape, np.int16))
