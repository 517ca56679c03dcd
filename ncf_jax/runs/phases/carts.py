"""Learns from the run's baskets what completes a cart, and stores that beside the checkpoints."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from ncf_jax import console, files
from ncf_jax.data import store
from ncf_jax.data.interactions import counted
from ncf_jax.models.modules import Params
from ncf_jax.models.rerankers import Scaling
from ncf_jax.parallel import processes
from ncf_jax.ranking.carts import fitting
from ncf_jax.ranking.carts.baskets import Baskets, countable, has_baskets
from ncf_jax.ranking.carts.counts import BasketCounts
from ncf_jax.ranking.carts.stage import CartNetwork, Completion
from ncf_jax.runs.folder import CARTS
from ncf_jax.runs.phases.contract import Phase

FORMAT, MANIFEST = 1, "carts.json"


class Carts(Phase):
    """It depends on the data alone, so a run that goes on from another learns it anew, without what was erased."""

    needs_weights = False

    def is_due(self) -> bool:
        try:
            is_stored = load(self.job.run.path).counts is not None
        except files.DamagedError:
            is_stored = False
        return processes.anyone(not is_stored and has_baskets(self.job.split, self._parts))[0]

    def begin(self, params: Params, step: int) -> None:
        split, run = self.job.split, self.job.run
        with processes.together():
            if processes.is_primary():
                baskets = Baskets.sample(split, self._parts)
                console.note(f"Learning what goes into a cart from {counted(len(baskets), 'basket')}")
                network = fitting.fit(baskets, split, self._parts, run.config.train.seed)
                save(run.path, Completion(network, BasketCounts.of(baskets, split)))

    @property
    def _parts(self) -> tuple[str, ...]:
        return countable(max((phase.parts for phase in self.job.run.plan.phases), key=len))


def save(run: Path, completion: Completion) -> None:
    assert completion.counts
    network = completion.network
    weights = network and jax.tree.map(np.ndarray.tolist, [list(network.scaling), network.params])
    with files.replacing(run / CARTS) as partial:
        content = store.write_arrays(completion.counts.arrays().items(), partial) | {"format": FORMAT}
        files.write_sealed(partial / MANIFEST, content | {"network": network and [network.names, *weights]})


def load(run: Path) -> Completion:
    """Checked copies, so that nothing depends on the files afterwards."""
    if not (run / CARTS).exists():
        return Completion()
    try:
        manifest = files.read_sealed(run / CARTS / MANIFEST, newest_format=FORMAT)
        counts = BasketCounts.of_arrays(store.read_arrays(run / CARTS, manifest))
    except files.DamagedError as error:
        raise files.DamagedError(f"{error}. Run the same `ncf train` command to write it again.") from error
    if not manifest["network"]:
        return Completion(None, counts)
    names, scaling, params = manifest["network"]
    params = jax.tree.map(_as_array, params, is_leaf=lambda node: isinstance(node, list))
    return Completion(CartNetwork(tuple(names), Scaling(*_as_array(scaling)), params), counts)


def _as_array(numbers: list[Any]) -> np.ndarray:
    return np.array(numbers, np.float32)
