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
LONGEST_MEAN = 30  # of the users of a log without times, who are then whole histories and not baskets


class Carts(Phase):
    """It depends on the data alone, so a run that goes on from another learns it anew, without what was erased."""

    needs_weights = False

    def is_due(self) -> bool:
        split = self.job.split
        if split.train.times is None and len(split.train) > LONGEST_MEAN * len(split.users):
            return False
        try:
            is_stored = load(self.job.run.path).parts == self._parts
        except files.DamagedError:
            is_stored = False
        return processes.anyone(not is_stored and has_baskets(split, self._parts))[0]

    def begin(self, params: Params, step: int) -> None:
        split, run = self.job.split, self.job.run
        with processes.together():
            if processes.is_primary():
                baskets = Baskets.sample(split, self._parts)
                console.note(f"Learning what goes into a cart from {counted(len(baskets), 'basket')}")
                network = fitting.fit(baskets, split, self._parts, run.config.train.seed)
                save(run.path, network, BasketCounts.of(baskets, split), self._parts)

    @property
    def _parts(self) -> tuple[str, ...]:
        return countable(max((phase.parts for phase in self.job.run.plan.phases), key=len))


def save(run: Path, network: CartNetwork | None, counts: BasketCounts, trained_on: tuple[str, ...]) -> None:
    described = network and [
        network.names,
        *jax.tree.map(np.ndarray.tolist, [[*network.scaling], network.params]),
    ]
    with files.replacing(run / CARTS) as partial:
        content = store.write_arrays(counts.arrays().items(), partial)
        content |= {"format": FORMAT, "parts": countable(trained_on)}
        files.write_sealed(partial / MANIFEST, content | {"network": described})


def load(run: Path) -> Completion:
    """Checked copies, so that nothing depends on the files afterwards."""
    if not (run / CARTS).exists():
        return Completion()
    try:
        manifest = files.read_sealed(run / CARTS / MANIFEST, newest_format=FORMAT)
        counts = BasketCounts.of_arrays(store.read_arrays(run / CARTS, manifest))
    except files.DamagedError as error:
        raise files.DamagedError(f"{error}. Run the same `ncf train` command to write it again.") from error
    return Completion(
        manifest["network"] and _network(*manifest["network"]), counts, tuple(manifest["parts"])
    )


def _network(names: list[str], scaling: list[Any], params: Params) -> CartNetwork:
    params = jax.tree.map(_as_array, params, is_leaf=lambda node: isinstance(node, list))
    return CartNetwork(tuple(names), Scaling(*_as_array(scaling)), params)


def _as_array(numbers: list[Any]) -> np.ndarray:
    return np.array(numbers, np.float32)
