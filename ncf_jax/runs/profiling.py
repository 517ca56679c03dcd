"""Times the parts of an epoch on a planned run, each by itself."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import jax

from ncf_jax import files
from ncf_jax.parallel import processes, traffic
from ncf_jax.runs.checkpoints.saver import Saver
from ncf_jax.runs.checkpoints.state import parts
from ncf_jax.runs.fit import Job
from ncf_jax.runs.profile import Profile
from ncf_jax.runs.progress import Progress
from ncf_jax.training.state import TrainState

SECONDS_FOR_STEPS, SECONDS_FOR_A_PART = 3.0, 0.5


def measure(job: Job, trace: Path | None) -> Profile:
    phase, devices = job.search(), job.placement.devices
    batching, (train, state, loader) = phase.batching, job.start(phase)
    with closing(loader):
        loading, window = _timed(lambda: loader.load(0))
        batches = loader.batches(0)
        sampling = statistics.median(
            each for each, _ in _repeated(lambda: loader.batches(0), SECONDS_FOR_A_PART)
        )
    program, step = train.compile(state, *batches), 0

    def advance() -> None:
        nonlocal state, step
        state, _ = jax.block_until_ready(train.run(state, *batches))
        step += loader.steps_per_call

    def per_epoch(call: Callable[[], object], seconds: float) -> float:
        """Of a function that does its part for one training call."""
        call()
        return calls * statistics.median(each for each, _ in _repeated(call, seconds))

    calls = batching.windows * -(-batching.steps_per_window // loader.steps_per_call)
    sampling *= calls
    training = sampling + per_epoch(advance, SECONDS_FOR_STEPS)
    if trace:
        with files.writing(trace), jax.profiler.trace(trace, create_perfetto_trace=processes.is_primary()):
            advance()

    exchange, collectives = 0.0, traffic.collectives(program.as_text() or "", loader.steps_per_call)
    if devices.count > 1:
        replay = traffic.replay(devices, collectives, loader.steps_per_call)
        exchange = min(per_epoch(replay, SECONDS_FOR_A_PART), training - sampling)
    waiting = max(batching.windows * loading - training, 0.0) if batching.windows > 1 else 0.0
    seconds = {
        "waiting for data": waiting,
        "sampling": sampling,
        "compute": training - sampling - exchange,
        "exchange": exchange,
        "validation": _validation(job, state),
        "saving": _saving(job, state, step, training),
    }
    held = sum(
        leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves((state, window, batches[0]))
    )
    return Profile(
        seconds,
        samples_per_second=phase.pairs_per_epoch
        * (1 + job.run.config.train.negatives)
        / (training + waiting),
        bytes_per_step=traffic.bytes_sent(collectives, devices.count),
        bytes_per_device=held + getattr(program.memory_analysis(), "temp_size_in_bytes", 0),
        devices=str(devices),
        tables=job.placement.tables.name,
    )


def _validation(job: Job, state: TrainState) -> float:
    if not (validate := job.validator()):
        return 0.0
    validate(state.params)
    return _timed(lambda: validate(state.params))[0]


def _saving(job: Job, state: TrainState, step: int, training: float) -> float:
    """How long training is held up: for the copy, and for writing that outlasts the next epoch."""
    checkpoints = job.run.checkpoints()
    # The first part of a process pays for compiling, and for importing Orbax.
    checkpoints.write_part(0, jax.process_index(), next(parts(state, job.net)))
    saver = Saver(checkpoints, job.net, job.resources.keep_checkpoints, 0)
    try:
        copying, _ = _timed(lambda: saver.save(state, Progress(step)))
        return copying + max(_timed(saver.wait)[0] - training, 0.0)
    finally:
        saver.close()


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - started, result


def _repeated(work: Callable[[], Any], seconds: float) -> list[tuple[float, Any]]:
    """At least three times, and in every process equally often."""
    timings = [_timed(work) for _ in range(3)]
    while processes.anyone(sum(each for each, _ in timings) < seconds)[0]:
        timings.append(_timed(work))
    return timings
