"""What a shop adds to the model's order: items that are pinned, boosts, and novelty."""

import math

import numpy as np

from ncf_jax.config.serving import ListConfig
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import warn
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Bias, Lists, Popularity, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.serving.blocks import Block
from ncf_jax.serving.ids import Ids, listed_rows
from ncf_jax.serving.rules import Rules
from ncf_jax.shapes import Bool

# A novelty of 1 divides an item's odds by its popularity to this power. Beyond it, coverage often falls again.
NOVELTY_POWER = 1.5


def popularity(model: Model) -> Popularity:
    """A re-ranker follows what is in demand now, so its popularity is the recent one."""
    stages = model.second_stage
    return stages.counts(PARTS).popular if stages else model.popularity


def find_bias(rules: Rules, config: ListConfig) -> Bias:
    """Scores are log-odds, so a factor is added as its logarithm, whatever a score's sign."""
    if not (config.boost or config.novelty):
        return None
    if config.novelty:
        bias = popularity(rules.model).log_ratios * np.float32(-config.novelty * NOVELTY_POWER)
    else:
        bias = np.zeros(len(rules.eligible), np.float32)
    for name, factors in config.boosts().items():
        for items, factor in zip(
            rules.catalogue.holders(name, list(factors), "--boost"), factors.values(), strict=True
        ):
            bias[items] += math.log(factor)
    return bias


def find_pins(rules: Rules, ids: Ids) -> Rows:
    """In the order given, and each once."""
    items = rules.model.split.items
    rows = np.fromiter(dict.fromkeys(listed_rows(items, ids, "pin").tolist()), np.int32)
    if (ruled_out := rows[~rules.eligible[rows]]).size:
        names = ", ".join(map(repr, items.ids(ruled_out)))
        warn(f"A pin does not override allow, block or where, which leave out {names}.")
    return rows[rules.eligible[rows]]


def check_pins(pins: Rows | None, block: Block) -> None:
    """For one user's list. Among many, it is usual that some have had an item."""
    if pins is not None:
        wanted, listed = pins[: block.lists.items.shape[1]], block.lists.items.ravel().tolist()
        if missing := [repr(block.items[row]) for row in wanted.tolist() if row not in listed]:
            warn(
                f"A pin does not override exclude, cap or what the user has had, which leave out {', '.join(missing)}."
            )


def pin(lists: Lists, pins: Rows, excluded: Pairs, eligible: Bool[np.ndarray, "items"]) -> Lists:
    """Puts first, and without a score, those of the pins that each user may be shown."""
    users, length = lists.items.shape
    may_list = eligible[pins][None] & ~excluded.contains(np.arange(users)[:, None], pins[None])
    is_pin = np.zeros(len(eligible), bool)
    is_pin[pins] = True
    items = np.hstack(
        [np.where(may_list, pins, NO_ITEM), np.where(is_pin[lists.items], NO_ITEM, lists.items)]
    )
    scores = np.hstack([np.full(may_list.shape, LOWEST, np.float32), lists.scores])
    scores[items == NO_ITEM] = -np.inf
    places = np.arange(users)[:, None], (items == NO_ITEM).argsort(kind="stable")[:, :length]
    return Lists(items[places], scores[places])
