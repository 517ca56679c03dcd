"""Limits on how many items of one category a list may have."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.lists import NO_ITEM, Lists, Rows
from ncf_jax.shapes import Bool

# Ranks these users' items again, among those that are marked.
RankAgain = Callable[[Rows, Bool[np.ndarray, "items"]], Lists]


@dataclass(frozen=True)
class Caps:
    """Walks down a ranking, and passes over each item that has a value of which the list is full."""

    limits: Sequence[tuple[Pairs, int]]

    def applied(self, ranked: Lists, k: int, eligible: Bool[np.ndarray, "items"], again: RankAgain) -> Lists:
        """The capped lists. Users whose `ranked` items run out are ranked again, without their full categories."""
        capped, has_more = self._admitted(ranked, k), ranked.items[:, k - 1] != NO_ITEM
        while (short := np.flatnonzero(has_more & (capped.items[:, -1] == NO_ITEM))).size:
            alike = defaultdict(list)
            for user in short:
                alike[self._full_values(capped.items[user])].append(user)
            for full, members in alike.items():
                users, remaining = np.array(members), eligible.copy()
                for (pairs, _), values in zip(self.limits, full, strict=True):
                    remaining[pairs.users()[np.isin(pairs.items, values)]] = False
                listed, more = Lists(capped.items[users], capped.scores[users]), again(users, remaining)
                has_more[users] = more.items[:, k - 1] != NO_ITEM
                more.items[listed.pairs().contains(np.arange(len(users))[:, None], more.items)] = NO_ITEM
                both = Lists(*map(np.hstack, zip(listed, more, strict=True)))
                capped.items[users], capped.scores[users] = self._admitted(both, k)
        return capped

    def _admitted(self, ranked: Lists, k: int) -> Lists:
        """An item fits if too few of those above it that fit share a value with it.

        That rule is applied to all items at once until nothing changes. Each pass settles the top of every list
        further, and one column of categories takes two.
        """
        lines, _ = present = np.nonzero(ranked.items != NO_ITEM)
        items, groups = ranked.items[present], []
        for pairs, most in self.limits:
            values = pairs.of_users(items)
            keys = lines[values.users()] << 32 | values.items
            order = keys.argsort(kind="stable")
            groups.append((values.users()[order], keys[order].searchsorted(keys[order]), most))
        fitted, fits = np.zeros(len(items), bool), np.ones(len(items), bool)
        while not np.array_equal(fitted, fits):
            fitted, fits = fits, np.ones(len(items), bool)
            for cells, first, most in groups:
                above = np.cumsum(fitted[cells]) - fitted[cells]
                fits[cells[above - above[first] >= most]] = False
        return Lists.first_of(len(ranked.items), k, lines[fits], items[fits], ranked.scores[present][fits])

    def _full_values(self, items: Rows) -> tuple[tuple[int, ...], ...]:
        """In each column, those of which a list has its limit."""
        listed = items[items != NO_ITEM]
        return tuple(
            tuple(np.flatnonzero(np.bincount(pairs.of_users(listed).items) >= most))
            for pairs, most in self.limits
        )
