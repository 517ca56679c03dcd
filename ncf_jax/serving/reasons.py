"""Why each item is listed."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.lists import NO_ITEM, Lists
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.reranking import SecondStage
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.signals.similarity import similarities
from ncf_jax.shapes import Int

REASONS = ("bought before", "in demand now", "goes with", "viewed before")
BOUGHT, IN_DEMAND, GOES_WITH, VIEWED = range(len(REASONS))
MOST_ITEMS = 64  # of a history, that are looked at


class Reasons(NamedTuple):
    codes: Int[np.ndarray, "users k"]  # places in REASONS
    items: Int[np.ndarray, "users k"]  # of the history, or NO_ITEM


def explain(model: Model, context: Context, lists: Lists, is_cold: NDArray[np.bool_]) -> Reasons:
    """A new item is in demand if its counts raise its score more than what is personal does. Otherwise it goes
    with the item of the history whose vector is nearest.
    """
    pairs, users = lists.pairs(), context.users
    owners, latest = pairs.users(), users.events.bare().last_of_each_item().latest(MOST_ITEMS)
    places = similarities(model.vectors, latest, pairs, MOST_ITEMS, absent=-2).argmax(1)
    has_history = (latest.counts() > 0)[owners] & ~is_cold[owners]
    nearest = np.append(latest.items, NO_ITEM)[
        np.where(has_history, latest.offsets[1:][owners] - 1 - places, -1)
    ]
    codes = np.where(has_history, GOES_WITH, IN_DEMAND)
    if (stages := model.second_stage) and len(pairs):
        codes[_demand_counts_most(stages, context, pairs)] = IN_DEMAND
    codes[users.events.bare().merged().contains(owners, pairs.items)] = VIEWED
    codes[users.seen.contains(owners, pairs.items)] = BOUGHT
    index = pairs.find(np.arange(len(users))[:, None], lists.items)
    codes, nearest = np.append(codes, 0)[index], np.append(nearest, NO_ITEM)[index]
    return Reasons(codes.astype(np.int8), np.where(codes == GOES_WITH, nearest, NO_ITEM))


def _demand_counts_most(stages: SecondStage, context: Context, pairs: Pairs) -> NDArray[np.bool_]:
    """Whether a score falls further with an average candidate's demand than with its personal inputs."""
    reranker, inputs = stages.reranker, stages.pair_inputs(context, pairs)

    def without(*prefixes: str) -> Any:
        is_replaced = np.array([name.startswith(prefixes) for name in reranker.names])
        return reranker.scores(np.where(is_replaced, reranker.scaling.mean, inputs))

    return without("demand", "item") < without("model", "similar", "covisited")
