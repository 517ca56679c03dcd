"""The link between external ids, which are text, and the rows of a table."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

UNKNOWN = -1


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
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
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
        bounds = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        return [str(text[start:stop], "utf-8") for start, stop in bounds]

    def rows(self, ids: Iterable[str | int]) -> NDArray[np.int32]:
        """The row of each id, or `UNKNOWN`."""
        encoded = np.array([str(each).encode(errors="surrogatepass") for each in ids], object)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        rows = np.full(len(encoded), UNKNOWN, np.int32)
        for length in np.unique(lengths).tolist():
            first, stop = self._first_of_length(length), self._first_of_length(length + 1)
            if length and first < stop:
                known = self.text[self.offsets[first] : self.offsets[stop]].view(f"S{length}")
                wanted = encoded[lengths == length].astype(known.dtype)
                found = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
                rows[lengths == length] = np.where(known[found] == wanted, first + found, UNKNOWN)
        return rows

    def union(self, other: "Vocabulary") -> "Vocabulary":
        """This very one, if it has all of the other's ids."""
        added = other.ids(np.flatnonzero(self.rows(other) == UNKNOWN))
        return Vocabulary.of([*self, *added]) if added else self

    def _first_of_length(self, length: int) -> int:
        return bisect_left(
            range(len(self)), length, key=lambda row: self.offsets[row + 1] - self.offsets[row]
        )
