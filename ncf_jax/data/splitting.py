"""Decides what is held out: whole pairs, or all events from some time on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax import console
from ncf_jax.config.data import SplitConfig, microseconds
from ncf_jax.data.chronology import Chronology
from ncf_jax.data.events import Events, are_dates, usual_range
from ncf_jax.data.interactions import PARTS, TEST, TRAIN, VALIDATION, Interactions, counted, iso_time
from ncf_jax.data.pairs import Pairs, Ragged
from ncf_jax.data.splits import Split, Task
from ncf_jax.errors import DataError

Parts = NDArray[np.uint8]
# Marks the entries that an earlier run has learnt, which must not be held out. The flag says whether they are events.
Learnt = Callable[[Ragged, bool], NDArray[np.bool_]]


@dataclass(frozen=True)
class _Histories:
    """The pairs or events of a range of users, each of whom has at least one. A rule writes into `parts`."""

    counts: NDArray[np.int64]
    times: Any
    is_target: NDArray[np.bool_]
    draws: Any
    parts: Parts

    def per_user(self, operation: np.ufunc, column: NDArray[Any]) -> NDArray[Any]:
        return operation.reduceat(column, np.cumsum(self.counts) - self.counts)

    def per_pair(self, column: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(column, self.counts)

    def in_train(self) -> NDArray[np.int64]:
        return self.per_user(np.add, (self.parts == TRAIN).astype(np.int64))

    def highest(self, among: NDArray[np.bool_], *keys: NDArray[np.integer] | None) -> NDArray[np.bool_]:
        """Marks each user's highest pair by the first key, with ties left to the next key."""
        for key in keys:
            if key is not None:
                top = self.per_user(np.maximum, np.where(among, key, np.iinfo(key.dtype).min))
                among = among & (key == self.per_pair(top))
        return among


class _Rule(NamedTuple):
    """`apply` moves some entries out of train, and returns how many users were too short for that."""

    description: str
    apply: Callable[[_Histories], int] | None = None
    is_cut: bool = False  # whether it holds out the events from some time on, and not whole pairs


def split(
    data: Interactions,
    config: SplitConfig,
    *,
    validates: bool | None = None,
    learnt: Learnt | None = None,
) -> Split:
    """Holds out by a rule that depends on the ids, the times and the config, and on nothing else.

    `validates` says whether `--split none` still holds out validation, as it does with a horizon or a target.
    """
    task = _task(data, config)
    is_served = config.split == "none"
    validates = bool(config.horizon or config.target) if validates is None else validates
    if is_served and validates and config.validation_share:
        config = replace(config, split="auto", test_share=0.0)
    method, rule = _choose(data, config, is_ready=data.parts is not None and not is_served)
    task = task._replace(by_events=task.by_events or rule.is_cut)
    events = data.kept_events
    log: Any = data.pairs
    if events is not None and (rule.is_cut or task.targets):
        log = events if rule.is_cut else task.pairs(events.where(task.is_target(events, data.event_types)))
    parts = _first_parts(data, log) if method == "ready" else np.zeros(len(log), np.uint8)
    short_users, description = _apply(rule, data, log, parts, task, config.split_seed), rule.description
    if learnt and (moved := np.flatnonzero(parts)[learnt(log.where(parts > 0), rule.is_cut)]).size:
        parts[moved], description = TRAIN, f"{description}, less {len(moved):,} pairs learnt earlier"
    elif not (is_served or method == "ready" or (TEST if config.test_share else VALIDATION) in parts):
        raise DataError(
            f"{data.source} is too sparse to split ({description}): with {counted(len(data), 'interaction')} "
            f"among {counted(len(data.users), 'user')}, nothing can be held out. "
            + (
                "Train without --horizon and --target."
                if task.by_events and method != "time"
                else "Use --split none to train on all of it, without evaluation."
            )
        )

    by_part: dict[str, Events] = {}
    if events is not None:
        of_events = parts if log is events else _parts_of_events(data, log, parts, task, method == "ready")
        by_part = {
            name: replace(events, parts=None).where(of_events == part) for part, name in enumerate(PARTS)
        }
    if by_part and task.by_events:
        targets = [some.where(task.is_target(some, data.event_types)) for some in list(by_part.values())[1:]]
        train, validation, test = map(task.pairs, [by_part["train"], *targets])
    else:
        train, validation, test = (log.where(parts == part) for part in range(len(PARTS)))
    if method == "last":
        _note_cut_baskets(train, test)
    return Split(
        *(data.users, data.items, train, validation, test),
        candidates=data.candidates if method == "ready" else None,
        method=method,
        description=description + f", predicting {' and '.join(task.targets)}" * bool(task.targets),
        short_users=short_users,
        seed=config.split_seed,
        event_types=data.event_types,
        part_events=by_part,
        task=task if by_part or task.horizon else Task(),
        negative_events=data.negative_events,
    )


def _task(data: Interactions, config: SplitConfig) -> Task:
    """Under a horizon a pair has the time of its last event, so that a history ends with what came last."""
    read = data.read_config
    targets = tuple(dict.fromkeys(name.strip().lower() for name in config.target or ()))
    for name in targets:
        if name not in data.event_types:
            found = (
                f"Its types are {', '.join(data.event_types)}."
                if data.event_types
                else "It has no event types: name their column with --event-col."
            )
            raise DataError(f"--target {name} names no event type of {data.source}. {found}")
    repeat_time = "last" if config.horizon else read.repeat_time
    return Task(config.horizon, targets, bool(config.horizon or targets), read.repeats, repeat_time)


def _choose(data: Interactions, config: SplitConfig, is_ready: bool) -> tuple[str, _Rule]:
    has_times, method = data.pairs.times is not None, str(config.split)
    if method == "auto":
        method = "ready" if is_ready else "horizon" if config.horizon else "last" if has_times else "random"
    if not has_times and (config.horizon or method in ("last", "time")):
        what, other = (
            ("--horizon", "leave it out") if config.horizon else (f"--split {method}", "use --split random")
        )
        raise DataError(
            f"{what} needs times, and {data.source} has none. Name their column with --time-col, or {other}."
        )
    shares = {TEST: config.test_share and method != "ready", VALIDATION: config.validation_share}
    held_out = [part for part, share in shares.items() if share]
    if method == "none":
        return method, _Rule("nothing held out")
    if method == "ready" and (not held_out or np.any(data.parts == VALIDATION)):
        return method, _Rule("ready-made files", is_cut=bool(config.horizon))
    if method in ("time", "random"):
        return method, _time(data, config) if method == "time" else _random(config)
    if config.horizon and config.horizon != "next":
        rule = _periods(data, config.horizon, held_out)
    elif config.horizon or (config.target and has_times):
        rule = _last_baskets(held_out)
    else:
        rule = _latest(held_out)
    if method != "ready":
        return method, rule
    one_item = f"{'the last' if has_times else 'a random'} train item per user"
    which = f"the {rule.description}" if rule.is_cut else one_item
    return method, rule._replace(description=f"ready-made files, validation on {which}")


def _first_parts(data: Interactions, log: Ragged) -> Parts:
    """As the files of a ready split have them."""
    assert data.parts is not None
    if isinstance(log, Events):
        return np.array(log.parts)
    return np.array(data.parts) if log is data.pairs else data.parts[data.pairs.find(log.users(), log.items)]


def _apply(rule: _Rule, data: Interactions, log: Ragged, parts: Parts, task: Task, seed: int) -> int:
    if not rule.apply:
        return 0
    chronology, short_users = Chronology.of(data.users, data.items, seed), 0
    for first, span, some in log.ranges():
        draws = None if rule.is_cut else chronology.draws(first + some.users(), some.items)
        is_target = (
            task.is_target(some, data.event_types) if isinstance(some, Events) else np.ones(len(some), bool)
        )
        counts = some.counts()
        short_users += rule.apply(_Histories(counts[counts > 0], some.times, is_target, draws, parts[span]))
    return short_users


def _parts_of_events(data: Interactions, pairs: Any, parts: Parts, task: Task, is_ready: bool) -> Parts:
    """An event goes with its pair. One that is no target stays an input, unless it came after the pair's time."""
    events = data.events()
    found = np.array(events.parts) if is_ready else np.zeros(len(events), np.uint8)
    held_out, held_parts = pairs.where(parts > 0), np.append(parts[parts > 0], np.uint8(TRAIN))
    for first, span, some in events.ranges():
        theirs = held_out.of_users(first + np.arange(some.num_users))
        places, follows = theirs.find(some.users(), some.items), task.is_target(some, data.event_types)
        if some.times is not None:
            follows |= some.times >= np.append(theirs.times, 0)[places]
        places = np.where(follows & (places >= 0), held_out.offsets[first] + places, -1)
        found[span] = np.maximum(found[span], held_parts[places])
    return found


def _note_cut_baskets(train: Pairs, test: Pairs) -> None:
    users = np.flatnonzero(test.counts())[:10_000]
    theirs: Any = train.of_users(users)
    is_tied = theirs.times == test.of_users(users).times[theirs.users()]  # type: ignore[index]
    if len(users) and (share := len(np.unique(theirs.users()[is_tied])) / len(users)) > 0.5:
        console.note(
            f"For {share:.0%} of the users, the test item has the same time as items in train, so a basket is cut "
            "in two. To hold out whole baskets, use --horizon next."
        )


def _latest(held_out: list[int]) -> _Rule:
    """Gives each user's latest pair to the first part, the one before it to the next, and keeps one."""

    def apply(histories: _Histories) -> int:
        in_train = histories.in_train()
        long_enough = in_train > len(held_out)
        eligible = histories.per_pair(long_enough)
        for part in held_out:
            among = eligible & (histories.parts == TRAIN)
            histories.parts[histories.highest(among, histories.times, histories.draws)] = part
        return int(np.count_nonzero(~long_enough & (in_train > 0)))

    return _Rule("last item per user", apply)


def _last_baskets(held_out: list[int]) -> _Rule:
    """Cuts before each user's last basket with a target, where something is left before it, and then again."""

    def apply(histories: _Histories) -> int:
        times, earliest = histories.times, np.iinfo(np.int64).min
        for part in held_out:
            in_train = histories.parts == TRAIN
            cuts = histories.per_user(np.maximum, np.where(in_train & histories.is_target, times, earliest))
            is_later = times >= histories.per_pair(cuts)
            has_earlier = histories.per_user(np.logical_or, in_train & ~is_later)
            histories.parts[in_train & is_later & histories.per_pair(has_earlier)] = part
        return int(np.count_nonzero(histories.in_train() == histories.counts))

    return _Rule("last event or basket per user", apply, is_cut=True)


def _periods(data: Interactions, horizon: str, held_out: list[int]) -> _Rule:
    """The last period is the first part's, and the one before it the next part's."""
    log = data.entries
    parts = data.parts if data.kept_events is None else log.parts
    times = log.times if parts is None or TEST in held_out else log.times[parts == TRAIN]
    if not are_dates(times):
        raise DataError(
            f"--horizon {horizon} needs dates, and the times of {data.source} give only an order. Use --horizon "
            "next, or say what they count with --time-format."
        )
    first, last = usual_range(times)
    ends = {part: last - number * microseconds(horizon) for number, part in enumerate(held_out, 1)}
    if first > min(ends.values(), default=last):
        raise DataError(
            f"{data.source} runs from {iso_time(first)} to {iso_time(last)}, which leaves nothing to "
            f"train on before {len(held_out)} times --horizon {horizon}. Use a shorter horizon, or --horizon next."
        )
    return _after(ends, f"last {horizon}, after {iso_time(max(ends.values(), default=last))}")


def _time(data: Interactions, config: SplitConfig) -> _Rule:
    times = data.entries.times
    shares = np.array([config.test_share + config.validation_share, config.test_share])
    positions = np.maximum(len(times) - 1 - np.round(shares * len(times)).astype(np.int64), 0)
    train_end, validation_end = np.partition(times, positions)[positions].tolist()
    cut = iso_time(validation_end) if are_dates(times) else f"time {validation_end / 1e6:.15g}"
    return _after({TEST: validation_end, VALIDATION: train_end}, f"everything after {cut}")


def _after(ends: dict[int, Any], description: str) -> _Rule:
    def apply(histories: _Histories) -> int:
        for part, end in ends.items():
            histories.parts[(histories.parts == TRAIN) & (histories.times > end)] = part
        return 0

    return _Rule(description, apply, is_cut=True)


def _random(config: SplitConfig) -> _Rule:
    def apply(histories: _Histories) -> int:
        # A threshold, unlike a rank within the user, leaves a pair where it is when others arrive.
        uniform = histories.draws / 2.0**64
        histories.parts[uniform < config.test_share + config.validation_share] = VALIDATION
        histories.parts[uniform < config.test_share] = TEST
        histories.parts[histories.highest(np.ones(len(uniform), bool), histories.draws)] = TRAIN
        return int(np.count_nonzero(histories.counts == 1))

    share = config.test_share or config.validation_share
    return _Rule(f"random {100 * share:g}% of pairs, split seed {config.split_seed}", apply)
