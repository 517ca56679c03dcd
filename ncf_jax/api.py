"""The Python interface. JAX is imported only by the functions that need it."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ncf_jax import console, files
from ncf_jax.config.data import SOURCES, FeatureConfig, ReadConfig, SplitConfig, take_sources
from ncf_jax.config.machine import DeviceConfig, ResourceConfig
from ncf_jax.config.run import GROUPS
from ncf_jax.config.serving import OWN_MODULES, GateConfig
from ncf_jax.config.settings import refuse_unknown
from ncf_jax.config.training import EvaluationConfig, TrainConfig
from ncf_jax.data import auto, splits, splitting
from ncf_jax.data.interactions import PARTS, Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, require_extra
from ncf_jax.readers import reading
from ncf_jax.readers.features.reading import for_log

if TYPE_CHECKING:
    import flax.linen as nn

    from ncf_jax.evaluation.comparison import Comparison
    from ncf_jax.evaluation.result import Evaluation
    from ncf_jax.recommender import Recommender
    from ncf_jax.runs.job import Job
    from ncf_jax.runs.profiling import Profile


def read(source: Any, **settings: Any) -> Interactions:
    """Reads a file, a glob, a folder, a store or a MovieLens name; or a data frame, an array or a sparse matrix.

    The settings are the flags of `ncf inspect`, such as `user_col="customer"` or `min_value=4`.
    """
    refuse_unknown(settings, ReadConfig)
    return reading.read(source, ReadConfig(**settings))


def prepare(
    source: Any, out: str | PathLike[str], *, overwrite: bool = False, **settings: Any
) -> Interactions:
    """Reads data in bounded memory into a store, which later opens at once, and gives what it holds.

    Args:
        source: Whatever `read` takes.
        out: The folder of the store.
        overwrite: Replace a store that is there.
        **settings: As for `read`.
    """
    refuse_unknown(settings, ReadConfig)
    return reading.prepare(source, files.local_path(out), ReadConfig(**settings), overwrite=overwrite)


def split(data: Any, **settings: Any) -> Split:
    """The train, validation and test pairs that `train` makes of this data.

    Args:
        data: Whatever `read` takes or gives.
        **settings: The reading and splitting flags of `ncf train`, such as `split="time"`, and its `preset`,
            `item_features` and `user_features`. With `split="none"` nothing is chosen or held out for `auto`.
    """
    described, preset = take_sources(settings), TrainConfig(preset=settings.pop("preset", "auto")).preset
    is_auto = preset == "auto" and settings.get("split") != "none"
    refuse_unknown(settings, ReadConfig, SplitConfig, FeatureConfig)
    has_targets = True if SplitConfig.pick(settings).target else None if is_auto else False
    interactions = reading.read(data, ReadConfig.pick(settings), has_targets=has_targets)
    interactions.verify()
    config = SplitConfig.pick(settings | (auto.choose(interactions, settings).settings if is_auto else {}))
    features = for_log(described, interactions, FeatureConfig.pick(settings))
    return splits.with_features(splitting.split(interactions, config), features)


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
            Flax scorer, `user_encoder` a Flax module over a `History`, `reranker` one over a candidate's inputs,
            `optimizer` an optax optimizer and `loss` a function. `item_features` and `user_features` also take
            frames, and `events` a dict of weights.
    """
    from ncf_jax.recommender import unwrap
    from ncf_jax.runs.driver import Driver

    with _job(data, out, settings, overwrite, quiet) as job:
        try:
            Driver(job, on_epoch or (lambda epoch: None)).train()
        except (KeyboardInterrupt, SystemExit):
            again = "Run the same command again to go on" + ", but without --overwrite" * overwrite
            console.note("Without out=, nothing is kept." if out is None else f"{again}.")
            raise
        model = load(
            job.run.path,
            model=job.custom.model,
            user_encoder=job.custom.user_encoder,
            reranker=job.custom.reranker,
            devices=job.placement.devices.local,
        )
        for part in PARTS[1 if out is None else 2 :]:  # read now, as the folder may not last
            unwrap(model)[0].before(part)
        return model


def profile(
    data: Any = None, *, trace: str | PathLike[str] | None = None, quiet: bool = False, **settings: Any
) -> "Profile":
    """Measures where an epoch of `train(data, **settings)` would go, in a few seconds and keeping nothing.

    `trace` names a folder for a trace of some steps, which XProf and Perfetto open.
    """
    from ncf_jax.runs import profiling

    trace_path = None if trace is None else files.local_path(trace)
    with _job(data, None, settings, False, quiet) as job:
        return profiling.measure(job, trace_path)


@contextmanager
def _job(
    data: Any, out: str | PathLike[str] | None, settings: dict[str, Any], overwrite: bool, quiet: bool
) -> Iterator["Job"]:
    from ncf_jax.parallel import processes
    from ncf_jax.runs import launch, memory
    from ncf_jax.runs.custom import Custom

    custom = Custom.take_from(settings)
    refuse_unknown(
        [name for name in settings if name not in SOURCES.values()], *GROUPS, DeviceConfig, ResourceConfig
    )
    settings = {
        name: os.fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()
    }
    devices = processes.start(DeviceConfig.pick(settings))
    with ExitStack() as stack, memory.explained(), console.silenced(quiet):
        if out is None:
            out = processes.exchange(stack.enter_context(tempfile.TemporaryDirectory(prefix="ncf-")))[0]
        with launch.job(files.run_path(out), data, settings, custom, devices, overwrite=overwrite) as job:
            yield job


def load(
    run: str | PathLike[str],
    *,
    checkpoint: str | None = None,
    model: "nn.Module | None" = None,
    user_encoder: "nn.Module | None" = None,
    reranker: "nn.Module | None" = None,
    **settings: Any,
) -> "Recommender":
    """The model of a finished run.

    Args:
        run: The folder that `train` or `Recommender.save` wrote.
        checkpoint: Take this one instead, such as "checkpoints/step-0000000120", also of an unfinished or damaged run.
        model: A scorer of your own, if the run was trained with one. It is checked against the run.
        user_encoder: The same for an encoder, and `reranker` for a re-ranker.
        **settings: The device flags, such as `devices=2`.
    """
    from ncf_jax.parallel import processes
    from ncf_jax.recommender import Recommender
    from ncf_jax.runs import loading, memory
    from ncf_jax.runs.custom import Custom

    if not isinstance(run, str | PathLike):
        raise ConfigError(f"load takes one run folder, not {run!r}. To compare several, use ncf.compare.")
    refuse_unknown(settings, DeviceConfig)
    devices = processes.start(DeviceConfig(**settings))
    with memory.explained():
        custom = Custom.take_from({"model": model, "user_encoder": user_encoder, "reranker": reranker})
        return Recommender(*loading.load(files.run_path(run), custom, devices, checkpoint))


def evaluate(
    score: Callable[[NDArray[np.int64]], ArrayLike],
    split: Split,
    k: int | Iterable[int] = 10,
    candidates: str | int = "auto",
    *,
    on: Literal["test", "validation"] = "test",
    items: Literal["all", "cold", "warm"] = "all",
    keep_seen: bool = False,
) -> "Evaluation":
    """Evaluates any scoring function under the same protocols as `Recommender.evaluate`.

    Args:
        score: Takes rows of `split.users`, and gives for each user the scores of all of `split.items`.
        split: What `ncf.split` gives, or a model's `split`.
        k: The length of the lists, or several lengths.
        candidates: "all", "given", or a number of sampled items. "auto" takes the given ones if there are any.
        on: Which held-out items to rank.
        items: Rank only the items without earlier interactions, or only the others.
        keep_seen: Rank and count repeats too, where the split has any.
    """
    from ncf_jax.evaluation.evaluator import Evaluator, cutoffs_of
    from ncf_jax.evaluation.reports import Baselines, report
    from ncf_jax.evaluation.scoring import FunctionScoring
    from ncf_jax.ranking.lists import Popularity

    if not callable(score) or not isinstance(split, Split):
        raise ConfigError("evaluate takes a function and what ncf.split gives. A model has its own evaluate.")
    config = EvaluationConfig.pick({"candidates": candidates, "items": items})
    evaluator, count = (
        Evaluator.of(split, on, config, keep_seen=keep_seen).at(cutoffs_of(k)),
        len(split.items),
    )
    baselines = Baselines(split, evaluator.history, Popularity.of(count, split.train))
    return report(evaluator, FunctionScoring(score, count, on), baselines)


def compare(
    runs: Iterable[Any] | Mapping[str, Any],
    k: int | Iterable[int] | None = None,
    candidates: str | int | None = None,
    *,
    on: Literal["test", "validation"] = "test",
    quick: bool = False,
    items: Literal["all", "cold", "warm"] | None = None,
    data: Any = None,
    keep_seen: bool = False,
    successive: int | None = None,
    max_drop: float | None = None,
    beat_baselines: bool = False,
    group_seeds: bool = True,
    out: str | PathLike[str] | None = None,
    plot: str | PathLike[str] | None = None,
    overwrite: bool = False,
    escape_formulas: bool = True,
    **settings: Any,
) -> "Comparison":
    """One table of several runs and the baselines, in which each row is tested against the first.

    Args:
        runs: A list of run folders, models or evaluations. Or a dict that names the rows, in which a list
            stands for several seeds: `{"mf": ["runs/mf-0", "runs/mf-1"], "mine": model}`.
        k: The length of the lists, or several lengths. The test uses the NDCG at the first.
        candidates: As for `Recommender.evaluate`, like `on`, `quick`, `items`, `keep_seen` and `successive`.
        data: A later log, on which runs with different data or splits are evaluated for the same users.
        max_drop: The result's `failed` names the rows whose NDCG is below the first's by more than this share.
        beat_baselines: It also names the last row, if that is clearly below the best baseline.
        group_seeds: Give one row to those run folders of a list whose settings differ only in the seed.
        out: A .md, .csv or .tex file for the table.
        plot: A .png, .svg or .pdf file for the learning curves.
        overwrite: Replace those files if they exist.
        escape_formulas: Put `'` before the cells of a CSV table that a spreadsheet would compute.
        **settings: The device settings, as for `load`, and those of `read` for `data`. Also `model`,
            `user_encoder` and `reranker`, each a module or a list, from which a run folder takes what it needs.
    """
    from ncf_jax.evaluation import comparison, curves, evaluator, result
    from ncf_jax.recommender import Recommender, unwrap
    from ncf_jax.runs.custom import Custom
    from ncf_jax.runs.folder import Run
    from ncf_jax.runs.protocol import Protocol

    offered = {name: settings.pop(name) for name in OWN_MODULES if name in settings}
    refuse_unknown(settings, DeviceConfig, ReadConfig)
    read = {name: settings.pop(name) for name in ReadConfig.names() if name in settings}
    gate = GateConfig(max_drop=max_drop, beat_baselines=beat_baselines)
    k = None if k is None else evaluator.cutoffs_of(k)
    named = comparison.named(runs, (str, PathLike, Recommender, result.Evaluation))
    protocol = Protocol(k, candidates, on, quick, items, data, keep_seen, successive, read)
    if data is not None and any(isinstance(run, result.Evaluation) for _, _, run in named):
        raise ConfigError("An evaluation cannot be repeated on data=. Give its model or its run folder.")
    table_path = None if out is None else comparison.destination(out, comparison.TABLES, overwrite)
    plot_path = None if plot is None else comparison.destination(plot, curves.PICTURES, overwrite)
    if plot_path:
        require_extra("matplotlib", "plot")

    def model_of(run: Any) -> Recommender:
        if isinstance(run, Recommender):
            return run
        *others, last = Custom.choices(offered, Run.open(files.run_path(run)).custom)
        for own in others:
            with suppress(ConfigError):
                return load(run, **own, **settings)
        return load(run, **last, **settings)

    # On a later log all models are needed at once, since they decide together what is evaluated.
    models = [] if data is None else [model_of(run) for _, _, run in named]
    evaluations = protocol.evaluate([unwrap(model) for model in models])
    by_seed = group_seeds and not isinstance(runs, Mapping) and gate == GateConfig()
    entries: list[comparison.Entry] = []
    for number, (row, name, run) in enumerate(named):
        if isinstance(run, result.Evaluation):
            entries.append(comparison.Entry(row, name, run))
        else:
            model = models[number] if models else model_of(run)
            evaluation = evaluations[number] if models else protocol.evaluate([unwrap(model)])[0]
            entry = comparison.Entry(row, name, evaluation, model.history, unwrap(model)[1].settings())
            if by_seed and isinstance(run, str | PathLike):
                stored = Run.open(files.run_path(run))
                own = {"custom": stored.custom, "features": stored.data.get("features", {})}
                own["data"] = stored.data["split_fingerprint"]
                recipe = model.config | own | {"seed": None}
                entry = dataclasses.replace(entry, recipe=recipe, seed=model.config["seed"])
            entries.append(entry)
        comparison.require_alike(entries[0], entries[-1])

    groups = comparison.grouped(entries)
    table = comparison.Comparison(groups, gate)
    if table_path and console.is_primary():
        table.save(table_path, overwrite=overwrite, escape_formulas=escape_formulas)
    if plot_path and console.is_primary():
        curves.plot({row: [entry.history for entry in group] for row, group in groups.items()}, plot_path)
    return table
