"""What each preset changes in the declared defaults. A preset may depend on the size of the data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Size(NamedTuple):
    users: int
    items: int
    pairs: int
    has_times: bool = False
    is_split: bool = False  # whether it came as a ready split

    def between(self, sparse: float, dense: float) -> float:
        """A setting that was tuned at 32 pairs an item or fewer, and at 256 or more, interpolated in logarithms."""
        share = min(max(math.log2(self.pairs / self.items / 32) / 3, 0), 1)
        return round(sparse + share * (dense - sparse), 3)

    def batch(self, usual: int) -> int:
        """Halved until an epoch has 32 steps, or doubled until it has at most 2,048."""
        largest, smallest = (1 << max(self.pairs // steps, 128).bit_length() for steps in (64, 2048))
        return min(max(usual, smallest), largest)


MOVIELENS_1M = Size(6040, 3706, 1_000_209)


# What the presets with a sampled softmax have in common.
_SOFTMAX = {
    "start": "random",
    "model": "mf",
    "loss": "softmax",
    "negatives": 0,
    "l2": 0.0,
    "optimizer": "adamw",
    "weight_decay": 0.1,
    "warmup": 0.05,
    "refit": "validation",
}


def _paper(size: Size) -> dict[str, Any]:
    return {
        "start": "random",
        "factors": 8,
        "layers": (64, 32, 16, 8),
        "dropout": 0.0,
        "bound_gmf": False,
        "popularity_power": 0.0,
        "l2": 0.0,
        "learning_rate": 0.001,
        "schedule": "constant",
        "batch_size": 256,
        "epochs": 20,
        "patience": 0,
        "tables": "dense",
    }


def _best(size: Size) -> dict[str, Any]:
    """Where users have had much of the catalogue, shared negatives are too often positives."""
    if size.pairs < 0.01 * size.users * size.items:
        return _SOFTMAX | {
            "factors": 128,
            "temperature": 0.11,
            "embedding_dropout": 0.2,
            "shared_negatives": 2048,
            "group_size": 16 if size.pairs >= 24 * size.users else 4,
            "popularity_power": 0.0,
            "learning_rate": 0.05,
            "batch_size": size.batch(16384),
            "epochs": 40,
        }
    return _SOFTMAX | {
        "factors": 127,  # with its bias, an item's row is 128 wide
        "negatives": 8,
        "l2": 0.022,
        "learning_rate": 0.02,
        "warmup": 0.04,
        "batch_size": 4 * size.batch(16384),
        "epochs": 12,
    }


def best_by_least_squares(size: Size) -> dict[str, Any] | None:
    """What `best` is for a model of ids, except on a large and sparse log without times, where cosines are better."""
    if not size.has_times and 500_000 <= size.pairs < 0.01 * size.users * size.items:
        return None
    return {"model": "mf", "loss": "softmax", "l2": 0.0, "refit": "validation"}


def best_for_cold_items(size: Size) -> dict[str, Any]:
    """What `best` is with `--items cold`. A user is the mean of their items, so both sides consist of features."""
    return _SOFTMAX | {
        "factors": 512,
        "user_encoder": "pool",
        "temperature": 0.08,
        "dropout": 0.0,
        "id_dropout": 0.99,
        "shared_negatives": 512,
        "popularity_power": 0.0,
        "learning_rate": 0.0015,
        "batch_size": size.batch(2048),
        "epochs": 4,
    }


def _next(size: Size) -> dict[str, Any]:
    return _SOFTMAX | {
        "user_encoder": "recurrent",
        "encoder_rate": size.between(0.05, 0.5),
        "temperature": size.between(0.07, 0.06),
        "dropout": size.between(0.6, 0.15),
        "id_dropout": size.between(0.1, 0.01),
        "shared_negatives": 256 if size.items < 5000 else 512,
        "popularity_power": size.between(0.25, 0.5),
        "weight_decay": size.between(0.2, 0.05),
        "beta2": 0.98,
        "learning_rate": 0.02,
        "batch_size": size.batch(4096),
        "epochs": round(size.between(20, 14)),
        # Worth its time only where validation holds a good part of each history.
        "refit": "validation" if size.pairs < 32 * size.users else "none",
    }


PRESETS: dict[str, Callable[[Size], dict[str, Any]]] = {
    "auto": lambda size: {},
    "fast": lambda size: {},
    "paper": _paper,
    "best": _best,
    "next": _next,
}
