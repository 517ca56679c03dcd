"""The answer to a request: ranked lists as arrays, a block of users or items at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.frame import Frame
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Lists, Rows
from ncf_jax.serving.formats import encoded
from ncf_jax.serving.reasons import REASONS, Reasons

COLUMNS, SIMILAR_COLUMNS = ["user", "item", "rank", "score"], ["item", "similar", "rank", "score"]
OPTIONAL_COLUMNS = {"source", "title", "reason", "because_of"}


class TextColumn(NamedTuple):
    """A dictionary-encoded column. `dictionary` has the text of each code, or gives those of an array of codes."""

    codes: Rows
    dictionary: Vocabulary | Callable[[Rows], Sequence[str | None]]

    @classmethod
    def of(cls, codes: Rows, texts: Sequence[str]) -> "TextColumn":
        return cls(codes, lambda some: [texts[code] for code in some.tolist()])

    def tolist(self) -> Sequence[str | None]:
        known = self.dictionary
        return known.ids(self.codes) if isinstance(known, Vocabulary) else known(self.codes)

    def to_arrow(self) -> pa.DictionaryArray:
        """With only the texts that occur."""
        codes, known = pa.array(self.codes).dictionary_encode(), self.dictionary
        if isinstance(known, Vocabulary):
            buffers = pa.py_buffer(known.offsets), pa.py_buffer(known.text)
            texts = pa.LargeStringArray.from_buffers(len(known), *buffers).take(codes.dictionary)
        else:
            texts = pa.array(map(encoded, known(codes.dictionary.to_numpy())), pa.large_string())
        return pa.DictionaryArray.from_arrays(codes.indices, texts)


class Block(NamedTuple):
    """`names` are those of the first four columns. `lists` and `sources` have a line for each of `owners`."""

    names: list[str]
    owners: list[str]
    lists: Lists
    items: Vocabulary
    titles: Mapping[str, str] | None = None
    sources: NDArray[np.str_] | None = None
    reasons: Reasons | None = None

    def columns(self) -> dict[str, Any]:
        """Arrays of numbers and `TextColumn`, with a row for each listed item. A score that is no number is NaN."""
        lines, ranks = present = np.nonzero(self.lists.items != NO_ITEM)
        items, scores = self.lists.items[present], self.lists.scores[present]
        # Rounded, to lose the long tail of digits that widening a float32 shows.
        scores = np.where(abs(scores) < -LOWEST, scores.astype(np.float64).round(8), np.nan)
        first = [TextColumn.of(lines, self.owners), TextColumn(items, self.items), ranks + 1, scores]
        columns: dict[str, Any] = dict(zip(self.names, first, strict=True))
        if self.sources is not None:
            columns["source"] = TextColumn.of(lines, self.sources.tolist())
        if (titles := self.titles) is not None:
            columns["title"] = TextColumn(items, lambda rows: list(map(titles.get, self.items.ids(rows))))
        if self.reasons is not None:
            columns["reason"] = TextColumn.of(self.reasons.codes[present], REASONS)
            columns["because_of"] = TextColumn(self.reasons.items[present], self._ids_or_none)
        return columns

    def _ids_or_none(self, rows: Rows) -> list[str | None]:
        return [None if row == NO_ITEM else self.items[row] for row in rows.tolist()]

    def frame(self) -> Frame:
        columns = self.columns()
        columns["score"] = np.where(np.isnan(columns["score"]), np.array(None), columns["score"])
        return Frame({name: column.tolist() for name, column in columns.items()})

    def table(self) -> pa.Table:
        def to_arrow(cells: Any) -> pa.Array:
            return (
                cells.to_arrow() if isinstance(cells, TextColumn) else pa.array(cells, mask=np.isnan(cells))
            )

        return pa.table({name: to_arrow(cells) for name, cells in self.columns().items()})

    def part(self, number: int, parts: int) -> "Block":
        """Only the rows of every `parts`-th owner, from this `number` on."""
        is_own = np.arange(len(self.owners))[:, None] % parts == number
        return self._replace(lists=self.lists._replace(items=np.where(is_own, self.lists.items, NO_ITEM)))
