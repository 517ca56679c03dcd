"""Each item's values in the columns of categories or tags, by which lists are capped, filtered and boosted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.features import DISCRETE, Categories
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, warn
from ncf_jax.readers.features import reading
from ncf_jax.readers.features.cells import canonical
from ncf_jax.readers.tolerant.names import called
from ncf_jax.serving.caps import Caps


class Catalogue:
    """An item's values are those of the item file `source` if it is there, and otherwise the model's.

    Each column is read when it is first needed. The model's lack the values that fewer than `pooled_below` items have.
    """

    def __init__(self, split: Split, pooled_below: int, source: Any, encoding: str | None) -> None:
        self._items, self._stored = split.items, split.features.get("items")
        self._source, self._encoding = source, encoding
        self._pooled_below = pooled_below if source is None else 0
        self._columns: dict[str, Categories] = {}
        self._holders: dict[Pairs, Pairs] = {}  # of each column, the items of each value

    def read_all(self) -> list[str]:
        """Gives the names of the columns. No file is opened after this."""
        if self._source is not None:
            self._read(None)
            self._source = None
        return self._names()

    def caps(self, wanted: Mapping[str, int]) -> Caps:
        limits = [(self.column(name, "--cap").of_items, most) for name, most in wanted.items()]
        if self._pooled_below - 1 > min(wanted.values()):
            warn(
                f"The run pooled the values that fewer than {self._pooled_below} items have, and --cap does not "
                "limit those. Give the item file again, as --item-features."
            )
        return Caps(limits)

    def holders(self, name: str, values: Sequence[str], flag: str) -> list[NDArray[np.int32]]:
        """The items that have each of these values. It warns of the values that none has."""
        pairs, names = self.column(name, flag)
        if pairs not in self._holders:  # with an empty last line, for an unknown value
            self._holders[pairs] = Pairs.of(pairs.items, pairs.users(), len(names) + 1)
        by_value, lines = self._holders[pairs], names.rows(map(canonical, values)) % (len(names) + 1)
        holders = [by_value.items[by_value.offsets[line] : by_value.offsets[line + 1]] for line in lines]
        if lacking := [repr(value) for value, items in zip(values, holders, strict=True) if not len(items)]:
            hint = " The run pooled rare values, so give the item file again, as --item-features."
            warn(f"No item has {' or '.join(lacking)} as its {name!r}.{hint * (self._pooled_below > 1)}")
        return holders

    def column(self, name: str, flag: str) -> Categories:
        if name not in self._columns and self._source is not None:
            self._columns[name] = self._columns[self._read(name)[0]]
        if found := called(name, names := list(self._columns)):
            return self._columns[names[found[0]]]
        if (stored := self._of_model(name)) is None:
            raise ConfigError(
                f"{flag} needs categories or tags, and the model has no such item feature {name!r}. Name "
                f"{f'one of {self._names()}, or ' * bool(self._names())}a file that has it with --item-features."
            )
        return self._columns.setdefault(name, stored)

    def _names(self) -> list[str]:
        stored = self._stored.schema.columns if self._stored else ()
        return list(
            dict.fromkeys([*self._columns, *(column.name for column in stored if column.kind in DISCRETE)])
        )

    def _of_model(self, name: str) -> Categories | None:
        index = reading.discrete_column(self._stored.schema, name) if self._stored else None
        return self._stored.categories(index) if self._stored and index is not None else None

    def _read(self, name: str | None) -> list[str]:
        like = self._stored.schema if self._stored else None
        ids, columns = reading.categories(self._source, name, self._encoding, like)
        for found, new in columns.items():
            self._columns[found] = _merged(self._items, ids, new, self._of_model(found))
        return list(columns)


def _merged(items: Vocabulary, ids: Vocabulary, new: Categories, old: Categories | None) -> Categories:
    """Over `items`, where `new` is over `ids`."""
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
