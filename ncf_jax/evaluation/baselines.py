"""What a shop would ship without a model: what is popular now, and what each user had before."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.scoring import Scores, Scoring
from ncf_jax.ranking.counts import Clock, EventLog
from ncf_jax.ranking.lists import Lists, Popularity
from ncf_jax.ranking.users import Users

# In horizons or baskets. The first is taken where there is nothing to choose on.
HALF_LIVES = (4.0, np.inf, 64.0, 32.0, 16.0, 8.0, 2.0, 1.0, 0.5, 0.25, 0.125)
USERS_THAT_CHOOSE = 2000


@dataclass(frozen=True)
class OwnHistory:
    """A user's own items by their decayed counts. Recent popularity breaks ties, and ranks all other items below."""

    popular: Popularity
    clock: Clock
    half_life: float

    def user_vectors(self, users: Users) -> Pairs:
        own = users.own
        counts = own.total(np.exp2(self.clock.ages(users.events).astype(float) / -self.half_life))
        return Pairs(own.pairs.offsets, own.pairs.items, values=2e3 + np.log2(counts + 1e-300).round(6))

    def pair_scores(self, users: Any, pairs: Pairs) -> Scores:
        own = np.append(users.values, 0)[users.find(pairs.users(), pairs.items)]
        return own + 1e-7 * self.popular.counts[pairs.items] / (
            self.popular.counts[self.popular.order[0]] + 1e-30
        )

    def competitors(
        self, users: Any, excluded: Pairs, k: int, eligible: NDArray[np.bool_] | None = None
    ) -> tuple[Lists, Scores]:
        is_open = ~excluded.contains(users.users(), users.items) & (
            True if eligible is None else eligible[users.items]
        )
        pairs = self.popular.top_k(excluded, k, eligible).pairs().union(users.where(is_open))
        return Lists.best_of(pairs, self.pair_scores(users, pairs), k), self.pair_scores(users, excluded)


@dataclass(frozen=True)
class Decays:
    """The half-lives of the two baselines. That of the own history may count baskets even where there are dates."""

    recent: float = HALF_LIVES[0]
    own: float = HALF_LIVES[0]
    own_by_baskets: bool = False

    @classmethod
    def choose(cls, validation: Evaluator, with_own: bool = True) -> "Decays":
        """Those with the best NDCG under the same protocol on validation."""
        split, evaluator = validation.split, validation.sample(USERS_THAT_CHOOSE)
        if split.train.times is None:
            return cls(np.inf, np.inf)
        log = EventLog(split, evaluator.history)
        clock, popular = log.clock, [Popularity(counts) for counts in log.demand(HALF_LIVES)]
        best = int(np.argmax(evaluator.ndcgs(*popular)))
        if not (with_own and evaluator.ranks_own_items):
            return cls(HALF_LIVES[best])
        own = [
            OwnHistory(popular[best], timer, half)
            for timer in dict.fromkeys([clock, Clock()])
            for half in HALF_LIVES
        ]
        chosen = own[int(np.argmax(evaluator.ndcgs(*own)))]
        return cls(HALF_LIVES[best], chosen.half_life, chosen.clock != clock)

    def baselines(
        self, split: Split, parts: tuple[str, ...], with_own: bool
    ) -> dict[str, tuple[Scoring, str]]:
        """Each by name, with its decay in words. They count the events of those parts."""
        log = EventLog(split, parts)
        recent, own = (self.recent, self.own) if split.train.times is not None else (np.inf, np.inf)
        popular, timer = Popularity(log.demand([recent])[0]), Clock() if self.own_by_baskets else log.clock
        found: dict[str, tuple[Scoring, str]] = {"recent_popularity": (popular, log.clock.describe(recent))}
        return found | (
            {"own_history": (OwnHistory(popular, timer, own), timer.describe(own))} if with_own else {}
        )
