"""The Python interface. JAX is imported only by the functions that need it."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ncf_jax import console
from ncf_jax.config.data import ReadConfig
from ncf_jax.config.run import GROUPS
from ncf_jax.config.settings import refuse_unknown
from ncf_jax.config.training import DeviceConfig, ResourceConfig
from ncf_jax.data import reading
from ncf_jax.data.interactions import Interactions

if TYPE_CHECKING:
    import flax.linen as nn

    from ncf_jax.recommender import Recommender


def read(source: Any, **settings: Any) -> Interactions:
    """Reads a file, a glob, a folder, a store or a MovieLens name; or a data frame, an array or a sparse matrix.

    The settings are the flags of `ncf inspect`, such as `user_col="customer"` or `min_value=4`.
    """
    refuse_unknown(settings, ReadConfig)
    return reading.read(source, ReadConfig(**settings))


def prepare(
    source: Any, out: str | PathLike[str], *, overwrite: bool = False, **settings: Any
) -> Interactions:
    """Like `read`, but in bounded memory and into a store, which later opens at once."""
    refuse_unknown(settings, ReadConfig)
    return reading.prepare(source, Path(out), ReadConfig(**settings), overwrite=overwrite)


def train(
    data: Any = None,
    out: str | PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    quiet: bool = False,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> "Recommender":
    """Trains a model, or resumes the run in `out`, and gives its best checkpoint.

    Args:
        data: Whatever `read` takes or gives. By default the run's own, or for a new run the demo set.
        out: The run folder. Without one, nothing is kept on disk.
        overwrite: Start anew where `out` holds a run.
        quiet: Show no progress.
        on_epoch: Called with each epoch's line of `metrics.jsonl`.
        **settings: The flags of `ncf train`, such as `epochs=5` or `preset="paper"`. `model` also takes a
            Flax scorer, `optimizer` an optax optimizer and `loss` a function.
    """
    from ncf_jax.parallel import processes
    from ncf_jax.training import launch, memory
    from ncf_jax.training.custom import Custom

    custom = Custom.take_from(settings)
    refuse_unknown(settings, *GROUPS, DeviceConfig, ResourceConfig)
    settings = {
        name: os.fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()
    }
    devices = processes.start(DeviceConfig.pick(settings))
    with ExitStack() as stack, memory.explained(), console.silenced(quiet):
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ncf-")) if out is None else out)
        with launch.job(path, data, settings, custom, devices, overwrite=overwrite) as job:
            job.train(on_epoch or (lambda epoch: None))
        return load(path, model=custom.model, devices=devices.local)


def load(run: str | PathLike[str], *, model: "nn.Module | None" = None, **settings: Any) -> "Recommender":
    """The model of a run, which may still be training.

    A scorer of your own is passed again as `model`, and is checked against the run. The settings choose the
    devices, as in `devices=2`.
    """
    from ncf_jax.parallel import processes
    from ncf_jax.recommender import Recommender
    from ncf_jax.serving.trained import Trained
    from ncf_jax.training import memory
    from ncf_jax.training.custom import Custom

    refuse_unknown(settings, DeviceConfig)
    devices = processes.start(DeviceConfig(**settings))
    with memory.explained():
        return Recommender(Trained.load(Path(run), Custom.take_from({"model": model}).model, devices))
