"""A batch of users with what is known of each: the one form in which a model, a baseline or a re-ranker meets them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ncf_jax.data.events import Events
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.serving.lists import Rows
from ncf_jax.shapes import Bool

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
    """

    split: Split
    rows: Rows
    parts: tuple[str, ...] = PARTS
    given: Events | None = None
    refit: bool = False
    repeats: str = "max"

    def __len__(self) -> int:
        return len(self.rows)

    def within(self, split: Split) -> "Users":
        """The same users in another split with the same ids."""
        return self if split is self.split else replace(self, split=split)

    def take(self, which: Rows) -> "Users":
        if len(which) == len(self) == 1:
            return self
        return replace(self, rows=self.rows[which], given=self.given and self.given.of_users(which))

    @cached_property
    def has_given(self) -> Bool[np.ndarray, "users"]:
        return self.given.counts() > 0 if self.given else np.zeros(len(self), bool)

    @cached_property
    def stored(self) -> Pairs:
        """Their pairs in the split."""
        first, *others = (getattr(self.split, part).of_users(np.maximum(self.rows, 0)) for part in self.parts)
        pairs: Pairs = first.union(*others)
        return pairs.where(self.rows[pairs.users()] != UNKNOWN) if UNKNOWN in self.rows else pairs

    def sequences(self) -> Events:
        """Each user's items, oldest first, as an encoder reads them. An item that is given again moves to the end."""
        stored = self.stored
        events = Events(stored.offsets, stored.items[self.split.chronology.order(stored, self.rows)])
        return events.followed_by(self.given).last_of_each_item() if self.given else events

    def pairs(self) -> Pairs:
        """Stored and given together, with times and values, as fold-in weighs them."""
        assert self.given
        given = replace(self.given, times=LATEST + np.arange(len(self.given))).merged(self.repeats)
        return _completed(given).union(_completed(self.stored))


def _completed(pairs: Pairs) -> Pairs:
    times = np.zeros(len(pairs), np.int64) if pairs.times is None else pairs.times
    values = np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values
    return Pairs(pairs.offsets, pairs.items, times, values)
