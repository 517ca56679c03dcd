"""Evaluates models on a log that came after their data, all on the same users and the same items."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data import merging
from ncf_jax.data.interactions import PARTS, Interactions, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import DataError, warn
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.evaluation.scoring import Scores
from ncf_jax.serving.lists import NO_ITEM, Lists, Popularity
from ncf_jax.serving.model import Model
from ncf_jax.serving.users import Users


@dataclass(frozen=True)
class Translated:
    """A model over other vocabularies. An item that it does not know is never listed."""

    model: Model
    users: NDArray[np.int32]  # the model's row for each user
    items: NDArray[np.int32]  # the same for each item, or UNKNOWN

    def user_vectors(self, users: Users) -> NDArray[np.float32]:
        return self.model.user_vectors(Users(self.model.split, self.users[users.rows]))

    def pair_scores(self, users: NDArray[np.float32], pairs: Pairs) -> Scores:
        return self._spread(pairs, self.model.pair_scores(users, self._known(pairs)))

    def competitors(
        self, users: NDArray[np.float32], excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None
    ) -> tuple[Lists, Scores]:
        places = np.flatnonzero(self.items != UNKNOWN)
        eligible = None if eligible is None else eligible[places]
        found, scores = self.model.competitors(users, self._known(excluded), k, eligible)
        lists, width = Lists.empty(len(users), k), found.items.shape[1]
        lists.items[:, :width] = np.where(found.items == NO_ITEM, NO_ITEM, places[found.items])
        lists.scores[:, :width] = found.scores
        return lists, self._spread(excluded, scores)

    def _known(self, pairs: Pairs) -> Pairs:
        rows = self.items[pairs.items]
        return Pairs(pairs.offsets, rows).where(rows != UNKNOWN)

    def _spread(self, pairs: Pairs, known: Scores) -> Scores:
        scores = np.full(len(pairs), -np.inf, np.float32)
        scores[self.items[pairs.items] != UNKNOWN] = known
        return scores


@dataclass(frozen=True, eq=False)
class LaterEvaluator(Evaluator):
    """Its split has the later pairs as the test, and as train what is left out of each user's list."""

    facts: dict[str, Any] = field(default_factory=dict)

    def protocol(self) -> dict[str, Any]:
        return super().protocol() | self.facts

    def _ranked_against(self) -> str:
        kind = "" if self.eligible is None else f"{int(self.eligible.sum()):,} {self.items} "
        some = "all" if self.candidates == "all" else f"up to {self.candidates} sampled from the"
        return f"{some} {kind}items, {'also' if self.facts['keep_seen'] else 'less'} those that each has had"


def evaluate(
    models: Sequence[tuple[Model, str | None]],
    later: Interactions,
    config: EvaluationConfig,
    cutoffs: Sequence[int],
    *,
    keep_seen: bool,
    quick: bool,
) -> list[Evaluation]:
    """Each model comes with the description of its checkpoint. What any of them has seen counts as seen."""
    items = reduce(Vocabulary.union, [*(model.split.items for model, _ in models), later.items])
    scorings = [Translated(m, m.split.users.rows(later.users), m.split.items.rows(items)) for m, _ in models]
    known = np.all(
        [each.model.sources(Users(each.model.split, each.users)) == "model" for each in scorings], 0
    )
    pairs = replace(later.pairs, items=items.rows(later.items)[later.pairs.items])
    nothing = Pairs.of([], [], len(later.users))

    seen, warm, trained = nothing, np.zeros(len(items), bool), np.zeros(len(pairs), bool)
    for each in scorings:
        places, had = (
            items.rows(each.model.split.items),
            [Users(each.model.split, np.where(known, each.users, UNKNOWN)).stored],
        )
        seen = seen.union(*(Pairs(part.offsets, places[part.items]) for part in had))
        warm[places] |= (
            Popularity(len(places), *(getattr(each.model.split, part) for part in PARTS)).counts > 0
        )
        trained |= _trained_on(each, pairs, keep_seen)
    eligible = None if config.items == "all" else warm == (config.items == "warm")
    is_known, seen = known[pairs.users()], nothing if keep_seen else seen
    repeated = ~trained & seen.contains(pairs.users(), pairs.items)
    wanted = is_known & ~trained & ~repeated & (True if eligible is None else eligible[pairs.items])
    is_new = np.any([each.items == UNKNOWN for each in scorings], 0)
    facts = {
        "on": "later",
        "keep_seen": keep_seen,
        "pairs": int(wanted.sum()),
        "unknown_users": int(np.count_nonzero(~known)),
        "unknown_items": int(is_new[items.rows(later.items)].sum()),
        "pairs_with_unknown_items": int(np.count_nonzero(wanted & is_new[pairs.items])),
        "trained_pairs": int(trained.sum()),
        "repeated_pairs": int(repeated.sum()),
    }
    _report(later, facts, config.items)

    split = Split(later.users, items, seen, nothing, pairs.bare().where(wanted), None, "later", "a later log")
    plain = (LaterEvaluator.capped if quick else LaterEvaluator.of)(
        split, "test", replace(config, items="all")
    )
    evaluator = LaterEvaluator(
        split, "test", tuple(cutoffs), plain.candidates, plain.users, config.items, eligible, facts=facts
    )
    evaluations = []
    for scoring, (model, checkpoint) in zip(scorings, models, strict=True):
        places = items.rows(model.split.items)
        parts = (getattr(model.split, part) for part in model.trained_on)
        popularity = Popularity(len(items), *(Pairs(each.offsets, places[each.items]) for each in parts))
        evaluations.append(evaluator.evaluate(scoring, popularity, later.source, checkpoint))
    return evaluations


def _trained_on(scoring: Translated, pairs: Pairs, keep_seen: bool) -> NDArray[np.bool_]:
    """The pairs that are rows of the model's own training data, as opposed to later repeats of those."""
    split, parts = scoring.model.split, scoring.model.trained_on
    found, _ = merging.found_in(split, parts, pairs, scoring.users, scoring.items)
    if pairs.times is None or split.train.times is None:
        # Nothing tells the two apart, and keep_seen says that repeats are expected.
        return found & (not keep_seen or bool(found.all()))
    return found & (pairs.times <= max(getattr(split, part).times.max(initial=-(2**63)) for part in parts))


def _report(later: Interactions, facts: dict[str, Any], items: str) -> None:
    if not facts["pairs"]:
        raise DataError(
            f"{later.source} has nothing to evaluate on. Of its {counted(len(later.users), 'user')}, "
            f"{facts['unknown_users']:,} are unknown. Of its {counted(len(later), 'pair')}, "
            f"{facts['trained_pairs']:,} were trained on, and {facts['repeated_pairs']:,} more were seen before"
            f"{'' if items == 'all' else f'; no other has a {items} item'}. Give a later log, or for things that "
            "people have again, --keep-seen."
        )
    if facts["trained_pairs"]:
        warn(
            f"A model was trained on {facts['trained_pairs']:,} of the {counted(len(later), 'pair')} of "
            f"{later.source}. Those are left out, but the others may not be later than its data either."
        )
