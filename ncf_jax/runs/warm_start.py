"""Starting from earlier runs: yesterday's model, or a GMF and an MLP fused as in the paper."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ncf_jax import console, files
from ncf_jax.config.data import K_CORE, MEANING, ReadConfig
from ncf_jax.config.run import LIKE_ADAM, Config
from ncf_jax.config.settings import flag
from ncf_jax.config.training import ModelConfig
from ncf_jax.data import merging
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.errors import ConfigError, DataError, StorageError, warn
from ncf_jax.models.features import feature_table
from ncf_jax.models.network import DENSE, OWN_TABLES, NeuMF
from ncf_jax.models.scorers import gmf_weights
from ncf_jax.runs.checkpoints.choice import Choice, load_model
from ncf_jax.runs.checkpoints.state import leaf_name
from ncf_jax.runs.custom import MODULES
from ncf_jax.runs.folder import Run
from ncf_jax.runs.plan import Origin
from ncf_jax.serving.lists import Rows
from ncf_jax.training.state import TrainState, table_of

SOURCES = ("init_from", "pretrained_gmf", "pretrained_mlp")
FILTERS = (*MEANING, *K_CORE)
MOST_DROPPED = 0.1  # of the old run's users or items, before that looks like a mistake

# Going on from a trained model takes a share of the epochs that it took, and a warm-up.
EPOCHS_SHARE, WARMUP = 0.25, 0.1
PASSES_PER_HALVING = 4
HIGHEST_APPEND_RATE = 0.003  # for cosine scores, whose usual rate needs a long run to settle
ENOUGH_USERS = 1000


@dataclasses.dataclass(frozen=True)
class Source:
    """An earlier run with its model's checkpoint, which is opened and verified only once."""

    run: Run
    split: Split
    choice: Choice

    @classmethod
    def open(cls, path: Path) -> "Source":
        run = Run.open(path)
        return cls(run, run.split(), load_model(run, lambda choice: choice))

    def origin(self) -> Origin:
        checkpoint = "/".join(self.choice.checkpoint.path.parts[-2:])
        return Origin(str(self.run.path.resolve()), f"{self.run.id} {checkpoint}")


Sources = dict[str, Source]  # by the setting that names each


def open_sources(settings: dict[str, Any], out: Path) -> Sources:
    paths = {name: files.run_path(settings[name]) for name in SOURCES if settings.get(name)}
    if any(path.resolve() == out.resolve() for path in paths.values()):
        raise ConfigError("A run cannot start from itself. Choose another --out; the old run stays as it is.")
    return {name: Source.open(path) for name, path in paths.items()}


def reopen(run: Run) -> Sources:
    """What a run started from, as it was then: another model might have learnt this run's held-out pairs."""
    sources = {}
    for name, origin in run.plan.sources.items():
        path = Path(origin.path)
        sources[name] = Source.open(path if path.exists() else Path(getattr(run.config.train, name)))
        if sources[name].origin().model != origin.model:
            raise StorageError(
                f"{sources[name].run.path} has changed since this run started from it. Put it back as it was, "
                "or start anew with --overwrite."
            )
    return sources


def inherited(sources: Sources, given: dict[str, Any], filters: bool) -> dict[str, Any]:
    """The settings that earlier runs hand down as defaults. `filters` says whether the data is yet to be read."""
    if "init_from" in sources:
        config = sources["init_from"].run.config
        if given.get("preset", config.train.preset) != config.train.preset:
            raise ConfigError("--init-from goes on with the old run's settings. Leave out --preset.")
        settings = {name: value for name, value in config.flat().items() if name not in ReadConfig.names()}
        settings |= dict.fromkeys(SOURCES) | {"append": False}
        if filters:
            whole = {name: getattr(config.read, name) for name in FILTERS}
            settings |= config.read.for_further_rows() if given.get("append") else whole
        if given.get("append") and config.model.temperature and config.train.optimizer in LIKE_ADAM:
            settings["learning_rate"] = min(config.train.learning_rate, HIGHEST_APPEND_RATE)
        elif config.train.append and config.train.learning_rate == HIGHEST_APPEND_RATE:
            del settings["learning_rate"]  # the whole log takes the preset's again
        if config.train.init_from or not sources["init_from"].choice.history:  # there is no share to take
            return settings
        history = sources["init_from"].choice.history
        return settings | {
            "epochs": max(int(sum("refit" not in epoch for epoch in history) * EPOCHS_SHARE), 1),
            "warmup": max(config.train.warmup, WARMUP),
        }
    if len(sources) == 2:
        gmf, mlp = (each.run.config.model for each in sources.values())
        return {"model": "neumf", "factors": gmf.factors, "layers": mlp.layers, "bound_gmf": False}
    return {}


def require_fit(sources: Sources, model: ModelConfig) -> None:
    for name, source in sources.items():
        run = source.run
        fields = {
            "init_from": (
                "model",
                "factors",
                "layers",
                "bound_gmf",
                "temperature",
                "user_encoder",
                "encoder_blocks",
                "encoder_rate",
            ),
            "pretrained_gmf": ("factors",),
            "pretrained_mlp": ("layers",),
        }[name]
        kind = name.removeprefix("pretrained_")
        if name != "init_from" and (
            run.config.model.model != kind or run.custom.keys() & set(MODULES) or _encodes(run.config.model)
        ):
            raise ConfigError(
                f"{flag(name)} needs a run trained with --model {kind} on ids alone, and {run.path} is not."
            )
        if name != "init_from" and (model.model != "neumf" or model.bound_gmf or _encodes(model)):
            raise ConfigError(
                "Pre-trained runs are fused into a plain NeuMF. Leave out --model, --bound-gmf, "
                "--temperature and --user-encoder."
            )
        for field in fields:
            if (old := getattr(run.config.model, field)) != getattr(model, field):
                raise ConfigError(
                    f"{run.path} has {flag(field)} {old}, and its weights fit no other. Leave it out."
                )


def _encodes(model: ModelConfig) -> bool:
    return model.user_encoder != "id" or bool(model.temperature)


def without_leaks(split: Split, sources: Sources) -> Split:
    """Moves into train the held-out pairs that an earlier run has learnt."""
    moved = 0
    for source in sources.values():
        old, trained_on = source.split, source.choice.trained_on
        users, items = old.users.rows(split.users), old.items.rows(split.items)
        for name in ("validation", "test"):
            part: Pairs = getattr(split, name)
            learnt, _ = merging.found_in(old, trained_on, part, users, items)
            if learnt.any():
                moved += int(learnt.sum())
                changes: dict[str, Any] = {
                    name: part.where(~learnt),
                    "train": split.train.union(part.where(learnt)),
                }
                split = dataclasses.replace(split, **changes)
    if not moved:
        return split
    return dataclasses.replace(split, description=f"{split.description}, less {moved:,} pairs learnt earlier")


def can_choose(split: Split, validated: int) -> bool:
    """Whether so many validation users are more than the few who have had something since the earlier run."""
    return validated >= min(ENOUGH_USERS, int(np.count_nonzero(split.train.counts())) / 2)


def kept_length(sources: Sources, config: Config, epochs: int, share: float) -> float:
    """What the old rows are multiplied by, before `epochs` epochs that each take a `share` of the data.

    Each further pass fits the old pairs more closely, and a chain of runs would end as overfitted as one very long
    run. Shrinking the rows by about what training will add undoes that. Where scores are cosines it only makes the
    steps longer, which a short run cannot bear.
    """
    if "init_from" not in sources or (config.model.temperature and share < 1):
        return 1.0
    rate = min(config.train.learning_rate / sources["init_from"].run.config.train.learning_rate, 1.0)
    return float(0.5 ** min(epochs * share * rate / PASSES_PER_HALVING, 1.0))


def apply(state: TrainState, split: Split, sources: Sources, net: NeuMF, length: float) -> TrainState:
    """Consumes a fresh state. Old rows are multiplied by `length`, and those of new ids stay as they are."""
    params, networks = dict(state.params), list[dict[str, Any]]()
    for name, source in sources.items():
        run, old = source.run, source.split
        new_rows = {"users": split.users.rows(old.users), "items": split.items.rows(old.items)}
        places = _places(old, split, net, new_rows)
        if (new_rows["items"] == UNKNOWN).all():
            raise DataError(
                f"{run.path} knows none of this data's items. Check the columns with `ncf inspect`."
            )

        for (noun, rows), now in zip(new_rows.items(), (split.users, split.items), strict=True):
            _report(run, noun, int(np.count_nonzero(rows != UNKNOWN)), len(rows), len(now))

        networks.append({})
        for first, part in source.choice.checkpoint.parts("params"):
            for key, values in part["params"].items():
                if key not in places:
                    networks[-1][key] = values
                    continue
                rows, column = (
                    places[key][first : first + len(values)],
                    net.factors * (name == "pretrained_mlp"),
                )
                kept = rows != UNKNOWN
                if kept.any():
                    params[key] = state.placement.write(
                        params[key], rows[kept], length * values[kept], column
                    )

    network = (
        networks[0]
        if len(networks) == 1
        else _fused(networks[0], networks[1], sources["pretrained_gmf"].run.config.model)
    )
    params |= jax.tree.map_with_path(
        lambda path, fresh: state.placement.devices.put(np.asarray(network.get(leaf_name(path), fresh))),
        {name: params[name] for name in DENSE if name in params},
    )
    return dataclasses.replace(state, params=params)


def _places(old: Split, split: Split, net: NeuMF, new_rows: dict[str, Rows]) -> dict[str, Rows]:
    """For each table, where its old rows are now, or UNKNOWN."""
    places = {key: new_rows.get(table.of or "", np.arange(table.rows)) for key, table in net.tables().items()}
    for side, features in old.features.items():
        places[feature_table(side)] = split.features[side].schema.values.rows(features.schema.values)
    return places


def with_moments(state: TrainState, split: Split, source: Source, net: NeuMF, config: Config) -> TrainState:
    """Consumes a state, and gives it the old run's moments if that had the same optimizer.

    Adam starts with steps of full length however small the gradient, which would be noise in rows that fit already.
    """
    old, before = source.split, source.run.config.train
    if source.run.saved or "optimizer" in source.run.custom or before.optimizer != config.train.optimizer:
        return state
    places = _places(
        old, split, net, {side: getattr(split, side).rows(getattr(old, side)) for side in OWN_TABLES}
    )
    paths, structure = jax.tree.flatten_with_path(state.opt_state)
    leaves = {leaf_name(path): leaf for path, leaf in paths}
    # The first member of the optax chain has the moments, and a later one the schedule's step.
    tables = {leaf_name(path): table_of(path, leaf) for path, leaf in paths if path[0].idx == 0}
    for first, part in source.choice.checkpoint.parts("optimizer"):
        for name, values in part.get("optimizer", {}).items():
            if table := tables.get(name):
                rows = places[table][first : first + len(values)]
                leaves[name] = state.placement.write(
                    leaves[name], rows[rows != UNKNOWN], values[rows != UNKNOWN]
                )
            elif name in tables:
                leaves[name] = state.placement.devices.put(np.asarray(values))
    return dataclasses.replace(state, opt_state=jax.tree.unflatten(structure, leaves.values()))


def _report(run: Run, noun: str, kept: int, before: int, now: int) -> None:
    console.note(f"From {run.path}: {kept:,} {noun} kept, {now - kept:,} new, {before - kept:,} dropped")
    if before - kept > MOST_DROPPED * before:
        warn(
            f"This data lacks {before - kept:,} of the {before:,} {noun} of {run.path}, and the new model will "
            "not know them. Give it the whole log, or add --append for only what is new."
        )


def _fused(gmf: dict[str, Any], mlp: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """The two output layers are joined with a weight of one half each."""
    weights = gmf_weights(gmf["network.output"], config.bound_gmf)
    return mlp | {
        "network.output": np.vstack([weights, mlp["network.output"]]) / 2,
        "network.bias": np.float32((gmf["network.bias"] + mlp["network.bias"]) / 2),
    }
