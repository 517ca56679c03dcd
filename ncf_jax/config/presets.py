"""What each preset changes in the declared defaults. A preset may depend on the size of the data."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Size(NamedTuple):
    users: int
    items: int
    pairs: int


MOVIELENS_1M = Size(6040, 3706, 1_000_209)


def _fast(size: Size) -> dict[str, Any]:
    return {}


def _paper(size: Size) -> dict[str, Any]:
    return {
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
    return {
        "model": "mf",
        "factors": 128,
        "loss": "softmax",
        "negatives": 8,
        "l2": 0.03,
        "learning_rate": 0.01,
        "batch_size": 16384,
        "epochs": 12,
        "refit": "validation",
    }


def _next(size: Size) -> dict[str, Any]:
    return {
        "model": "mf",
        "user_encoder": "recurrent",
        "temperature": 0.1,
        "dropout": 0.5,
        "loss": "softmax",
        "negatives": 0,
        "shared_negatives": 512,
        "popularity_power": 0.5,
        "l2": 0.0,
        "optimizer": "adamw",
        "weight_decay": 0.05,
        "learning_rate": 0.02,
        "warmup": 0.05,
        "batch_size": 4096,
        "epochs": 10,
    }


PRESETS: dict[str, Callable[[Size], dict[str, Any]]] = {
    "fast": _fast,
    "paper": _paper,
    "best": _best,
    "next": _next,
}
