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
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.frame import Frame
from ncf_jax.readers.item_files import read_ids
from ncf_jax.serving.lists import LOWEST, NO_ITEM, Lists
from ncf_jax.serving.model import Model
from ncf_jax.serving.query import GivenHistory, Group, Ids, Query, as_text

Listed = Ids | PathLike[str] | None

COLUMNS = ["user", "item", "rank", "score"]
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

    def frames(self, users: Ids | None, history: GivenHistory | None) -> Iterator[Frame]:
        """At least one, so that a file gets its header."""
        query = Query.of([self.model, *filter(None, [self.retriever])], users, history)
        num_items = len(self.eligible)
        longest = min(self.config.retrieve if self.retriever else self.config.k, num_items)
        size = min(_MOST_USERS_AT_ONCE, _MOST_ROWS_AT_ONCE // longest, _PAIRS_AT_ONCE // num_items)
        per_call = (self.retriever or self.model).users_per_call(longest)
        size = max(size // per_call, 1) * per_call
        listed = np.zeros(num_items, np.int64)
        with console.progress("Recommending", max(len(query), 1)) as advance:
            for first in range(0, max(len(query), 1), size):
                started, group = time.monotonic(), query.group(slice(first, first + size))
                lists = self._lists(group)
                if first == size:  # the first block has paid for compiling
                    self._forecast((time.monotonic() - started) * (len(query) - 2 * size) / size)
                personal = lists.items[group.sources != "popular"]
                np.add.at(listed, personal[personal != NO_ITEM], 1)
                sources = group.sources if query.is_mixed else None
                yield as_frame("user", group.ids, lists, self.model.split.items, self.titles, sources)
                advance(first + len(group.ids), f"{first + len(group.ids):,} users")
        self._check_variety(listed)

    def _lists(self, group: Group) -> Lists:
        model = self.model
        excluded = Pairs.of([], [], len(group.ids)) if self.config.keep_seen else group.seen(model)
        if self.retriever is None:
            lists = model.top_k(group.vectors(model), excluded, self.config.k, self.eligible)
        else:
            vectors = group.vectors(self.retriever)
            found = self.retriever.top_k(vectors, excluded, self.config.retrieve, self.eligible).pairs()
            scores = model.pair_scores(group.vectors(model), found)
            lists = Lists.best_of(found, scores, min(self.config.k, len(self.eligible)))
        if (cold := np.flatnonzero(group.sources == "popular")).size:
            popular = model.popularity.top_k(excluded.of_users(cold), lists.items.shape[1], self.eligible)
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
