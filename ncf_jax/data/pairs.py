"""A set of (user, item) pairs, grouped by user."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

PAIRS_PER_RANGE = 2_000_000
_SHORT = 512  # entries, which an argsort sorts sooner than they are packed


def distinct(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Like `np.unique`, whose hash table is many times slower than a sort on millions of keys."""
    keys = np.sort(keys, axis=None)
    return keys[starts_of_runs(keys)]


def starts_of_runs(keys: NDArray[np.integer]) -> NDArray[np.bool_]:
    """True where a key differs from the one before it."""
    starts = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=starts[1:])
    return starts


def user_ranges(offsets: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Cuts the users into (first, stop) ranges of about `PAIRS_PER_RANGE` pairs, to bound working memory."""
    cuts = np.searchsorted(offsets, np.arange(PAIRS_PER_RANGE, offsets[-1], PAIRS_PER_RANGE))
    return pairwise([0, *sorted({*cuts.tolist(), len(offsets) - 1})])


@dataclass(frozen=True, eq=False)
class Ragged:
    """Entries grouped by user: user `u` has `items[offsets[u] : offsets[u + 1]]`.

    `times` (microseconds since 1970, UTC) and `values` run beside `items` where the data has them.
    Some methods take a shorter way for one user, since in a live request each call of NumPy counts.
    """

    offsets: NDArray[np.int64]
    items: NDArray[np.int32]
    times: NDArray[np.int64] | None = None
    values: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.items)

    @property
    def num_users(self) -> int:
        return len(self.offsets) - 1

    def counts(self) -> NDArray[np.int64]:
        return self.offsets[1:] - self.offsets[:-1]

    def users(self) -> NDArray[np.int32]:
        """The user of each entry."""
        if self.num_users == 1:
            return np.zeros(len(self), np.int32)
        return np.arange(self.num_users, dtype=np.int32).repeat(self.counts())

    def of_users(self, users: NDArray[np.integer]) -> Self:
        """The items of the given users, who are numbered from 0 in the order given."""
        if len(users) == 1:
            start, stop = self.offsets[users[0] : users[0] + 2].tolist()
            return self._picked(np.array([0, stop - start]), np.arange(start, stop))
        counts = self.offsets[users + 1] - self.offsets[users]
        return self._picked(np.concatenate([[0], np.cumsum(counts)]), self.indices(users))

    def indices(self, users: NDArray[np.integer]) -> NDArray[np.int64]:
        """Where the entries of the given users lie, in the order given."""
        starts = self.offsets[users]
        counts = self.offsets[users + 1] - starts
        return np.arange(counts.sum()) + np.repeat(starts + counts - np.cumsum(counts), counts)

    def at(self, indices: NDArray[np.int64]) -> Self:
        """The entries at these rising indices, over the same users."""
        return self._picked(indices.searchsorted(self.offsets), indices)

    def renumbered(self, users: NDArray[np.int32], items: NDArray[np.int32], num_users: int) -> Self:
        """Over larger vocabularies, in which the ids have these rows. Their order stays."""
        offsets = self.offsets[users.searchsorted(np.arange(num_users + 1))]
        return replace(self, offsets=offsets, items=items[self.items])

    def bare(self) -> Self:
        """The items alone, so that work on them does not read the rest."""
        return type(self)(self.offsets, self.items)

    def where(self, keep: NDArray[np.bool_]) -> Self:
        """The entries marked in `keep`, over the same users."""
        if keep.all():
            return self
        if len(self) <= PAIRS_PER_RANGE:
            return self.at(keep.nonzero()[0])
        offsets = np.zeros_like(self.offsets)
        for first, stop in user_ranges(self.offsets):
            bounds = self.offsets[first : stop + 1]
            kept_before = np.concatenate([[0], np.cumsum(keep[bounds[0] : bounds[-1]])])
            offsets[first : stop + 1] = offsets[first] + kept_before[bounds - bounds[0]]
        return self._picked(offsets, keep)

    def ranges(self) -> Iterator[tuple[int, slice, Self]]:
        """Views of `user_ranges`, each with its first user and the place of its entries."""
        if self.num_users <= 2:
            yield 0, slice(0, len(self)), self
            return
        for first, stop in user_ranges(self.offsets):
            span = slice(self.offsets[first], self.offsets[stop])
            yield first, span, self._picked(self.offsets[first : stop + 1] - span.start, span)

    @classmethod
    def concatenated(cls, ranges: Iterable[Self]) -> Self:
        """The users of one range after those of another."""
        some = list(ranges)
        if len(some) == 1:
            return some[0]
        columns = {name: np.concatenate([getattr(part, name) for part in some]) for name in some[0].columns()}
        return cls(np.cumsum(np.concatenate([[0], *(part.counts() for part in some)])), **columns)

    def places_from_end(self) -> NDArray[np.int64]:
        """For each entry, how many of the same user's follow it."""
        return (self.offsets[1:] - 1).repeat(self.counts()) - np.arange(len(self))

    def by_item(self) -> Self:
        return self._picked(self.offsets, self.order_by(self.items.view(np.uint32)))

    def order_by(self, keys: NDArray[np.unsignedinteger]) -> NDArray[np.int64]:
        """The indices that sort each user's entries by their `keys`. Equal ones keep their order."""
        if self.num_users == 1 and len(self) <= _SHORT:
            return keys.argsort(kind="stable")
        if keys.itemsize == 8:
            order = self.order_by(keys.astype(np.uint32))  # the lower half
            return order[self.order_by((keys[order] >> 32).astype(np.uint32))]
        counts = self.counts()
        bits = int(counts.max(initial=0)).bit_length()
        if self.num_users.bit_length() + bits > 31:
            return np.lexsort((keys, self.users()))
        # Sorting whole numbers that end in their place is several times as fast as an argsort.
        starts = self.offsets[:-1]
        packed = ((np.arange(self.num_users) << 32 + bits) - starts).repeat(counts)
        packed += np.arange(len(self))
        packed |= np.left_shift(keys, bits, dtype=np.int64)
        packed.sort()
        packed &= (1 << bits) - 1
        packed += starts.repeat(counts)
        return packed

    def keys(self) -> NDArray[np.int64]:
        """A number for each entry, which orders them by user and then by item."""
        if self.num_users == 1:
            return self.items.astype(np.int64)
        return (np.arange(self.num_users) << 32).repeat(self.counts()) | self.items

    def columns(self) -> dict[str, NDArray[Any]]:
        """The arrays that have a number for each entry, by name."""
        return {name: array for name, array in vars(self).items() if array is not None and name != "offsets"}

    def _picked(self, offsets: NDArray[np.int64], index: NDArray[Any] | slice) -> Self:
        return type(self)(offsets, **{name: array[index] for name, array in self.columns().items()})


@dataclass(frozen=True, eq=False)
class Pairs(Ragged):
    """Distinct pairs of rows. Each user's items stand in rising order."""

    @classmethod
    def of(cls, users: ArrayLike, items: ArrayLike, num_users: int) -> "Pairs":
        """From two columns of rows, in any order and with any repeats."""
        return cls.of_keys(
            num_users, distinct(np.asarray(users, np.int64) << 32 | np.asarray(items, np.int64))
        )

    @classmethod
    def of_keys(cls, num_users: int, keys: NDArray[np.int64], **columns: Any) -> "Pairs":
        """From distinct rising `keys`, with any times and values beside them."""
        return cls(keys.searchsorted(np.arange(num_users + 1) << 32), keys.astype(np.int32), **columns)

    @classmethod
    def empty(cls, num_users: int) -> "Pairs":
        return cls(np.zeros(num_users + 1, np.int64), np.zeros(0, np.int32))

    def union(self, *others: "Pairs") -> "Pairs":
        """Times and values are kept where all parts have them. A repeated pair has those of the first."""
        parts = (self, *others)
        names = [name for name in self.columns() if all(getattr(part, name) is not None for part in others)]
        filled = [part for part in parts if len(part)] or [self]
        columns = {name: np.concatenate([getattr(part, name) for part in filled]) for name in names}
        if len(filled) == 1 and filled[0].num_users == self.num_users:
            return Pairs(filled[0].offsets, **columns)
        keys = np.concatenate([part.keys() for part in filled])
        order = keys.argsort(kind="stable")  # which merges sorted runs
        order = order[starts_of_runs(keys[order])]
        offsets = keys[order].searchsorted(np.arange(self.num_users + 1) << 32)
        return Pairs(offsets, **{name: array[order] for name, array in columns.items()})

    def find(self, users: ArrayLike, items: ArrayLike) -> NDArray[np.int64]:
        """The index of each of the given pairs, or -1. The two arguments broadcast."""
        return _places(self.keys(), np.asarray(users, np.int64) << 32 | np.asarray(items, np.int64))

    def places_of(self, others: "Pairs") -> NDArray[np.int64]:
        """As `find`, for pairs of the same users. It searches for whichever are fewer."""
        if len(others) <= len(self):
            return _places(self.keys(), others.keys())
        places = np.full(len(others) + 1, -1)
        places[_places(others.keys(), self.keys())] = np.arange(len(self))
        return places[:-1]

    def has(self, others: "Pairs") -> NDArray[np.bool_]:
        return self.places_of(others) >= 0

    def contains(self, users: ArrayLike, items: ArrayLike) -> NDArray[np.bool_]:
        return self.find(users, items) >= 0


def _places(keys: NDArray[np.int64], wanted: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index of each wanted key among the rising `keys`, or -1."""
    if not len(keys):
        return np.full(wanted.shape, -1)
    places = keys.searchsorted(wanted)
    return np.where(keys.take(places, mode="clip") == wanted, places, -1)
