"""An evaluation protocol: which queries are asked, and what their held-out items compete with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax import console
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.evaluation import metrics
from ncf_jax.evaluation.candidates import sample_unseen, sample_users
from ncf_jax.evaluation.metrics import PerUser
from ncf_jax.evaluation.queries import HISTORY, Queries
from ncf_jax.evaluation.scoring import Scoring
from ncf_jax.ranking.lists import NO_ITEM, Lists, Popularity, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.users import Users

Part = Literal["validation", "test"]

# Caps for validation and the closing table.
MOST_USERS, FEWEST_USERS = 10_000, 2_000
MOST_PAIRS, SAMPLED_CANDIDATES = 1 << 25, 999
FEWEST_REPEATS = 0.01  # of the targets

_USERS_AT_ONCE, _ENTRIES_AT_ONCE = 2048, 1 << 22


class NoHistoryError(DataError):
    """None of the users with held-out items has anything to be ranked from."""


class QueryBlock(NamedTuple):
    users: Users
    targets: Pairs
    scored: Pairs  # the targets with their candidates, or with the other items that the catalogue leaves out
    is_target: NDArray[np.bool_]
    is_rejected: NDArray[np.bool_]


class Figures(NamedTuple):
    per_user: PerUser
    means: dict[str, float]
    lists: NDArray[np.int32]  # of the first block of queries


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Ranks the held-out items of some queries in one `part` of a split, among their `candidates`.

    Attributes:
        candidates: "all", "given", a number of sampled items, or "seen" for each user's own.
        eligible: The cold or the warm items, where only those are ranked.
        facts: What the protocol says beside the usual.
    """

    split: Split
    part: Part
    cutoffs: tuple[int, ...]  # the k of the metrics
    candidates: str | int
    queries: Queries
    items: str = "all"
    eligible: NDArray[np.bool_] | None = None
    keep_seen: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    _kept: dict[int, QueryBlock] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        split: Split,
        part: Part,
        config: EvaluationConfig,
        *,
        keep_seen: bool = False,
        successive: int = 0,
    ) -> "Evaluator":
        """Users of whom nothing is known are left out."""
        if part not in HISTORY:
            raise ConfigError(f"Evaluation is on 'test' or 'validation', not {part!r}.")
        if not len(getattr(split, part)):
            raise DataError(f"There is no {part} data ({split.description}). Train with another --split.")
        queries, eligible = Queries.of(split, part, successive), _eligible(split, part, config.items)
        is_known = split.has_pairs(queries.rows, HISTORY[part]) | bool(successive)
        is_known |= split.features["users"].present()[queries.rows] if "users" in split.features else False
        if not successive and not is_known.any():
            raise NoHistoryError(
                f"None of the {counted(len(queries), f'{part} user')} has any earlier event to be ranked from. To "
                "rank each of their events from those before it, add --successive."
            )
        if keep_seen and not (queries.is_repeat.any() or split.task.horizon):
            raise ConfigError(
                f"--keep-seen applies to repeats, and the {part} data has none. Train with --horizon, name a later log "
                "with --data, or leave it out."
            )
        wanted = is_known[queries.targets.users()] & (keep_seen | ~queries.is_repeat)
        asked = queries.where(wanted & (True if eligible is None else eligible[queries.targets.items]))
        if not len(asked) and eligible is not None:
            raise DataError(
                f"No {part} item is {config.items} ({split.description}). An item is cold if it has no "
                f"interaction in {' or '.join(HISTORY[part])}. Use --items all, or another split."
            )
        if not len(asked):
            remedy = (
                "All are repeats: add --keep-seen." if len(queries) else "Lower the number of --successive."
            )
            raise DataError(f"No {part} item is left to rank. {remedy}")
        facts = {"successive": successive, "users_with_held_out_items": len(asked)}
        facts["users_without_history"] = int(np.count_nonzero(~is_known))
        candidates = resolve_candidates(split, part, config)
        return cls(split, part, (config.k,), candidates, asked, config.items, eligible, keep_seen, facts)

    @classmethod
    def in_training(cls, split: Split, part: Part, config: EvaluationConfig) -> "Evaluator":
        """What validation and the closing table use. New sessions are successive.

        With a horizon repeats count, unless they are so few that nobody would list a user's own items.
        """

        def of(keep_seen: bool) -> "Evaluator":
            try:
                return cls.of(split, part, config, keep_seen=keep_seen)
            except NoHistoryError:
                return cls.of(split, part, config, keep_seen=keep_seen, successive=1)

        evaluator = of(keep_seen=bool(split.task.horizon and split.part_events))
        is_rare = evaluator.keep_seen and evaluator.queries.is_repeat.mean() < FEWEST_REPEATS
        return of(keep_seen=False) if is_rare else evaluator

    def capped(self, is_reranked: bool = False) -> "Evaluator":
        """With fewer users and then fewer candidates, until it costs little beside an epoch.

        A re-ranker searches the whole catalogue anyway, and how it orders random items says nothing of its lists.
        """
        affordable = max(MOST_PAIRS, len(self.split.train)) // len(self.split.items)
        if self.candidates != "all":
            return self.sample(MOST_USERS)
        # Among sampled items, a user's own would be found far too easily.
        if affordable >= min(len(self.queries), FEWEST_USERS) or self.ranks_own_items or is_reranked:
            return self.sample(min(max(affordable, FEWEST_USERS), MOST_USERS))
        return replace(self, candidates=SAMPLED_CANDIDATES).sample(2 * FEWEST_USERS)

    def sample(self, most: int) -> "Evaluator":
        numbers = np.arange(len(self.queries)) if self.facts["successive"] else self.queries.rows
        return replace(self, queries=self.queries.take(numbers.searchsorted(sample_users(numbers, most))))

    def without(self, sample: "Evaluator") -> "Evaluator":
        """The queries of all other users."""
        others = np.flatnonzero(~np.isin(self.queries.rows, sample.queries.rows))
        return replace(self, queries=self.queries.take(others))

    def at(self, cutoffs: Sequence[int]) -> "Evaluator":
        """The same protocol with metrics for several k, which all come from one ranking."""
        return replace(self, cutoffs=tuple(cutoffs))

    def breakdown(self) -> dict[str, "Evaluator"]:
        """Where there are both: the repeats among each user's own items, and the new items among the others."""
        is_repeat = self.queries.is_repeat
        if is_repeat.all() or not is_repeat.any():
            return {}
        return {
            "repeat": replace(self, queries=self.queries.where(is_repeat), candidates="seen"),
            "new": replace(self, queries=self.queries.where(~is_repeat), keep_seen=False),
        }

    @property
    def history(self) -> tuple[str, ...]:
        return HISTORY[self.part]

    @property
    def ranks_own_items(self) -> bool:
        return self.keep_seen or bool(self.split.task.targets)

    def protocol(self) -> dict[str, Any]:
        return {
            "split": self.split.description,
            "on": self.part,
            "k": self.cutoffs[0] if len(self.cutoffs) == 1 else list(self.cutoffs),
            "items": self.items,
            "candidates": self.candidates,
            "keep_seen": self.keep_seen,
            "ranked_against": self._ranked_against(),
            "users": len(self.queries),
            "ties": "count against the model",
        } | self.facts

    def metrics(self, model: Scoring) -> dict[str, float]:
        """The means alone, for validation."""
        return self.figures(model)[0].means

    def ndcgs(self, *scorings: Scoring) -> list[float]:
        return [figures.means[f"ndcg@{self.cutoffs[0]}"] for figures in self.figures(*scorings)]

    def _ranked_against(self) -> str:
        if self.eligible is not None:
            having = "no" if self.items == "cold" else "an"
            kind = f"{counted(int(self.eligible.sum()), f'{self.items} item')} (with {having} interaction in"
            some = "" if self.candidates == "all" else f"up to {self.candidates} sampled from "
            return f"{some}the {kind} {' or '.join(self.history)}){' that are new to each user' * (not self.keep_seen)}"
        if self.candidates == "all" and self.keep_seen:
            return "the whole catalogue, with the items that each user has had"
        if self.candidates == "all":
            had = (
                "earlier"
                if self.facts["successive"] or self.split.task.by_events
                else " and ".join(self.history)
            )
            return f"the whole catalogue less each user's {had} {' and '.join(self.split.task.targets) or 'items'}"
        if isinstance(self.candidates, str):
            return "the given negatives"
        if self.keep_seen or self.split.task.by_events:
            return f"up to {self.candidates} sampled items"
        seen = sum(
            getattr(self.split, part).counts()[self.queries.rows] for part in (*self.history, self.part)
        )
        unseen = len(self.split.items) - np.asarray(seen)
        short = int(np.count_nonzero(unseen < self.candidates))
        if short == len(unseen):
            return f"all of each user's unseen items, which are at most {unseen.max():,}"
        fewer = f" (fewer for {counted(short, 'user')}, who had no more)" if short else ""
        return f"{self.candidates} sampled unseen items{fewer}"

    def figures(self, *scorings: Scoring) -> list[Figures]:
        num_items, count = len(self.split.items), len(self.queries)
        longest = min(max(self.cutoffs), num_items)
        sampled = min(self.candidates, num_items) if isinstance(self.candidates, int) else 0
        size = min(_USERS_AT_ONCE, max(_ENTRIES_AT_ONCE // max(longest, sampled), 1))
        results: list[list[PerUser]] = [[] for _ in scorings]
        best_ranks = np.full((len(scorings), num_items), longest + 1)  # each item's, in any list
        lists = []
        with console.progress(f"Ranking {self.part} items", count) as advance:
            for first in range(0, count, size):
                block = self._block(first, size)
                for scoring, result, ranks in zip(scorings, results, best_ranks, strict=True):
                    items, hits = self._rank(block, scoring, longest)
                    result.append(metrics.per_user(hits, block.targets.counts(), self.cutoffs))
                    np.minimum.at(ranks, items[items != NO_ITEM], np.nonzero(items != NO_ITEM)[1] + 1)
                    lists += [items[:, : self.cutoffs[0]]] * (not first)
                advance(first + len(block.users), "")

        figures = []
        for result, ranks, listed in zip(results, best_ranks, lists, strict=True):
            per_user = {name: np.concatenate([block[name] for block in result]) for name in result[0]}
            means = {name: float(values.mean()) for name, values in per_user.items()}
            if self.candidates == "all":
                ranked = ranks if self.eligible is None else ranks[self.eligible]
                means |= {f"coverage@{k}": float((ranked <= min(k, longest)).mean()) for k in self.cutoffs}
            figures.append(Figures(per_user, means, listed))
        return figures

    def _rank(
        self, block: QueryBlock, scoring: Scoring, k: int
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """As lists are made: a rejected item is never listed, and a user without a vector gets popular items."""
        users, is_target = scoring.user_vectors(block.users), block.is_target
        if self.candidates == "all":
            competitors, scores = scoring.competitors(users, block.scored, k, self.eligible)
        else:
            scores, competes = scoring.pair_scores(users, block.scored), ~(is_target | block.is_rejected)
            competitors = Lists.best_of(block.scored.where(competes), scores[competes], k, nan=np.inf)
        scores = np.where(block.is_rejected, -np.inf, scores)
        items, hits = metrics.interleave(Lists.best_of(block.targets, scores[is_target], k), competitors)
        if isinstance(scoring, Model) and (is_cold := scoring.sources(block.users) == "popular").any():
            items[is_cold], hits[is_cold] = (
                part[is_cold] for part in self._rank(block, scoring.popularity, k)
            )
        return items, hits

    def _block(self, first: int, size: int) -> QueryBlock:
        """Blocks of a capped evaluator are kept, since it runs after every epoch."""
        if first not in self._kept:
            block = self._build(self.queries.take(np.arange(first, min(first + size, len(self.queries)))))
            if len(self.queries) > MOST_USERS:
                return block
            self._kept[first] = block
        return self._kept[first]

    def _build(self, queries: Queries) -> QueryBlock:
        users, targets = queries.users(self.split, self.part, self.keep_seen), queries.targets.bare()
        if self.candidates == "given":
            assert self.split.candidates is not None
            scored = targets.union(self.split.candidates.of_users(queries.rows))
        else:
            scored = targets.union(
                _among(users.seen, self.eligible) if self.candidates == "seen" else users.hidden
            )
        if isinstance(self.candidates, int):
            scored = targets.union(self._sampled(queries.rows, scored, self.candidates))
        marks = (among.contains(scored.users(), scored.items) for among in (targets, users.rejected))
        return QueryBlock(users, targets, scored, *marks)

    def _sampled(self, users: Rows, seen: Pairs, count: int) -> Pairs:
        if self.eligible is None:
            return sample_unseen(users, seen, len(self.split.items), count, self.part == "test")
        rows, seen = np.flatnonzero(self.eligible).astype(np.int32), _among(seen, self.eligible)
        seen = Pairs(seen.offsets, rows.searchsorted(seen.items).astype(np.int32))
        sampled = sample_unseen(users, seen, len(rows), count, self.part == "test")
        return Pairs(sampled.offsets, rows[sampled.items])


def _eligible(split: Split, part: Part, items: str) -> NDArray[np.bool_] | None:
    """This follows from the split alone, so that every model meets the same items, refit or not."""
    if items == "all":
        return None
    earlier = (getattr(split, name) for name in HISTORY[part])
    return (Popularity.of(len(split.items), *earlier).counts > 0) == (items == "warm")


def _among(pairs: Pairs, eligible: NDArray[np.bool_] | None) -> Pairs:
    return pairs if eligible is None else pairs.bare().where(eligible[pairs.items])


def cutoffs_of(k: int | Iterable[int]) -> list[int]:
    """One k or several, checked, in the order given and without repeats."""
    given = list(k) if isinstance(k, Iterable) and not isinstance(k, str) else [k]
    if not given:
        raise ConfigError("k= is empty. Give one length of list or more, such as k=[5, 10].")
    return list(dict.fromkeys(EvaluationConfig.pick({"k": length}).k for length in given))


def resolve_candidates(split: Split, part: Part, config: EvaluationConfig) -> str | int:
    """Given negatives belong to the test items, so validation samples as many of its own."""
    if config.candidates not in ("auto", "given"):
        return config.candidates
    if config.items != "all" and config.candidates == "given":
        raise ConfigError(
            f"The given candidates are not all {config.items}. Use --candidates all, or a number."
        )
    if split.candidates is not None and config.items == "all":
        return "given" if part == "test" else max(int(split.candidates.counts().max()), 1)
    if config.candidates == "given":
        raise ConfigError("This data comes with no given candidates. Use --candidates all, or a number.")
    return "all"
