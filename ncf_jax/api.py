"""The Python interface. JAX is imported only by the functions that need it."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax import console
from ncf_jax.config.data import ReadConfig, SplitConfig
from ncf_jax.config.machine import DeviceConfig, ResourceConfig
from ncf_jax.config.run import GROUPS
from ncf_jax.config.settings import refuse_unknown
from ncf_jax.config.training import EvaluationConfig
from ncf_jax.data import splits
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError
from ncf_jax.readers import reading

if TYPE_CHECKING:
    import flax.linen as nn

    from ncf_jax.evaluation.comparison import Comparison
    from ncf_jax.evaluation.result import Evaluation
    from ncf_jax.recommender import Recommender
    from ncf_jax.runs.fit import Job
    from ncf_jax.runs.profile import Profile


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


def split(data: Any, **settings: Any) -> Split:
    """The split that `train` makes of this data with the same reading and splitting settings."""
    refuse_unknown(settings, ReadConfig, SplitConfig)
    interactions = reading.read(data, ReadConfig.pick(settings))
    interactions.verify()
    return splits.split(interactions, SplitConfig.pick(settings))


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
    with _job(data, out, settings, overwrite, quiet) as job:
        try:
            job.train(on_epoch or (lambda epoch: None))
        except (KeyboardInterrupt, SystemExit):
            again = "Run the same command again to go on" + ", but without --overwrite" * overwrite
            console.note("Without out=, nothing is kept." if out is None else f"{again}.")
            raise
        return load(job.run.path, model=job.custom.model, devices=job.placement.devices.local)


def profile(
    data: Any = None, *, trace: str | PathLike[str] | None = None, quiet: bool = False, **settings: Any
) -> "Profile":
    """Measures where an epoch of `train(data, **settings)` would go, in a few seconds and keeping nothing.

    `trace` names a folder for a trace of some steps, which XProf and Perfetto open.
    """
    from ncf_jax.runs import profiling

    with _job(data, None, settings, False, quiet) as job:
        return profiling.measure(job, None if trace is None else Path(trace))


@contextmanager
def _job(
    data: Any, out: str | PathLike[str] | None, settings: dict[str, Any], overwrite: bool, quiet: bool
) -> Iterator["Job"]:
    from ncf_jax.parallel import processes
    from ncf_jax.runs import launch, memory
    from ncf_jax.runs.custom import Custom

    custom = Custom.take_from(settings)
    refuse_unknown(settings, *GROUPS, DeviceConfig, ResourceConfig)
    settings = {
        name: os.fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()
    }
    devices = processes.start(DeviceConfig.pick(settings))
    with ExitStack() as stack, memory.explained(), console.silenced(quiet):
        if out is None:
            out = processes.exchange(stack.enter_context(tempfile.TemporaryDirectory(prefix="ncf-")))[0]
        with launch.job(Path(out), data, settings, custom, devices, overwrite=overwrite) as job:
            yield job


def load(run: str | PathLike[str], *, model: "nn.Module | None" = None, **settings: Any) -> "Recommender":
    """The model of a run, which may still be training.

    A scorer of your own is passed again as `model`, and is checked against the run. The settings choose the
    devices, as in `devices=2`.
    """
    from ncf_jax.parallel import processes
    from ncf_jax.recommender import Recommender
    from ncf_jax.runs import loading, memory
    from ncf_jax.runs.custom import Custom

    refuse_unknown(settings, DeviceConfig)
    devices = processes.start(DeviceConfig(**settings))
    with memory.explained():
        return Recommender(*loading.load(Path(run), Custom.take_from({"model": model}).model, devices))


def evaluate(
    score: Callable[[NDArray[np.int64]], ArrayLike],
    split: Split,
    k: int = 10,
    candidates: str | int = "auto",
    *,
    on: Literal["test", "validation"] = "test",
) -> "Evaluation":
    """Evaluates any scoring function under the same protocols as `Recommender.evaluate`.

    `score` takes rows of `split.users`, and gives for each the scores of all of `split.items`.
    """
    from ncf_jax.evaluation.evaluator import Evaluator
    from ncf_jax.evaluation.scoring import FunctionScoring
    from ncf_jax.serving.lists import Popularity

    if not callable(score) or not isinstance(split, Split):
        raise ConfigError("evaluate takes a function and what ncf.split gives. A model has its own evaluate.")
    evaluator = Evaluator.of(split, on, EvaluationConfig(k=k, candidates=candidates))  # type: ignore[arg-type]
    return evaluator.evaluate(
        FunctionScoring(score, len(split.items)), Popularity(len(split.items), split.train)
    )


def compare(
    runs: Iterable[Any] | Mapping[str, Any],
    k: int | None = None,
    candidates: str | int | None = None,
    *,
    on: Literal["test", "validation"] = "test",
    quick: bool = False,
    plot: str | PathLike[str] | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> "Comparison":
    """One table of several runs and popularity, each tested against the first.

    Args:
        runs: Run folders or models; or by name, and then also what `evaluate` gave.
        k: With `candidates`, `on` and `quick`, as for `Recommender.evaluate`.
        plot: A .png, .svg or .pdf file for the learning curves.
        overwrite: Replace that file if it exists.
        **settings: As for `load`.
    """
    from ncf_jax.evaluation import comparison
    from ncf_jax.evaluation.result import Evaluation

    refuse_unknown(settings, DeviceConfig)
    if not isinstance(runs, Mapping):
        runs = [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else runs
        runs = {
            os.fspath(run) if isinstance(run, str | PathLike) else f"model {number}": run
            for number, run in enumerate(runs, 1)
        }
    if not runs:
        raise ConfigError("There is nothing to compare. Name one run or more.")
    if plot is not None:
        comparison.check_picture(Path(plot), overwrite=overwrite)
    evaluations, histories = {}, {}
    for name, run in runs.items():
        if not isinstance(run, Evaluation):
            model = load(run, **settings) if isinstance(run, str | PathLike) else run
            run, histories[name] = model.evaluate(k, candidates, on=on, quick=quick), model.history
        evaluations[name] = run
        comparison.require_alike(evaluations)
    if plot is not None and console.is_primary():
        comparison.plot_curves(histories, Path(plot))
    return comparison.Comparison(evaluations)
