"""The users for some items, as blocks like those of any other lists."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ncf_jax import console
from ncf_jax.ranking.audiences import Audiences
from ncf_jax.ranking.lists import Lists, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.serving.blocks import Block

COLUMNS, K = ["item", "rank", "user", "score"], 1000
_ITEMS_AT_ONCE = 32


class _Audience(Block):
    """Its lists belong to items, and hold users."""

    def columns(self) -> dict[str, Any]:
        columns = super().columns()
        return {name: columns[name] for name in COLUMNS}


def answer(model: Model, rows: Rows, k: int, keep_seen: bool) -> Iterator[Block]:
    """At least one block, so that a file gets its header. An item that is named twice gets one list."""
    split, audiences = model.split, Audiences(model.search)
    rows, k = rows[np.sort(np.unique(rows, return_index=True)[1])], min(k, len(split.users))
    with console.progress("Finding audiences", max(len(rows), 1)) as advance:
        for first in range(0, max(len(rows), 1), _ITEMS_AT_ONCE):
            some = rows[first : first + _ITEMS_AT_ONCE]
            lists = audiences.top_k(some, k, keep_seen) if len(some) else Lists.empty(0, k)
            yield _Audience(["item", "user", "rank", "score"], split.items.ids(some), lists, split.users)
            advance(first + len(some), "")
