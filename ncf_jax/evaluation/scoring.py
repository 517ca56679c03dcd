"""What can be evaluated: a `Model`, `Popularity`, or any function of the user's."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Lists, Rows
from ncf_jax.ranking.users import Users

Scores = NDArray[Any]

_SCORES_AT_ONCE = 1 << 22
# The part that a function is being evaluated on, so that a model which it calls leaves out what it knows of that.
EVALUATED: ContextVar[str | None] = ContextVar("evaluated", default=None)


class Scoring(Protocol):
    """User `n` of the pairs is the one with vector `n`."""

    def user_vectors(self, users: Users) -> Any:
        """Whatever stands for these users in the other methods."""

    def pair_scores(self, users: Any, /, pairs: Pairs) -> Scores: ...

    def competitors(
        self, users: Any, /, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None
    ) -> tuple[Lists, Scores]:
        """The best `k` eligible items outside `excluded`, NaN first, and the scores of the excluded pairs."""


@dataclass(frozen=True)
class FunctionScoring:
    """A function from user rows `[n]` to the scores `[n, items]` of the whole catalogue."""

    function: Callable[[Rows], ArrayLike]
    num_items: int
    part: str = "test"

    def user_vectors(self, users: Users) -> Rows:
        return users.rows

    def pair_scores(self, users: Rows, pairs: Pairs) -> Scores:
        return np.concatenate(
            [scores[part.users(), part.items] for part, scores in self._blocks(users, pairs)]
        )

    def competitors(
        self, users: Rows, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None
    ) -> tuple[Lists, Scores]:
        results = []
        for part, scores in self._blocks(users, excluded):
            of_excluded = scores[part.users(), part.items]
            scores = np.where(np.isnan(scores), np.inf, np.maximum(scores, LOWEST))
            scores[part.users(), part.items] = -np.inf
            if eligible is not None:
                scores[:, ~eligible] = -np.inf
            items = np.argpartition(-scores, k - 1, axis=1)[:, :k]
            items = np.take_along_axis(items, np.argsort(-np.take_along_axis(scores, items, 1), axis=1), 1)
            best = np.take_along_axis(scores, items, 1)
            results.append((np.where(best == -np.inf, NO_ITEM, items), best, of_excluded))
        items, best, of_excluded = map(np.concatenate, zip(*results, strict=True))
        return Lists(items, best), of_excluded

    def _blocks(self, users: Rows, pairs: Pairs) -> Iterator[tuple[Pairs, Scores]]:
        size = max(_SCORES_AT_ONCE // self.num_items, 1)
        for lines in np.split(np.arange(len(users)), range(size, len(users), size)):
            context = copy_context()
            context.run(EVALUATED.set, self.part)
            scores = np.asarray(context.run(self.function, users[lines]), np.float64)
            if scores.shape != (len(lines), self.num_items):
                raise ConfigError(
                    f"For {len(lines)} users the scoring function must give an array of shape "
                    f"{(len(lines), self.num_items)}, not {scores.shape}."
                )
            yield pairs.of_users(lines), scores
