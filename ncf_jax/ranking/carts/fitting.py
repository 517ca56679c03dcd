"""Fits the network for carts. It ranks a hidden item of each of the newest baskets, from counts of the older ones."""

from typing import Any

import numpy as np

from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.models import rerankers
from ncf_jax.models.rerankers import Examples, Reranker, Scaling
from ncf_jax.ranking.carts.baskets import Baskets, targets
from ncf_jax.ranking.carts.candidates import CARTS_AT_ONCE, MOST_EVENTS, Candidates
from ncf_jax.ranking.carts.counts import BasketCounts
from ncf_jax.ranking.carts.stage import CartNetwork

HELD_OUT, FEWEST_BASKETS, MOST_BASKETS = 0.06, 100, 3000
CARTS_PER_BASKET, MOST_CARTS = 8, 6000
SAMPLED = 48  # of a cart's candidates, with the hidden item


def fit(baskets: Baskets, split: Split, parts: tuple[str, ...], seed: int) -> CartNetwork | None:
    """None if there are too few baskets to do better than fixed weights."""
    held_out = int(np.clip(HELD_OUT * len(baskets), FEWEST_BASKETS, MOST_BASKETS))
    if 4 * held_out > len(baskets):
        return None
    counts = BasketCounts.of(baskets.take(np.arange(held_out, len(baskets))), split)
    random = np.random.default_rng(seed)
    lines = np.arange(min(CARTS_PER_BASKET * held_out, MOST_CARTS)) % held_out
    pieces = [
        _examples(baskets.take(some), counts, split, parts, random)
        for some in np.split(lines, range(CARTS_AT_ONCE, len(lines), CARTS_AT_ONCE))
    ]
    examples = Examples(*map(np.concatenate, zip(*(piece for _, piece in pieces), strict=True)))
    if len(examples.inputs) < FEWEST_BASKETS:
        return None
    scaling = Scaling.of(examples)
    return CartNetwork(pieces[0][0], scaling, rerankers.fit(Reranker(), scaling, examples, seed))


def _examples(
    baskets: Baskets, counts: BasketCounts, split: Split, parts: tuple[str, ...], random: np.random.Generator
) -> tuple[tuple[str, ...], Examples]:
    """The inputs' names, and the carts whose hidden item is a candidate. Half of the carts come without their user."""
    items, count = baskets.items, len(baskets)
    places, sizes = (
        _shuffled_places(items, random.random(len(items))),
        random.choice([1, 2, 4, len(items)], count),
    )
    hidden, carts = items.items[places == 0], items.where((places > 0) & (places <= sizes[items.users()]))

    history = targets(split, split.events(*parts, users=baskets.users))
    is_known = (random.random(count) < 0.5)[owners := history.users()]
    history = history.where(is_known & (history.times is not None and history.times < baskets.times[owners]))
    found = Candidates(counts, carts, history.latest(MOST_EVENTS))

    pairs = found.propose(carts, 1, None)
    is_target = pairs.items == hidden[pairs.users()]
    is_useful = np.bincount(pairs.users(), is_target, count) > 0
    places = _shuffled_places(pairs, random.random(len(pairs)) - is_target)
    pairs, places = pairs.where(kept := places < SAMPLED), places[kept]
    columns = found.columns(pairs)

    def by_cart(values: Any) -> Any:
        table = np.zeros((count, SAMPLED, *values.shape[1:]), values.dtype)
        table[pairs.users(), places] = values
        return table[is_useful]

    inputs, is_real = np.stack(list(columns.values()), 1, dtype=np.float32), np.ones(len(pairs), bool)
    marks = is_real, columns["own_share"] == 0, is_target[kept]
    return tuple(columns), Examples(*map(by_cart, (inputs, *marks)))


def _shuffled_places(pairs: Pairs, draws: Any) -> Any:
    """The place of each pair among its user's, in the order of `draws`, which lie between -1 and 1."""
    places = np.empty(len(pairs), np.int64)
    places[np.argsort(2 * pairs.users() + draws)] = np.arange(len(pairs)) - pairs.offsets[pairs.users()]
    return places
