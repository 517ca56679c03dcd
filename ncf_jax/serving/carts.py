"""The carts that come with a request, in the model's rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.users import Users
from ncf_jax.readers import carts as cart_files
from ncf_jax.serving.history import VISITOR
from ncf_jax.serving.ids import Ids, as_text, rows_of
from ncf_jax.shapes import Bool


@dataclass(frozen=True)
class Carts:
    """A line for each list.

    Attributes:
        ids: What the lists are called.
        users: Whose each cart is, or its own id if it `is_anonymous`. Histories and exclusions go by these.
    """

    ids: list[str]
    users: list[str]
    is_anonymous: Bool[np.ndarray, "carts"]
    items: Pairs

    @classmethod
    def read(
        cls,
        cart: Ids | None,
        carts: Any,
        users: list[str] | None,
        model: Model,
        given: Mapping[str, Any],
        of_run: ReadConfig,
    ) -> "Carts | None":
        """From the arguments of `Recommender.recommend`. `given` holds its reading flags."""
        if cart is not None and carts is not None:
            raise ConfigError("Give cart= for one cart or carts= for many, and not both.")
        if isinstance(cart, PathLike | Mapping) or hasattr(cart, "columns"):
            raise ConfigError("cart= takes the ids of one cart's items. For a log of carts, use carts=.")
        if carts is None:
            items = [] if cart is None else as_text(cart, "cart")
            return cls.of_items(items, [VISITOR] if users is None else users, model) if items else None

        log, owners = cart_files.read(carts, given, of_run)
        rows = rows_of(model.split.items, log.items, "item of the carts", skip_unknown=True)[log.events.items]
        known = log.positive & (rows != UNKNOWN)
        contents = Pairs.of(log.events.users()[known], rows[known], len(log.users))
        ids = list(log.users) if users is None else users
        is_anonymous = np.array([name not in owners for name in ids], bool)
        names = [owners.get(name, name) for name in ids]
        return cls(ids, names, is_anonymous, contents.of_users(_lines(log.users, ids)))

    @classmethod
    def of_items(cls, items: list[str], users: list[str], model: Model) -> "Carts":
        """The same cart for each of the users."""
        rows = rows_of(model.split.items, items, "item of the cart", skip_unknown=True)
        rows = np.unique(rows[rows != UNKNOWN])
        contents = Pairs(np.arange(len(users) + 1) * len(rows), np.tile(rows, len(users)))
        return cls(users, users, np.zeros(len(users), bool), contents)

    def attach(self, users: Users) -> Users:
        """A cart without an owner is a visitor's, even if a user has the same id."""
        if not self.is_anonymous.any():
            return replace(users, cart=self.items)
        rejected = users.rejections and users.rejections.where(~self.is_anonymous[users.rejections.users()])
        rows = np.where(self.is_anonymous, UNKNOWN, users.rows)
        return replace(users, rows=rows, rejections=rejected, cart=self.items)


def _lines(carts: Vocabulary, ids: list[str]) -> Rows:
    lines = carts.rows(ids)
    if (absent := np.flatnonzero(lines == UNKNOWN)).size:
        raise DataError(
            f"With --carts, --users chooses among the carts, which lack {counted(len(absent), 'id')}, such as "
            f"{ids[absent[0]]!r}. To say whose a cart is, give the carts a column of users."
        )
    return lines
