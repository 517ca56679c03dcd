"""The link between external ids, which are text, and the rows of a table."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

UNKNOWN = -1
_MOST_IN_A_DICT = 1 << 16  # which is many times faster than a search, and takes about 120 bytes an id


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Distinct ids in UTF-8, ordered by length and then by bytes.

    That order depends on the ids alone, puts plain numbers in numeric order, and makes the ids of one length
    a sorted fixed-width array, which NumPy can search where it lies on disk.
    """

    text: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, ids: Iterable[str]) -> "Vocabulary":
        encoded = sorted({each.encode() for each in ids}, key=lambda each: (len(each), each))
        offsets = np.fromiter(accumulate(map(len, encoded), initial=0), np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[str]:
        text = self.text.data
        return (str(text[start:stop], "utf-8") for start, stop in pairwise(self.offsets.data))

    def __getitem__(self, row: int | slice) -> Any:
        rows = range(len(self))[row]
        return self.ids(rows) if isinstance(rows, range) else self.ids([rows])[0]

    def __contains__(self, each: object) -> bool:
        return bool(self.rows([str(each)])[0] != UNKNOWN)

    def __repr__(self) -> str:
        return f"<{len(self):,} ids>"

    def ids(self, rows: ArrayLike) -> list[str]:
        rows, text = np.asarray(rows, np.int64), self.text.data
        if len(rows) > len(self):  # then they repeat, and decoding each once is cheaper
            return list(map(list(self).__getitem__, rows.tolist()))
        bounds = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [str(text[start:stop], "utf-8") for start, stop in bounds]

    def rows(self, ids: Iterable[str | int]) -> NDArray[np.int32]:
        """The row of each id, or `UNKNOWN`."""
        groups: Iterable[tuple[int, Any, Any]]
        if isinstance(ids, Vocabulary):
            count = len(ids)
            groups = ((length, rows, ids._texts(length)) for length, rows in ids._spans.items())
        elif len(self) <= _MOST_IN_A_DICT:
            return np.fromiter(map(self._row_of.get, map(str, ids), repeat(UNKNOWN)), np.int32)
        else:
            encoded = [str(each).encode(errors="surrogatepass") for each in ids]
            count, places = len(encoded), defaultdict(list)
            for place, each in enumerate(encoded):
                places[len(each)].append(place)
            groups = ((length, some, [encoded[each] for each in some]) for length, some in places.items())
        rows = np.full(count, UNKNOWN, np.int32)
        for length, where, texts in groups:
            if length and length in self._spans:
                known, wanted = self._texts(length), np.asarray(texts, f"S{length}")
                found = known[:-1].searchsorted(wanted)
                rows[where] = np.where(known[found] == wanted, self._spans[length].start + found, UNKNOWN)
        return rows

    def where(self, keep: NDArray[np.bool_]) -> "Vocabulary":
        lengths = np.diff(self.offsets)
        return Vocabulary(
            self.text[np.repeat(keep, lengths)], np.concatenate([[0], np.cumsum(lengths[keep])])
        )

    def union(self, other: "Vocabulary") -> "Vocabulary":
        """This very one, if it has all of the other's ids."""
        added = self.rows(other) == UNKNOWN
        if not added.any():
            return self
        groups = []
        for length in sorted({*self._spans, *other._spans} - {0}):
            ours = self._texts(length)
            theirs = other._texts(length)[added[other._spans.get(length, slice(0))]]
            groups.append(np.insert(ours, ours.searchsorted(theirs), theirs))
        lengths = np.repeat([each.itemsize for each in groups], list(map(len, groups)))
        text = np.concatenate([each.view(np.uint8) for each in groups])
        return Vocabulary(text, np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64))

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return {text: row for row, text in enumerate(self) if text}

    @cached_property
    def _spans(self) -> dict[int, slice]:
        """The rows of the ids of each length."""
        spans, first, offsets = {}, 0, self.offsets.data

        def length_of(row: int) -> int:
            return offsets[row + 1] - offsets[row]

        while first < len(self):
            stop = bisect_right(range(len(self)), length_of(first), first, key=length_of)
            spans[length_of(first)], first = slice(first, stop), stop
        return spans

    def _texts(self, length: int) -> NDArray[np.bytes_]:
        rows = self._spans.get(length, slice(0, 0))
        return self.text[self.offsets[rows.start] : self.offsets[rows.stop]].view(f"S{length}")


NO_IDS = Vocabulary.of([])
