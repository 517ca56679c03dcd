"""The first stage's scores of given pairs."""

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.interactions import PARTS, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, warn
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.users import Users
from ncf_jax.serving.ids import Ids, rows_of

_PAIRS_AT_ONCE = 1 << 18


def paired(model: Model, users: Ids, items: Ids, skip_unknown: bool = False) -> Rows:
    """The rows `[2, pairs]`, UNKNOWN for an untrained id. A single user or item goes with all of the other side."""
    split = model.split
    user_rows = rows_of(split.users, users, "user", skip_unknown=skip_unknown)
    item_rows = rows_of(split.items, items, "item", skip_unknown=skip_unknown)
    if len(user_rows) != len(item_rows) and 1 not in (len(user_rows), len(item_rows)):
        raise ConfigError(f"{len(user_rows)} users cannot be paired with {len(item_rows)} items.")
    user_rows = _without_untrained(user_rows, model.trained_users(user_rows.clip(0)), split.users, "user")
    item_rows = _without_untrained(item_rows, model.trained_items[item_rows], split.items, "item")
    return np.stack(np.broadcast_arrays(user_rows, item_rows))


def scores(model: Model, users: Rows, items: Rows, parts: tuple[str, ...] = PARTS) -> NDArray[np.float32]:
    """NaN where a row is UNKNOWN. An encoder reads those `parts` of the split."""
    found, known = np.full(len(users), np.nan, np.float32), np.flatnonzero((users >= 0) & (items >= 0))
    for first in range(0, len(known), _PAIRS_AT_ONCE):
        some = known[first : first + _PAIRS_AT_ONCE]
        distinct, lines = np.unique(users[some], return_inverse=True)
        vectors = model.user_vectors(Users(model.split, distinct, parts))[lines]
        found[some] = model.pair_scores(vectors, Pairs(np.arange(len(some) + 1), items[some]))
    return found


def _without_untrained(rows: Rows, is_trained: NDArray[np.bool_], ids: Vocabulary, noun: str) -> Rows:
    is_untrained = (rows != UNKNOWN) & ~is_trained
    if (untrained := np.unique(rows[is_untrained])).size:
        warn(
            f"There are no scores for {counted(len(untrained), noun)} without training interactions, such as "
            f"{ids[int(untrained[0])]!r}. Train with --refit all to include them."
        )
    return np.where(is_untrained, UNKNOWN, rows)
