"""Ids as callers give them."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.interactions import counted
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn

Ids = str | int | Iterable[str | int]


def is_id(value: Any) -> bool:
    """Ids are text. A whole number stands for its digits; any other number could stand for several texts."""
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def as_text(ids: Ids, what: str) -> list[str]:
    if hasattr(ids, "columns"):
        raise ConfigError(f"{what} must be ids, and this is a table. Give one of its columns.")
    values: list[Any] = (
        [ids] if isinstance(ids, str | bytes | Path) or not isinstance(ids, Iterable) else list(ids)
    )
    if set(map(type, values)) == {str}:
        return values
    for value in values:
        if not is_id(value):
            raise ConfigError(f"{what} must be ids, as text or whole numbers, and {value!r} is neither.")
    return [str(value) for value in values]


def rows_of(vocabulary: Vocabulary, ids: Ids, what: str, *, skip_unknown: bool) -> NDArray[np.int32]:
    """An unknown id is an error, or with `skip_unknown` a warning and UNKNOWN. `what` is as in "3 items of a list"."""
    noun, _, where = what.partition(" ")
    texts = as_text(ids, f"The {noun}s {where}".strip())
    rows = vocabulary.rows(texts)
    if (unknown := np.flatnonzero(rows == UNKNOWN)).size:
        some, example = f"{counted(len(unknown), noun)} {where}".strip(), texts[unknown[0]]
        if not skip_unknown:
            raise DataError(
                f"The model does not know {some}, such as {example!r}. To pass over such ids, add --skip-unknown."
            )
        warn(f"Skipped {some} that the model does not know, such as {example!r}.")
    return rows


def listed_rows(items: Vocabulary, ids: Ids, name: str) -> NDArray[np.int32]:
    """Those of the known items in the list of a rule, such as "allow"."""
    if isinstance(ids, Mapping):
        raise ConfigError(
            f"{name}= takes one list of item ids for all users, not a dict. For lists that differ by user, "
            "call recommend once for each user."
        )
    rows = rows_of(items, ids, f"item of the {name} list", skip_unknown=True)
    return rows[rows != UNKNOWN]
