"""The one path from a request to its lists: users, vectors, candidates, rules, blocks."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ncf_jax import console
from ncf_jax.data.interactions import PARTS, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import DataError, warn
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, Lists, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.users import Users
from ncf_jax.serving.blocks import COLUMNS, SIMILAR_COLUMNS, Block
from ncf_jax.serving.history import usable_weights
from ncf_jax.serving.reasons import explain
from ncf_jax.serving.request import Request
from ncf_jax.shapes import Bool

LONG_SECONDS, _MANY_ITEMS = 60, 20_000
_RANKED_PER_CAPPED = 4
_MOST_USERS_AT_ONCE, _MOST_ROWS_AT_ONCE, _PAIRS_AT_ONCE = 4096, 1 << 19, 1 << 28


def answer(request: Request) -> Iterator[Block]:
    """At least one block, so that a file gets its header."""
    split, ids = request.model.split, request.users
    users = _users(request)
    sources = _sources(request, users)
    if (cold := np.flatnonzero(sources == "popular")).size:
        warn(
            f"Popular items go to {counted(len(cold), 'user')} whom the model does not know from training "
            f"and who came with no usable --history, such as {(ids or split.users)[int(cold[0])]!r}."
        )

    def block(some: Rows) -> Block:
        owners = split.users.ids(some) if ids is None else [ids[line] for line in some.tolist()]
        context, is_cold = _context(request, users.take(some), owners), sources[some] == "popular"
        lists = _lists(request, context, owners, is_cold)
        reasons = explain(request.model, context, lists, is_cold) if request.config.explain else None
        shown = sources[some] if request.history or cold.size else None
        return Block(COLUMNS, owners, lists, split.items, request.titles, shown, reasons)

    if len(users) <= 1:  # a live request shows no progress
        yield block(np.arange(len(users)))
        return
    size, listed = _block_size(request), np.zeros(len(split.items), np.int64)
    with console.progress("Recommending", len(users)) as advance:
        for first in range(0, len(users), size):
            started, some = time.monotonic(), np.arange(first, min(first + size, len(users)))
            made = block(some)
            if first == size:  # the first block has paid for compiling
                seconds = (time.monotonic() - started) * (len(users) - 2 * size) / size
                _forecast(request.retriever or request.model, seconds)
            personal = made.lists.items[sources[some] != "popular"]
            np.add.at(listed, personal[personal != NO_ITEM], 1)
            yield made
            advance(first + len(some), f"{first + len(some):,} users")
    if not request.model.reranker:  # which may rightly list what is in demand for nearly everyone
        _check_variety(request, listed)


def similar(
    model: Model, rows: Rows, k: int, eligible: Bool[np.ndarray, "items"], titles: Mapping[str, str] | None
) -> Iterator[Block]:
    """The related-items table, in one block or more."""
    items, is_trained = model.split.items, model.trained_items[rows]
    if (untrained := rows[~is_trained]).size:
        warn(
            f"There are no similar items for {counted(len(untrained), 'item')} without training interactions or "
            f"features, such as {items[int(untrained[0])]!r}."
        )
    rows = rows[is_trained]
    size = min(_MOST_USERS_AT_ONCE, max(_MOST_ROWS_AT_ONCE // min(k, len(items)), 1))
    with console.progress("Finding similar items", max(len(rows), 1)) as advance:
        for first in range(0, max(len(rows), 1), size):
            started, some = time.monotonic(), rows[first : first + size]
            lists = model.search.similar_items(some, k, eligible)
            if first == size:
                _forecast(model, (time.monotonic() - started) * (len(rows) - 2 * size) / size, similar=True)
            yield Block(SIMILAR_COLUMNS, items.ids(some), lists, items, titles)
            advance(first + len(some), "")


def _users(request: Request) -> Users:
    model, ids, history = request.model, request.users, request.history
    rows = np.arange(len(model.split.users), dtype=np.int32) if ids is None else model.split.users.rows(ids)
    # A user who has returned everything has no row, so only the id finds them.
    rejections = None if ids is None else model.split.rejected(ids)
    users = Users(model.split, rows, keep_seen=request.config.keep_seen, rejections=rejections)
    if history is None or ids is None:
        return users
    given = history.positives.of_users(history.lines(ids))
    users = replace(users, given=given, refit=request.config.refit_users, repeats=history.repeats)
    if all(stage.config.value_weights == "none" for stage in _stages(request)):
        return users
    is_read = _sources(request, users) == "history"
    return replace(users, given=usable_weights(given, is_read, ids))


def _stages(request: Request) -> list[Model]:
    return [request.model, *filter(None, [request.retriever])]


def _sources(request: Request, users: Users) -> NDArray[np.str_]:
    sources, *others = (stage.sources(users.within(stage.split)) for stage in _stages(request))
    return np.where(others[0] == "popular", "popular", sources) if others else sources


def _context(request: Request, users: Users, ids: list[str]) -> Context:
    retriever = request.retriever.search if request.retriever else None
    context = Context.of(users, request.model.search, retriever, request.config.retrieve)
    has_given = users.given.counts() > 0 if users.given else False
    if (failed := np.flatnonzero(has_given & ~np.isfinite(context.vectors).all(1))).size:
        raise DataError(
            f"No vector can be fitted to the history of {ids[failed[0]]!r}. Check its values, or leave them out "
            "with --value-col none."
        )
    return context


def _lists(request: Request, context: Context, ids: list[str], is_cold: Bool[np.ndarray, "users"]) -> Lists:
    excluded = context.users.hidden
    if history := request.history:
        hidden = history.rejected if request.config.keep_seen else history.seen
        excluded = excluded.union(hidden.of_users(history.lines(ids)))
    if request.excluded:
        excluded = excluded.union(request.excluded.seen.of_users(request.excluded.lines(ids)))
    lists = _ranked(request, context, excluded, is_cold, request.eligible)
    if not request.caps:
        return lists

    def again(some: Rows, eligible: NDArray[np.bool_]) -> Lists:
        return _ranked(request, context.take(some), excluded.of_users(some), is_cold[some], eligible)

    return request.caps.applied(lists, min(request.config.k, len(request.eligible)), request.eligible, again)


def _ranked(
    request: Request,
    context: Context,
    excluded: Pairs,
    is_cold: Bool[np.ndarray, "users"],
    eligible: Bool[np.ndarray, "items"],
) -> Lists:
    model, depth = request.model, _depth(request)
    stages = model.second_stage
    if is_cold.all():
        lists = Lists.empty(len(is_cold), depth)
    elif stages:
        lists = stages.top_k(context, excluded, depth, eligible)
    else:
        lists = context.first_stage(model.search, excluded, depth, eligible)
    if (cold := np.flatnonzero(is_cold)).size:
        popularity = stages.counts(PARTS).popular if stages else model.popularity
        lists.items[cold], lists.scores[cold] = (
            popularity.top_k(excluded.of_users(cold), depth, eligible).items,
            LOWEST,
        )
    return lists


def _depth(request: Request) -> int:
    """How many items are ranked. Caps pass over some."""
    depth = request.config.k
    if request.caps:
        depth = request.config.retrieve if request.retriever else _RANKED_PER_CAPPED * depth
    return min(depth, len(request.eligible))


def _block_size(request: Request) -> int:
    """A multiple of the users in one call of the top-K program, so that little is padding."""
    num_items, first = len(request.eligible), request.retriever or request.model
    longest = min(request.config.retrieve, num_items) if request.retriever else _depth(request)
    pairs = _PAIRS_AT_ONCE * (16 if first.programs.ranker.factors else 1)
    size = min(_MOST_USERS_AT_ONCE, _MOST_ROWS_AT_ONCE // longest, pairs // num_items)
    per_call = first.programs.ranker.users_per_call(longest)
    return max(size // per_call, 1) * per_call


def _forecast(first: Model, seconds: float, *, similar: bool = False) -> None:
    """`first` is the model that searches the whole catalogue."""
    if seconds > LONG_SECONDS:
        hint = " To rank only what a GMF or MF run retrieves, use --retrieve-with RUN."
        if similar or (first.programs.ranker.factors and first.net.factors):
            is_large = first.net.num_items >= _MANY_ITEMS and not first.share
            hint = " With so many items, --approximate is usually many times faster." * is_large
        console.note(f"This will take about {console.duration(seconds)}.{hint}")


def _check_variety(request: Request, listed: NDArray[np.int64]) -> None:
    few = 2 * request.config.k
    if listed.sum() >= 20 * request.config.k and request.eligible.sum() >= 5 * few:
        share = np.sort(listed)[-few:].sum() / listed.sum()
        if share > 0.8:
            warn(
                f"The lists have collapsed: {few} items fill {share:.0%} of them. The model may have learnt "
                "only what is popular. Try more --epochs, or a lower --ridge or --l2."
            )
