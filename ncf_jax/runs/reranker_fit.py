"""Fits a re-ranker on validation, which the model has not seen."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import numpy as np

from ncf_jax import console
from ncf_jax.data.interactions import counted
from ncf_jax.evaluation.baselines import Decays
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.evaluation.queries import Queries
from ncf_jax.models import rerankers
from ncf_jax.models.rerankers import Examples, Reranker, Scaling
from ncf_jax.parallel import threads
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import EventLog, ItemCounts
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.reranking import USERS_AT_ONCE, FittedReranker
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.signals.contract import Batch
from ncf_jax.shapes import Int

FEWEST_USERS, MOST_SCORES, USERS_SAMPLED = 10, 2**31, (8_000, 32_000)
# With so many users, their lists take most of a night, and a costly signal must add this share to validation's NDCG.
MANY_USERS, LEAST_GAIN = 200_000, 0.01
_WIDTHS = 64  # the candidates are padded to a multiple of this, so that one program serves similar runs


class _Found(NamedTuple):
    """Bit `n` of `proposers` says whether the `n`th signal proposed a candidate."""

    examples: Examples
    proposers: Int[np.ndarray, "users candidates"]
    names: tuple[str, ...]


def fit(model: Model, validation: Evaluator, module: nn.Module | None) -> FittedReranker | None:
    """None if too few users have a held-out item among their candidates."""
    network, chosen = module or Reranker(), signals.defaults()
    half_life = Decays.choose(validation, with_own=False).recent
    counts = signals.count(chosen, EventLog(model.split, validation.history), half_life)
    found = _find(model, sample(validation).queries, chosen, counts)
    if len(found.proposers) < FEWEST_USERS:
        return None
    console.note(f"Fitting the re-ranker to {counted(len(found.proposers), 'validation user')}")

    def fit_with(kept: Mapping[str, int]) -> tuple[FittedReranker, Examples]:
        is_read = np.array([not signals.unknown(kept, [name]) for name in found.names])
        is_real = found.proposers & sum(1 << n for n, name in enumerate(chosen) if kept.get(name)) > 0
        inputs, _, is_new, is_target = found.examples
        examples = Examples(inputs.compress(is_read, 2), is_real, is_new & is_real, is_target & is_real)
        names, scaling = tuple(np.array(found.names)[is_read].tolist()), Scaling.of(examples)
        params = rerankers.fit(network, scaling, examples, model.config.seed)
        return FittedReranker(network, params, dict(kept), names, scaling, half_life), examples

    fitted, examples = fit_with(chosen)
    if len(model.split.users) >= MANY_USERS:
        enough = (1 - LEAST_GAIN) * _gain(fitted, examples)
        for name in reversed(chosen):
            if not (what := signals.SIGNALS[name].costly):
                continue
            others = {other: least for other, least in fitted.signals.items() if other != name}
            fewer = fit_with(others if what == "signal" else fitted.signals | {name: 0})
            if _gain(*fewer) >= enough:
                console.note(f"Leaving out the {name} {what}, for too small a gain on validation.")
                fitted = fewer[0]
    return fitted


def sample(validation: Evaluator) -> Evaluator:
    """The users that it is fitted to. They are fewer where the search for each takes longer."""
    split = validation.split
    affordable = MOST_SCORES // len(split.items) // (2 if len(split.users) >= MANY_USERS else 1)
    return validation.sample(int(np.clip(affordable, *USERS_SAMPLED)))


def _find(model: Model, queries: Queries, chosen: Mapping[str, int], counts: ItemCounts) -> _Found:
    """The candidates of the users who have a target among them."""

    def of_batch(first: int) -> _Found:
        some = queries.take(np.arange(first, min(first + USERS_AT_ONCE, len(queries))))
        users = some.users(model.split, "validation", keep_seen=True)
        batch = Batch(model.search, counts, Context.of(users, model.search), users.hidden)
        candidates = signals.Candidates(chosen, batch)
        inputs = candidates.inputs(pairs := candidates.pairs(), with_all=True)
        proposers = sum(theirs.has(pairs) << n for n, theirs in enumerate(candidates.proposals))
        owners, is_target = pairs.users(), some.targets.has(pairs)
        is_useful = np.bincount(owners, is_target, pairs.num_users) > 0

        def by_user(values: np.ndarray) -> np.ndarray:
            table = np.zeros((pairs.num_users, sum(chosen.values()), *values.shape[1:]), values.dtype)
            table[owners, np.arange(len(pairs)) - pairs.offsets[owners]] = values
            return table[is_useful]

        marks = np.ones(len(pairs), bool), ~users.seen.has(pairs), is_target
        examples = Examples(*map(by_user, (inputs.matrix(inputs.names).astype(np.float16), *marks)))
        return _Found(examples, by_user(np.asarray(proposers, np.int32)), inputs.names)

    pieces, starts = [], range(0, len(queries), USERS_AT_ONCE)
    with console.progress("Finding candidates for the re-ranker", len(queries)) as advance:
        for first, piece in zip(starts, threads.in_order(of_batch, starts), strict=True):
            pieces.append((*piece.examples, piece.proposers))
            advance(first, "")
    width = _WIDTHS * -(-max(is_real.sum(1).max(initial=1) for _, is_real, *_ in pieces) // _WIDTHS)
    *columns, proposers = (
        np.concatenate([part[:, :width] for part in parts]) for parts in zip(*pieces, strict=True)
    )
    return _Found(Examples(*columns), proposers, piece.names)


def _gain(reranker: FittedReranker, examples: Examples) -> float:
    """The mean DCG among all candidates and among the new ones. These users fitted it, which favours more inputs."""
    flat = examples.inputs.reshape(-1, len(reranker.names))
    scores, total = reranker.scores(flat).reshape(examples.is_real.shape), 0.0
    for among in (examples.is_real, examples.is_new):
        hits = np.take_along_axis(examples.is_target & among, np.where(among, -scores, np.inf).argsort(), 1)
        total += (hits @ (1 / np.log2(np.arange(hits.shape[1]) + 2)) / np.maximum(hits.sum(1), 1)).mean()
    return total
