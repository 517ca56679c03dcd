"""Each item's nearest others."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from ncf_jax import console
from ncf_jax.config.data import take_sources
from ncf_jax.config.serving import ListConfig
from ncf_jax.data.interactions import counted
from ncf_jax.errors import warn
from ncf_jax.ranking.lists import Rows
from ncf_jax.serving.blocks import SIMILAR_COLUMNS, Block
from ncf_jax.serving.ids import Ids, rows_of
from ncf_jax.serving.recommendations import MOST_ROWS_AT_ONCE, MOST_USERS_AT_ONCE, forecast
from ncf_jax.serving.rules import Listed, Rules, RulesReader, Titles, require_items, require_trained_with


def read_similar(
    reader: RulesReader,
    items: Ids | None,
    k: int,
    titles: Titles | None = None,
    encoding: str | None = None,
    allow: Listed = None,
    block: Listed = None,
    skip_unknown: bool = False,
    approximate: float | bool | None = None,
    *,
    where: Any = None,
    exclude: Ids | None = None,
    item_features: Any = None,
) -> Iterator[Block]:
    """From the arguments of `Recommender.similar_items`."""
    config = ListConfig(k=k, approximate=approximate, where=where)
    described = take_sources({"item_features": item_features})
    if not config.where:
        require_trained_with(reader.model, described)
    rules = reader.read(described, allow, block, titles, encoding).narrow(config.filters(), exclude=exclude)
    require_items(rules.eligible, "--where" if config.where else "--exclude")
    known = rules.model.split.items
    rows = np.arange(len(known), dtype=np.int32)
    if items is not None:
        rows = rows_of(known, items, "item", skip_unknown=skip_unknown)
    return find_similar(rules, rows[rows >= 0], config)


def find_similar(rules: Rules, rows: Rows, config: ListConfig) -> Iterator[Block]:
    """The related-items table, in one block or more."""
    model, k = rules.model.approximate(config.approximate), config.k
    items, is_trained = model.split.items, model.trained_items[rows]
    if (untrained := rows[~is_trained]).size:
        warn(
            f"There are no similar items for {counted(len(untrained), 'item')} without training interactions or "
            f"features, such as {items[int(untrained[0])]!r}."
        )
    rows = rows[is_trained]
    size = min(MOST_USERS_AT_ONCE, max(MOST_ROWS_AT_ONCE // min(k, len(items)), 1))
    with console.progress("Finding similar items", max(len(rows), 1)) as advance:
        for first in range(0, max(len(rows), 1), size):
            started, some = time.monotonic(), rows[first : first + size]
            lists = model.search.similar_items(some, k, rules.eligible)
            if first == size:
                forecast(model, (time.monotonic() - started) * (len(rows) - 2 * size) / size, similar=True)
            yield Block(SIMILAR_COLUMNS, items.ids(some), lists, items, rules.titles)
            advance(first + len(some), "")
