"""Neural Collaborative Filtering in JAX.

Names are imported when first used, so that importing the package is quick and does not start JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ncf_jax.errors import ConfigError, DataError, NcfError, NcfWarning, StorageError, TrainingError
from ncf_jax.version import __version__

if TYPE_CHECKING:
    from ncf_jax.api import compare, evaluate, load, prepare, profile, read, split, train
    from ncf_jax.data.demo import demo
    from ncf_jax.data.interactions import Interactions
    from ncf_jax.data.splits import Split
    from ncf_jax.evaluation.result import Evaluation
    from ncf_jax.frame import Frame
    from ncf_jax.models.network import NeuMF
    from ncf_jax.recommender import Recommender
    from ncf_jax.training.batch import Batch, shard
    from ncf_jax.training.loop import make_train_step
    from ncf_jax.training.state import TrainState

__all__ = [
    "Batch",
    "ConfigError",
    "DataError",
    "Evaluation",
    "Frame",
    "Interactions",
    "NcfError",
    "NcfWarning",
    "NeuMF",
    "Recommender",
    "Split",
    "StorageError",
    "TrainState",
    "TrainingError",
    "__version__",
    "compare",
    "demo",
    "evaluate",
    "load",
    "make_train_step",
    "prepare",
    "profile",
    "read",
    "shard",
    "split",
    "train",
]

_HOMES = {
    "api": ("compare", "evaluate", "load", "prepare", "profile", "read", "split", "train"),
    "data.demo": ("demo",),
    "data.interactions": ("Interactions",),
    "data.splits": ("Split",),
    "models.network": ("NeuMF",),
    "recommender": ("Recommender",),
    "evaluation.result": ("Evaluation",),
    "frame": ("Frame",),
    "training.batch": ("Batch", "shard"),
    "training.state": ("TrainState",),
    "training.loop": ("make_train_step",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
