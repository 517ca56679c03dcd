"""Why each item is listed. A reason names an item of the history only if that raised the score."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs, Ragged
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

Listed = Int[np.ndarray, "users k"]  # rows of items, or NO_ITEM


class Reasons(NamedTuple):
    codes: Int[np.ndarray, "users k"]  # places in REASONS
    items: Listed  # of the history or the cart


def explain(model: Model, context: Context, lists: Lists, is_cold: NDArray[np.bool_]) -> Reasons:
    count, k = lists.items.shape
    reasons = Reasons(np.full((count, k), IN_DEMAND, np.int8), np.full((count, k), NO_ITEM, np.int32))
    lines = np.flatnonzero(~is_cold & (lists.items != NO_ITEM).any(1))
    size = min(_PAIRS_AT_ONCE // (k + 1) + 1, _USERS_AT_ONCE)
    for first in range(0, len(lines), size):
        some = lines[first : first + size]
        reasons.codes[some], reasons.items[some] = _explain(model, context.take(some), lists.items[some])
    return reasons


def _explain(model: Model, context: Context, listed: Listed) -> Reasons:
    users, lines, pairs = context.users, np.arange(len(listed))[:, None], Lists(listed, None).pairs()
    places, own = pairs.find(lines, listed), np.where(users.seen.contains(lines, listed), BOUGHT, VIEWED)
    if users.cart is not None:
        causes = _find_in_cart(model, users, listed, model.cart_stage.closest(context, pairs)[places])
        return Reasons(np.select([causes != NO_ITEM, own == BOUGHT], [GOES_WITH, BOUGHT], OVERALL), causes)
    stages = model.second_stage
    had = users.events.bare().merged() if stages or model.net.user_encoder else _in_vector(model, users)
    codes = _compare_inputs(stages, context, pairs)[places] if stages else GOES_WITH
    codes = np.where(had.contains(lines, listed), own, codes)
    causes = _find_in_history(model, users, np.where(codes == GOES_WITH, listed, NO_ITEM))
    return Reasons(np.where((codes == GOES_WITH) & (causes == NO_ITEM), OVERALL, codes), causes)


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


def _find_in_cart(model: Model, users: Users, listed: Listed, closest: Listed) -> Listed:
    cart = _padded(users.cart or Pairs.empty(len(users)))
    is_closest = (closest[..., None] == cart[:, None]) & (cart != NO_ITEM)[:, None]
    return _find_causes(model, users, listed, cart, is_closest.astype(float), np.zeros(cart.shape, bool))


def _find_in_history(model: Model, users: Users, listed: Listed) -> Listed:
    """A trained row cannot be had without one of its items, so those need no trial if they are near enough."""
    low = _of_low_value(model, users)
    if model.net.user_encoder is not None:  # which reads the stored events with the request too
        events = users.events if model.reranker else users.sequences()
        users = replace(users, rows=np.full(len(users), UNKNOWN), given=events)
    stored = _in_vector(model, replace(users, given=None))
    usable = stored.union(users.given.bare().merged()) if users.given else stored
    events = users.events.bare().last_of_each_item()
    keys = events.users(), events.items
    history = _padded(events.where(usable.contains(*keys) & ~low.contains(*keys)))
    is_stored = stored.contains(np.arange(len(users))[:, None], history)
    cosines = model.vectors.directions[listed] @ model.vectors.directions[history].swapaxes(1, 2)
    cosines *= (history != NO_ITEM)[:, None] & (~is_stored[:, None] | (cosines >= LEAST_COSINE))
    return _find_causes(model, users, listed, history, cosines, is_stored)


def _find_causes(
    model: Model,
    users: Users,
    listed: Listed,
    history: Int[np.ndarray, "users items"],
    nearness: Float[np.ndarray, "users k items"],
    is_checked: Bool[np.ndarray, "users items"],
) -> Listed:
    """For each listed item, the nearest one of the history that raises its score, or NO_ITEM.

    Only a `nearness` above 0 counts. Each trial checks one more item of every user, for the top of the list first.
    """
    lines = np.arange(len(users))[:, None]
    nearness[listed == NO_ITEM] = 0
    for _ in range(MOST_TRIALS):
        nearest = nearness.argmax(2)
        is_open = ~is_checked[lines, nearest] & (nearness.max(2) > 0)
        if not (some := np.flatnonzero(is_open.any(1))).size:
            break
        tried = nearest[some, is_open[some].argmax(1)]
        nearness[some, :, tried] *= _raises(model, users.take(some), history[some, tried], listed[some])
        is_checked[some, tried] = True
    nearness *= is_checked[:, None]
    return np.where(nearness.max(2) > 0, history[lines, nearness.argmax(2)], NO_ITEM)


def _raises(model: Model, users: Users, items: Rows, listed: Listed) -> Bool[np.ndarray, "users k"]:
    """Whether the scores fall without this item of each user's request, or there is then nothing to rank by."""
    if (cart := users.cart) is not None:
        without = replace(users, cart=(rest := cart.where(cart.items != items[cart.users()])))
        is_all = rest.counts() == 0
    else:
        given: Any = users.given
        without = replace(users, given=given.where(given.items != items[given.users()]))
        is_all = model.sources(without) == "popular"
    return is_all[:, None] | (_score(model, without, listed) < _score(model, users, listed) - LEAST_RISE)


def _score(model: Model, users: Users, listed: Listed) -> Float[np.ndarray, "users k"]:
    pairs, context = Lists(listed, None).pairs(), Context.of(users, model.search)
    stage = model.second_stage if users.cart is None else model.cart_stage
    scores = stage.pair_scores(context, pairs) if stage else model.pair_scores(context.vectors, pairs)
    return scores[pairs.find(np.arange(len(users))[:, None], listed)]


def _of_low_value(model: Model, users: Users) -> Pairs:
    """The items with a value in the log's lowest quarter, such as a poor rating. Nobody takes one for a reason."""
    low, values = Pairs.empty(len(users)), model.split.entries("train").values
    if values is not None:
        least = np.quantile(values[:: len(values) // 4096 + 1], 0.25)
        for events in filter(None, [replace(users, given=None).events, users.given]):
            if (pairs := events.merged()).values is not None:
                low = low.union(pairs.bare().where(pairs.values < least))
    return low


def _padded(entries: Ragged) -> Int[np.ndarray, "users items"]:
    """Each user's last items, the latest first."""
    entries = entries.where(entries.places_from_end() < MOST_ITEMS)
    items = np.full((entries.num_users, entries.counts().max(initial=1)), NO_ITEM)
    items[entries.users(), entries.places_from_end()] = entries.items
    return items
