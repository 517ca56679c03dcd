"""From a request to a run on disk: a new one is defined and planned, and an old one is checked against it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax import console, files
from ncf_jax.config.data import ReadConfig, take_sources
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.config.presets import Size
from ncf_jax.config.run import START_ANEW, Config
from ncf_jax.config.settings import flag
from ncf_jax.data import splits
from ncf_jax.data.demo import demo
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.evaluation.evaluator import Evaluator, resolve_candidates
from ncf_jax.files import DamagedError
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.readers import reading
from ncf_jax.runs import appending, features, folder, memory, scaling, warm_start
from ncf_jax.runs.custom import MODULES, Custom
from ncf_jax.runs.fit import Job
from ncf_jax.runs.folder import Run
from ncf_jax.runs.plan import Plan, ValidationCaps, place_tables, updates_touched_rows
from ncf_jax.training.batching import Batching
from ncf_jax.training.features import bytes_held
from ncf_jax.training.replay import Replay
from ncf_jax.training.windows import bytes_per_pair, check_weights


@contextmanager
def job(
    path: Path, source: Any, given: dict[str, Any], custom: Custom, devices: Devices, *, overwrite: bool
) -> Iterator[Job]:
    """Holds the run for this writer. Nothing is written or removed until the request has passed every check."""
    path, resources = files.run_path(path), ResourceConfig.pick(given)
    with ExitStack() as held:
        with processes.together():
            if processes.is_primary():
                held.enter_context(folder.claim(path))
        files.refresh(path)
        # Cores are only worth devices where the batch is large enough, so the run is planned for one.
        is_automatic = given.get("devices") == "auto" and devices.on_cpu and devices.count == devices.local
        cores = devices.count if is_automatic else 1
        devices = Devices.take(1) if cores > 1 else devices
        is_new, free = overwrite or not folder.is_run(path), memory.free_bytes(devices)
        with processes.together():
            if overwrite and folder.is_run(path):
                _require_other_data(path, source)
            if is_new:
                job, is_stored = _define(path, source, given, custom, devices, free), False
            else:
                job, is_stored = _reopen(Run.open(path), source, given, custom, devices, free)
        if (count := scaling.cores_to_use(job, cores)) > 1:
            where = Devices.take(count), free / count
            job = _placed(job.run, job.split, job.net, custom, *where, resources, job.sources, is_new=False)
        scaling.warn_if_too_many(job)
        scaling.warn_if_nothing_is_exchanged(job)
        facts = {flag(name): value for name, value in (job.run.config.flat() | vars(resources)).items()}
        facts |= {"data": job.run.data["fingerprint"], "features": job.run.data.get("features")}
        processes.require_same(facts | {"own code": sorted(job.run.custom), "new": is_new})

        run = replace(job.run, id=processes.exchange(job.run.id)[0])
        with processes.together():
            if processes.is_primary() and is_new:
                folder.clear(path)
                run.save()
            if processes.is_primary() and not is_stored:
                run.save_split(job.split)
        # From here on the data is read from the run's files, and need not stay in memory.
        job = replace(job, run=run, split=job.split if is_stored else run.split())
        yield job


def _require_other_data(path: Path, source: Any) -> None:
    """A run that is overwritten may hold the only copy of its data."""
    if source is None and not Run.open(path).data["synthetic"]:
        raise ConfigError(
            f"--overwrite removes the run in {path} with its data, so name the DATA to train on."
        )
    if isinstance(source, str | PathLike) and folder.holds(path, Path(source)):
        raise ConfigError(f"--overwrite would remove {source} with the run. Move it away first.")


def _define(
    path: Path, source: Any, given: dict[str, Any], custom: Custom, devices: Devices, free: float
) -> Job:
    """A new run, not yet written."""
    given = dict(given)
    described, sources = take_sources(given), warm_start.open_sources(given, path)
    inherited = warm_start.inherited(sources, given, filters=not _is_read(source))
    config = Config.resolve(given, inherited)
    warm_start.require_fit(sources, config.model)
    appending.require_usable(config.train, source, given)
    if custom.optimizer and (ignored := sorted({"learning_rate", "schedule", "warmup"} & set(given))):
        raise ConfigError(f"An optax optimizer brings its own rate and schedule. Leave out {ignored[0]}=.")

    data = _read(demo() if source is None else source, config.read)
    size = Size(len(data.users), len(data.items), len(data))
    inherited = data.read_config.implied() | inherited
    config = Config.resolve(given, inherited, size, own_optimizer=bool(custom.optimizer))
    config = replace(config, read=data.read_config)
    split = _split(data, described, config, sources)
    console.note(split.describe())
    check_weights(split.train, config.train)
    _check_histories(split, config, custom)
    if config.evaluation.items == "cold" and "items" not in split.features:
        raise ConfigError("--items cold needs --item-features, since nothing else is known of cold items.")
    resolve_candidates(split, "test", config.evaluation)
    if len(split.test) and config.evaluation.items != "all":
        Evaluator.of(split, "test", config.evaluation)  # or the closing table would fail
    net = custom.net(config.model, split)
    for each in sources.values():
        custom.require_same(each.run.custom, net, MODULES)

    caps = None
    if len(split.validation):
        evaluator = Evaluator.capped(split, "validation", config.evaluation)
        chooses = not sources or warm_start.can_choose(split, len(evaluator.users))
        caps = ValidationCaps(evaluator.candidates, len(evaluator.users), chooses)
    length, resources = 0 if net.user_encoder is None else net.max_history, ResourceConfig.pick(given)
    preloaded = Batching.of(split.train.counts(), config.train, length=length)
    optimizer = custom.optimizer_for(config.train)
    touched_only = updates_touched_rows(net, optimizer, config.train, preloaded.positives)
    origins = {name: each.origin() for name, each in sources.items()}
    plan = Plan(touched_only, config.train.epochs, preloaded, None, resources.data_memory, caps, origins)
    facts = _facts(data) | folder.fingerprints(split)
    if config.train.append:
        facts["earlier"] = appending.earlier_data(sources["init_from"])
    run = Run(path, uuid.uuid4().hex, config, facts, plan, custom.signatures(net))
    return _placed(run, split, net, custom, devices, free, resources, sources, is_new=True)


def _split(
    data: Interactions, described: dict[str, Any], config: Config, sources: warm_start.Sources
) -> Split:
    """`described` holds the files or frames of features."""
    if config.train.append:
        data = appending.merged(data, sources["init_from"])
    found = features.of_new_run(described, data, config.features, sources)
    split = splits.with_features(warm_start.without_leaks(splits.split(data, config.split), sources), found)
    return appending.with_new_pairs(split, sources["init_from"]) if config.train.append else split


def _check_histories(split: Split, config: Config, custom: Custom) -> None:
    if config.model.user_encoder == "recurrent" and not custom.user_encoder and split.train.times is None:
        what = "--preset next" if config.train.preset == "next" else "--user-encoder recurrent"
        raise DataError(
            f"{what} learns from the order of events, and this data has no times. Name their column with "
            "--time-col, or use --user-encoder pool, which also takes a history as a set."
        )
    if (custom.user_encoder or config.model.user_encoder != "id") and split.train.counts().max() < 2:
        raise DataError(
            "A history encoder needs users with two training items or more. Use --user-encoder id."
        )


def _placed(
    run: Run,
    split: Split,
    net: NeuMF,
    custom: Custom,
    devices: Devices,
    free: float,
    resources: ResourceConfig,
    sources: warm_start.Sources,
    *,
    is_new: bool,
) -> Job:
    """Fits the run to this machine, and plans the windows of each phase that has none yet."""
    config, plan, optimizer = run.config.train, run.plan, custom.optimizer_for(run.config.train)
    placement = place_tables(net, optimizer, config, plan.touched_only, devices)
    needs = memory.Estimate.of(net, optimizer, config, plan.search, placement, free)
    needs = needs.with_features(bytes_held(split.features))
    pair = bytes_per_pair(split.train, config, bool(plan.search.length), "items" in split.features)

    def batching(parts: Sequence[str]) -> Batching:
        counts = np.sum([getattr(split, part).counts() for part in parts], axis=0)
        length, fitting = plan.search.length, needs.room_for_data(plan.data_memory) / pair
        if split.new is not None:
            size = Replay.of(split, split.joined(*parts), config, bool(length)).size
            if size < min(counts.sum(), fitting / 2):
                return Batching.replaying(size, int(counts.sum()), config, fitting, length)
        return Batching.of(counts, config, fitting, length)

    if is_new:
        plan = replace(plan, search=batching(["train"]))
    if not plan.refit and any(len(getattr(split, part)) for part in config.refit_parts[1:]):
        plan = replace(plan, refit=batching(config.refit_parts))
    held = max(each.pairs_held(len(split.train)) for each in (plan.search, plan.refit) if each)
    run, needs = replace(run, plan=plan), needs.with_data(pair * held)
    return Job(run, split, net, custom, placement, resources, needs, sources)


def _reopen(
    run: Run, source: Any, given: dict[str, Any], custom: Custom, devices: Devices, free: float
) -> tuple[Job, bool]:
    """A stored run with the settings that may change, and whether its split was found whole.

    Without a `source` the run goes on with its own data.
    """
    if run.saved:
        raise ConfigError(
            f"{run.path} is a saved model, without the optimizer's state, so it cannot resume. To go on from its "
            f"weights, use --init-from {run.path} and another --out."
        )
    given = dict(given)
    described = take_sources(given)
    # How the data is read may differ, as long as the same interactions come of it.
    reading_flags = {name: given[name] for name in ReadConfig.names() if name in given and source is not None}
    config = run.config.resumed_with({name: given[name] for name in given.keys() - reading_flags.keys()})
    run, resources = replace(run, config=config), ResourceConfig.pick(given)
    if resources.data_memory not in (None, run.plan.data_memory):
        warn("--data-memory is ignored: a run keeps the windows that it started with.")

    data = None
    if source is not None:
        if not _is_read(source):
            is_same = isinstance(source, str | Path) and str(source) == run.data["source"]
            kept = ReadConfig.names() if is_same or config.train.append else warm_start.FILTERS
            reading_flags = {name: getattr(config.read, name) for name in kept} | reading_flags
        data = _read(source, ReadConfig.pick(reading_flags))
        _require_same_data(run, data)
    try:
        split, is_stored = run.split(), True
    except DamagedError as error:
        split, is_stored = _split_again(run, data, described, error), False
    features.require_same(run, split.features, described)
    console.note(split.describe())
    net = custom.net(config.model, split)
    custom.require_same(run.custom, net)
    return _placed(run, split, net, custom, devices, free, resources, {}, is_new=False), is_stored


def _split_again(
    run: Run, data: Interactions | None, described: dict[str, Any], damage: DamagedError
) -> Split:
    if data is None and run.data["synthetic"]:
        data = demo()
    if data is None or data.fingerprint() != run.data["fingerprint"]:
        raise damage
    split = _split(data, described, run.config, warm_start.reopen(run))
    if not run.has(split):
        remedy = " Give the same feature files too." * bool(run.data.get("features"))
        raise DamagedError(
            f"{damage.__cause__}, and splitting the data again gives another split.{remedy}"
        ) from damage
    if run.checkpoints().steps():
        warn(f"{damage.__cause__}. Writing it again from the data.")
    return split


def _is_read(source: Any) -> bool:
    """Whether its reading flags were settled before it came here."""
    return source is None or reading.is_read(source)


def _read(source: Any, config: ReadConfig) -> Interactions:
    data = reading.read(source, config)
    data.verify()
    console.note(data.describe())
    return data


def _facts(data: Interactions) -> dict[str, Any]:
    summary = data.summary()
    names = ("source", "synthetic", "users", "items", "interactions", "first_time", "last_time")
    return {name: summary[name] for name in names} | {"fingerprint": data.fingerprint(), "corrected": True}


def _require_same_data(run: Run, data: Interactions) -> None:
    facts = _facts(data)
    if facts["fingerprint"] == run.data["fingerprint"]:
        return
    # A run of format 1 may have been started on a misreading of this very source.
    if data.corrections and not run.data.get("corrected") and facts["source"] == run.data["source"]:
        warn(
            f"{data.source} now reads differently than when this run started ({'; '.join(data.corrections)}). The "
            "run goes on with the data that it stored. To train on the corrected reading, start a new run."
        )
    else:
        differences = "".join(
            f"\n  {name}: the run has {run.data[name]}, not {value}"
            for name, value in facts.items()
            if name not in ("synthetic", "corrected") and value != run.data[name]
        )
        raise DataError(
            f"This run was trained on other data:{differences}\n{START_ANEW} "
            f"To go on from it with new data, use --init-from {run.path} and another --out."
        )
