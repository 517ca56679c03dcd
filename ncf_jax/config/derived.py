"""The settings whose defaults follow from other settings and from the data."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ncf_jax.config.presets import Size
from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import ConfigError

if TYPE_CHECKING:
    from ncf_jax.config.run import Config

LIKE_ADAM = ("adam", "adamw", "rmsprop", "rowwise-adagrad")  # which the same rates suit
HIGHEST_RATE = 0.04
HIGHEST_APPEND_RATE = 0.003  # for cosine scores, whose usual rate needs a long run to settle
WARMUP_PER_DOUBLING = 0.02
FEWEST_STEPS, LARGEST_GROWN_BATCH = 1024, 65536
MANY_ROWS, MANY_PAIRS = 500_000, 25_000_000
# Going on from a trained model takes a share of the epochs that it took, and a warm-up.
EPOCHS_SHARE, WARM_START_WARMUP = 0.25, 0.1


class Facts(NamedTuple):
    """What a rule knows beside the settings."""

    size: Size
    tuned: TrainConfig  # the preset's or the earlier run's, whose rate suits its batch
    rate_is_chosen: bool  # by --learning-rate, or by an optimizer of the user's own
    earlier_epochs: int  # of the run that this one goes on from, if that started from scratch


def _optimizer(config: "Config", facts: Facts) -> str | None:
    """Beyond the caches, a step's time goes into fetching rows, and Adam has three times as many."""
    if config.train.preset != "fast" or config.model.user_encoder != "id" or config.model.temperature:
        return None
    is_large = facts.size.users + facts.size.items >= MANY_ROWS
    return "rowwise-adagrad" if is_large and not facts.rate_is_chosen else None


def _epochs(config: "Config", facts: Facts) -> int | None:
    """Going on from a trained model takes a share of its epochs, and a very large log fewer than the preset's."""
    if facts.earlier_epochs:
        return max(int(facts.earlier_epochs * EPOCHS_SHARE), 1)
    if facts.size.pairs <= MANY_PAIRS or config.train.preset == "paper" or config.train.init_from:
        return None
    return math.ceil(config.train.epochs * max((MANY_PAIRS / facts.size.pairs) ** 0.5, 0.5))


def _batch_size(config: "Config", facts: Facts) -> int | None:
    """A large batch lets more devices pay, so it doubles while the run keeps enough steps."""
    train = config.train
    if train.preset != "fast":
        return None
    if facts.rate_is_chosen:  # for the batch as it is
        return train.batch_size
    room = train.epochs * facts.size.pairs * (1 + train.negatives) // (FEWEST_STEPS * train.batch_size)
    return min(train.batch_size << max(room.bit_length() - 1, 0), LARGEST_GROWN_BATCH)


def _learning_rate(config: "Config", facts: Facts) -> float | None:
    """It follows the square root of the batch size, up to a limit."""
    train, rate = config.train, facts.tuned.learning_rate
    if train.optimizer not in (*LIKE_ADAM, facts.tuned.optimizer) and not facts.rate_is_chosen:
        raise ConfigError(
            f"--optimizer {train.optimizer} needs a --learning-rate. The default is Adam's, which would teach "
            "it next to nothing."
        )
    if train.append and config.model.temperature and train.optimizer in LIKE_ADAM:
        rate = min(rate, HIGHEST_APPEND_RATE)
    rate = min(rate * _growth(train, facts) ** 0.5, max(HIGHEST_RATE, rate))
    return None if rate == train.learning_rate else rate


def _warmup(config: "Config", facts: Facts) -> float | None:
    """It grows with each doubling of the batch."""
    least = max(facts.tuned.warmup, WARM_START_WARMUP * bool(facts.earlier_epochs))
    doublings = max(math.log2(_growth(config.train, facts)), 0)
    warmup = min(least + WARMUP_PER_DOUBLING * doublings, max(0.2, least))
    return None if warmup == config.train.warmup else warmup


def _asks(config: "Config", setting: str, *causes: str) -> bool:
    """Whether one of `causes` is set. An inherited `setting` gives way only to one that was given."""
    is_inherited, values = config.origins[setting] == "inherited", config.flat()
    return any(values[name] and (not is_inherited or config.origins[name] == "given") for name in causes)


def _refit(config: "Config", _: Facts) -> str | None:
    """The latest events say the most, so a model with a horizon learns its validation period too."""
    if not _asks(config, "refit", "horizon", "target", "rerank"):
        return None
    return "all" if config.split.split == "none" else "validation"


def _growth(train: TrainConfig, facts: Facts) -> float:
    return 1 if facts.rate_is_chosen else train.batch_size / facts.tuned.batch_size


# A rule gives its setting's value, or None to leave it alone, and sees the results of the rules above it. It never
# replaces a given value, and an inherited one only if it is among `OVER_INHERITED`.
RULES: dict[str, Callable[["Config", Facts], Any]] = {
    "value_weights": lambda config, _: config.read.implied().get("value_weights"),
    "rerank": lambda config, _: _asks(config, "rerank", "horizon", "target") or None,
    "refit": _refit,
    # A cosine schedule gains most near its end.
    "patience": lambda config, _: 0 if config.train.schedule == "cosine" else None,
    "optimizer": _optimizer,
    "epochs": _epochs,
    "batch_size": _batch_size,
    "learning_rate": _learning_rate,
    "warmup": _warmup,
}
OVER_INHERITED = ("rerank", "refit", "epochs", "learning_rate", "warmup")
