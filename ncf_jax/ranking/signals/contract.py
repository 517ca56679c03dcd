"""What a signal is given, and what it gives."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.arrays import Arrays
from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.threads import cached
from ncf_jax.ranking.counts import Columns, EventLog, ItemCounts
from ncf_jax.ranking.lists import USUAL_LENGTH, Eligible, best_pairs
from ncf_jax.ranking.search import Context, Search

LATEST_ITEMS = 8


@dataclass(frozen=True)
class Fitted:
    """The inputs that depend on the item alone, and any other flat arrays. All are stored with the run by name."""

    item_columns: Columns = field(default_factory=dict)
    arrays: Arrays = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Batch:
    """Some users who are to get lists of length `k`, of items that are `eligible` and not `excluded`."""

    search: Search
    counts: ItemCounts
    context: Context
    excluded: Pairs
    k: int = 1
    eligible: Eligible = None

    @cached
    def not_new(self) -> Pairs:
        return self.excluded.union(self.context.users.seen)

    @cached
    def latest(self) -> Events:
        """Each user's last few distinct items."""
        return (
            self.context.users.events.bare().latest(4 * LATEST_ITEMS).last_of_each_item().latest(LATEST_ITEMS)
        )


@dataclass(eq=False)
class Signal:
    """A source of inputs, and perhaps of candidates. One is made for each batch, so it may cache work on its users.

    What it gives for a user must not depend on the others in the batch.

    Attributes:
        inputs: The names of all that it can give, where `*` stands for a type of event.
        candidates: The `least` that it proposes in a new re-ranker. One with none needs no `propose`.
        costly: What a large run does without where it adds little: the whole signal, or only what it proposes.
    """

    inputs: ClassVar[tuple[str, ...]] = ()
    candidates: ClassVar[int] = 0
    costly: ClassVar[Literal["signal", "candidates", None]] = None

    batch: Batch
    least: int

    @staticmethod
    def fit(log: EventLog, half_life: float) -> Fitted:
        """Counts all users' events. `half_life` is that of recent popularity, which validation chose."""
        return Fitted()

    def propose(self) -> Pairs:
        """At most `depth` items for each user, among those that the batch may list."""
        raise NotImplementedError

    def columns(self, pairs: Pairs) -> Columns:
        """The inputs that depend on both the user and the item, for any pairs."""
        return {}

    def of_own_items(self) -> Columns:
        """Those that are 0 unless the user has had the item, beside the users' `own.pairs`."""
        return {}

    def of_users(self) -> Columns:
        """Those that depend on the user alone."""
        return {}

    @property
    def depth(self) -> int:
        """It is the same for all usual lengths, so that a short list is the start of a longer one."""
        return self.least if self.batch.k <= USUAL_LENGTH else max(self.least, self.batch.k)

    def best(self, pairs: Pairs, scores: NDArray[Any], left_out: Pairs) -> Pairs:
        """A proposal from scored pairs. The rules apply before it is cut."""
        keep = ~left_out.has(pairs)
        keep &= True if self.batch.eligible is None else self.batch.eligible[pairs.items]
        return best_pairs(pairs.bare().where(keep), scores[keep].astype("f"), self.depth)


def look_up(columns: Columns, among: Pairs, pairs: Pairs) -> Columns:
    """Columns that run beside `among`, at the given pairs. A pair that is not among those gets 0."""
    places = among.places_of(pairs)
    return {
        name: np.append(column, column.dtype.type(0))[places].astype("f", copy=False)
        for name, column in columns.items()
    }
