"""The answer to a request: ranked lists as arrays, a block of users or items at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.frame import Frame
from ncf_jax.serving.lists import LOWEST, NO_ITEM, Lists

COLUMNS, SIMILAR_COLUMNS = ["user", "item", "rank", "score"], ["item", "similar", "rank", "score"]


class Block(NamedTuple):
    """`names` are those of the first four columns. `lists` and `sources` have a line for each of `owners`."""

    names: list[str]
    owners: list[str]
    lists: Lists
    items: Vocabulary
    titles: Mapping[str, str] | None = None
    sources: NDArray[np.str_] | None = None

    def frame(self) -> Frame:
        """A row for each listed item. A score that is no number is None."""
        lines, ranks = present = np.nonzero(self.lists.items != NO_ITEM)
        items = self.items.ids(self.lists.items[present])
        # Rounded, to lose the long tail of digits that widening a float32 shows.
        scores = self.lists.scores[present].astype(np.float64).round(8).tolist()
        scores = [score if abs(score) < -LOWEST else None for score in scores]
        owners = [self.owners[line] for line in lines.tolist()]
        columns: dict[str, Any] = dict(
            zip(self.names, [owners, items, (ranks + 1).tolist(), scores], strict=True)
        )
        if self.sources is not None:
            columns["source"] = self.sources[lines].tolist()
        if self.titles is not None:
            columns["title"] = [self.titles.get(item) for item in items]
        return Frame(columns)
