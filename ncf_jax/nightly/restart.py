"""How an update trains: as the first run's command would on the whole log, but from the old factors where it may."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ncf_jax.config.data import ReadConfig
from ncf_jax.config.run import Config
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import PARTS, Interactions
from ncf_jax.data.splits import Split
from ncf_jax.data.splitting import Learnt
from ncf_jax.runs.folder import LEAST_SQUARES, Run
from ncf_jax.runs.transfer import Source
from ncf_jax.runs.warm_start import SOLVED, SOURCES, WarmStart


@dataclass(frozen=True)
class Restart(WarmStart):
    """`earlier` is the old run's split, or None where nothing of its weights may remain."""

    old: Run
    earlier: Split | None
    found: dict[str, Features]

    def given(self) -> dict[str, Any]:
        """What the user chose. Whatever was derived from the log follows the new one."""
        return {name: value for name, value in self._settings().items() if self._origin(name) == "given"}

    def inherited(self, given: dict[str, Any], filters: bool) -> dict[str, Any]:
        settings = {
            name: value for name, value in self._settings().items() if self._origin(name) == "inherited"
        }
        if self.old.config.train.init_from and self.old.lineage.learning_rate:
            settings["learning_rate"] = self.old.lineage.learning_rate
        return settings | {"preset": self.old.config.train.preset}

    @property
    def features(self) -> set[str]:
        return set(self.found)

    def settled(self, split: Split, config: Config) -> WarmStart:
        """With the old factors, unless they have learnt something that is now held out."""
        if not (warm := self._warm(config)) or split.features or config.model != self.old.config.model:
            return self
        leaks = (warm._learnt(split, split.entries(part), split.task.by_events).any() for part in PARTS[1:])
        return self if any(leaks) else warm

    def _warm(self, config: Config) -> WarmStart | None:
        """From the factors that the old run solved on train alone."""
        are_solved = config.train.start == "least-squares" and self.old.checkpoints(LEAST_SQUARES).steps()
        return replace(self, sources={SOLVED: self._solved}) if self.earlier and are_solved else None

    @cached_property
    def _solved(self) -> Source:
        assert self.earlier
        return Source.solved(self.old, self.earlier)

    def _stays_in_train(self, data: Interactions, config: Config) -> Learnt | None:
        """A split by single pairs would hold out a few that the old factors have learnt, from short histories."""
        by_pairs = not (config.split.horizon or config.split.target or config.split.split == "time")
        return partial(warm._learnt, data) if by_pairs and (warm := self._warm(config)) else None

    def _features(self, given: dict[str, Any], data: Interactions, config: Config) -> dict[str, Features]:
        return self.found

    def _settings(self) -> dict[str, Any]:
        """A run that went on from another trained only briefly, which is too little for a new start."""
        own = {*ReadConfig.names(), *SOURCES, "append", "replay", "hold_out"}
        own |= {"epochs", "warmup", "learning_rate"} if self.old.config.train.init_from else set()
        own |= set() if self.old.config.origins else {"catch_up"}  # which so old a run could not choose
        return {name: value for name, value in self.old.config.flat().items() if name not in own}

    def _origin(self, name: str) -> str | None:
        """Where a run does not say what the user chose, all of its settings are handed down."""
        return self.old.config.origins.get(name) if self.old.config.origins else "inherited"
