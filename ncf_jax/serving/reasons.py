"""Why each item is listed. A reason names an item of the history only if that raised the score."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.ranking.lists import NO_ITEM, Lists, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.reranking import SecondStage
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.users import Users
from ncf_jax.shapes import Bool, Float, Int

REASONS = ("bought before", "in demand now", "goes with", "viewed before", "overall fit", "pinned")
BOUGHT, IN_DEMAND, GOES_WITH, VIEWED, OVERALL, PINNED = range(len(REASONS))
DEMAND_INPUTS, PERSONAL_INPUTS = ("demand", "item"), ("model", "similar", "covisited", "neighbour")
MOST_ITEMS, MOST_TRIALS = 128, 10  # of a history, that are looked at and that are left out in turn
LEAST_COSINE, LEAST_RISE = 0.2, 0.01
_USERS_AT_ONCE, _PAIRS_AT_ONCE = 512, 1 << 16


class Reasons(NamedTuple):
    codes: Int[np.ndarray, "users k"]  # places in REASONS
    items: Int[np.ndarray, "users k"]  # of the history, or NO_ITEM


def explain(model: Model, context: Context, lists: Lists, is_cold: NDArray[np.bool_]) -> Reasons:
    count, k = lists.items.shape
    reasons = Reasons(np.full((count, k), IN_DEMAND, np.int8), np.full((count, k), NO_ITEM, np.int32))
    lines = np.flatnonzero(~is_cold & (lists.items != NO_ITEM).any(1))
    size = int(np.clip(_PAIRS_AT_ONCE // max(k, 1), 1, _USERS_AT_ONCE))
    for first in range(0, len(lines), size):
        some = lines[first : first + size]
        reasons.codes[some], reasons.items[some] = _explain(model, context.take(some), lists.items[some])
    return reasons


def _explain(model: Model, context: Context, listed: Int[np.ndarray, "users k"]) -> Reasons:
    users, lines = context.users, np.arange(len(listed))[:, None]
    codes = np.full(listed.shape, GOES_WITH)
    if stages := model.second_stage:
        pairs = Lists(listed, None).pairs()
        codes = _compare_inputs(stages, context, pairs)[pairs.find(lines, listed)]
    had = users.events.bare().merged() if stages or model.net.user_encoder else _in_vector(model, users)
    is_own = had.contains(lines, listed)
    codes[is_own] = np.where(users.seen.contains(lines, listed), BOUGHT, VIEWED)[is_own]
    causes = _find_causes(model, users, np.where(codes == GOES_WITH, listed, NO_ITEM))
    codes[(codes == GOES_WITH) & (causes == NO_ITEM)] = OVERALL
    return Reasons(codes, causes)


def _compare_inputs(stages: SecondStage, context: Context, pairs: Pairs) -> NDArray[np.int64]:
    """By whether a score falls furthest with an average candidate's demand, with its personal inputs, or neither."""
    reranker, inputs = stages.reranker, stages.pair_inputs(context, pairs)

    def without(prefixes: tuple[str, ...]) -> Any:
        is_replaced = np.array([name.startswith(prefixes) for name in reranker.names])
        return reranker.scores(np.where(is_replaced, reranker.scaling.mean, inputs))

    scores = reranker.scores(inputs) - LEAST_RISE, without(DEMAND_INPUTS), without(PERSONAL_INPUTS)
    return np.array([OVERALL, IN_DEMAND, GOES_WITH])[np.argmin(scores, axis=0)]


def _in_vector(model: Model, users: Users) -> Pairs:
    """The items that made each user's vector: those that their row was trained on, or all that it was fitted to."""
    trained = replace(users, parts=model.trained_on, given=None).events.bare().merged()
    had = users.events.bare().merged()
    return trained.union(had.where((model.sources(users) == "history")[had.users()]))


def _find_causes(
    model: Model, users: Users, listed: Int[np.ndarray, "users k"]
) -> Int[np.ndarray, "users k"]:
    """For each listed item, the nearest item of the history that raised its score, or NO_ITEM.

    A trained row cannot be had without one of its items, so those count if they are near enough. An item that is
    read with the request is left out, to see whether the score falls.
    """
    low = _of_low_value(model, users)
    if model.net.user_encoder is not None:  # which reads the stored events with the request too
        events = users.events if model.reranker else users.sequences()
        users = replace(users, rows=np.full(len(users), UNKNOWN), given=events)
    stored = _in_vector(model, replace(users, given=None))
    usable = stored.union(users.given.bare().merged()) if users.given else stored
    events = users.events.bare().last_of_each_item()
    keys = events.users(), events.items
    events = events.where(usable.contains(*keys) & ~low.contains(*keys))
    history, lines = _padded(events.latest(MOST_ITEMS)), np.arange(len(users))[:, None]

    directions = model.vectors.directions
    cosines = directions[listed] @ directions[history].swapaxes(1, 2)
    is_certain = stored.contains(lines, history)
    is_possible = (listed != NO_ITEM)[..., None] & (history != NO_ITEM)[:, None]
    is_possible &= cosines > np.where(is_certain, LEAST_COSINE, 0)[:, None]
    cosines[~is_possible] = -np.inf
    for _ in range(MOST_TRIALS):
        nearest = cosines.argmax(2)
        is_open = ~is_certain[lines, nearest] & (cosines.max(2) > -np.inf)
        if not (some := np.flatnonzero(is_open.any(1))).size:
            break
        tried = nearest[some, is_open[some].argmax(1)]
        is_raised = _raises(model, users.take(some), history[some, tried], listed[some])
        cosines[some, :, tried] = np.where(is_raised, cosines[some, :, tried], -np.inf)
        is_certain[some, tried] = True
    cosines = np.where(is_certain[:, None], cosines, -np.inf)
    return np.where(cosines.max(2) > -np.inf, history[lines, cosines.argmax(2)], NO_ITEM)


def _raises(
    model: Model, users: Users, items: Rows, listed: Int[np.ndarray, "users k"]
) -> Bool[np.ndarray, "users k"]:
    """Whether each user's given events with this item raise the listed items, or are all that the list rests on."""
    given: Any = users.given
    without = replace(users, given=given.where(given.items != items[given.users()]))
    is_lower = _scores(model, without, listed) < _scores(model, users, listed) - LEAST_RISE
    return is_lower | (model.sources(without) == "popular")[:, None]


def _scores(model: Model, users: Users, items: Int[np.ndarray, "users k"]) -> Float[np.ndarray, "users k"]:
    pairs, context = Lists(items, None).pairs(), Context.of(users, model.search)
    stages = model.second_stage
    scores = stages.pair_scores(context, pairs) if stages else model.pair_scores(context.vectors, pairs)
    return scores[pairs.find(np.arange(len(users))[:, None], items)]


def _of_low_value(model: Model, users: Users) -> Pairs:
    """The items with a value in the log's lowest quarter, such as a poor rating. Nobody takes one for a reason."""
    low, values = Pairs.empty(len(users)), model.split.entries("train").values
    if values is not None:
        least = np.quantile(values[:: len(values) // 4096 + 1], 0.25)
        for events in filter(None, [replace(users, given=None).events, users.given]):
            if (pairs := events.merged()).values is not None:
                low = low.union(pairs.bare().where(pairs.values < least))
    return low


def _padded(events: Events) -> Int[np.ndarray, "users items"]:
    """Each user's items, the latest first."""
    items = np.full((events.num_users, events.counts().max(initial=1)), NO_ITEM)
    items[events.users(), events.places_from_end()] = events.items
    return items
