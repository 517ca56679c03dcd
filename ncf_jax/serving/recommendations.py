"""Top-K lists for a query, a block of users at a time."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ncf_jax import console
from ncf_jax.config.serving import ListConfig
from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.frame import Frame
from ncf_jax.readers.item_files import read_ids
from ncf_jax.serving.caps import Caps
from ncf_jax.serving.lists import LOWEST, NO_ITEM, Lists
from ncf_jax.serving.model import DEVICES, Model, UserVectors
from ncf_jax.serving.query import GivenHistory, Group, Ids, Query, as_text

Listed = Ids | PathLike[str] | None

COLUMNS, SIMILAR_COLUMNS = ["user", "item", "rank", "score"], ["item", "similar", "rank", "score"]
_RANKED_PER_CAPPED = 4
LONG_SECONDS = 60
_MOST_USERS_AT_ONCE, _MOST_ROWS_AT_ONCE, _PAIRS_AT_ONCE = 4096, 1 << 19, 1 << 28


@dataclass(frozen=True)
class Lister:
    """Makes the lists of one request. With a `retriever`, the model ranks only what that one finds."""

    model: Model
    config: ListConfig
    eligible: NDArray[np.bool_]
    titles: Mapping[str, str] | None
    retriever: Model | None
    caps: Caps | None

    def __post_init__(self) -> None:
        if self.retriever is None:
            return
        ours, theirs = self.model.split, self.retriever.split
        if self.retriever.dot_product is None:
            raise ConfigError(
                "--retrieve-with needs a run trained with --model gmf or mf, and this one is not."
            )
        if not (_same(ours.users, theirs.users) and _same(ours.items, theirs.items)):
            raise DataError(
                "--retrieve-with names a run with other users or items. Train both on the same data."
            )
        if self.config.retrieve < min(self.config.k, len(self.eligible)):
            raise ConfigError(
                f"--retrieve {self.config.retrieve} is fewer than the {self.config.k} items asked for. Raise it."
            )

    def frames(
        self, users: Ids | None, history: GivenHistory | None, exclude: Interactions | None
    ) -> Iterator[Frame]:
        """At least one, so that a file gets its header."""
        stages = [self.model, *filter(None, [self.retriever])]
        query = Query.of(stages, users, history, exclude, self.config.refit_users)
        if (
            len(query) == 1 and not self.retriever
        ):  # a live request, which waits for no other and shows no progress
            group = query.group(slice(1))
            yield self._frame(query, group, self._lists(group))
            return
        num_items = len(self.eligible)
        longest = min(self.config.retrieve if self.retriever else self._depth, num_items)
        size = min(_MOST_USERS_AT_ONCE, _MOST_ROWS_AT_ONCE // longest, _PAIRS_AT_ONCE // num_items)
        per_call = (self.retriever or self.model).users_per_call(longest)
        size = max(size // per_call, 1) * per_call
        listed = np.zeros(num_items, np.int64)
        with console.progress("Recommending", max(len(query), 1)) as advance:
            for first in range(0, max(len(query), 1), size):
                started, group = time.monotonic(), query.group(slice(first, first + size))
                with DEVICES:
                    lists = self._lists(group)
                if first == size:  # the first block has paid for compiling
                    self._forecast((time.monotonic() - started) * (len(query) - 2 * size) / size)
                personal = lists.items[group.sources != "popular"]
                np.add.at(listed, personal[personal != NO_ITEM], 1)
                yield self._frame(query, group, lists)
                advance(first + len(group.ids), f"{first + len(group.ids):,} users")
        self._check_variety(listed)

    def _frame(self, query: Query, group: Group, lists: Lists) -> Frame:
        sources = group.sources if query.is_mixed else None
        return as_frame("user", group.ids, lists, self.model.split.items, self.titles, sources)

    @property
    def _depth(self) -> int:
        """How many items are ranked. Caps pass over some."""
        if not self.caps:
            return self.config.k
        return self.config.retrieve if self.retriever else _RANKED_PER_CAPPED * self.config.k

    def _lists(self, group: Group) -> Lists:
        excluded = group.excluded if self.config.keep_seen else group.seen(self.model)
        vectors = [group.vectors(each) for each in (self.model, self.retriever) if each]
        is_cold = group.sources == "popular"
        lists = self._ranked(vectors, excluded, is_cold, self.eligible)
        if not self.caps:
            return lists

        def again(user: int, eligible: NDArray[np.bool_]) -> Lists:
            one = np.array([user])
            return self._ranked(
                [each[one] for each in vectors], excluded.of_users(one), is_cold[one], eligible
            )

        return self.caps.applied(lists, min(self.config.k, len(self.eligible)), self.eligible, again)

    def _ranked(
        self,
        vectors: list[UserVectors],
        excluded: Pairs,
        is_cold: NDArray[np.bool_],
        eligible: NDArray[np.bool_],
    ) -> Lists:
        model, depth = self.model, min(self._depth, len(eligible))
        if self.retriever is None:
            lists = model.top_k(vectors[0], excluded, depth, eligible)
        else:
            found = self.retriever.top_k(vectors[1], excluded, self.config.retrieve, eligible).pairs()
            lists = Lists.best_of(found, model.pair_scores(vectors[0], found), depth)
        if (cold := np.flatnonzero(is_cold)).size:
            popular = model.popularity.top_k(excluded.of_users(cold), depth, eligible)
            lists.items[cold], lists.scores[cold] = popular.items, LOWEST
        return lists

    def _forecast(self, seconds: float) -> None:
        if seconds > LONG_SECONDS:
            hint = " To rank only what a GMF or MF run retrieves, use --retrieve-with RUN."
            exact = self.retriever is None and self.model.dot_product is None
            console.note(f"This will take about {console.duration(seconds)}.{hint * exact}")

    def _check_variety(self, listed: NDArray[np.int64]) -> None:
        few = 2 * self.config.k
        if listed.sum() >= 20 * self.config.k and self.eligible.sum() >= 5 * few:
            share = np.sort(listed)[-few:].sum() / listed.sum()
            if share > 0.8:
                warn(
                    f"The lists have collapsed: {few} items fill {share:.0%} of them. The model may have learnt "
                    "only what is popular. Try more --epochs or a lower --l2."
                )


def similar(
    model: Model,
    rows: NDArray[np.int32],
    k: int,
    eligible: NDArray[np.bool_],
    titles: Mapping[str, str] | None,
) -> Iterator[Frame]:
    """The related-items table, in one frame or more."""
    items, size = (
        model.split.items,
        min(_MOST_USERS_AT_ONCE, max(_MOST_ROWS_AT_ONCE // min(k, len(eligible)), 1)),
    )
    with console.progress("Finding similar items", max(len(rows), 1)) as advance:
        for first in range(0, max(len(rows), 1), size):
            some = rows[first : first + size]
            with DEVICES:
                nearest = model.similar_items(some, k, eligible)
            yield as_frame("item", items.ids(some), nearest, items, titles, listed="similar")
            advance(first + len(some), "")


def as_frame(
    owner: str,
    ids: list[str],
    lists: Lists,
    items: Vocabulary,
    titles: Mapping[str, str] | None,
    sources: NDArray[np.str_] | None = None,
    listed: str = "item",
) -> Frame:
    """A score that is no number is None."""
    lines, ranks = present = np.nonzero(lists.items != NO_ITEM)
    scores = lists.scores[present]
    columns = {
        owner: [ids[line] for line in lines.tolist()],
        listed: items.ids(lists.items[present]),
        "rank": (ranks + 1).tolist(),
        "score": np.where(np.abs(scores) < -LOWEST, _shortened(scores), None).tolist(),  # type: ignore[call-overload]
    }
    if sources is not None:
        columns["source"] = sources[lines].tolist()
    if titles is not None:
        columns["title"] = [titles.get(item) for item in columns[listed]]
    return Frame(columns)


def _shortened(scores: NDArray[np.float32]) -> NDArray[np.float64]:
    """Without the long tail of digits that widening a float32 would show."""
    return scores.astype(np.float64).round(8)


def eligible_items(items: Vocabulary, allow: Listed, block: Listed) -> NDArray[np.bool_]:
    eligible = np.full(len(items), allow is None)
    for name, ids in (("allow", allow), ("block", block)):
        if isinstance(ids, Mapping):
            raise ConfigError(
                f"{name}= takes one list of item ids for all users, not a dict. For lists that differ by user, "
                "call recommend once for each user."
            )
        if ids is not None:
            texts = read_ids(Path(ids)) if isinstance(ids, PathLike) else as_text(ids, name)
            rows = items.rows(texts)
            eligible[rows[rows != UNKNOWN]] = name == "allow"
            if (unknown := np.flatnonzero(rows == UNKNOWN)).size:
                warn(
                    f"Skipped {counted(len(unknown), 'item')} of the {name} list that the model does not know, "
                    f"such as {texts[unknown[0]]!r}."
                )
    return eligible


def _same(first: Vocabulary, second: Vocabulary) -> bool:
    return np.array_equal(first.offsets, second.offsets) and np.array_equal(first.text, second.text)
