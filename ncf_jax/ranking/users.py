"""A batch of users with what is known of each: the one form in which a model, a baseline or a re-ranker meets them."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ncf_jax.data.events import Events
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking.counts import OwnItems
from ncf_jax.ranking.lists import Rows

Entries = TypeVar("Entries", Pairs, Events)

LATEST = 2**62  # a time after all real ones


@dataclass(frozen=True, eq=False)
class Users:
    """User `n` of the pairs and events here is the one with `rows[n]`.

    Attributes:
        rows: In `split`, or UNKNOWN. A user may occur several times.
        parts: The parts of the split that may be known.
        given: Further events, which follow the stored ones whatever their times.
        refit: Whether those change the row of a user who has one.
        repeats: How the values of an item that occurs twice in them are merged.
        keep_seen: Whether what they have had may be listed.
        rejections: In place of `split.rejected` of the rows, for users whom those do not find.
        cart: What each has in a cart, for lists that are to complete it.
    """

    split: Split
    rows: Rows
    parts: tuple[str, ...] = PARTS
    given: Events | None = None
    refit: bool = False
    repeats: str = "max"
    keep_seen: bool = False
    rejections: Pairs | None = None
    cart: Pairs | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def within(self, split: Split) -> "Users":
        """The same users in another split with the same ids."""
        return self if split is self.split else replace(self, split=split)

    def take(self, which: Rows) -> "Users":
        """`which` rises."""
        if len(which) == len(self):
            return self
        given = self.given and self.given.of_users(which)
        rejections = None if self.rejections is None else self.rejections.of_users(which)
        cart = None if self.cart is None else self.cart.of_users(which)
        return replace(self, rows=self.rows[which], given=given, rejections=rejections, cart=cart)

    @cached
    def stored(self) -> Pairs:
        """Their pairs in the split."""
        if self.split.task.by_events and self.split.part_events:
            return self.split.task.pairs(self._stored_events)
        first, *others = (getattr(self.split, part).of_users(np.maximum(self.rows, 0)) for part in self.parts)
        return self._of_known(first.union(*others))

    @cached
    def events(self) -> Events:
        """Stored and then given. A given event without a date counts as the very latest, in a basket of its own."""
        stored, given = self._stored_events, self.given
        if not given:
            return stored
        if stored.times is not None:
            baskets = np.arange(len(given)) if given.times is None else np.cumsum(given.basket_starts())
            latest = np.where(stored.counts() > 0, np.append(stored.times, 0)[stored.offsets[1:] - 1], 0)
            times = given.times if given.times is not None and self.split.has_dates else LATEST + baskets
            given = replace(given, times=np.maximum(times, latest[given.users()] + 1 + baskets))
        return stored.followed_by(given)

    @cached
    def own(self) -> OwnItems:
        return OwnItems.of(self.events)

    @cached
    def seen(self) -> Pairs:
        """What they have had. Where only some types of event are targets, only those count."""
        task = self.split.task
        if task.by_events and self.split.part_events:
            return self.own.pairs.where(
                self.own.total(task.is_target(self.events, self.split.event_types)) > 0
            )
        return self.stored.bare().union(self.given.bare().merged()) if self.given else self.stored.bare()

    @cached
    def rejected(self) -> Pairs:
        """What they have disliked or wholly returned, and have not taken again in the given events either."""
        stored = self.split.rejected(self.rows, self.parts) if self.rejections is None else self.rejections
        if not (stored and self.given):
            return stored
        taken = (
            self.given.bare().where(self.split.task.is_target(self.given, self.split.event_types)).merged()
        )
        return stored.where(~taken.contains(stored.users(), stored.items))

    @cached
    def hidden(self) -> Pairs:
        """What must not be listed."""
        hidden = self.rejected.union(self.cart) if self.cart else self.rejected
        if self.keep_seen:
            return hidden
        return self.seen.union(hidden) if hidden else self.seen

    @cached
    def _stored_events(self) -> Events:
        return self._of_known(self.split.events(*self.parts, users=np.maximum(self.rows, 0)))

    def _of_known(self, entries: Entries) -> Entries:
        return entries.where(self.rows[entries.users()] != UNKNOWN) if UNKNOWN in self.rows else entries

    def sequences(self) -> Events:
        """Each user's items, oldest first, as an encoder reads them. An item that is given again moves to the end."""
        stored = self.stored
        events = Events(stored.offsets, stored.items[self.split.chronology.order(stored, self.rows)])
        return events.followed_by(self.given).last_of_each_item() if self.given else events

    def pairs(self) -> Pairs:
        """Stored and given together, with times and values, as fold-in weighs them."""
        if not self.given:
            return _completed(self.stored)
        given = replace(self.given, times=LATEST + np.arange(len(self.given))).merged(self.repeats)
        return _completed(given).union(_completed(self.stored))


def _completed(pairs: Pairs) -> Pairs:
    times = np.zeros(len(pairs), np.int64) if pairs.times is None else pairs.times
    values = np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values
    return Pairs(pairs.offsets, pairs.items, times, values)
