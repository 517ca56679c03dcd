"""The gate's two measures of a model: how well it foresees new rows, and its NDCG on what it has not learnt.

Both refuse only what is clearly below the usual.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs, distinct
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.errors import DataError
from ncf_jax.evaluation.baselines import Decays
from ncf_jax.evaluation.evaluator import Evaluator, Part
from ncf_jax.nightly.days import Rows
from ncf_jax.nightly.record import Day, usual
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.users import Users

MOST_USERS, FEWEST_USERS, RIVALS = 2000, 5, 8
CHANCE, USUAL_FORESIGHT = 0.5, 0.6  # the second stands in where a first run held nothing out
LEAST_EDGE = 0.04  # over chance. With less, a model tells no day from a shuffled one.
# Of the usual edge over chance, and of the usual NDCG.
LEAST_SHARE_OF_EDGE, LEAST_SHARE_OF_NDCG = 0.4, 0.7
STANDARD_ERRORS = 2.5

Values = NDArray[np.float64]  # one for each user


def foresee(model: Model, rows: Rows, parts: tuple[str, ...] = PARTS) -> Values:
    """For a sample of the users, how often their item scores above that of another user's row.

    What is popular wins as often as it loses, so rows whose items belong to other users get one half.
    """
    random, rows = np.random.default_rng(0), rows.where((rows.users != UNKNOWN) & (rows.items != UNKNOWN))
    rows = rows.where(model.trained_items[rows.items])
    sample = np.sort(random.permutation(distinct(rows.users.astype(np.int64)))[:MOST_USERS])
    users = Users(model.split, sample, parts)
    users = users.take(np.flatnonzero(model.sources(users) != "popular"))
    if len(users) < FEWEST_USERS:
        return np.zeros(0)
    own = np.flatnonzero(np.isin(rows.users, users.rows)).repeat(RIVALS)
    rivals = random.integers(len(rows.users), size=len(own))
    own, rivals = (places[rows.users[own] != rows.users[rivals]] for places in (own, rivals))
    lines, items = users.rows.searchsorted(rows.users[own]), rows.items[[own, rivals]]
    pairs = Pairs.of(np.tile(lines, 2), items.ravel(), len(users))
    ours, theirs = model.pair_scores(model.user_vectors(users), pairs)[pairs.find(lines, items)]
    wins, trials = np.bincount(lines, (ours > theirs) + (ours == theirs) / 2), np.bincount(lines)
    return wins[trials > 0] / trials[trials > 0]


def mean(values: Values) -> float | None:
    return float(values.mean()) if len(values) >= FEWEST_USERS else None


def blindness(foresight: Values, recorded: list[Day]) -> str | None:
    """Says how far it is below the usual, if that is too far."""
    expected = usual(day.foresight for day in recorded) or USUAL_FORESIGHT
    least = CHANCE + LEAST_SHARE_OF_EDGE * (expected - CHANCE)
    if expected < CHANCE + LEAST_EDGE or not _falls_short(foresight, expected, least):
        return None
    return f"a foresight of {foresight.mean():.2f}, where {expected:.2f} is usual and {CHANCE} is chance"


class HeldOut(NamedTuple):
    """A run's model with a part of its split, which `model.before` that part has not learnt."""

    model: Model
    evaluator: Evaluator
    config: EvaluationConfig

    @classmethod
    def of(
        cls, model: Model, config: EvaluationConfig, parts: tuple[Part, ...] = ("test", "validation")
    ) -> "HeldOut | None":
        """With the first of these parts that there is."""
        for part in parts:
            if len(getattr(model.split, part)) and part not in model.before(part).trained_on:
                with suppress(DataError):
                    evaluator = Evaluator.in_training(model.split, part, config)
                    return cls(model, evaluator.capped(bool(model.reranker)).sample(MOST_USERS), config)
        return None

    def foresee(self) -> Values:
        queries, model = self.evaluator.queries, self.model.before(self.evaluator.part)
        users = queries.rows[queries.targets.users()]
        return foresee(model, Rows(users, queries.targets.items, users), self.evaluator.history)

    def judge(self, recorded: list[Day]) -> tuple[dict[str, Any], list[str]]:
        """The figures for the record, and the objections to them.

        A model must be below the usual both by itself and beside the baselines, since a quiet week lowers all of
        them, and one item that everybody wants lifts the baselines. Where the test has too few users to tell a low
        figure from chance, the days before it are added. The re-ranker was fitted to those, which can only help it.
        """
        part, task = self.evaluator.part, self.model.split.task
        ndcg, baseline = self._ndcgs(is_reranked=part == "test")
        among = f"among {count}" if isinstance(count := self.evaluator.candidates, int) else None
        name = " ".join(filter(None, (part, task.horizon, *task.targets, among)))
        entry = {"ndcg": float(ndcg.mean()), "baseline": float(baseline.mean()), "protocol": name}
        alike: Any = [day for day in recorded if day.protocol == name and day.baseline]
        expected, lead = usual(day.ndcg for day in alike), usual(day.ndcg / day.baseline for day in alike)
        if not (expected and lead) or ndcg.mean() >= LEAST_SHARE_OF_NDCG * min(
            expected, lead * baseline.mean()
        ):
            return entry, []

        def is_clear(ndcg: Values, baseline: Values) -> bool:
            return all(
                _falls_short(ndcg, bar, LEAST_SHARE_OF_NDCG * bar) for bar in (expected, lead * baseline)
            )

        is_open = part == "test" and not is_clear(ndcg, baseline)
        if is_open and (earlier := HeldOut.of(self.model, self.config, ("validation",))):
            ndcg, baseline = np.hstack([(ndcg, baseline), earlier._ndcgs(is_reranked=True)])
        return entry, [
            f"The new model has an {self._metric} of {ndcg.mean():.4f} beside the best baseline's "
            f"{baseline.mean():.4f}, where {expected:.4f} and {expected / lead:.4f} are usual."
        ] * is_clear(ndcg, baseline)

    @property
    def _metric(self) -> str:
        return f"ndcg@{self.evaluator.cutoffs[0]}"

    def _ndcgs(self, is_reranked: bool) -> tuple[Values, Values]:
        """Of the model and of the best baseline."""
        evaluator, model = self.evaluator, self.model.before(self.evaluator.part)
        found = Decays().baselines(model.split, evaluator.history, evaluator.ranks_own_items)
        ours = (is_reranked and model.second_stage) or model
        figures = evaluator.figures(ours, *(scoring for scoring, _ in found.values()))
        ndcg, *others = (scored.per_user[self._metric] for scored in figures)
        return ndcg, max(others, key=np.mean)


def _falls_short(values: Values, expected: float | Values, least: float | Values) -> bool:
    """Whether their mean is below the least, and further below the expected than chance explains."""
    if len(values) < FEWEST_USERS or np.mean(values - least) >= 0:
        return False
    shortfalls = expected - values
    # The second term keeps a handful of users who happen to agree from deciding.
    error = shortfalls.std(ddof=1) / len(values) ** 0.5 + 0.25 / len(values)
    return bool(shortfalls.mean() > STANDARD_ERRORS * error)
