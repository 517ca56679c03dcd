"""From a request to a run on disk: a new one is defined and planned, and an old one is checked against it."""

import dataclasses
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from ncf_jax import console
from ncf_jax.config.data import ReadConfig
from ncf_jax.config.machine import ResourceConfig
from ncf_jax.config.run import START_ANEW, Config
from ncf_jax.config.settings import flag
from ncf_jax.data import splits, store
from ncf_jax.data.demo import demo
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.evaluation.evaluator import Evaluator, resolve_candidates
from ncf_jax.files import DamagedError
from ncf_jax.models import network
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.readers import reading
from ncf_jax.runs import folder, warm_start
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.folder import Run
from ncf_jax.runs.job import Job
from ncf_jax.training.loader import check_weights


@contextmanager
def job(
    path: Path, source: Any, given: dict[str, Any], custom: Custom, devices: Devices, *, overwrite: bool
) -> Iterator[Job]:
    """Holds the run for this writer. Nothing is written or removed until the request has passed every check."""
    resources = ResourceConfig.pick(given)
    with ExitStack() as held:
        with processes.together():
            if processes.is_primary():
                held.enter_context(folder.claim(path))
        is_new = overwrite or not folder.is_run(path)
        with processes.together():
            if overwrite and folder.is_run(path):
                _require_other_data(path, source)
            if is_new:
                (run, split), is_stored = _define(path, source, given, custom), False
            else:
                run, split, is_stored = _reopen(Run.open(path), source, given, custom)
        facts = {flag(name): value for name, value in (run.config.flat() | vars(resources)).items()}
        processes.require_same(
            facts | {"data": run.data["fingerprint"], "own code": sorted(run.custom), "new": is_new}
        )

        job = Job(
            dataclasses.replace(run, id=processes.exchange(run.id)[0]), split, custom, devices, resources
        )
        console.note(split.describe())
        job.plan("search", split.train)
        with processes.together():
            if processes.is_primary() and is_new:
                folder.clear(path)
                job.run.save()
            if processes.is_primary() and not is_stored:
                job.run.save_split(split)
        if not is_stored:
            # From here on the data is read from the run's files, and need not stay in memory.
            job.split = split = job.run.split()
        yield job


def _require_other_data(path: Path, source: Any) -> None:
    """A run that is overwritten may hold the only copy of its data."""
    if source is None and not Run.open(path).data["synthetic"]:
        raise ConfigError(
            f"--overwrite removes the run in {path} with its data, so name the DATA to train on."
        )
    if isinstance(source, str | PathLike) and folder.holds(path, Path(source)):
        raise ConfigError(f"--overwrite would remove {source} with the run. Move it away first.")


def _define(path: Path, source: Any, given: dict[str, Any], custom: Custom) -> tuple[Run, Split]:
    """A new run, not yet planned or written."""
    earlier = warm_start.sources(given)
    if any(run.path.resolve() == path.resolve() for run in earlier.values()):
        raise ConfigError("A run cannot start from itself. Choose another --out; the old run stays as it is.")
    config = Config.resolve(given, warm_start.inherited(earlier, given, filters=not _is_read(source)))
    warm_start.require_fit(earlier, config.model)
    if custom.optimizer and (ignored := sorted({"learning_rate", "schedule", "warmup"} & set(given))):
        raise ConfigError(f"An optax optimizer brings its own rate and schedule. Leave out {ignored[0]}=.")

    data = _read(demo() if source is None else source, config.read)
    config = dataclasses.replace(config, read=data.read_config)
    split = warm_start.without_leaks(splits.split(data, config.split), earlier)
    check_weights(split.train, config.train)
    resolve_candidates(split, "test", config.evaluation)

    net = network.build(config.model, len(split.users), len(split.items), custom.model)
    for run in earlier.values():
        custom.require_same(run.custom, net, ["model"])
    plan = {"sources": warm_start.marks(earlier), "data_memory": given.get("data_memory")}
    if len(split.validation):
        evaluator = Evaluator.capped(split, "validation", config.evaluation)
        plan["validation"] = {"candidates": evaluator.candidates, "users": len(evaluator.users)}
    facts = _facts(data) | {"split_fingerprint": split.fingerprint()}
    return Run(path, uuid.uuid4().hex, config, facts, plan, custom.signatures(net)), split


def _reopen(run: Run, source: Any, given: dict[str, Any], custom: Custom) -> tuple[Run, Split, bool]:
    """A stored run with the settings that may change, its split, and whether that was found whole.

    Without a `source` the run goes on with its own data.
    """
    # How the data is read may differ, as long as the same interactions come of it.
    reading_flags = {name: given[name] for name in ReadConfig.names() if name in given and source is not None}
    config = run.config.resumed_with({name: given[name] for name in given.keys() - reading_flags.keys()})
    if given.get("data_memory") not in (None, run.plan["data_memory"]):
        warn("--data-memory is ignored: a run keeps the windows that it started with.")
    net = network.build(config.model, run.data["users"], run.data["items"], custom.model)
    custom.require_same(run.custom, net, ["model", "optimizer", "loss"])

    data = None
    if source is not None:
        if not _is_read(source):
            is_same = isinstance(source, str | Path) and str(source) == run.data["source"]
            kept = ReadConfig.names() if is_same else warm_start.FILTERS
            reading_flags = {name: getattr(config.read, name) for name in kept} | reading_flags
        data = _read(source, ReadConfig.pick(reading_flags))
        _require_same_data(run, data)
    try:
        return dataclasses.replace(run, config=config), run.split(), True
    except DamagedError as error:
        if data is None and run.data["synthetic"]:
            data = demo()
        if data is None or data.fingerprint() != run.data["fingerprint"]:
            raise
        split = warm_start.without_leaks(splits.split(data, config.split), warm_start.sources_of(run))
        if split.fingerprint() != run.data["split_fingerprint"]:
            raise DamagedError(
                f"{error.__cause__}, and splitting the data again gives another split."
            ) from error
        if run.checkpoints().steps():
            warn(f"{error.__cause__}. Writing it again from the data.")
    return dataclasses.replace(run, config=config), split, False


def _is_read(source: Any) -> bool:
    """Whether its reading flags were settled before it came here."""
    is_store = isinstance(source, str | Path) and store.is_store(Path(source))
    return is_store or source is None or isinstance(source, Interactions)


def _read(source: Any, config: ReadConfig) -> Interactions:
    data = reading.read(source, config)
    data.verify()
    console.note(data.describe())
    return data


def _facts(data: Interactions) -> dict[str, Any]:
    summary = data.summary()
    names = ("source", "synthetic", "users", "items", "interactions", "first_time", "last_time")
    return {name: summary[name] for name in names} | {"fingerprint": data.fingerprint()}


def _require_same_data(run: Run, data: Interactions) -> None:
    facts = _facts(data)
    if facts["fingerprint"] != run.data["fingerprint"]:
        differences = "".join(
            f"\n  {name}: the run has {run.data[name]}, not {value}"
            for name, value in facts.items()
            if value != run.data[name] and name != "synthetic"
        )
        raise DataError(
            f"This run was trained on other data:{differences}\n{START_ANEW} "
            f"To go on from it with new data, use --init-from {run.path} and another --out."
        )
