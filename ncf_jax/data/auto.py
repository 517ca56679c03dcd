"""What the preset `auto` makes of a log: what the lists are for, and so what is held out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import SplitConfig, microseconds
from ncf_jax.data.events import Events, are_dates, usual_range
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.splits import Task
from ncf_jax.errors import warn

_PURCHASE = re.compile(
    r"buy|bought|(completed?)?(purchase|order)(s|d|ed|completed?|placed)?|transaction|sales?|paid|购买|下单"
)
USERS_SAMPLED, FEWEST_USERS = 50_000, 50
FEWEST_REPEATS = 0.05  # of the events
FEWEST_RETURNING = 0.05  # of a period's users. Fewer are only the sessions that its start happens to cut
# The first horizon that a log is at least four times as long as, and whose last two periods have enough users.
HORIZONS = ("7d", "14d", "28d", "24h")


class Choice(NamedTuple):
    """Settings of the split, each with what in the log calls for it."""

    settings: dict[str, Any]
    reasons: dict[str, str]


def purchases(types: Iterable[str]) -> tuple[str, ...]:
    """The event types that the others lead up to, if there are both."""
    names = list(types)
    found = tuple(name for name in names if _PURCHASE.fullmatch(re.sub(r"[\W_]+", "", name)))
    return found if len(found) < len(names) else ()


def choose(data: Interactions, given: Mapping[str, Any]) -> Choice:
    """Decides only what the `given` settings leave open. A ready split keeps its protocol."""
    choice, step = Choice({}, {}), len(data.users) // USERS_SAMPLED + 1
    entries = data.entries.of_users(np.arange(0, len(data.users), step))
    events = entries if isinstance(entries, Events) else Events.of(entries)
    targets = SplitConfig.pick(given).target or ()
    bought = () if "target" in given or data.read_config.events else purchases(data.event_types)
    if bought and _users_with(_predictable(events, data, bought), 2) * step >= FEWEST_USERS:
        choice.settings["target"] = targets = bought
        choice.reasons["target"] = "the other events lead up to those"
    elif bought:
        warn(
            f"Too few users of {data.source} have events of the type {' or '.join(bought)} to predict those, so every "
            "positive row counts alike. To weigh the types, use --events TYPE=WEIGHT ..."
        )

    names_a_split = given.get("split", "auto") not in ("auto", "none") or "test_share" in given
    if "horizon" in given or names_a_split or data.parts is not None or events.times is None:
        return choice
    wanted = events.where(_are_of(events, data, targets))
    repeats = 1 - len(wanted.bare().merged()) / max(len(wanted), 1)
    has_repeats, reason = repeats >= FEWEST_REPEATS, f"{repeats:.0%} of the events are repeats"
    horizon = _period(events, wanted, FEWEST_USERS / step) if has_repeats else None
    baskets = events.where(events.basket_starts())
    if not horizon and _users_with(baskets, 3) * step >= FEWEST_USERS:
        ends_in_baskets = _users_with(events.where(events.later_baskets() == 0), 2) > events.num_users / 2
        horizon = "next" if has_repeats or ends_in_baskets else None
        reason = reason if has_repeats else "most users end with several items at one time"
    if horizon:
        choice.settings["horizon"], choice.reasons["horizon"] = horizon, reason
    return choice


def _are_of(events: Events, data: Interactions, types: Iterable[str]) -> NDArray[np.bool_]:
    return Task(targets=tuple(name.strip().lower() for name in types)).is_target(events, data.event_types)


def _predictable(events: Events, data: Interactions, types: Iterable[str]) -> Events:
    """The events of these types that can be held out. With times, something must come before them."""
    are_wanted = _are_of(events, data, types)
    if events.times is None:
        return events.where(are_wanted)
    return events.where(are_wanted & (events.times > events.times[events.offsets[events.users()]]))


def _users_with(events: Events, least: int) -> int:
    return int(np.count_nonzero(events.counts() >= least))


def _period(events: Events, targets: Events, fewest: float) -> str | None:
    """Only a user with an earlier event can be judged in a period."""
    if events.times is None or targets.times is None or not are_dates(events.times):
        return None
    first, last = usual_range(events.times)
    for horizon in HORIZONS:
        length, are_enough = microseconds(horizon), []
        for start in (last - length, last - 2 * length):
            is_active = (
                targets.where((targets.times > start) & (targets.times <= start + length)).counts() > 0
            )
            returning = np.sum(is_active & (events.where(events.times <= start).counts() > 0))
            are_enough.append(returning >= max(fewest, FEWEST_RETURNING * is_active.sum()))
        if last - first >= 4 * length and all(are_enough):
            return horizon
    return None
