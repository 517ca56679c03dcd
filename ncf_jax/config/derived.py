"""Resolves the settings of a new run. Some defaults follow from other settings and from the data."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ncf_jax.config.presets import MOVIELENS_1M, PRESETS, Size, best_by_least_squares, best_for_cold_items
from ncf_jax.config.run import Config, Origin
from ncf_jax.config.training import TrainConfig
from ncf_jax.errors import ConfigError

LIKE_ADAM = ("adam", "adamw", "rmsprop", "rowwise-adagrad")  # which the same rates suit
HIGHEST_RATE = 0.04
HIGHEST_APPEND_RATE = 0.003  # for cosine scores, whose usual rate needs a long run to settle
WARMUP_PER_DOUBLING = 0.02
FEWEST_STEPS, LARGEST_GROWN_BATCH = 1024, 65536
# After least squares, gradient steps only fine-tune: briefly, and at a share of the preset's rate.
FINE_TUNING_PAIRS, FINE_TUNING_RATE = 500_000, 1 / 7
FINE_TUNING = ("epochs", "learning_rate", "batch_size", "warmup")
FEWEST_FACTORS, MOST_FACTORS, ROWS_FOR_HALF_THE_FACTORS = (
    16,
    {"auto": 128, "fast": 128, "best": 256},
    4_000_000,
)
RECENCY, PAIRS_FOR_A_WEAK_PENALTY = 4.0, 500_000
VERY_SPARSE, MOST_ALPHA_GROWTH = 5e-4, 3.3  # below that density, validation asks for more confidence
FEWEST_TO_RERANK = 100  # users
FAST = ("auto", "fast")  # the presets whose model is that of the declared defaults
FEW_ROWS, MANY_ROWS, MANY_PAIRS = 100_000, 500_000, 25_000_000
# Going on from a trained model takes a share of the epochs that it took, and a warm-up.
EPOCHS_SHARE, WARM_START_WARMUP = 0.25, 0.1


class Facts(NamedTuple):
    """What a rule knows beside the settings."""

    size: Size
    tuned: TrainConfig  # the preset's or the earlier run's, whose rate suits its batch
    rate_is_chosen: bool  # by --learning-rate, or by an optimizer of the user's own
    earlier_epochs: int  # of the run that this one goes on from, if that started from scratch
    own: Collection[str]  # what the user brings: code, by the setting that it replaces, and features
    can_choose: bool  # whether validation can choose between results


def resolve(
    given: Mapping[str, Any],
    inherited: Mapping[str, Any] = {},
    size: Size = MOVIELENS_1M,
    own: Collection[str] = (),
    earlier_epochs: int = 0,
    can_choose: bool = True,
    chosen: Mapping[str, Any] = {},
) -> Config:
    """What was given wins over what is inherited, that over what `auto` has `chosen`, and that over the preset.

    The `RULES` then derive the rest.
    """
    name = TrainConfig(preset={"preset": "auto", **inherited, **given}["preset"]).preset
    is_for_cold_items = name == "best" and given.get("items") == "cold"
    preset = {} if is_for_cold_items else PRESETS[name](size)
    if name == "best" and not is_for_cold_items and (solved := best_by_least_squares(size)):
        tried = Config.of({**solved, **inherited, **given})
        preset = (
            solved if _solves(tried) and ("start" in given or _suits_least_squares(tried, own)) else preset
        )
    layers: dict[Origin, Mapping[str, Any]] = {
        "preset": Config.of(preset).flat(),
        "derived": best_for_cold_items(size) if is_for_cold_items else chosen,
        "inherited": inherited,
        "given": given,
    }
    defaults = {**layers["preset"], **layers["derived"], **inherited}
    origins = {name: origin for origin, values in layers.items() for name in values}
    config = Config.of({**defaults, **given}, origins)
    rate_is_chosen = "optimizer" in own or "learning_rate" in given
    facts = Facts(size, TrainConfig.pick(defaults), rate_is_chosen, earlier_epochs, own, can_choose)
    for setting, rule in RULES.items():
        is_settled = setting in given or (setting in inherited and setting not in OVER_INHERITED)
        if not is_settled and (value := rule(config, facts)) is not None:
            config = config.updated({setting: value}, "derived")
    return config


def _suits_least_squares(config: Config, own: Collection[str]) -> bool:
    """It solves a product of ids' factors, and nothing else. Own code is judged by what it learns itself."""
    model = config.model
    is_product = model.model != "mlp" and model.user_encoder == "id" and not model.temperature
    return is_product and not config.train.pretrained_gmf and set(own) <= {"reranker"}


def _start(config: Config, facts: Facts) -> str | None:
    return "random" if _solves(config) and not _suits_least_squares(config, facts.own) else None


def _solves(config: Config) -> bool:
    return config.train.start == "least-squares"


def _fine_tunes(config: Config, facts: Facts) -> bool:
    """Whether the solved factors are a model already, as `NeuMF.is_factorisation` will say."""
    return (
        _solves(config)
        and config.model.user_encoder == "id"
        and not (config.model.temperature or {"model", "user_encoder", "users", "items"} & set(facts.own))
    )


def _factors(config: Config, facts: Facts) -> int | None:
    """The penalty keeps wide factors from overfitting, so only a small log or the cost of a huge one limits them."""
    users, items, *_ = facts.size
    if not _fine_tunes(config, facts) or not (most := MOST_FACTORS.get(config.train.preset)):
        return None
    # Without times the re-ranker has less to add, and wider factors gain more.
    if config.train.preset == "auto" and not facts.size.has_times and users + items < FEW_ROWS:
        most = MOST_FACTORS["best"]
    most //= 2 if users + items > ROWS_FOR_HALF_THE_FACTORS else 1
    return min(most, max(1 << (min(users, items) // 8).bit_length(), FEWEST_FACTORS))


def _is_well_determined(config: Config, facts: Facts) -> bool:
    """Whether many pairs count alike. In a small log, or under recency, a few decide and need a stronger penalty."""
    return not config.train.recency and facts.size.pairs >= PAIRS_FOR_A_WEAK_PENALTY


def _alpha(config: Config, facts: Facts) -> float | None:
    users, items, pairs, *_ = facts.size
    factor = 0.7 if _is_well_determined(config, facts) else 0.5
    density = pairs / (users * items)
    factor *= min(max(VERY_SPARSE / density, 1) ** 0.75, MOST_ALPHA_GROWTH)
    return factor / math.sqrt(density) if _solves(config) else None


def _ridge(config: Config, facts: Facts) -> float | None:
    (users, items, pairs, *_), alpha = facts.size, config.train.alpha
    if not (alpha and _solves(config)):
        return None
    factor = 0.25 if _is_well_determined(config, facts) else 0.5
    return factor * (1 + alpha) * (math.sqrt(pairs / users) + math.sqrt(pairs / items))


def _recency(config: Config, facts: Facts) -> float | None:
    """Lists are for what comes next, unless the held-out pairs are a random share."""
    is_timed = facts.size.has_times and config.split.split != "random"
    return RECENCY if is_timed and _fine_tunes(config, facts) else None


def _epoch_size(config: Config, facts: Facts) -> int | None:
    is_bounded = _fine_tunes(config, facts) and config.origins["epochs"] != "given"
    return FINE_TUNING_PAIRS if is_bounded and facts.size.pairs > FINE_TUNING_PAIRS else None


def _optimizer(config: Config, facts: Facts) -> str | None:
    """Beyond the caches, a step's time goes into fetching rows, and Adam has three times as many."""
    if config.train.preset not in FAST or config.model.user_encoder != "id" or config.model.temperature:
        return None
    is_large = facts.size.users + facts.size.items >= MANY_ROWS
    return "rowwise-adagrad" if is_large and not facts.rate_is_chosen else None


def _epochs(config: Config, facts: Facts) -> int | None:
    """Going on from a trained model takes a share of its epochs, and a very large log fewer than the preset's."""
    if _fine_tunes(config, facts):
        epochs = 2 if 2 * facts.size.pairs <= FINE_TUNING_PAIRS else 1
        # Fine-tuning gains little at best, and harms on some logs, so it is done only where validation can tell.
        return None if config.origins["epochs"] == "inherited" else epochs * facts.can_choose
    if facts.earlier_epochs:
        return max(int(facts.earlier_epochs * EPOCHS_SHARE), 1)
    if facts.size.pairs <= MANY_PAIRS or config.train.preset == "paper" or config.train.init_from:
        return None
    return math.ceil(config.train.epochs * max((MANY_PAIRS / facts.size.pairs) ** 0.5, 0.5))


def _batch_size(config: Config, facts: Facts) -> int | None:
    """A large batch lets more devices pay, so it doubles while the run keeps enough steps."""
    train = config.train
    if train.preset not in FAST:
        return None
    if facts.rate_is_chosen:  # for the batch as it is
        return train.batch_size
    room = (
        train.epochs
        * min(facts.size.pairs, train.epoch_size or facts.size.pairs)
        * (1 + train.negatives)
        // (FEWEST_STEPS * train.batch_size)
    )
    return min(train.batch_size << max(room.bit_length() - 1, 0), LARGEST_GROWN_BATCH)


def _learning_rate(config: Config, facts: Facts) -> float | None:
    """It follows the square root of the batch size, up to a limit."""
    train, rate = config.train, facts.tuned.learning_rate
    if train.optimizer not in (*LIKE_ADAM, facts.tuned.optimizer) and not facts.rate_is_chosen:
        raise ConfigError(
            f"--optimizer {train.optimizer} needs a --learning-rate. The default is Adam's, which would teach "
            "it next to nothing."
        )
    if _fine_tunes(config, facts) and config.origins["learning_rate"] != "inherited":
        rate *= FINE_TUNING_RATE
    if train.append and config.model.temperature and train.optimizer in LIKE_ADAM:
        rate = min(rate, HIGHEST_APPEND_RATE)
    rate = min(rate * _growth(train, facts) ** 0.5, max(HIGHEST_RATE, rate))
    return None if rate == train.learning_rate else rate


def _warmup(config: Config, facts: Facts) -> float | None:
    """It grows with each doubling of the batch."""
    least = max(facts.tuned.warmup, WARM_START_WARMUP * bool(facts.earlier_epochs))
    doublings = max(math.log2(_growth(config.train, facts)), 0)
    warmup = min(least + WARMUP_PER_DOUBLING * doublings, max(0.2, least))
    return None if warmup == config.train.warmup else warmup


def _asks(config: Config, setting: str, *causes: str) -> bool:
    """Whether one of `causes` is set. An inherited `setting` gives way only to one that was given."""
    is_inherited, values = config.origins[setting] == "inherited", config.flat()
    return any(values[name] and (not is_inherited or config.origins[name] == "given") for name in causes)


def _rerank(config: Config, facts: Facts) -> bool | None:
    """A model that the user names is what they want to compare, so `auto` adds nothing to it."""
    if _asks(
        config, "rerank", *(name for name in ("horizon", "target") if config.origins[name] != "derived")
    ):
        return True
    is_named = any(
        config.origins[name] != "preset" or name in facts.own for name in ("model", "user_encoder")
    )
    is_open = config.train.preset == "auto" and config.evaluation.items == "all" and not is_named
    return bool(is_open and config.split.validation_share and facts.size.users >= FEWEST_TO_RERANK) or None


def _catch_up(config: Config, facts: Facts) -> bool | None:
    """A test that the user chose stays unlearnt, and so does one that they kept from an earlier run."""
    if config.origins["catch_up"] == "inherited" and not config.train.catch_up:
        return None
    is_ours = config.split.split == "auto" and not facts.size.is_split and config.train.preset != "paper"
    catches_up = is_ours and config.train.refit != "all"
    return None if catches_up == config.train.catch_up else catches_up


def _refit(config: Config, _: Facts) -> str | None:
    """The latest events say the most, so a model with a horizon learns its validation period too."""
    if not _asks(config, "refit", "horizon", "target", "rerank"):
        return None
    return "all" if config.split.split == "none" else "validation"


def _growth(train: TrainConfig, facts: Facts) -> float:
    return 1 if facts.rate_is_chosen else train.batch_size / facts.tuned.batch_size


# A rule gives its setting's value, or None to leave it alone, and sees the results of the rules above it. It never
# replaces a given value, and an inherited one only if it is among `OVER_INHERITED`.
RULES: dict[str, Callable[[Config, Facts], Any]] = {
    "start": _start,
    "factors": _factors,
    "recency": _recency,
    "alpha": _alpha,
    "ridge": _ridge,
    "epoch_size": _epoch_size,
    "value_weights": lambda config, _: config.read.implied().get("value_weights"),
    "rerank": _rerank,
    "refit": _refit,
    "catch_up": _catch_up,
    # A cosine schedule gains most near its end.
    "patience": lambda config, _: 0 if config.train.schedule == "cosine" else None,
    "optimizer": _optimizer,
    "epochs": _epochs,
    "batch_size": _batch_size,
    "learning_rate": _learning_rate,
    "warmup": _warmup,
}
OVER_INHERITED = ("start", "rerank", "refit", "catch_up", "epochs", "learning_rate", "warmup")
