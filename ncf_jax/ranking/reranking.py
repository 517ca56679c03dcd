"""The second stage: a few hundred candidates for each user, scored from the model's score and from counts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.models import modules
from ncf_jax.models.modules import Params
from ncf_jax.models.rerankers import Scaling
from ncf_jax.parallel.placement import padded
from ncf_jax.ranking.counts import Inputs, ItemCounts, OwnItems, decayed
from ncf_jax.ranking.lists import NO_ITEM, Lists
from ncf_jax.ranking.model import Eligible, Model, UserVectors
from ncf_jax.ranking.users import Users
from ncf_jax.shapes import Float

# The least candidates from each source. Each gives twice the length of the list where that is more.
FROM_MODEL, FROM_HISTORY, FROM_DEMAND, FROM_NEIGHBOURS = 100, 120, 50, 50
MOST_CANDIDATES = FROM_MODEL + FROM_HISTORY + FROM_DEMAND + FROM_NEIGHBOURS  # of a short list
LATEST_ITEMS, USERS_AT_ONCE = 8, 512
_ROWS_PER_CALL = (512, 1 << 15)


@dataclass(frozen=True, eq=False)
class FittedReranker:
    """A module with its weights, which stay when the model is refit or appended to.

    Attributes:
        names: Of its inputs.
        half_life: Of the recent popularity that proposes items, and that users without a history get.
    """

    module: nn.Module
    params: Params
    names: tuple[str, ...]
    scaling: Scaling
    half_life: float

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "function"}

    def inputs(self, columns: Inputs) -> Float[np.ndarray, "pairs inputs"]:
        """An input that this data lacks is 0."""
        inputs = np.zeros((len(self.names), len(columns["model"])), np.float32)
        for row, name in zip(inputs, self.names, strict=True):
            row[:] = columns.get(name, 0)
        return inputs.T

    def scores(self, inputs: Float[np.ndarray, "pairs inputs"]) -> Float[np.ndarray, "pairs"]:
        size = _ROWS_PER_CALL[len(inputs) > 16 * _ROWS_PER_CALL[0]]
        pieces = [
            self.function(padded(inputs[first : first + size], size)) for first in range(0, len(inputs), size)
        ]
        return np.concatenate([np.zeros(0, np.float32), *pieces])[: len(inputs)]

    @cached_property
    def function(self) -> Any:
        @jax.default_matmul_precision("highest")
        def score(inputs: jax.Array) -> jax.Array:
            return modules.call(self.module, self.params, None, self.scaling.standardise(inputs))[0]

        return jax.jit(score)


class Context(NamedTuple):
    """Some users with their vectors in the model, and in any `retriever` that proposes items in its place."""

    users: Users
    vectors: UserVectors
    retriever: Model | None = None
    retrieving: Any = None
    retrieve: int = 0

    @classmethod
    def of(cls, users: Users, model: Model, retriever: Model | None = None, retrieve: int = 0) -> "Context":
        retrieving = retriever and retriever.user_vectors(users.within(retriever.split))
        return cls(users, model.user_vectors(users), retriever, retrieving, retrieve)

    def take(self, which: NDArray[np.integer]) -> "Context":
        retrieving = self.retriever and self.retrieving[which]
        return self._replace(users=self.users.take(which), vectors=self.vectors[which], retrieving=retrieving)

    def first_stage(self, model: Model, excluded: Pairs, k: int, eligible: Eligible) -> Lists:
        """The model's best `k`, among at least `retrieve` that any retriever finds."""
        if self.retriever is None:
            return model.top_k(self.vectors, excluded, k, eligible)
        found = self.retriever.top_k(self.retrieving, excluded, max(self.retrieve, k), eligible).pairs()
        return Lists.best_of(found, model.pair_scores(self.vectors, found), k)


@dataclass(frozen=True, eq=False)
class Candidates:
    """What four sources propose to a batch of users for lists of length `k`, and the inputs of any of their pairs."""

    model: Model
    counts: ItemCounts
    context: Context
    excluded: Pairs
    k: int
    eligible: Eligible
    proposed: Lists  # the model's best new items
    latest: Events  # each user's last few distinct items
    covisited: OwnItems  # their neighbours, as events that are weighted by `values`

    @classmethod
    def of(
        cls,
        model: Model,
        counts: ItemCounts,
        context: Context,
        excluded: Pairs,
        k: int = 1,
        eligible: Eligible = None,
    ) -> "Candidates":
        users, depth = context.users, min(max(FROM_MODEL, 2 * k), model.net.num_items)
        proposed = context.first_stage(model, excluded.union(users.seen), depth, eligible)
        latest = users.events.bare().latest(4 * LATEST_ITEMS).last_of_each_item().latest(LATEST_ITEMS)
        found, places = counts.neighbours.of_users(latest.items), latest.places_from_end()
        # The place of the item that a neighbour came from stands in for its age.
        covisited = Events(found.offsets[latest.offsets], found.items, places[found.users()], found.values)
        return cls(model, counts, context, excluded, k, eligible, proposed, latest, OwnItems.of(covisited))

    def pairs(self) -> Pairs:
        """The rules apply before each source is cut."""

        def best(pairs: Pairs, scores: NDArray[Any], least: int, left_out: Pairs) -> Pairs:
            keep = ~left_out.contains(pairs.users(), pairs.items)
            keep &= True if self.eligible is None else self.eligible[pairs.items]
            return Lists.best_of(pairs.where(keep), scores[keep], max(least, 2 * self.k)).pairs()

        own, not_new = self.context.users.own, self.excluded.union(self.context.users.seen)
        strength = own.total(decayed(self.counts.clock.ages(own.events), 8.0))
        return self.proposed.pairs().union(
            best(own.pairs, strength, FROM_HISTORY, self.excluded),
            best(self.covisited.pairs, self._covisits["covisited"], FROM_NEIGHBOURS, not_new),
            self.counts.popular.top_k(not_new, max(FROM_DEMAND, 2 * self.k), self.eligible).pairs(),
        )

    def columns(self, pairs: Pairs) -> Inputs:
        """The re-ranker's inputs by name."""
        model, owners = self.model, pairs.users()
        scores = np.nan_to_num(model.pair_scores(self.context.vectors, pairs), nan=-1e4)
        # The model's probabilities are normalised over the new items that it proposed.
        best = np.maximum(self.proposed.scores, -1e4)
        total = best[:, 0] + np.log(np.exp(best[:, :FROM_MODEL] - best[:, :1]).sum(1))
        columns = {
            "model": np.clip(scores - total[owners], -20, 10),
            "user_certainty": (best[:, 0] - total)[owners],
        }

        own, user = self.context.users.own.columns(model.split, self.counts.clock)
        for group, among in ((own, self.context.users.own.pairs), (self._covisits, self.covisited.pairs)):
            places = among.find(owners, pairs.items)
            columns |= {
                name: np.append(column.astype("f"), np.float32(0))[places] for name, column in group.items()
            }
        columns |= {name: column[owners] for name, column in user.items()}
        columns |= dict(zip(self.counts.names, self.counts.columns[pairs.items].T, strict=True))
        cosines, weights = similarities(model, self.latest, pairs), 0.7 ** np.arange(LATEST_ITEMS, dtype="f")
        return columns | {
            "similar_last": cosines[:, 0],
            "similar_most": cosines.max(1),
            "similar_mean": cosines @ weights,
        }

    @cached_property
    def _covisits(self) -> Inputs:
        events: Any = self.covisited.events
        weights = {"covisited": 0.7**events.times, "covisited_last": events.times == 0}
        return {
            name: np.log1p(100 * self.covisited.total(weight * events.values))
            for name, weight in weights.items()
        }


@dataclass(frozen=True, eq=False)
class TwoStages:
    """A model with its re-ranker. The counts always come from the parts of the split that the users may know."""

    model: Model
    reranker: FittedReranker

    @classmethod
    def of(cls, model: Model) -> "TwoStages | None":
        return model.reranker and cls(model, model.reranker)

    def counts(self, parts: tuple[str, ...]) -> ItemCounts:
        if parts not in self.model.counts:
            self.model.counts[parts] = ItemCounts.of(self.model.split, parts, self.reranker.half_life)
        return self.model.counts[parts]

    def user_vectors(self, users: Users) -> Context:
        return Context.of(users, self.model)

    def scored(self, context: Context, excluded: Pairs, k: int, eligible: Eligible) -> Pairs:
        """The candidates, with their scores as `values`."""
        counts, pieces = self.counts(context.users.parts), []
        for some in _batches(len(context.users)):
            found = Candidates.of(
                self.model, counts, context.take(some), excluded.of_users(some), k, eligible
            )
            inputs = self.reranker.inputs(found.columns(pairs := found.pairs()))
            pieces.append(Pairs(pairs.offsets, pairs.items, values=self.reranker.scores(inputs)))
        return Pairs.concatenated(pieces)

    def top_k(self, context: Context, excluded: Pairs, k: int, eligible: Eligible = None) -> Lists:
        scored: Any = self.scored(context, excluded, k, eligible)
        return Lists.best_of(scored, scored.values, k)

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
        found = Candidates.of(self.model, self.counts(context.users.parts), context, context.users.seen)
        return self.reranker.inputs(found.columns(pairs))

    def pair_scores(self, context: Context, pairs: Pairs) -> NDArray[np.float32]:
        inputs = (
            self.pair_inputs(context.take(some), pairs.of_users(some)) for some in _batches(pairs.num_users)
        )
        return np.concatenate(list(map(self.reranker.scores, inputs)))


def _batches(users: int) -> list[NDArray[np.int64]]:
    return np.split(np.arange(users), range(USERS_AT_ONCE, users, USERS_AT_ONCE))


def similarities(
    model: Model, latest: Events, pairs: Pairs, length: int = LATEST_ITEMS, absent: float = 0
) -> Float[np.ndarray, "pairs latest"]:
    """The cosine of each pair's item with each of the user's `latest`, the last first, or else `absent`."""
    history = np.full((latest.num_users, length), NO_ITEM)
    history[latest.users(), latest.places_from_end()] = latest.items
    owners, places = pairs.users(), pairs.places_from_end()
    listed = np.zeros((pairs.num_users, int(pairs.counts().max(initial=0))), np.int32)
    listed[owners, places] = pairs.items
    cosines = (model.directions[listed] @ model.directions[history].swapaxes(1, 2))[owners, places]
    return np.where((history[owners] == NO_ITEM) | (history[owners] == pairs.items[:, None]), absent, cosines)
