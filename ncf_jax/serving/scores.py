"""The first stage's scores of given pairs."""

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.interactions import PARTS, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.errors import ConfigError, warn
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.users import Users
from ncf_jax.serving.ids import Ids, rows_of

_PAIRS_AT_ONCE = 1 << 18


def paired(model: Model, users: Ids, items: Ids, skip_unknown: bool = False) -> tuple[Rows, Rows]:
    """Two columns of rows. A single user goes with all the items, and a single item with all the users."""
    user_rows = rows_of(model.split.users, users, "user", skip_unknown=skip_unknown)
    item_rows = rows_of(model.split.items, items, "item", skip_unknown=skip_unknown)
    if len(user_rows) != len(item_rows) and 1 not in (len(user_rows), len(item_rows)):
        raise ConfigError(f"{len(user_rows)} users cannot be paired with {len(item_rows)} items.")
    warn_of_untrained(model, user_rows[user_rows != UNKNOWN])
    user_rows, item_rows = np.broadcast_arrays(user_rows, item_rows)
    return user_rows, item_rows


def scores(model: Model, users: Rows, items: Rows, parts: tuple[str, ...] = PARTS) -> NDArray[np.float32]:
    """NaN where a row is UNKNOWN. An encoder reads those `parts` of the split."""
    found, known = np.full(len(users), np.nan, np.float32), np.flatnonzero((users >= 0) & (items >= 0))
    for first in range(0, len(known), _PAIRS_AT_ONCE):
        some = known[first : first + _PAIRS_AT_ONCE]
        distinct, lines = np.unique(users[some], return_inverse=True)
        vectors = model.user_vectors(Users(model.split, distinct, parts))[lines]
        found[some] = model.pair_scores(vectors, Pairs(np.arange(len(some) + 1), items[some]))
    return found


def warn_of_untrained(model: Model, rows: Rows) -> None:
    """For callers that hand out users' own vectors or scores, where popular items cannot stand in."""
    if (untrained := np.unique(rows[model.sources(Users(model.split, rows)) == "popular"])).size:
        warn(
            f"The vectors and scores of {counted(len(untrained), 'user')} without training interactions, such "
            f"as {model.split.users[int(untrained[0])]!r}, mean nothing. Train with --refit all to include them."
        )
