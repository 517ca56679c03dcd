"""Copies the weights and moments of earlier runs into a fresh state, matching the rows by id."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ncf_jax import console
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.errors import DataError, warn
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.scorers import gmf_weights
from ncf_jax.models.towers import feature_table
from ncf_jax.parallel.placement import Placement
from ncf_jax.runs.checkpoints.choice import Choice, model_of
from ncf_jax.runs.checkpoints.state import leaf_name
from ncf_jax.runs.folder import LEAST_SQUARES, Run
from ncf_jax.training.state import TrainState, table_of

MOST_DROPPED = 0.1  # of the old run's users or items, before that looks like a mistake


@dataclass(frozen=True)
class Source:
    """An earlier run with its model's checkpoint, which is opened and verified only once."""

    run: Run
    split: Split
    choice: Choice

    @classmethod
    def open(cls, path: Path) -> "Source":
        run = Run.open(path)
        return cls(run, run.split(), model_of(run))

    @classmethod
    def solved(cls, run: Run, split: Split) -> "Source":
        """With the last factors that it solved on train alone."""
        checkpoints = run.checkpoints(LEAST_SQUARES)
        name = f"{LEAST_SQUARES}/{checkpoints.path(max(checkpoints.steps(), default=0)).name}"
        return cls(run, split, model_of(run, name))

    def identity(self) -> dict[str, str]:
        checkpoint = "/".join(self.choice.checkpoint.path.parts[-2:])
        return {"path": str(self.run.path.resolve()), "model": f"{self.run.id} {checkpoint}"}


class Transfer:
    """From one earlier run to a model of `split`. Its methods consume what they are given."""

    def __init__(self, source: Source, split: Split, net: NeuMF, placement: Placement) -> None:
        self._source, self._placement, old, path = source, placement, source.split, source.run.path
        rows = {"users": split.users.rows(old.users), "items": split.items.rows(old.items)}
        if (rows["items"] == UNKNOWN).all():
            raise DataError(f"{path} knows none of this data's items. Check the columns with `ncf inspect`.")
        for side, places in rows.items():
            dropped = int(np.count_nonzero(places == UNKNOWN))
            kept, now = len(places) - dropped, len(getattr(split, side))
            console.note(f"From {path}: {kept:,} {side} kept, {now - kept:,} new, {dropped:,} dropped")
            if dropped > MOST_DROPPED * len(places):
                warn(
                    f"This data lacks {dropped:,} of the {len(places):,} {side} of {path}, and the new model will "
                    "not know them. Give it the whole log, or add --append for only what is new."
                )
        # For each table, where its old rows are now, or UNKNOWN.
        self._places = {
            name: rows[table.of] if table.of else np.arange(table.rows)
            for name, table in net.tables().items()
        }
        for side, features in old.features.items():
            self._places[feature_table(side)] = split.features[side].schema.values.rows(
                features.schema.values
            )

    def copy(self, tree: Any, group: str = "params", scale: float = 1.0, column: int = 0) -> Any:
        """`tree` with what that group of the checkpoint has of it. Rows are scaled, and written from `column` on."""
        paths, structure = jax.tree.flatten_with_path(tree)
        leaves = {leaf_name(path): leaf for path, leaf in paths}
        tables = {leaf_name(path): table_of(path, leaf) for path, leaf in paths}
        for first, part in self._source.choice.checkpoint.parts(group):
            for name, values in part.items():
                if table := tables.get(name):
                    rows = self._places[table][first : first + len(values)]
                    kept = rows != UNKNOWN
                    leaves[name] = self._placement.write(
                        leaves[name], rows[kept], scale * values[kept], column
                    )
                elif name in leaves:
                    leaves[name] = self._placement.devices.put(np.asarray(values))
        return jax.tree.unflatten(structure, leaves.values())

    def with_moments(self, state: TrainState, run: Run) -> TrainState:
        """A fresh state with the old optimizer's moments, where both runs have the same built-in one."""
        old = self._source.run
        is_own = "optimizer" in old.custom or "optimizer" in run.custom
        if is_own or old.config.train.optimizer != run.config.train.optimizer:
            return state
        # Adam starts with steps of full length however small the gradient, which would be noise in rows that fit
        # already. The first member of the optax chain has the moments, and a later one the schedule's step.
        moments, *others = state.opt_state
        return replace(state, opt_state=(*self.copy((moments,), "optimizer"), *others))

    def fuse(self, mlp: "Transfer", params: Params) -> Params:
        """This GMF beside an MLP, as a NeuMF. The two output layers are joined with a weight of one half each."""
        config, params = self._source.run.config.model, self.copy(params)
        weights, bias = gmf_weights(params["network"]["output"], config.bound_gmf), params["network"]["bias"]
        params = mlp.copy(params, column=config.factors)
        network = params["network"]
        joined = {
            "output": np.vstack([weights, network["output"]]) / 2,
            "bias": np.add(bias, network["bias"]) / 2,
        }
        return params | {"network": network | self._placement.devices.put(joined)}
