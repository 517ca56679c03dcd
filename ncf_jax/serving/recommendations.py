"""The one path from a request to its lists: users, vectors, candidates, rules, blocks."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax import console
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import DataError, warn
from ncf_jax.parallel import threads
from ncf_jax.ranking.lists import LOWEST, NO_ITEM, USUAL_LENGTH, Lists, Popularity, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.users import Users
from ncf_jax.serving import steering
from ncf_jax.serving.blocks import COLUMNS, Block
from ncf_jax.serving.history import usable_weights
from ncf_jax.serving.reasons import PINNED, Reasons, explain
from ncf_jax.serving.request import Request
from ncf_jax.shapes import Bool

LONG_SECONDS, _MANY_ITEMS = 60, 20_000
_RANKED_PER_CAPPED, _BLOCKS_TIMED = 4, 2
MOST_USERS_AT_ONCE, MOST_ROWS_AT_ONCE, _PAIRS_AT_ONCE = 4096, 1 << 19, 1 << 28


def answer(request: Request) -> Iterator[Block]:
    """At least one block, so that a file gets its header."""
    split, ids = request.model.split, request.users
    users = _users(request)
    users = request.carts.attach(users) if request.carts else users
    sources, names = _sources(request, users), request.carts.ids if request.carts else ids
    if (cold := np.flatnonzero(sources == "popular")).size:
        warn(
            f"Popular items go to {counted(len(cold), 'user')} whom the model does not know from training "
            f"and who came with no usable --history, such as {(names or split.users)[int(cold[0])]!r}."
        )

    def block(some: Rows) -> Block:
        owners = split.users.ids(some) if ids is None else [ids[line] for line in some.tolist()]
        context, is_cold = _context(request, users.take(some), owners), sources[some] == "popular"
        lists = _lists(request, context, owners, is_cold)
        reasons = _reasons(request, context, lists, is_cold) if request.config.explain else None
        shown = sources[some] if request.history or request.carts or cold.size else None
        owners = [request.carts.ids[line] for line in some.tolist()] if request.carts else owners
        return Block(COLUMNS, owners, lists, split.items, request.titles, shown, reasons)

    if len(users) <= 1:  # a live request shows no progress
        made = block(np.arange(len(users)))
        steering.check_pins(request.pins if len(users) else None, made)
        yield made
        return
    size, listed = _block_size(request), np.zeros(len(split.items), np.int64)
    with console.progress("Recommending", len(users)) as advance:
        batches = np.split(np.arange(len(users)), range(size, len(users), size))
        for number, (some, made) in enumerate(zip(batches, threads.in_order(block, batches), strict=True)):
            if not number:  # which has paid for compiling
                started = time.monotonic()
            elif number == _BLOCKS_TIMED:
                seconds = (time.monotonic() - started) * (len(batches) - 1 - number) / number
                forecast(request.retriever or request.model, seconds)
            personal = made.lists.items[sources[some] != "popular"]
            listed += np.bincount(personal[personal != NO_ITEM], minlength=len(listed))
            yield made
            advance(int(some[-1]) + 1, f"{some[-1] + 1:,} users")
    # A re-ranker or a shop may rightly list the same items for nearly everyone.
    if not request.stage and request.pins is None and request.bias is None:
        _check_variety(request, listed)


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
    sources = np.where(others[0] == "popular", "popular", sources) if others else sources
    return np.where(users.cart.counts() > 0, "cart", sources) if users.cart else sources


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


def _reasons(request: Request, context: Context, lists: Lists, is_cold: Bool[np.ndarray, "users"]) -> Reasons:
    reasons = explain(request.model, context, lists, is_cold)
    if request.pins is not None:
        is_pinned = np.isin(lists.items, request.pins)
        reasons.codes[is_pinned], reasons.items[is_pinned] = PINNED, NO_ITEM
    return reasons


def _ranked(
    request: Request,
    context: Context,
    excluded: Pairs,
    is_cold: Bool[np.ndarray, "users"],
    eligible: Bool[np.ndarray, "items"],
) -> Lists:
    depth, k = _depth(request), min(request.config.k, len(eligible))
    if is_cold.all():
        lists = Lists.empty(len(is_cold), depth)
    elif stage := request.stage:
        scored: Any = stage.scored(
            context, excluded, k, eligible, _favoured(request, context, excluded, eligible)
        )
        lists = Lists.best_of(scored, scored.values, depth, bias=request.bias)
    else:
        lists = context.first_stage(request.model.search, excluded, depth, eligible, request.bias)
    if (cold := np.flatnonzero(is_cold)).size:
        popular = _popularity(request).top_k(excluded.of_users(cold), depth, eligible)
        lists.items[cold], lists.scores[cold] = popular.items, LOWEST
    return lists if request.pins is None else steering.pin(lists, request.pins, excluded, eligible)


def _favoured(
    request: Request, context: Context, excluded: Pairs, eligible: Bool[np.ndarray, "items"]
) -> Pairs | None:
    """Further candidates, since the usual ones know nothing of the bias."""
    if request.bias is None:
        return None
    count = min(max(request.config.k, USUAL_LENGTH), len(eligible))
    if request.carts:  # which need have no user's vector
        return _popularity(request).top_k(excluded, count, eligible).pairs()
    return context.first_stage(request.model.search, excluded, count, eligible, request.bias).pairs()


def _popularity(request: Request) -> Popularity:
    popularity = steering.popularity(request.model)
    return popularity if request.bias is None else Popularity(np.log1p(popularity.counts) + request.bias)


def _depth(request: Request) -> int:
    """How many items are ranked. Caps pass over some, and walk the same re-ranked candidates whatever `k` is."""
    depth = request.config.k
    if request.caps and request.stage:
        depth = _RANKED_PER_CAPPED * max(depth, USUAL_LENGTH)
    elif request.caps:
        depth = request.config.retrieve if request.retriever else _RANKED_PER_CAPPED * depth
    return min(depth, len(request.eligible))


def _block_size(request: Request) -> int:
    """A multiple of the users in one call of the top-K program, so that little is padding."""
    num_items, first = len(request.eligible), request.retriever or request.model
    longest = min(request.config.retrieve, num_items) if request.retriever else _depth(request)
    pairs = _PAIRS_AT_ONCE * (16 if first.programs.ranker.factors else 1)
    size = min(MOST_USERS_AT_ONCE, MOST_ROWS_AT_ONCE // longest, pairs // num_items)
    per_call = first.programs.ranker.users_per_call(longest)
    return max(size // per_call, 1) * per_call


def forecast(first: Model, seconds: float, *, similar: bool = False) -> None:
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
