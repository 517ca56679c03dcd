"""Opens the model of a run for evaluation and serving."""

from dataclasses import dataclass, field
from pathlib import Path

import flax.linen as nn

from ncf_jax.config.run import Config
from ncf_jax.models import network
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.runs.checkpoints import state
from ncf_jax.runs.checkpoints.choice import load_model
from ncf_jax.runs.custom import MODULES, Custom
from ncf_jax.runs.folder import Run
from ncf_jax.runs.progress import Epoch
from ncf_jax.serving.model import Model


@dataclass(frozen=True)
class RunInfo:
    """Plain facts about how a model was trained. A model that has no run on disk needs only a `config`.

    Attributes:
        source: The name of the data.
        checkpoint: Which checkpoint the weights are from, and why, in words.
        history: The lines of `metrics.jsonl`.
    """

    config: Config
    path: Path | None = None
    id: str | None = None
    source: str | None = None
    checkpoint: str | None = None
    history: list[Epoch] = field(default_factory=list)


def load(path: Path, custom: Custom, devices: Devices) -> tuple[Model, RunInfo]:
    with processes.together():
        run = Run.open(path)
        split = run.split()
        net = custom.net(run.config.model, split)
        custom.require_same(run.custom, net, MODULES)
        # Ranking divides the items among the devices anyway, so none needs a whole table.
        placement = Placement(devices, KINDS["sharded" if devices.count > 1 else "dense"])
        choice, params = load_model(
            run, lambda choice: (choice, state.load_params(choice.checkpoint, net, placement))
        )
    processes.require_same({"model": choice.reason, "run": run.id})
    model = Model(net, params, placement, split, run.config.train, choice.trained_on)
    return model, RunInfo(run.config, run.path, run.id, run.data["source"], choice.reason, choice.history)
