"""Negative events: what a return takes back, and what a user does not want to be shown."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events, Kind
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import Vocabulary

# The types of event that are no purchase, so that no return takes them back.
_BROWSING = re.compile(r"view|click|impression|cart|basket|wish|fav|search|^pv$|浏览|点击|收藏|加购")
_ROUNDING = 1e-6  # of quantities in float32


class NegativeEvents(NamedTuple):
    """Every row, as it was read, of the pairs that have a negative event.

    They have ids of their own, since a user or an item may have nothing else. The positive rows are here too,
    so that a later log can be told apart from them after a return has taken them back.
    """

    users: Vocabulary
    items: Vocabulary
    events: Events

    @classmethod
    def of(cls, users: Vocabulary, items: Vocabulary, events: Events | None) -> "NegativeEvents | None":
        """Without the users who have none."""
        if not events:
            return None
        has_any = events.counts() > 0
        return cls(
            users.where(has_any), items, replace(events, offsets=events.offsets[np.append(True, has_any)])
        )


def of_same_pairs(events: Events, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marks all events of the pairs that have a marked one."""
    return events.bare().where(marked).merged().contains(events.users(), events.items)


def as_read(positives: Events, negative: Events) -> Events:
    """A log before its returns were applied, from its events and its negative events over the same ids."""
    is_there = negative.bare().merged().contains(positives.users(), positives.items)
    return positives.where(~is_there).with_kinds().followed_by(negative).by_time()


def net(events: Events, types: Vocabulary, repeats: str) -> Events:
    """The same events after the returns. A purchase has what is left of its quantity, or is `LEFT_OUT`."""
    shares, is_positive = _shares_kept(events, types), events.are_positive()
    scaled = events.columns().keys() & ({"amounts"} if repeats == "count" else {"amounts", "values"})
    changes: dict[str, Any] = {name: (getattr(events, name) * shares).astype(np.float32) for name in scaled}
    kinds = np.where(is_positive & (shares == 0), Kind.LEFT_OUT, np.asarray(events.kinds)).astype(np.int8)
    return replace(events, **changes, kinds=kinds)


def rejected(events: Events, types: Vocabulary) -> Pairs:
    """The pairs whose purchases were all returned or cancelled, or with no positive event since a dislike."""
    stands, kinds = _shares_kept(events, types) > 0, events.kinds
    pairs = events.bare().merged()
    owners = pairs.find(events.users(), events.items)

    def last(marked: Any) -> NDArray[np.int64]:
        places = np.full(len(pairs), -1)
        np.maximum.at(places, owners[marked], np.flatnonzero(marked))
        return places

    is_given_back = last((kinds == Kind.RETURN) | (kinds == Kind.CANCELLED)) >= 0
    is_owned = last(stands & _are_purchases(events, types)) >= 0
    return pairs.where((is_given_back & ~is_owned) | (last(kinds == Kind.DISLIKE) > last(stands)))


def _shares_kept(events: Events, types: Vocabulary) -> NDArray[np.float64]:
    """How much of each event stays positive. A return takes back the latest purchases that stand before it.

    A return without a quantity takes back one whole purchase.
    """
    kinds, amounts = np.asarray(events.kinds), np.asarray(events.amounts)
    shares, is_return = (kinds == Kind.POSITIVE).astype(np.float64), kinds == Kind.RETURN
    if not is_return.any():
        return shares
    keys = events.keys()
    places = np.flatnonzero(of_same_pairs(events, is_return) & (is_return | _are_purchases(events, types)))
    places = places[keys[places].argsort(kind="stable")][::-1]
    pair, units, purchases = None, 0.0, 0
    columns = (column.tolist() for column in (places, keys[places], is_return[places], amounts[places]))
    for place, key, returns, amount in zip(*columns, strict=True):
        if key != pair:
            pair, units, purchases = key, 0.0, 0
        if returns:
            units, purchases = units + amount, purchases + (not amount)
        elif purchases:
            shares[place], purchases = 0, purchases - 1
        elif units > amount * _ROUNDING:
            shares[place] = 1 - units / amount if units < amount * (1 - _ROUNDING) else 0
            units = max(units - amount, 0)
    return shares


def _are_purchases(events: Events, types: Vocabulary) -> NDArray[np.bool_]:
    browsing = [row for row, name in enumerate(types) if _BROWSING.search(name)]
    is_positive = events.are_positive()
    return is_positive if events.types is None else is_positive & ~np.isin(events.types, browsing)
