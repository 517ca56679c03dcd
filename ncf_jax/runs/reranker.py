"""The re-ranker of a run: stored beside the checkpoints."""

from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from ncf_jax import files, migrations
from ncf_jax.data import store
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.models import modules
from ncf_jax.models.rerankers import Reranker, Scaling
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import Clock, ItemCounts
from ncf_jax.ranking.reranking import FittedReranker

FORMAT, MANIFEST = 2, "reranker.json"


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
