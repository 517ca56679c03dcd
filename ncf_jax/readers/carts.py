"""Reads a log of carts, whose first id is a cart. It may also say whose each cart is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError, collected_warnings
from ncf_jax.readers import histories, reading
from ncf_jax.readers.filtering import LeftOutError
from ncf_jax.readers.histories import Log
from ncf_jax.readers.tolerant.names import called, named_for

_IDS_ALONE = {"time_col": "none", "value_col": "none", "event_col": "none"}


def read(source: Any, given: Mapping[str, Any], of_run: ReadConfig) -> tuple[Log, dict[str, str]]:
    """The log, whose users are the carts, and the owner of each cart that has one."""
    if isinstance(source, Mapping) and not named_for("item", list(map(str, source))):
        source = [(cart, item) for cart, items in source.items() for item in items]
    if reading.is_read(source) or (isinstance(source, list | tuple) and all(map(_is_pair, source))):
        return histories.read(source, given, of_run), {}

    header = reading.header(source, ReadConfig.pick(given))
    cart = given.get("basket_col") or _name(header, "basket", of_run.basket_col)
    user = given.get("user_col") or _name(header, "user", of_run.user_col)
    flags = {name: value for name, value in given.items() if name != "basket_col"}
    if cart or user or header:
        flags["user_col"] = cart or user or 1
    log = histories.read(source, flags, of_run, has_targets=True)
    if not (cart and user) or called(str(cart), header) == called(str(user), header) != []:
        return log, {}
    forms = {name: given[name] for name in given.keys() & {"separator", "encoding", "sheet"}}
    return log, _owners(source, ReadConfig.pick(forms | _IDS_ALONE | {"user_col": cart, "item_col": user}))


def _is_pair(row: Any) -> bool:
    return isinstance(row, list | tuple)


def _name(header: list[str], role: str, of_run: str | int | None) -> str | None:
    """Of the column that the run had in that role, or of one with a usual name."""
    found = called(str(of_run), header) or named_for(role, header)
    return header[found[0]] if found else None


def _owners(source: Any, config: ReadConfig) -> dict[str, str]:
    """`config` reads the carts as users, and their owners as items."""
    try:
        with collected_warnings():  # of the many carts without an owner
            data = reading.read_history(source, config)
    except LeftOutError:
        return {}
    if (shared := np.flatnonzero(data.pairs.counts() > 1)).size:
        raise DataError(
            f"{data.source}: the cart {data.users[int(shared[0])]!r} has more than one user. Give each cart an id "
            "of its own."
        )
    return dict(zip(data.users, data.items.ids(data.pairs.items), strict=True))
