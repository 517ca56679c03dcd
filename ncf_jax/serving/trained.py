"""A run's model on the devices, in terms of rows."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import flax.linen as nn
import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.evaluation.scoring import ModelScoring, Popularity
from ncf_jax.models import network
from ncf_jax.models.network import ITEMS, NeuMF, Params
from ncf_jax.models.scorers import DotProduct
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.runs import snapshots
from ncf_jax.runs.choice import Choice, load_model
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.folder import Run
from ncf_jax.serving.fold_in import FoldIn
from ncf_jax.serving.ranker import Ranker


@dataclass(frozen=True, eq=False)
class Trained:
    run: Run
    split: Split
    choice: Choice
    net: NeuMF
    params: Params
    placement: Placement

    @classmethod
    def load(cls, path: Path, scorer: nn.Module | None, devices: Devices) -> "Trained":
        with processes.together():
            run = Run.open(path)
            net = network.build(run.config.model, run.data["users"], run.data["items"], scorer)
            Custom(model=scorer).require_same(run.custom, net, ["model"])
            split = run.split()
            # Ranking divides the items among the devices anyway, so none needs a whole table.
            placement = Placement(devices, KINDS["sharded" if devices.count > 1 else "dense"])
            choice, params = load_model(
                run, lambda choice: (choice, snapshots.load_params(choice.checkpoint, net, placement))
            )
        processes.require_same({"model": choice.reason, "run": run.id})
        return cls(run, split, choice, net, params, placement)

    @cached_property
    def scoring(self) -> ModelScoring:
        return ModelScoring(Ranker.of(self.net, self.placement), self.params)

    @cached_property
    def popularity(self) -> Popularity:
        return Popularity(self.net.num_items, *(getattr(self.split, part) for part in self.choice.trained_on))

    @cached_property
    def dot_product(self) -> DotProduct | None:
        return DotProduct.of(self.net.module(), self.params["network"])

    @cached_property
    def fold_in(self) -> FoldIn:
        return FoldIn(self.net, self.params, self.run.config.train, self.split.train, self.placement)

    def seen(self, users: NDArray[np.int64]) -> Pairs:
        """Everything that the run knows these users to have had, held-out items too."""
        parts = (self.split.train, self.split.validation, self.split.test)
        train, *held_out = (part.bare().of_users(users) for part in parts)
        return train.union(*held_out)

    def item_rows(self, items: NDArray[np.integer]) -> NDArray[np.float32]:
        return self.placement.read(self.params[ITEMS], items)
