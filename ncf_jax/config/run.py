"""All the settings that define a run, and how presets and given flags resolve into them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ncf_jax.config.data import FeatureConfig, ReadConfig, SplitConfig
from ncf_jax.config.presets import MOVIELENS_1M, PRESETS, Size, best_for_cold_items
from ncf_jax.config.settings import flag
from ncf_jax.config.training import EvaluationConfig, ModelConfig, TrainConfig
from ncf_jax.errors import ConfigError

GROUPS = (ReadConfig, SplitConfig, ModelConfig, TrainConfig, EvaluationConfig, FeatureConfig)

LIKE_ADAM = ("adam", "adamw", "rmsprop")  # whose steps are about as long as their rate
HIGHEST_RATE = 0.04
WARMUP_PER_DOUBLING = 0.02
FEWEST_STEPS, LARGEST_GROWN_BATCH = 1024, 65536


@dataclasses.dataclass(frozen=True)
class Config:
    read: ReadConfig
    split: SplitConfig
    model: ModelConfig
    train: TrainConfig
    evaluation: EvaluationConfig
    features: FeatureConfig

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Config":
        return cls(*(group.pick(values) for group in GROUPS))  # type: ignore[arg-type]

    @classmethod
    def resolve(
        cls,
        given: Mapping[str, Any],
        inherited: Mapping[str, Any] = {},
        size: Size = MOVIELENS_1M,
        *,
        own_optimizer: bool = False,
    ) -> "Config":
        """What was given wins over what an earlier run hands down, and that over the preset for this much data."""
        preset = TrainConfig(preset=given.get("preset", inherited.get("preset", "fast"))).preset
        is_for_cold_items = preset == "best" and given.get("items") == "cold"
        defaults = {**(best_for_cold_items if is_for_cold_items else PRESETS[preset])(size), **inherited}
        config = cls.of({**defaults, **given})
        if config.train.schedule == "cosine":  # which gains most near its end
            defaults.setdefault("patience", 0)
            config = cls.of({**defaults, **given})
        if "learning_rate" in given or own_optimizer:  # which was chosen for the batch as it is
            return config
        if preset == "fast" and "batch_size" not in {**inherited, **given}:
            given = {"batch_size": _grown_batch(config.train, size), **given}
            config = cls.of({**defaults, **given})
        if config.train.optimizer not in (*LIKE_ADAM, defaults.get("optimizer")):
            raise ConfigError(
                f"--optimizer {config.train.optimizer} needs a --learning-rate. The default is Adam's, which "
                "would teach it next to nothing."
            )
        return cls.of({**defaults, **_rate_for(config.train, TrainConfig.pick(defaults)), **given})

    def flat(self) -> dict[str, Any]:
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}

    def resumed_with(self, given: Mapping[str, Any]) -> "Config":
        """This stored config with the given settings, of which only those may differ that leave the past alone."""
        wanted = Config.of({**self.flat(), **given})
        free = {"epochs", "patience", "tables", "exchange_precision"}
        if self.train.refit == "none":
            free.add("refit")
        differences = [
            f"\n  {flag(name)}: the run has {_shown(stored)}, not {_shown(new)}"
            for (name, stored), new in zip(self.flat().items(), wanted.flat().values(), strict=True)
            if stored != new and name not in free
        ]
        if differences:
            raise ConfigError(
                f"This run was started with other settings:{''.join(differences)}\n{START_ANEW}"
            )
        return wanted


START_ANEW = "Leave that out to resume it, choose another --out, or add --overwrite to start it anew."


def _grown_batch(config: TrainConfig, size: Size) -> int:
    """A large batch lets more devices pay, so it doubles while the run keeps enough steps."""
    room = config.epochs * size.pairs * (1 + config.negatives) // (FEWEST_STEPS * config.batch_size)
    return min(config.batch_size << max(room.bit_length() - 1, 0), LARGEST_GROWN_BATCH)


def _rate_for(config: TrainConfig, tuned: TrainConfig) -> dict[str, float]:
    """The rate follows the square root of the batch size, up to a limit, with a warm-up for larger batches."""
    growth = config.batch_size / tuned.batch_size
    return {
        "learning_rate": min(tuned.learning_rate * growth**0.5, max(HIGHEST_RATE, tuned.learning_rate)),
        "warmup": min(tuned.warmup + WARMUP_PER_DOUBLING * max(math.log2(growth), 0), max(0.2, tuned.warmup)),
    }


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
