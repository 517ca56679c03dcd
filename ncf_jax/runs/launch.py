"""From a call of `train` to a run on disk: a new one is defined, an old one is reopened, and either is planned."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from ncf_jax import console, files
from ncf_jax.config import derived
from ncf_jax.config.data import ReadConfig, take_sources
from ncf_jax.config.presets import Size
from ncf_jax.config.run import Config
from ncf_jax.config.settings import flag
from ncf_jax.data import auto
from ncf_jax.data.interactions import PARTS, Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.evaluation.evaluator import Evaluator, resolve_candidates
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.readers import reading
from ncf_jax.runs import folder, resuming
from ncf_jax.runs.checkpoints import choice
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.driver import Driver
from ncf_jax.runs.folder import Run
from ncf_jax.runs.job import Job
from ncf_jax.runs.plan import ValidationCaps
from ncf_jax.runs.planning import Machine, Planner
from ncf_jax.runs.warm_start import WarmStart
from ncf_jax.training.confidence import check_weights


@dataclass(frozen=True)
class Arguments:
    """Of `train`. `given` holds the settings that were named, and `features` the files or frames by side."""

    path: Path
    source: Any
    features: dict[str, Any]
    given: dict[str, Any]
    custom: Custom
    machine: Machine

    @property
    def is_read(self) -> bool:
        """Whether the data's reading flags were settled before it came here."""
        return self.source is None or reading.is_read(self.source)

    def read(self, flags: ReadConfig, config: Config) -> Interactions:
        source = resuming.demo_for(config) if self.source is None else self.source
        has_targets = True if config.split.target else None if config.train.preset == "auto" else False
        data = reading.read(source, flags, has_targets=has_targets, is_appended=config.train.append)
        data.verify()
        console.note(data.describe())
        return data


@contextmanager
def job(
    path: Path,
    source: Any,
    given: dict[str, Any],
    custom: Custom,
    devices: Devices,
    *,
    overwrite: bool,
    start: WarmStart | None = None,
) -> Iterator[Job]:
    """Holds the run for this writer. Nothing is written or removed until the arguments have passed every check."""
    arguments = Arguments(path, source, take_sources(given), given, custom, Machine.of(devices, given))
    with ExitStack() as held:
        with processes.together():
            if processes.is_primary():
                held.enter_context(folder.claim(path))
        files.refresh(path)
        is_new = overwrite or not folder.is_run(path)
        with processes.together():
            if overwrite and folder.is_run(path):
                _require_other_data(path, source)
            job, is_stored = (_define(arguments, start), False) if is_new else _reopen(arguments)
            estimates = [Driver(job).phase(phase).estimate() for phase in job.run.plan.phases]
            console.note(f"Memory: {max(filter(None, estimates), key=lambda needs: needs.total)}")
        facts = {flag(name): value for name, value in (job.run.config.flat() | vars(job.resources)).items()}
        facts |= {"data": job.run.data["fingerprint"], "features": job.run.data.get("features")}
        processes.require_same(facts | {"own code": sorted(job.run.custom), "new": is_new})

        run = replace(job.run, id=processes.exchange(job.run.id)[0])
        with processes.together():
            if processes.is_primary() and is_new:
                folder.clear(path)
                run.save()
            if processes.is_primary() and not is_new:
                _discard_changed_refits(run)
            if processes.is_primary() and not is_stored:
                run.save_split(job.split)
        # From here on the data is read from the run's files, and need not stay in memory.
        job = replace(job, run=run, split=job.split if is_stored else run.split())
        yield job


def _discard_changed_refits(run: Run) -> None:
    """Those that learnt other parts than `--refit` now asks for."""
    wanted = {(phase.name, phase.parts) for phase in run.plan.phases}
    for phase in Run.open(run.path).plan.phases:
        if phase.refits and (phase.name, phase.parts) not in wanted:
            files.discard(run.path / phase.name)


def _require_other_data(path: Path, source: Any) -> None:
    """A run that is overwritten may hold the only copy of its data."""
    if source is None and not Run.open(path).data["synthetic"]:
        raise ConfigError(
            f"--overwrite removes the run in {path} with its data, so name the DATA to train on."
        )
    if isinstance(source, str | PathLike) and folder.holds(path, Path(source)):
        raise ConfigError(f"--overwrite would remove {source} with the run. Move it away first.")


def _define(arguments: Arguments, start: WarmStart | None) -> Job:
    """A new run, not yet written. By default it starts from the runs that its settings name."""
    given, custom, machine = arguments.given, arguments.custom, arguments.machine
    if custom.optimizer and (ignored := sorted({"learning_rate", "schedule", "warmup"} & set(given))):
        raise ConfigError(f"An optax optimizer brings its own rate and schedule. Leave out {ignored[0]}=.")
    start = start or WarmStart.open(given, arguments.path)
    inherited = start.inherited(given, filters=not arguments.is_read)
    own = [*(name for name, code in vars(custom).items() if code), *arguments.features, *start.features]
    resolve = partial(derived.resolve, own=own, earlier_epochs=start.epochs)
    # A trial for data of a usual size finds mistakes before a long read.
    trial = resolve(given, inherited)
    if inherited.get("start", "random") != trial.train.start == "random":
        # Gradient steps now have more to learn than the old run's fine-tuning had.
        inherited = {name: value for name, value in inherited.items() if name not in derived.FINE_TUNING}
        resolve = partial(resolve, earlier_epochs=0)
    start.require_fit(trial, has_data=arguments.source is not None)

    data = arguments.read(trial.read, trial)
    # A store hands down the flags that it was read with.
    inherited |= dict(vars(data.read_config).items() - vars(trial.read).items())
    is_open = trial.train.preset == "auto" and not trial.train.init_from
    choice = auto.choose(data, given) if is_open else auto.Choice({}, {})
    users, items, pairs = (max(len(part), 1) for part in (data.users, data.items, data))
    resolve = partial(resolve, chosen=choice.settings, size=Size(users, items, pairs))
    split = start.split(data, arguments.features, replace(resolve(given, inherited), read=data.read_config))
    console.note(split.describe())
    log: Any = split if trial.train.append else data  # an append has the whole log only now
    pairs = sum(len(getattr(split, part)) for part in PARTS) if trial.train.append else len(data)
    size = Size(len(log.users), len(log.items), pairs, split.train.times is not None, split.method == "ready")
    validation = _validation(split, trial, start)
    resolve = partial(resolve, size=size, can_choose=bool(validation and validation.chooses))
    config = replace(resolve(given, inherited), read=data.read_config)
    _announce(config, choice)
    net = custom.net(config.model, split)
    _require_trainable(split, net, config, custom)
    for source in start.sources.values():
        custom.require_same(source.run.custom, net)

    start = start.settled(split, config)
    planner = Planner(config.train, split, net, custom, machine, is_warm=bool(start.sources))
    plan, placement, needs = planner.plan(None)
    plan = replace(plan, validation=validation, encoder_rate=custom.encoder_rate(config))
    if (old := start.sources.get("init_from")) and not config.train.rerank:
        plan = replace(plan, popularity_weight=old.run.plan.popularity_weight)
    whole_log = resolve(given | {"append": False}, inherited)
    lineage = start.lineage(data, config, whole_log.train.learning_rate)
    facts = folder.facts_of(data) | folder.fingerprints(split)
    run = Run(arguments.path, uuid.uuid4().hex, config, facts, plan, lineage, custom.signatures(net))
    return Job(run, split, net, custom, placement, machine.resources, needs, start)


def _announce(config: Config, choice: auto.Choice) -> None:
    flags = config.derived()
    if config.train.preset == "auto" and not config.train.init_from:
        timed = "the order of events" if config.train.recency else "similar histories"
        reasons = choice.reasons | {"rerank": f"to add counts and {timed} to the model"}
        chosen = [f"{flags.pop(name)} ({why})" for name, why in reasons.items() if name in flags]
        console.note(f"Chosen for this log: {', '.join(chosen) or 'the model alone'}")
    if flags:
        console.note(f"Derived: {', '.join(flags.values())}")


def _validation(split: Split, config: Config, start: WarmStart) -> ValidationCaps | None:
    if not len(split.validation):
        return None
    try:
        evaluator = Evaluator.in_training(split, "validation", config.evaluation).capped()
    except DataError as error:
        if config.evaluation.items != "all":
            raise
        warn(f"The last epoch will be the model, since validation cannot be used: {error}")
        return None
    users = len(evaluator.queries)
    return ValidationCaps(evaluator.candidates, users, start.can_choose(split, users))


def _require_trainable(split: Split, net: NeuMF, config: Config, custom: Custom) -> None:
    check_weights(split.train, config.train)
    solves = config.train.start == "least-squares"
    if solves and not net.factors:
        raise ConfigError(
            "--start least-squares solves the factors, and --model mlp has none. Leave one out."
        )
    for name in () if solves else ("iterations", "alpha", "ridge"):
        if config.origins[name] == "given":
            raise ConfigError(
                f"{flag(name)} applies to least squares. Add --start least-squares, or leave it out."
            )
    _require_epochs(net, config, done=0)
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
    if config.evaluation.items == "cold" and "items" not in split.features:
        raise ConfigError("--items cold needs --item-features, since nothing else is known of cold items.")
    resolve_candidates(split, "test", config.evaluation)
    if len(split.test) and config.evaluation.items != "all":
        Evaluator.of(split, "test", config.evaluation)  # or the closing table would fail


def _require_epochs(net: NeuMF, config: Config, done: int) -> None:
    if done > (epochs := config.train.epochs):
        raise ConfigError(f"This run has {done} epochs already, more than --epochs {epochs}.")
    if not epochs and not (config.train.start == "least-squares" and net.is_factorisation()):
        raise ConfigError(
            "--epochs 0 would leave this model untrained. It needs --start least-squares, and a built-in model of "
            "ids alone, without a temperature."
        )


def _reopen(arguments: Arguments) -> tuple[Job, bool]:
    """A stored run with the settings that may change, and whether its split was found whole.

    Without a source the run goes on with its own data.
    """
    run, source, given = Run.open(arguments.path), arguments.source, dict(arguments.given)
    custom, machine = arguments.custom, arguments.machine
    if run.saved:
        raise ConfigError(
            f"{run.path} is a saved model, without the optimizer's state, so it cannot resume. To go on from its "
            f"weights, use --init-from {run.path} and another --out."
        )
    # How the data is read may differ, as long as the same interactions come of it.
    flags = {name: given.pop(name) for name in ReadConfig.names() if name in given and source is not None}
    run = replace(run, config=run.config.resumed_with(given))
    if machine.resources.data_memory not in (None, run.plan.data_memory):
        warn("--data-memory is ignored: a run keeps the windows that it started with.")

    data = None
    if source is not None:
        kept = {} if arguments.is_read else resuming.reading_flags(run, source)
        data = arguments.read(ReadConfig.pick(kept | flags), run.config)
        resuming.require_same_data(run, data)
    split, is_stored = resuming.split_of(run, data, arguments.features)
    console.note(split.describe())
    net = custom.net(run.config.model, split)
    custom.require_same(run.custom, net, resuming=True)
    _require_epochs(net, run.config, len(choice.known_history(run.checkpoints())))
    plan, placement, needs = Planner(run.config.train, split, net, custom, machine).plan(run.plan)
    return Job(replace(run, plan=plan), split, net, custom, placement, machine.resources, needs), is_stored
