"""An evaluation protocol: which users are asked, and what their held-out items compete with."""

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
from ncf_jax.evaluation.result import Evaluation
from ncf_jax.evaluation.scoring import Scoring
from ncf_jax.serving.lists import NO_ITEM, Lists, Popularity, Rows
from ncf_jax.serving.users import Users

Part = Literal["validation", "test"]

# Caps for validation and the closing table.
MOST_USERS, FEWEST_USERS = 10_000, 2_000
MOST_PAIRS, SAMPLED_CANDIDATES = 1 << 25, 999

_USERS_AT_ONCE, _ENTRIES_AT_ONCE = 2048, 1 << 22
_HISTORY = {"validation": ("train",), "test": ("train", "validation")}


class Block(NamedTuple):
    users: Rows
    targets: Pairs
    scored: Pairs  # the targets with their candidates, or with the other items that the catalogue leaves out
    is_target: NDArray[np.bool_]


class Figures(NamedTuple):
    per_user: PerUser
    means: dict[str, float]


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Ranks the held-out items of `users` in one `part` of a split, among their `candidates`."""

    split: Split
    part: Part
    cutoffs: tuple[int, ...]  # the k of the metrics
    candidates: str | int
    users: Rows
    items: str = "all"
    eligible: NDArray[np.bool_] | None = None  # the cold or the warm items, where only those are ranked
    _kept: dict[int, Block] = field(default_factory=dict)

    @classmethod
    def of(
        cls, split: Split, part: Part, config: EvaluationConfig, most_users: int | None = None
    ) -> "Evaluator":
        if part not in ("validation", "test"):
            raise ConfigError(f"Evaluation is on 'test' or 'validation', not {part!r}.")
        if not len(getattr(split, part)):
            raise DataError(f"There is no {part} data ({split.description}). Train with another --split.")
        eligible = _eligible(split, part, config.items)
        users = np.flatnonzero(_among(getattr(split, part), eligible).counts())
        if not len(users):
            raise DataError(
                f"No {part} item is {config.items} ({split.description}). An item is cold if it has no "
                f"interaction in {' or '.join(_HISTORY[part])}. Use --items all, or another split."
            )
        candidates, users = resolve_candidates(split, part, config), sample_users(users, most_users)
        return cls(split, part, (config.k,), candidates, users, config.items, eligible)

    @classmethod
    def capped(cls, split: Split, part: Part, config: EvaluationConfig) -> "Evaluator":
        """With fewer users and then fewer candidates, until it costs little beside an epoch."""
        candidates = resolve_candidates(split, part, config)
        having = int(np.count_nonzero(getattr(split, part).counts()))
        affordable = max(MOST_PAIRS, len(split.train)) // len(split.items)
        if candidates == "all" and affordable >= min(having, FEWEST_USERS):
            return cls.of(split, part, config, min(affordable, MOST_USERS))
        if candidates == "all":
            return cls.of(split, part, replace(config, candidates=SAMPLED_CANDIDATES), 2 * FEWEST_USERS)
        return cls.of(split, part, config, MOST_USERS)

    def at(self, cutoffs: Sequence[int]) -> "Evaluator":
        """The same protocol with metrics for several k, which all come from one ranking."""
        return replace(self, cutoffs=tuple(cutoffs), _kept={})

    @property
    def history(self) -> tuple[str, ...]:
        """The parts that count as known. Validation is not told the test items, not even to leave them out."""
        return _HISTORY[self.part]

    def protocol(self) -> dict[str, Any]:
        held_out = _among(getattr(self.split, self.part), self.eligible)
        return {
            "split": self.split.description,
            "on": self.part,
            "k": self.cutoffs[0] if len(self.cutoffs) == 1 else list(self.cutoffs),
            "items": self.items,
            "candidates": self.candidates,
            "ranked_against": self._ranked_against(),
            "users": len(self.users),
            "users_with_held_out_items": int(np.count_nonzero(held_out.counts())),
            "ties": "count against the model",
        }

    def metrics(self, model: Scoring) -> dict[str, float]:
        """The means alone, for validation."""
        return self._figures(model)[0].means

    def evaluate(
        self, model: Scoring, popularity: Popularity, data: str | None = None, checkpoint: str | None = None
    ) -> Evaluation:
        """The whole result, beside that of popularity. `data` and `checkpoint` are named in the protocol."""
        own, baseline = self._figures(model, popularity)
        protocol = {"data": data, "split_fingerprint": self.split.fingerprint(), "checkpoint": checkpoint}
        protocol |= self.protocol()
        return Evaluation(
            own.means, baseline.means, protocol, self.split.users, self.users, own.per_user, baseline.per_user
        )

    def _ranked_against(self) -> str:
        if self.eligible is not None:
            having = "no" if self.items == "cold" else "an"
            kind = f"{counted(int(self.eligible.sum()), f'{self.items} item')} (with {having} interaction in"
            some = "" if self.candidates == "all" else f"up to {self.candidates} sampled from "
            return f"{some}the {kind} {' or '.join(self.history)}) that are new to each user"
        if self.candidates == "all":
            return f"the whole catalogue less each user's {' and '.join(self.history)} items"
        if isinstance(self.candidates, str):
            return "the given negatives"
        seen = sum(getattr(self.split, part).counts()[self.users] for part in (*self.history, self.part))
        unseen = len(self.split.items) - np.asarray(seen)
        short = int(np.count_nonzero(unseen < self.candidates))
        if short == len(unseen):
            return f"all of each user's unseen items, which are at most {unseen.max():,}"
        fewer = f" (fewer for {counted(short, 'user')}, who had no more)" if short else ""
        return f"{self.candidates} sampled unseen items{fewer}"

    def _figures(self, *scorings: Scoring) -> list[Figures]:
        num_items = len(self.split.items)
        longest = min(max(self.cutoffs), num_items)
        sampled = min(self.candidates, num_items) if isinstance(self.candidates, int) else 0
        size = min(_USERS_AT_ONCE, max(_ENTRIES_AT_ONCE // max(longest, sampled), 1))
        results: list[list[PerUser]] = [[] for _ in scorings]
        best_ranks = np.full((len(scorings), num_items), longest + 1)  # each item's, in any list
        with console.progress(f"Ranking {self.part} items", len(self.users)) as advance:
            for first in range(0, len(self.users), size):
                block = self._block(first, size)
                for scoring, result, ranks in zip(scorings, results, best_ranks, strict=True):
                    items, hits = self._rank(block, scoring, longest)
                    result.append(metrics.per_user(hits, block.targets.counts(), self.cutoffs))
                    np.minimum.at(ranks, items[items != NO_ITEM], np.nonzero(items != NO_ITEM)[1] + 1)
                advance(first + len(block.users), "")

        figures = []
        for result, ranks in zip(results, best_ranks, strict=True):
            per_user = {name: np.concatenate([block[name] for block in result]) for name in result[0]}
            means = {name: float(values.mean()) for name, values in per_user.items()}
            if self.candidates == "all":
                ranked = ranks if self.eligible is None else ranks[self.eligible]
                means |= {f"coverage@{k}": float((ranked <= min(k, longest)).mean()) for k in self.cutoffs}
            figures.append(Figures(per_user, means))
        return figures

    def _rank(self, block: Block, scoring: Scoring, k: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        users = scoring.user_vectors(Users(self.split, block.users, self.history))
        if self.candidates == "all":
            competitors, scores = scoring.competitors(users, block.scored, k, self.eligible)
        else:
            scores = scoring.pair_scores(users, block.scored)
            competitors = Lists.best_of(
                block.scored.where(~block.is_target), scores[~block.is_target], k, nan=np.inf
            )
        return metrics.interleave(Lists.best_of(block.targets, scores[block.is_target], k), competitors)

    def _block(self, first: int, size: int) -> Block:
        """Blocks of a capped evaluator are kept, since it runs after every epoch."""
        if first not in self._kept:
            block = self._build(self.users[first : first + size])
            if len(self.users) > MOST_USERS:
                return block
            self._kept[first] = block
        return self._kept[first]

    def _build(self, users: Rows) -> Block:
        split = self.split
        targets = _among(getattr(split, self.part).bare().of_users(users), self.eligible)
        if self.candidates == "given":
            assert split.candidates is not None
            scored = targets.union(split.candidates.of_users(users))
        else:
            scored = targets.union(*(getattr(split, part).bare().of_users(users) for part in self.history))
        if isinstance(self.candidates, int):
            scored = targets.union(self._sampled(users, scored, self.candidates))
        return Block(users, targets, scored, targets.contains(scored.users(), scored.items))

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
    earlier = (getattr(split, each) for each in _HISTORY[part])
    return (Popularity(len(split.items), *earlier).counts > 0) == (items == "warm")


def _among(pairs: Pairs, eligible: NDArray[np.bool_] | None) -> Pairs:
    return pairs if eligible is None else pairs.bare().where(eligible[pairs.items])


def cutoffs_of(k: int | Iterable[int]) -> list[int]:
    """One k or several, checked, in the order given and without repeats."""
    given = list(k) if isinstance(k, Iterable) and not isinstance(k, str) else [k]
    if not given:
        raise ConfigError("k= is empty. Give one length of list or more, such as k=[5, 10].")
    return list(dict.fromkeys(EvaluationConfig.pick({"k": each}).k for each in given))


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
