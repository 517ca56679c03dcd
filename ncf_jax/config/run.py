"""All the settings that define a run, and where each came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ncf_jax.config.data import FeatureConfig, ReadConfig, SplitConfig
from ncf_jax.config.settings import as_typed, flag
from ncf_jax.config.training import EvaluationConfig, ModelConfig, TrainConfig
from ncf_jax.errors import ConfigError

GROUPS = (ReadConfig, SplitConfig, ModelConfig, TrainConfig, EvaluationConfig, FeatureConfig)
START_ANEW = "Leave that out to resume it, choose another --out, or add --overwrite to start it anew."

# A declared default counts as the preset's.
Origin = Literal["given", "inherited", "preset", "derived"]


@dataclass(frozen=True)
class Config:
    read: ReadConfig
    split: SplitConfig
    model: ModelConfig
    train: TrainConfig
    evaluation: EvaluationConfig
    features: FeatureConfig
    origins: Mapping[str, Origin] = field(compare=False)  # by setting, where the run has kept them

    @classmethod
    def of(cls, values: Mapping[str, Any], origins: Mapping[str, Origin] = {}) -> "Config":
        known = {name: origins[name] for group in GROUPS for name in group.names() if name in origins}
        return cls(*(group.pick(values) for group in GROUPS), known)  # type: ignore[arg-type, call-arg]

    def flat(self) -> dict[str, Any]:
        *groups, _ = vars(self).values()
        return {name: value for group in groups for name, value in vars(group).items()}

    def updated(self, values: Mapping[str, Any], origin: Origin) -> "Config":
        return Config.of({**self.flat(), **values}, {**self.origins, **dict.fromkeys(values, origin)})

    def derived(self) -> dict[str, str]:
        """Those settings by name, as flags with their values."""
        names = [name for name, origin in self.origins.items() if origin == "derived"]
        values = {name: float(f"{v:.3g}") if isinstance(v, float) else v for name, v in self.flat().items()}
        switches = {name: flag(name if values[name] else f"no_{name}") for name in names}
        return {
            name: switches[name]
            if isinstance(values[name], bool)
            else f"{flag(name)} {as_typed(values[name])}"
            for name in names
        }

    def asks_for_reranker(self) -> bool:
        """Whether the user would miss one, as opposed to `auto` trying for one."""
        values = self.flat()
        return any(
            values[name] and self.origins.get(name) != "derived" for name in ("rerank", "horizon", "target")
        )

    def resumed_with(self, given: Mapping[str, Any]) -> "Config":
        """This stored config with the given settings, of which only those may differ that leave the past alone."""
        stored, wanted = self.flat(), self.updated(given, "given").flat()
        changed = {name: value for name, value in wanted.items() if value != stored[name]}
        free = {"epochs", "patience", "tables", "exchange_precision"}
        if self.train.refit == "none" or (self.origins.get("refit"), wanted["refit"]) == ("derived", "all"):
            free.add("refit")
        if differences := [
            f"\n  {flag(name)}: the run has {as_typed(stored[name])}, not {as_typed(value)}"
            for name, value in changed.items()
            if name not in free
        ]:
            raise ConfigError(
                f"This run was started with other settings:{''.join(differences)}\n{START_ANEW}"
            )
        return self.updated(changed, "given")
