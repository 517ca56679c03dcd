"""Each item's values in one column of categories or tags."""

from functools import lru_cache
from typing import Any

from ncf_jax.data.features import Categories, Features
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.errors import ConfigError
from ncf_jax.readers.features import reading


def categories(name: str, split: Split, source: Any = None, encoding: str | None = None) -> Categories | None:
    """Over the items of `split`: from the item file `source` if an item is there, and otherwise the model's.

    None means that there is no file, and that the model has no such column.
    """
    stored, items = split.features.get("items"), split.items
    old = _stored(stored, name) if stored else None
    if source is None:
        return old
    ids, new = reading.categories(source, name, encoding, stored.schema if stored else None)
    names, rows = new.names.union(old.names) if old else new.names, items.rows(ids)
    if (rows == UNKNOWN).all():
        raise ConfigError(
            f"No item of --item-features is one of the model's, which are such as {items[0]!r}."
        )
    owners, values = rows[new.of_items.users()], names.rows(new.names)[new.of_items.items]
    pairs = Pairs.of(owners[owners != UNKNOWN], values[owners != UNKNOWN], len(items))
    if old:
        kept = old.of_items.where(ids.rows(items)[old.of_items.users()] == UNKNOWN)
        pairs = pairs.union(Pairs(kept.offsets, names.rows(old.names)[kept.items]))
    return Categories(pairs, names)


@lru_cache(8)
def _stored(features: Features, name: str) -> Categories | None:
    index = reading.discrete_column(features.schema, name)
    return None if index is None else features.categories(index)
