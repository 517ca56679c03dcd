"""Between a model and a run folder: opening one for evaluation and serving, and saving one."""

import uuid
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ncf_jax import files
from ncf_jax.config.run import Config
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, StorageError, warn
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.ranking.model import Model
from ncf_jax.runs import folder, reranker
from ncf_jax.runs.checkpoints import state
from ncf_jax.runs.checkpoints.choice import Choice, model_of, validated
from ncf_jax.runs.checkpoints.saver import NotFiniteError, Saver
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.folder import Run
from ncf_jax.runs.phases import carts, popularity
from ncf_jax.runs.phases.contract import Weights
from ncf_jax.runs.plan import Lineage, PhasePlan, Plan
from ncf_jax.runs.progress import Epoch, Progress
from ncf_jax.training.state import TrainState


@dataclass(frozen=True)
class RunInfo:
    """Plain facts about how a model was trained. A model that has no run on disk needs only a `config`.

    Attributes:
        config: The settings, with their `origins`.
        source: The name of the data.
        checkpoint: Which checkpoint the weights are from, and why, in words.
        history: The lines of `metrics.jsonl`.
        custom: The signatures of the user's own code.
        doubt: What to warn of, if too few users chose the checkpoint.
    """

    config: Config
    path: Path | None = None
    id: str | None = None
    source: str | None = None
    checkpoint: str | None = None
    history: list[Epoch] = field(default_factory=list)
    custom: dict[str, Any] = field(default_factory=dict)
    lineage: Lineage | None = None
    doubt: str | None = None

    def describe(self, model: Model) -> str | None:
        """Where its weights are from. `checkpoint` alone names the model that is evaluated."""
        return f"{self.checkpoint}, then caught up with all events" if model.earlier else self.checkpoint

    def settings(self) -> dict[str, Any]:
        """With the name of the user's own code in place of each setting that it replaced."""
        return self.config.flat() | {name: signature["name"] for name, signature in self.custom.items()}


def load(
    path: Path,
    custom: Custom,
    devices: Devices,
    checkpoint: str | None = None,
    *,
    to_serve: bool = False,
    split: Split | None = None,
) -> tuple[Model, RunInfo]:
    """A run must be finished and whole, unless a `checkpoint` is named. `to_serve` keeps no file mapped.

    Of a run that has caught up it gives the model that has seen everything. Others are read when first needed.
    A caller who has opened the run's `split` saves a second check of its files.
    """
    with processes.together():
        run = Run.open(path)
        split = split or run.split(in_memory=to_serve)
        net = custom.net(run.config.model, split)
        custom.require_same(run.custom, net)
        choice = model_of(run, checkpoint, served=True)
    processes.require_same({"model": choice.reason, "run": run.id})
    # Ranking divides the items among the devices anyway, so none needs a whole table.
    placement, stored = Placement(devices, KINDS["sharded" if devices.count > 1 else "dense"]), run
    if run.plan.popularity_weight:
        run = replace(run, config=run.config.updated({"item_bias": True}, "derived"))

    def read(choice: Choice) -> Model:
        with processes.together():
            params = state.load_params(choice.checkpoint, net, placement)
        model = Model(net, params, placement, split, run.config.train, choice.trained_on)
        return popularity.add(model, weight) if (weight := run.plan.popularity_weight) else model

    second_stage: dict[str, Any] = {}
    if (run.path / folder.RERANKER).exists():
        fitted, counts = reranker.load(run.path / folder.RERANKER, custom.reranker)
        second_stage = {"reranker": fitted, "counts": {PARTS: counts}}
    elif run.config.train.rerank:
        if not (checkpoint or run.saved or (run.path / folder.NO_RERANKER).exists()):
            raise StorageError(f"{run.path} lacks its re-ranker. Run its `ncf train` command again.")
        why = (
            "One is fitted when training ends."
            if checkpoint
            else "It had too little validation data to fit one."
        )
        if checkpoint or run.config.asks_for_reranker():
            warn(f"{run.path} has no re-ranker, so its lists are the model's own. {why}")
    model = replace(read(choice), completion=carts.load(run.path), **second_stage)
    if not (checkpoint or run.saved) and run.config.train.refit != "none":
        unrefit = cache(lambda: replace(read(model_of(stored, validated(stored))), **second_stage))
        model = replace(model, unrefit=unrefit)
    if not checkpoint and any(phase.catches_up for phase in run.plan.phases):
        both: dict[str, Any] = second_stage | {"unrefit": model.unrefit}
        model = replace(model, earlier=lambda: replace(read(model_of(stored)), **both))
    return model, RunInfo(
        run.config,
        run.path,
        run.id,
        run.data["source"],
        choice.reason,
        choice.history,
        run.custom,
        run.lineage,
        run.plan.validation.doubt if run.plan.validation else None,
    )


def of_state(
    net: NeuMF, trained: TrainState, split: Split, settings: dict[str, Any]
) -> tuple[Model, RunInfo]:
    """A copy of the weights of a hand-made loop, since its next step would consume them."""
    if not (isinstance(net, NeuMF) and isinstance(trained, TrainState) and isinstance(split, Split)):
        raise ConfigError("from_state takes a NeuMF, its TrainState, and the split that it was trained on.")
    if (net.num_users, net.num_items) != (len(split.users), len(split.items)):
        raise ConfigError(
            f"The model has {net.num_users:,} users and {net.num_items:,} items, but the split has "
            f"{len(split.users):,} and {len(split.items):,}. Make it with len(split.users) and len(split.items)."
        )
    if net.features not in ((), split.feature_shapes()):
        raise ConfigError("The model has other features than the split. Make it with split.feature_shapes().")
    split = split if net.features or not split.features else replace(split, features={})
    if len({jax.tree.structure(trained.params), jax.tree.structure(net.outline())}) > 1:
        raise ConfigError("This state was not created for this model.")
    kind = "gmf" if not net.layers else "mlp" if not net.factors else "neumf"
    fields = {name: getattr(net, name) for name in ("dropout", "bound_gmf", "temperature", "max_history")}
    fields |= {name: getattr(net, name) for name in ("factors", "layers") if getattr(net, name)}
    given = {**settings, "model": kind, **fields}
    config = Config.of({"l2": 0.0, "start": "random"} | given, dict.fromkeys(given, "given"))
    params = jax.tree.map(jnp.copy, trained.params)
    signatures = Custom(net.scorer, net.user_encoder).signatures(net)
    info = RunInfo(config, checkpoint=f"a state at step {int(trained.step):,}", custom=signatures)
    return Model(net, params, trained.placement, split, config.train), info


def save(model: Model, info: RunInfo, path: Path, *, overwrite: bool) -> None:
    """Writes a run folder with the weights alone. It appears whole or not at all."""
    if jax.process_count() > 1:
        raise ConfigError("Save from a single process, or train with out=.")
    path, split = files.run_path(path), model.split
    data = {"source": info.source, "synthetic": False} | folder.fingerprints(split)
    models = {folder.CHECKPOINTS: model.tested} | ({folder.CATCH_UP: model} if model.earlier else {})
    phases = (
        PhasePlan("saved", name, some.trained_on, catches_up=name == folder.CATCH_UP)
        for name, some in models.items()
    )
    plan = Plan(tuple(phases), is_finished=True)
    lineage = info.lineage or Lineage(learning_rate=info.config.train.learning_rate)
    saved = info.checkpoint or "a saved model"
    with folder.claim(path):
        if folder.is_run(path) and not (Run.open(path).saved and overwrite):
            remedy = "add overwrite=True" if Run.open(path).saved else "remove that run yourself"
            raise StorageError(f"{path} holds a model already. Choose another folder, or {remedy}.")
        if strays := folder.foreign_files(path):
            raise StorageError(
                f"{path} holds {strays[0]}, which is no part of a model. Choose another folder."
            )
        with files.replacing(path) as partial:
            run = Run(partial, uuid.uuid4().hex, info.config, data, plan, lineage, info.custom, saved)
            run.save()
            run.save_split(split)
            if stages := model.second_stage:
                reranker.save(partial / folder.RERANKER, stages.reranker, stages.counts(PARTS), run.id)
            if model.completion.counts:
                carts.save(partial, model.cart_stage.network, model.cart_stage.baskets, model.trained_on)
            run.rewrite_log(info.history, with_tensorboard=False)
            for name, some in models.items():
                with closing(Saver(run.checkpoints(name), some.net, some.placement, keep=1)) as saver:
                    try:
                        saver.save(Weights(some.params), Progress(history=info.history))
                    except NotFiniteError:
                        raise StorageError(
                            "The model's weights are not finite, so it was not saved."
                        ) from None
                    saver.wait()
