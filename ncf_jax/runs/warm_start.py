"""Starting from earlier runs: yesterday's model, or a GMF and an MLP fused as in the paper."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax import files
from ncf_jax.config.data import K_CORE, MEANING, ReadConfig
from ncf_jax.config.run import Config
from ncf_jax.config.settings import as_typed, flag
from ncf_jax.config.training import ModelConfig
from ncf_jax.data import merging, splits, splitting
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.pairs import Ragged
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.runs import appending
from ncf_jax.runs.custom import MODULES
from ncf_jax.runs.folder import Run
from ncf_jax.runs.plan import Lineage
from ncf_jax.runs.transfer import Source

# The settings that name an earlier run, and those of its model that the new one must share.
SOURCES = {
    "init_from": [name for name in ModelConfig.names() if name not in ("dropout", "max_history")],
    "pretrained_gmf": ["factors"],
    "pretrained_mlp": ["layers"],
}
SOLVED = "solved"  # in a lineage, the run whose least squares an update went on from
FILTERS = (*MEANING, *K_CORE)
ENOUGH_USERS = 1000


@dataclass(frozen=True)
class WarmStart:
    """What earlier runs mean for a new one's settings and data. A run from scratch has no `sources`."""

    sources: dict[str, Source]  # by the setting that names each

    @classmethod
    def open(cls, given: dict[str, Any], out: Path) -> "WarmStart":
        paths = {name: files.run_path(given[name]) for name in SOURCES if given.get(name)}
        if any(path.resolve() == out.resolve() for path in paths.values()):
            raise ConfigError(
                "A run cannot start from itself. Choose another --out; the old run stays as it is."
            )
        return cls({name: Source.open(path) for name, path in paths.items()})

    @classmethod
    def reopen(cls, run: Run) -> "WarmStart":
        """What a run started from, as it was then: another model might have learnt this run's held-out pairs."""
        sources = {}
        for name, stored in run.lineage.sources.items():
            path = Path(stored["path"])
            source = Source.open(path if path.exists() else Path(getattr(run.config.train, name, path)))
            sources[name] = Source.solved(source.run, source.split) if name == SOLVED else source
            if sources[name].identity()["model"] != stored["model"]:
                raise StorageError(
                    f"{sources[name].run.path} has changed since this run started from it. Put it back as it was, "
                    "or start anew with --overwrite."
                )
        return cls(sources)

    def lineage(self, data: Interactions, config: Config, learning_rate: float) -> Lineage:
        earlier = self.sources["init_from"].run.lineage.logs if config.train.append else []
        identities = {name: source.identity() for name, source in self.sources.items()}
        return Lineage(identities, [*earlier, data.fingerprint()], learning_rate)

    @property
    def features(self) -> set[str]:
        """The sides that have some in the earlier runs."""
        return {side for source in self.sources.values() for side in source.split.features}

    @property
    def epochs(self) -> int:
        """Of the run that this one goes on from. 0 if that went on from another, and so took a share already."""
        old = self.sources.get("init_from")
        if not old or old.run.config.train.init_from:
            return 0
        return sum(epoch["phase"] == "sgd" and "refit" not in epoch for epoch in old.choice.history)

    def inherited(self, given: dict[str, Any], filters: bool) -> dict[str, Any]:
        """The settings that are handed down as defaults. `filters` says whether the data is yet to be read."""
        if "init_from" not in self.sources:
            if len(self.sources) < 2:
                return {}
            gmf, mlp = (source.run.config.model for source in self.sources.values())
            return {"model": "neumf", "factors": gmf.factors, "layers": mlp.layers, "bound_gmf": False}
        run = self.sources["init_from"].run
        if given.get("preset", run.config.train.preset) != run.config.train.preset:
            raise ConfigError("--init-from goes on with the old run's settings. Leave out --preset.")
        own = {*ReadConfig.names(), *SOURCES, "append", "hold_out", "learning_rate", "iterations"}
        # These follow each new log, unless they were chosen.
        solved = ["epochs"] * (run.config.train.start == "least-squares")
        for name in ("alpha", "ridge", "epoch_size", "recency", *solved):
            if run.config.origins.get(name) == "derived" or getattr(run.config.train, name) is None:
                own.add(name)
        if run.config.origins.get("catch_up") not in ("given", "inherited"):
            own.add("catch_up")
        settings = {name: value for name, value in run.config.flat().items() if name not in own}
        if run.lineage.learning_rate:
            settings["learning_rate"] = run.lineage.learning_rate
        if filters:
            whole = {name: getattr(run.config.read, name) for name in FILTERS}
            settings |= run.config.read.for_further_rows() if given.get("append") else whole
        return settings

    def require_fit(self, config: Config, has_data: bool) -> None:
        appending.require_usable(config, has_data)
        old = self.sources.get("init_from")
        was_solved = old and old.run.config.train.start == "least-squares"
        if self.sources and config.train.start == "least-squares" and not was_solved:
            raise ConfigError("Least squares can go on only from a run that started so. Leave out --start.")
        for name, source in self.sources.items():
            run, kind = source.run, name.removeprefix("pretrained_")
            if name != "init_from":
                if not _is_plain(run.config.model, kind) or run.custom.keys() & set(MODULES):
                    raise ConfigError(
                        f"{flag(name)} needs a run trained with --model {kind} on ids alone, and {run.path} is not."
                    )
                if not _is_plain(config.model, "neumf") or config.model.bound_gmf:
                    raise ConfigError(
                        "Pre-trained runs are fused into a plain NeuMF. Leave out --model, --bound-gmf, "
                        "--temperature and --user-encoder."
                    )
            for setting in SOURCES[name]:
                if (old := getattr(run.config.model, setting)) != getattr(config.model, setting):
                    raise ConfigError(
                        f"{run.path} has {flag(setting)} {as_typed(old)}, and its weights fit no other. Leave it out."
                    )

    def split(self, data: Interactions, features: dict[str, Any], config: Config) -> Split:
        """The new run's split. `features` holds the given files or frames."""
        appended_to = self.sources["init_from"] if config.train.append else None
        if appended_to:
            data = appending.merged(data, appended_to, config.train.hold_out)
        found = self._features(features, data, config)
        settings, validates = (
            config.split,
            bool(config.split.horizon or config.split.target or config.train.rerank),
        )
        if appended_to and (settings.horizon or settings.target):
            settings = replace(settings, split="none")
        learnt = self._stays_in_train(data, config)
        split = splitting.split(data, settings, validates=validates and not appended_to, learnt=learnt)
        split = splits.with_features(split, found)
        return appending.with_new_pairs(split, appended_to) if appended_to else split

    def settled(self, split: Split, config: Config) -> "WarmStart":
        """What the run starts from, now that its split and its settings are known."""
        return self

    def can_choose(self, split: Split, validated: int) -> bool:
        """Whether so many validation users are more than the few who have had something since an earlier run."""
        users = int(np.count_nonzero(split.train.counts()))
        return not self.sources or validated >= min(ENOUGH_USERS, users / 2)

    def _features(self, given: dict[str, Any], data: Interactions, config: Config) -> dict[str, Features]:
        earlier = {
            side: old for source in self.sources.values() for side, old in source.split.features.items()
        }
        if (given or earlier) and self.sources and "init_from" not in self.sources:
            raise ConfigError("Pre-trained GMF and MLP runs are fused on ids alone, without features.")
        for name in ("feature_cols", "feature_kinds") if earlier else ():
            if getattr(config.features, name) != getattr(self.sources["init_from"].run.config.features, name):
                raise ConfigError(
                    f"--init-from goes on with the old run's feature columns. Leave out {flag(name)}."
                )
        is_append, is_cold = config.train.append, config.evaluation.items == "cold"
        return appending.features(
            given, earlier, data, config.features, may_be_partial=is_append, for_cold_items=is_cold
        )

    def _stays_in_train(self, data: Interactions, config: Config) -> splitting.Learnt | None:
        return partial(self._learnt, data) if self.sources else None

    def _learnt(self, data: Interactions | Split, held_out: Ragged, are_events: bool) -> NDArray[np.bool_]:
        """What an earlier run was trained on. A later repeat of that is new as an event, but not as a pair."""
        learnt = np.zeros(len(held_out), bool)
        for source in self.sources.values():
            rows = source.split.users.rows(data.users), source.split.items.rows(data.items)
            found = merging.found_in(source.split, source.choice.trained_on, held_out, *rows)
            learnt |= found.not_later if are_events else found.pair
        return learnt


def _is_plain(config: ModelConfig, model: str) -> bool:
    return config.model == model and config.user_encoder == "id" and not config.temperature
