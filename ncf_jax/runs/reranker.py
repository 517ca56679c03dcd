"""The re-ranker of a run: fitted on validation, which the model has not seen, and stored beside the checkpoints."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from ncf_jax import console, files, migrations
from ncf_jax.data import store
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.evaluation.baselines import Decays
from ncf_jax.evaluation.evaluator import Evaluator
from ncf_jax.models import modules, rerankers
from ncf_jax.models.rerankers import Examples, Reranker, Scaling
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import Clock, EventLog, ItemCounts
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.reranking import USERS_AT_ONCE, FittedReranker
from ncf_jax.ranking.search import Context
from ncf_jax.ranking.signals.contract import Batch

FORMAT, MANIFEST = 2, "reranker.json"
MOST_USERS, FEWEST_USERS = 20_000, 10
_WIDTHS = 64  # the candidates are padded to a multiple of this, so that one program serves similar runs


def fit(model: Model, validation: Evaluator, module: nn.Module | None) -> FittedReranker | None:
    """None if too few users have a held-out item among their candidates."""
    module, queries = module or Reranker(), validation.sample(MOST_USERS).queries
    half_life, chosen = Decays.choose(validation, with_own=False).recent, signals.defaults()
    counts, pieces = signals.count(chosen, EventLog(model.split, validation.history), half_life), []
    names: tuple[str, ...] = ()
    with console.progress("Finding candidates for the re-ranker", len(queries)) as advance:
        for first in range(0, len(queries), USERS_AT_ONCE):
            some = queries.take(np.arange(first, min(first + USERS_AT_ONCE, len(queries))))
            users = some.users(model.split, "validation", keep_seen=True)
            batch = Batch(model.search, counts, Context.of(users, model.search), users.hidden)
            candidates = signals.Candidates(chosen, batch)
            found = candidates.inputs(pairs := candidates.pairs())
            names = names or found.names
            marks = (among.contains(pairs.users(), pairs.items) for among in (users.seen, some.targets))
            inputs = found.matrix(names).astype(np.float16)
            pieces.append(_examples(pairs, sum(chosen.values()), inputs, *marks))
            advance(first, "")
    width = _WIDTHS * -(-max(piece.is_real.sum(1).max(initial=1) for piece in pieces) // _WIDTHS)
    examples = Examples(
        *(np.concatenate([part[:, :width] for part in parts]) for parts in zip(*pieces, strict=True))
    )
    if len(examples.inputs) < FEWEST_USERS:
        return None
    console.note(f"Fitting the re-ranker to {counted(len(examples.inputs), 'validation user')}")
    scaling = Scaling.of(examples)
    params = rerankers.fit(module, scaling, examples, model.config.seed)
    return FittedReranker(module, params, chosen, names, scaling, half_life)


def _examples(
    pairs: Pairs, most: int, inputs: np.ndarray, is_seen: np.ndarray, is_target: np.ndarray
) -> Examples:
    """Of the users who have a target among their candidates, of which none has more than `most`."""
    owners = pairs.users()
    is_useful = np.bincount(owners, is_target, pairs.num_users) > 0
    places = np.arange(len(pairs)) - pairs.offsets[owners]

    def by_user(values: np.ndarray) -> np.ndarray:
        table = np.zeros((pairs.num_users, most, *values.shape[1:]), values.dtype)
        table[owners, places] = values
        return table[is_useful]

    return Examples(*map(by_user, (inputs, np.ones(len(pairs), bool), ~is_seen, is_target)))


def save(folder: Path, reranker: FittedReranker, counts: ItemCounts, origin: str) -> None:
    """With the counts of all events, so that serving need not read them. `origin` names what it was fitted to."""
    weights = traverse_util.flatten_dict(reranker.params, sep=".")
    named = {f"weights.{name}": np.ravel(array) for name, array in weights.items()}
    named |= {"scaling": np.ravel(reranker.scaling), "columns": counts.columns.ravel(), **counts.arrays}
    with files.replacing(folder) as partial:
        content = store.write_arrays(named.items(), partial) | {"format": FORMAT, "origin": origin}
        content |= {"inputs": reranker.names, "half_life": str(reranker.half_life), "probe": _probe(reranker)}
        content |= {"module": modules.name_of(reranker.module), "clock": counts.clock, "counts": counts.names}
        files.write_sealed(partial / MANIFEST, content | {"signals": reranker.signals})


def origin(folder: Path) -> str | None:
    """None where there is no sound re-ranker."""
    try:
        return str(_read(folder)[0]["origin"])
    except files.DamagedError:
        return None


def load(folder: Path, module: nn.Module | None) -> tuple[FittedReranker, ItemCounts]:
    """A module of the user's own must be given again, and must score as it did."""
    try:
        manifest, named = _read(folder)
    except files.DamagedError as error:
        raise files.DamagedError(
            f"{error}. Run the same `ncf train` command to fit the re-ranker again."
        ) from error
    module, chosen, names = module or Reranker(), manifest["signals"], tuple(manifest["inputs"])
    if unknown := signals.unknown(chosen, names):
        raise StorageError(
            f"The re-ranker in {folder} needs {unknown[0]!r}, which is no signal or input of this release. "
            "Upgrade ncf_jax, or train the run again."
        )
    example = np.zeros((3, len(names)), np.float32)
    weights = {name: named.pop(name) for name in list(named) if name.startswith("weights.")}
    scaling, columns = Scaling(*named.pop("scaling").reshape(4, 1, -1)), named.pop("columns")
    outline = jax.eval_shape(lambda: modules.initial(module, "re-ranker", jax.random.key(0), (3,), example))
    leaves = traverse_util.flatten_dict({"weights": outline}, sep=".")
    sizes = {name: leaf.size for name, leaf in leaves.items()}
    if sizes == {name: array.size for name, array in weights.items()}:
        weights = {name: np.array(weights[name]).reshape(leaf.shape) for name, leaf in leaves.items()}
        params = traverse_util.unflatten_dict(weights, sep=".").get("weights", {})
        reranker = FittedReranker(module, params, chosen, names, scaling, float(manifest["half_life"]))
        if np.allclose(_probe(reranker), manifest["probe"], rtol=1e-2, atol=1e-3):
            clock, by_item = Clock(*manifest["clock"]), tuple(manifest["counts"])
            return reranker, ItemCounts(clock, by_item, columns.reshape(-1, len(by_item)), named)
    raise ConfigError(
        f"This run was trained with another re-ranker ({manifest['module']}), and code is never loaded from a run. "
        "Name the same one as --reranker MODULE:NAME, or in Python pass it again as reranker=."
    )


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest and checked copies of the arrays, so that nothing depends on the files afterwards."""
    manifest = migrations.reranker(files.read_sealed(folder / MANIFEST, newest_format=FORMAT))
    return manifest, store.read_arrays(folder, manifest)


def _probe(reranker: FittedReranker) -> list[float]:
    values = modules.probe_values((8, len(reranker.names)), 0)
    return np.nan_to_num(reranker.scores(reranker.scaling.mean + reranker.scaling.spread * values)).tolist()
