"""Evaluates models on a log that came after their data, all on the same users and the same items."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data import merging
from ncf_jax.data.events import Events, are_dates
from ncf_jax.data.interactions import PARTS, Interactions, counted
from ncf_jax.data.pairs import Pairs, Ragged
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import DataError, warn
from ncf_jax.evaluation.evaluator import Evaluator, NoHistoryError, resolve_candidates
from ncf_jax.evaluation.queries import Queries
from ncf_jax.evaluation.scoring import Scores, Scoring
from ncf_jax.ranking.lists import NO_ITEM, Lists, Popularity
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.users import Users


@dataclass(frozen=True)
class Translation:
    """From the rows of a later log to those of a model, or to UNKNOWN. `parts` are those that it may know."""

    model: Model
    users: NDArray[np.int32]
    items: NDArray[np.int32]
    parts: tuple[str, ...] = PARTS

    def of(self, users: Users) -> Users:
        split, given = self.model.split, users.given
        if given:
            given = replace(given, items=self.items[given.items])
            given = given.retyped(users.split.event_types, split.event_types).where(given.items != UNKNOWN)
        rows = self.users[users.rows]
        return replace(users, split=split, rows=rows, parts=self.parts, given=given, rejections=None)

    def known(self, pairs: Pairs) -> Pairs:
        rows = self.items[pairs.items]
        return Pairs(pairs.offsets, rows).where(rows != UNKNOWN)


@dataclass(frozen=True)
class Translated:
    """A scoring over other vocabularies. It never lists an item that it lacks, and misses for a user whom it lacks."""

    scoring: Scoring
    translation: Translation
    is_personal: bool = False

    def user_vectors(self, users: Users) -> Any:
        users = self.translation.of(users)
        is_lost = self.is_personal & (self.translation.model.sources(users) == "popular")
        return self.scoring.user_vectors(users), is_lost

    def pair_scores(self, users: Any, pairs: Pairs) -> Scores:
        return self._spread(users, pairs, self.scoring.pair_scores(users[0], self.translation.known(pairs)))

    def competitors(
        self, users: Any, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None
    ) -> tuple[Lists, Scores]:
        places = np.flatnonzero(self.translation.items != UNKNOWN)
        eligible = None if eligible is None else eligible[places]
        found, scores = self.scoring.competitors(users[0], self.translation.known(excluded), k, eligible)
        lists, width = Lists.empty(excluded.num_users, k, found.scores.dtype), found.items.shape[1]
        lists.items[:, :width] = np.where(found.items == NO_ITEM, NO_ITEM, places[found.items])
        lists.scores[:, :width] = found.scores
        return lists, self._spread(users, excluded, scores)

    def _spread(self, users: Any, pairs: Pairs, known: Scores) -> Scores:
        scores = np.full(len(pairs), -np.inf, known.dtype)
        scores[self.translation.items[pairs.items] != UNKNOWN] = known
        return np.where(users[1][pairs.users()], -np.inf, scores)


def earlier_parts(
    model: Model, log: Ragged, users: NDArray[np.int32], items: NDArray[np.int32]
) -> tuple[str, ...]:
    """The parts that a model may know while `log` is evaluated: those before the first that holds any of it."""
    for number in range(len(model.trained_on), len(PARTS)):
        if merging.found_in(model.split, PARTS[number : number + 1], log, users, items).not_later.any():
            return PARTS[:number]
    return PARTS


def protocol(
    models: Sequence[Model],
    later: Interactions,
    config: EvaluationConfig,
    *,
    keep_seen: bool,
    successive: int,
) -> tuple[Evaluator, list[Translation]]:
    """The users are those whom the first model knows. What any of the models has seen counts as seen."""
    items = reduce(Vocabulary.union, [*(model.split.items for model in models), later.items])
    task = models[0].split.task._replace(by_events=True)
    events = replace(later.events(), items=items.rows(later.items)[later.events().items], parts=None)
    is_target = task.is_target(events, later.event_types)
    nothing = Pairs.empty(len(later.users))
    translations, seen, warm, trained = [], nothing, np.zeros(len(items), bool), np.zeros(len(events), bool)
    rejected = nothing
    for model in models:
        rows = (model.split.users.rows(later.users), model.split.items.rows(items))
        places = items.rows(model.split.items)
        translations.append(Translation(model, *rows, earlier_parts(model, events.where(is_target), *rows)))
        users = Users(model.split, rows[0], translations[-1].parts)
        seen = seen.union(Pairs(users.seen.offsets, places[users.seen.items]))
        rejected = rejected.union(Pairs(users.rejected.offsets, places[users.rejected.items]))
        warm[places] |= Popularity.of(len(places), *(getattr(model.split, part) for part in PARTS)).counts > 0
        trained |= _trained_on(translations[-1], events, keep_seen)
    first = translations[0]
    known = first.model.sources(Users(first.model.split, first.users, first.parts)) != "popular"
    eligible = None if config.items == "all" else warm == (config.items == "warm")

    logs = Events(seen.offsets, seen.items), Events.of(nothing), events.where(~trained)
    by_part = dict(zip(PARTS, logs, strict=True))
    split = Split(later.users, items, seen, nothing, nothing, None, "later", "a later log")
    split = replace(split, event_types=later.event_types, part_events=by_part, task=task)
    queries = replace(Queries.of(split, "test", successive), rejections=rejected)
    is_known = (known[queries.rows] | bool(successive))[queries.targets.users()]
    repeated = queries.is_repeat & is_known & (not keep_seen)
    asked = queries.where(
        is_known & ~repeated & (True if eligible is None else eligible[queries.targets.items])
    )
    is_new = np.any([translation.items == UNKNOWN for translation in translations], 0)
    facts = {
        "on": "later",
        "successive": successive,
        "users_with_held_out_items": len(asked),
        "pairs": len(asked.targets),
        "unknown_users": 0 if successive else int(np.count_nonzero(~known)),
        "unknown_items": int(is_new[items.rows(later.items)].sum()),
        "pairs_with_unknown_items": int(np.count_nonzero(is_new[asked.targets.items])),
        "trained_pairs": len(events.bare().where(trained & is_target).merged()),
        "repeated_pairs": int(repeated.sum()),
        "ranked_against": _ranked_against(config, eligible, keep_seen),
    }
    _report(later, facts, config.items, is_expected=any(model.config.hold_out for model in models))
    candidates = resolve_candidates(split, "test", config)
    return Evaluator(
        split, "test", (config.k,), candidates, asked, config.items, eligible, keep_seen, facts
    ), translations


def _ranked_against(config: EvaluationConfig, eligible: NDArray[np.bool_] | None, keep_seen: bool) -> str:
    kind = "" if eligible is None else f"{int(eligible.sum()):,} {config.items} "
    some = f"up to {config.candidates} sampled from the" if isinstance(config.candidates, int) else "all"
    return f"{some} {kind}items, {'also' if keep_seen else 'less'} those that each has had"


def _trained_on(translation: Translation, events: Events, keep_seen: bool) -> NDArray[np.bool_]:
    """The events that are rows of the model's own training data, as opposed to later repeats of those."""
    split, parts = translation.model.split, translation.model.trained_on
    found, _, not_later = merging.found_in(split, parts, events, translation.users, translation.items)
    times = events.times
    if times is not None and split.train.times is not None and are_dates(times) == split.has_dates:
        if split.task.horizon:  # under which a pair has the time of its last event
            return not_later
        return not_later | found & (times <= split.time_range(*parts)[1])
    if split.task.targets:  # then a pair may be there for a view alone
        seen = Users(split, translation.users, parts).seen
        found = seen.contains(events.users(), translation.items[events.items])
    # Nothing tells the two apart, and keep_seen says that repeats are expected.
    return found & (not keep_seen or bool(found.all()))


def _report(later: Interactions, facts: dict[str, Any], items: str, is_expected: bool) -> None:
    if not facts["pairs"] and facts["unknown_users"] == len(later.users):
        raise NoHistoryError(
            f"{later.source} has nothing to evaluate on, since all of its {counted(len(later.users), 'user')} are "
            "unknown. Check its ids or, to rank each event of new users from those before it, add --successive."
        )
    if not facts["pairs"]:
        raise DataError(
            f"{later.source} has nothing to evaluate on. Of its {counted(len(later.users), 'user')}, "
            f"{facts['unknown_users']:,} are unknown. Of its {counted(len(later), 'pair')}, "
            f"{facts['trained_pairs']:,} were trained on, and {facts['repeated_pairs']:,} more were seen before"
            f"{'' if items == 'all' else f'; no other has a {items} item'}. Give a later log, or for things that "
            "people have again, --keep-seen."
        )
    if facts["trained_pairs"] and not is_expected:
        warn(
            f"A model was trained on {facts['trained_pairs']:,} of the {counted(len(later), 'pair')} of "
            f"{later.source}. Those are left out, but the others may not be later than its data either."
        )
