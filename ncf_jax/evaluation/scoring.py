"""What can be evaluated: a model on the devices, popularity, or any function of the user's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError
from ncf_jax.models.network import ITEMS, USERS, Params
from ncf_jax.serving.ranked import LOWEST, NO_ITEM, Lists
from ncf_jax.serving.ranker import Ranker

Rows = NDArray[np.int64]
Scores = NDArray[np.floating]

_SCORES_AT_ONCE, _PAIRS_AT_ONCE = 1 << 22, 1 << 18


class Scoring(Protocol):
    """In both methods, line `n` of the pairs belongs to `users[n]`."""

    def pairs(self, users: Rows, pairs: Pairs) -> Scores: ...

    def rivals(self, users: Rows, hidden: Pairs, k: int) -> tuple[Lists, Scores]:
        """The best `k` items outside `hidden`, NaN first, and the scores of the hidden pairs."""


@dataclass(frozen=True)
class ModelScoring:
    ranker: Ranker
    params: Params

    def rows(self, users: Rows) -> NDArray[np.float32]:
        return self.ranker.placement.read(self.params[USERS], users)

    def pairs(self, users: Rows, pairs: Pairs) -> Scores:
        return self.ranker.pairs(self.params["network"], self.params[ITEMS], self.rows(users), pairs)

    def listed(self, users: NDArray[np.int32], items: NDArray[np.int32]) -> NDArray[np.float32]:
        """The scores of pairs given as two columns."""
        scores = np.empty(len(users), np.float32)
        for first in range(0, len(users), _PAIRS_AT_ONCE):
            part = slice(first, first + _PAIRS_AT_ONCE)
            scores[part] = self.pairs(
                users[part].astype(np.int64), Pairs(np.arange(len(items[part]) + 1), items[part])
            )
        return scores

    def rivals(self, users: Rows, hidden: Pairs, k: int) -> tuple[Lists, Scores]:
        network, items = self.params["network"], self.params[ITEMS]
        return self.ranker.top(network, items, self.rows(users), hidden, k, judging=True)


class Popularity:
    """Scores an item by how many users had it in training."""

    def __init__(self, num_items: int, *trained_on: Pairs) -> None:
        self.counts = np.sum([np.bincount(part.items, minlength=num_items) for part in trained_on], 0, float)
        self.order = np.argsort(-self.counts, kind="stable")

    def pairs(self, users: Rows, pairs: Pairs) -> Scores:
        return self.counts[pairs.items]

    def rivals(self, users: Rows, hidden: Pairs, k: int) -> tuple[Lists, Scores]:
        return self.top(hidden, k), self.pairs(users, hidden)

    def top(self, hidden: Pairs, k: int, eligible: NDArray[np.bool_] | None = None) -> Lists:
        order = self.order if eligible is None else self.order[eligible[self.order]]
        reach = np.minimum(hidden.counts() + k, len(order))
        lines = np.repeat(np.arange(hidden.num_users), reach)
        items = order[np.arange(len(lines)) - np.repeat(np.cumsum(reach) - reach, reach)]
        kept = ~hidden.contains(lines, items)
        lines, items = lines[kept], items[kept]
        ranks = np.arange(len(lines)) - np.searchsorted(lines, lines)
        lists, listed = Lists.empty(hidden.num_users, k, float), ranks < k
        lists.items[lines[listed], ranks[listed]] = items[listed]
        lists.scores[lines[listed], ranks[listed]] = self.counts[items[listed]]
        return lists


@dataclass(frozen=True)
class FunctionScoring:
    """A function from user rows `[n]` to the scores `[n, items]` of the whole catalogue."""

    function: Callable[[Rows], ArrayLike]
    num_items: int

    def pairs(self, users: Rows, pairs: Pairs) -> Scores:
        return np.concatenate(
            [scores[part.users(), part.items] for part, scores in self._blocks(users, pairs)]
        )

    def rivals(self, users: Rows, hidden: Pairs, k: int) -> tuple[Lists, Scores]:
        results = []
        for part, scores in self._blocks(users, hidden):
            of_hidden = scores[part.users(), part.items]
            scores = np.where(np.isnan(scores), np.inf, np.maximum(scores, LOWEST))
            scores[part.users(), part.items] = -np.inf
            items = np.argpartition(-scores, k - 1, axis=1)[:, :k]
            items = np.take_along_axis(items, np.argsort(-np.take_along_axis(scores, items, 1), axis=1), 1)
            best = np.take_along_axis(scores, items, 1)
            results.append((np.where(best == -np.inf, NO_ITEM, items), best, of_hidden))
        items, best, of_hidden = map(np.concatenate, zip(*results, strict=True))
        return Lists(items, best), of_hidden

    def _blocks(self, users: Rows, pairs: Pairs) -> Iterator[tuple[Pairs, Scores]]:
        size = max(_SCORES_AT_ONCE // self.num_items, 1)
        for lines in np.split(np.arange(len(users)), range(size, len(users), size)):
            scores = np.asarray(self.function(users[lines]), np.float64)
            if scores.shape != (len(lines), self.num_items):
                raise ConfigError(
                    f"For {len(lines)} users the scoring function must give an array of shape "
                    f"{(len(lines), self.num_items)}, not {scores.shape}."
                )
            yield pairs.of_users(lines), scores
