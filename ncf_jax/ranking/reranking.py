"""The second stage: a small network scores the few hundred candidates that the signals propose to each user."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.models import modules
from ncf_jax.models.modules import Params
from ncf_jax.models.rerankers import Reranker, Scaling
from ncf_jax.parallel.placement import padded
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import EventLog, ItemCounts
from ncf_jax.ranking.inputs import ByParts, PairInputs
from ncf_jax.ranking.lists import Eligible, Lists
from ncf_jax.ranking.search import Context, Search
from ncf_jax.ranking.signals.contract import Batch
from ncf_jax.ranking.users import Users
from ncf_jax.shapes import Float

USERS_AT_ONCE = 512
_ROWS_PER_CALL = (512, 1 << 15)


@dataclass(frozen=True, eq=False)
class FittedReranker:
    """A module with its weights, which stay when the model is refit or appended to.

    Attributes:
        signals: By name, each with the least number of candidates that it proposes.
        names: Of its inputs, all of which those signals declare.
        half_life: Of the recent popularity that proposes items, and that users without a history get.
    """

    module: nn.Module
    params: Params
    signals: dict[str, int]
    names: tuple[str, ...]
    scaling: Scaling
    half_life: float

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("function", "_by_parts")}

    def count(self, split: Split, parts: tuple[str, ...]) -> ItemCounts:
        return signals.count(self.signals, EventLog(split, parts), self.half_life)

    def rank(self, inputs: PairInputs) -> Float[np.ndarray, "pairs"]:
        """As `scores` of their matrix. The built-in network is cheaper to work out part by part."""
        if type(self.module) is Reranker:
            return self._by_parts(inputs)
        return self.scores(inputs.matrix(self.names))

    def scores(self, inputs: Float[np.ndarray, "pairs inputs"]) -> Float[np.ndarray, "pairs"]:
        size = _ROWS_PER_CALL[len(inputs) > 16 * _ROWS_PER_CALL[0]]
        pieces = [
            self.function(padded(inputs[first : first + size], size)) for first in range(0, len(inputs), size)
        ]
        return np.concatenate([np.zeros(0, np.float32), *pieces])[: len(inputs)]

    @cached_property
    def _by_parts(self) -> ByParts:
        return ByParts(self.names, self.scaling, *Reranker.layers(self.params))

    @cached_property
    def function(self) -> Any:
        @jax.default_matmul_precision("highest")
        def score(inputs: jax.Array) -> jax.Array:
            return modules.call(self.module, self.params, None, self.scaling.standardise(inputs))[0]

        return jax.jit(score)


@dataclass(frozen=True, eq=False)
class SecondStage:
    """Re-ranks what `search` and the other signals find. `counted` holds the counts of any parts that have them."""

    search: Search
    reranker: FittedReranker
    counted: dict[tuple[str, ...], ItemCounts]

    def counts(self, parts: tuple[str, ...]) -> ItemCounts:
        if parts not in self.counted:
            self.counted[parts] = self.reranker.count(self.search.vectors.split, parts)
        return self.counted[parts]

    def user_vectors(self, users: Users) -> Context:
        return Context.of(users, self.search)

    def scored(
        self, context: Context, excluded: Pairs, k: int, eligible: Eligible, also: Pairs | None = None
    ) -> Pairs:
        """The candidates and `also` these, with their scores as `values`."""
        pieces = []
        for some in _batches(len(context.users)):
            found = self._candidates(context.take(some), excluded.of_users(some), k, eligible)
            pairs = found.pairs().union(also.of_users(some)) if also else found.pairs()
            pieces.append(Pairs(pairs.offsets, pairs.items, values=self.reranker.rank(found.inputs(pairs))))
        return Pairs.concatenated(pieces)

    def competitors(
        self, context: Context, excluded: Pairs, k: int, eligible: Eligible = None
    ) -> tuple[Lists, NDArray[Any]]:
        """`excluded` holds the held-out items, so it has no say in the candidates. One outside those is a miss."""
        scored: Any = self.scored(context, context.users.hidden, k, eligible)
        others = scored.where(~excluded.contains(scored.users(), scored.items))
        of_excluded = np.append(scored.values, np.float32(-np.inf))[
            scored.find(excluded.users(), excluded.items)
        ]
        return Lists.best_of(others, others.values, k, nan=np.inf), of_excluded

    def pair_inputs(self, context: Context, pairs: Pairs) -> Float[np.ndarray, "pairs inputs"]:
        return self._inputs(context, pairs).matrix(self.reranker.names)

    def pair_scores(self, context: Context, pairs: Pairs) -> NDArray[np.float32]:
        inputs = (
            self._inputs(context.take(some), pairs.of_users(some)) for some in _batches(pairs.num_users)
        )
        return np.concatenate(list(map(self.reranker.rank, inputs)))

    def _inputs(self, context: Context, pairs: Pairs) -> PairInputs:
        return self._candidates(context, context.users.hidden, 1, None).inputs(pairs)

    def _candidates(
        self, context: Context, excluded: Pairs, k: int, eligible: Eligible
    ) -> signals.Candidates:
        """The counts always come from the parts of the split that the users may know."""
        batch = Batch(self.search, self.counts(context.users.parts), context, excluded, k, eligible)
        return signals.Candidates(self.reranker.signals, batch)


def _batches(users: int) -> list[NDArray[np.int64]]:
    return np.split(np.arange(users), range(USERS_AT_ONCE, users, USERS_AT_ONCE))
