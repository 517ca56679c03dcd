"""The users who are most likely to take an item in the next period.

The scores of a list only compare one user's items, and leave out whether the user will come at all. So a logistic
regression joins each user's activity, own counts and related items. It is fitted to the log's last period, from the
counts before it. The model may have learnt that period, so its score is added afterwards, with a fixed weight.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, sparse, special

from ncf_jax.data.events import Events
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.ranking.carts.baskets import countable, ranges_of_users
from ncf_jax.ranking.carts.counts import as_matrix
from ncf_jax.ranking.counts import Clock, decayed
from ncf_jax.ranking.lists import Lists, Rows, UserVectors, best_pairs
from ncf_jax.ranking.search import Search
from ncf_jax.ranking.users import Users
from ncf_jax.shapes import Float

MODEL_WEIGHT = 0.4
# A ridge draws the weights to these, and all others to 0. That decides only in a log too small to fit them to.
PRIOR, RIDGE = {"one": -6.0, "had": 0.7, "own_8": 0.6, "own_inf": 0.7, "related": 1.3, "breadth": 0.4}, 10.0
USERS_FITTED, EVENTS_FITTED, ITEMS_FITTED, NEGATIVES_FITTED = 15_000, 2_000_000, 200, 100_000


class _Links(NamedTuple):
    """Of some items, among all users."""

    items: Rows
    demand: Float[np.ndarray, "2 items"]
    weights: Any  # sparse, all items by these. The average event's is 1.


@dataclass(frozen=True, eq=False)
class _Histories:
    """Some users' events, with their ages in periods."""

    events: Events
    ages: Float[np.ndarray, "events"]
    is_target: NDArray[np.bool_]
    num_items: int

    @classmethod
    def of(cls, events: Events, split: Split, clock: Clock) -> "_Histories":
        return cls(
            events, clock.ages(events), split.task.is_target(events, split.event_types), len(split.items)
        )

    @cached_property
    def interest(self) -> Any:
        """A sparse matrix of users by items."""
        return self.totals(decayed(self.ages, 8.0)).log1p()

    def totals(self, weights: NDArray[Any], items: Rows | None = None) -> Any:
        """Summed for each user and item, of all items or of these."""
        content = weights.astype(np.float32), self.events.items, self.events.offsets
        matrix = sparse.csr_array(content, (self.events.num_users, self.num_items))
        matrix = matrix.copy() if items is None else matrix[:, items]
        matrix.sum_duplicates()
        return matrix

    def inputs(self, links: _Links) -> Iterator[tuple[str, Any]]:
        """By name, arrays that broadcast to users by the items of `links`."""
        owners, starts, breadth = (
            self.events.users(),
            self.events.basket_starts(),
            self.interest.sum(1)[:, None],
        )
        yield from {"one": np.ones((1, 1)), "breadth": np.log(breadth + 0.3)}.items()
        yield from zip(("demand", "recent_demand"), np.log(links.demand[:, None] + 1e-4), strict=True)
        yield "related", np.log(((self.interest @ links.weights).toarray() + 2) / (breadth + 2))
        yield "had", self.totals(self.is_target, links.items).toarray() > 0
        for half in (2.0, 8.0, np.inf):
            weights = decayed(self.ages, half)
            yield f"own_{half:g}", self.totals(weights, links.items).log1p().toarray()
            for name, counted in (("events", weights), ("baskets", weights * starts)):
                yield f"{name}_{half:g}", np.log(np.bincount(owners, counted, len(breadth)) + 0.2)[:, None]


def _links(ranges: Iterable[_Histories], items: Rows) -> _Links:
    """Two items are linked by their common users, of whom the broad ones count less."""
    shared: Any = 0
    degrees: Any = 1
    demand, users = np.zeros((2, len(items))), 0
    for some in ranges:
        interest = some.interest
        shared += interest.T @ (interest[:, items] / np.sqrt(interest.sum(1)[:, None] + 3))
        degrees, users = degrees + interest.sum(0), users + some.events.num_users
        demand += [some.totals(decayed(some.ages, half), items).sum(0) for half in (4.0, 0.5)]
    found = shared.tocoo()
    weights = found.data * (found.row != items[found.col]) / degrees[found.row] ** 0.75
    means = np.bincount(found.col, weights * degrees[found.row], len(items)) / degrees.sum()
    content = (weights / np.maximum(means, 1e-30)[found.col]).astype(np.float32), found.coords
    return _Links(items, demand / users, sparse.csr_array(content, found.shape))


@dataclass(frozen=True, eq=False)
class Audiences:
    search: Search

    def top_k(self, items: Rows, k: int, keep_seen: bool) -> Lists:
        """For each of some distinct items the rows of its best users, in two passes over the log."""
        split = self.search.vectors.split
        clock, ranges = Clock.of(split, PARTS), [*ranges_of_users(split, PARTS)]
        links = _links(
            (_Histories.of(split.events(*PARTS, users=rows), split, clock) for rows in ranges), items
        )
        usual = self._model_scores(self.search.vectors.sample[0], items)
        best: Any = replace(Pairs.empty(len(items)), values=np.zeros(0, np.float32))
        lists = Lists.empty(len(items), k)
        for rows in ranges:
            users = Users(split, rows, keep_seen=keep_seen)
            scores = MODEL_WEIGHT * self._standardised(users, items, usual)
            for name, values in _Histories.of(users.events, split, clock).inputs(links):
                scores += self._weights[name] * values
            scores[as_matrix(users.hidden.bare(), len(split.items))[:, items].nonzero()] = -np.inf
            lines, places = np.nonzero(np.greater(scores.T, lists.scores[:, -1:]))
            best = best.union(
                Pairs.of_keys(len(items), lines << 32 | rows[places], values=scores[places, lines])
            )
            best, lists = best_pairs(best, best.values, k), Lists.best_of(best, best.values, k)
        return lists

    def _standardised(self, users: Users, items: Rows, usual: Float[np.ndarray, "sample items"]) -> Any:
        """The model's scores against each item's `usual` ones, with damped tails. A user without a vector has 0."""
        vectors = self.search.vectors
        deviations = (self._model_scores(vectors.of_users(users), items) - usual.mean(0)) / (
            usual.std(0) + 1e-6
        )
        return np.arcsinh(deviations) * (vectors.sources(users) != "popular")[:, None]

    def _model_scores(self, users: UserVectors, items: Rows) -> Float[np.ndarray, "users items"]:
        """All 0 for an item without a vector."""
        pairs = Pairs(np.arange(len(users) + 1) * len(items), np.tile(items, len(users)))
        scores = self.search.pair_scores(users, pairs).reshape(-1, len(items))
        return np.where(np.isfinite(scores), scores, 0)

    @cached_property
    def _weights(self) -> dict[str, float]:
        split, parts = self.search.vectors.split, countable(self.search.vectors.trained_on)
        size = sum(len(split.entries(part)) for part in parts)
        rows = np.arange(
            0, len(split.users), max(len(split.users) // USERS_FITTED, size // EVENTS_FITTED) + 1
        )
        return _fit(_Histories.of(split.events(*parts, users=rows), split, Clock.of(split, parts)))


def _fit(whole: _Histories) -> dict[str, float]:
    """A log without times has no last period, and a random fifth of its events stands in for one."""
    random, events = np.random.default_rng(0), whole.events
    is_old = random.random(len(events)) < 0.8 if events.times is None else whole.ages >= 1
    before = _Histories(
        events.where(is_old), (whole.ages[is_old] - 1).clip(0), whole.is_target[is_old], whole.num_items
    )
    draws = random.permutation(before.events.items[before.ages < before.ages.min(initial=np.inf) + 2])
    items = draws[np.sort(np.unique(draws, return_index=True)[1])[:ITEMS_FITTED]]

    labels = whole.totals(whole.is_target & ~is_old, items).toarray() > 0
    share = min(NEGATIVES_FITTED / max(labels.size, 1), 1)
    is_used = (labels | (random.random(labels.shape) < share)) & (before.events.counts() > 0)[:, None]
    columns = {
        name: np.broadcast_to(values, labels.shape)[is_used]
        for name, values in before.inputs(_links([before], items))
    }
    inputs, labels = np.stack(list(columns.values()), 1, dtype=float), labels[is_used]
    prior = np.array([PRIOR.get(name, 0) for name in columns])

    def loss(weights: Any) -> tuple[float, Any]:
        logits, change = inputs @ weights - np.log(share), weights - prior
        value = np.logaddexp(0, logits).sum() - logits[labels].sum() + RIDGE / 2 * change @ change
        return value, (special.expit(logits) - labels) @ inputs + RIDGE * change

    def curvature(weights: Any) -> Any:
        chances = special.expit(inputs @ weights - np.log(share))
        return inputs.T * (chances * (1 - chances)) @ inputs + RIDGE * np.eye(len(prior))

    fitted = optimize.minimize(loss, prior, jac=True, hess=curvature, method="trust-exact").x
    return dict(zip(columns, fitted.tolist(), strict=True))
