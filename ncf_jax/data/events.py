"""What each user did, in order. Unlike a set of pairs, it keeps the repeats."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs, Ragged, starts_of_runs

NO_TYPE = -1


@dataclass(frozen=True, eq=False)
class Events(Ragged):
    """Each user's events, oldest first. `types` holds rows of a vocabulary of event types, or `NO_TYPE`."""

    types: NDArray[np.int8] | None = None

    @classmethod
    def of(cls, pairs: Pairs) -> "Events":
        """One event for each pair."""
        events = cls(pairs.offsets, pairs.items, pairs.times, pairs.values)
        return events if pairs.times is None else events.ordered(np.lexsort((pairs.times, pairs.users())))

    def ordered(self, order: NDArray[np.integer]) -> "Events":
        """In another order, which keeps each user's events together."""
        return self._picked(self.offsets, order)

    def followed_by(self, later: "Events") -> "Events":
        """Each user's events here, and then those of `later`. It keeps the columns that both have."""
        order = np.concatenate([self.users(), later.users()]).argsort(kind="stable")
        ours, theirs = self.columns(), later.columns()
        columns = {name: np.concatenate([ours[name], theirs[name]])[order] for name in ours if name in theirs}
        return Events(self.offsets + later.offsets, **columns)

    def last_of_each_item(self) -> "Events":
        """Without the events whose item the same user has again later."""
        keys = self.users().astype(np.int64) << 32 | self.items
        _, from_end = np.unique(keys[::-1], return_index=True)
        return self.at(np.sort(len(keys) - 1 - from_end))

    def merged(self, repeats: str = "max", repeat_time: str = "last") -> Pairs:
        """One pair for each user and item, under the settings of those names."""
        keys = self.users().astype(np.int64) << 32 | self.items
        is_sum = repeats != "max" and self.values is not None  # whose rounding depends on the order
        order = np.lexsort((self.values, keys)) if is_sum else keys.argsort()  # type: ignore[arg-type]
        starts = np.flatnonzero(starts_of_runs(keys[order]))
        pairs = Pairs(starts.searchsorted(self.offsets), self.items[order[starts]])
        columns = {
            name: merge.reduceat(getattr(self, name)[order], starts)
            for name, merge in merges(repeats, repeat_time).items()
            if getattr(self, name) is not None
        }
        return replace(pairs, **columns)


def merges(repeats: str, repeat_time: str) -> dict[str, np.ufunc]:
    """How the columns of a pair's events become the pair's."""
    return {
        "times": np.maximum if repeat_time == "last" else np.minimum,
        "values": np.maximum if repeats == "max" else np.add,
    }
