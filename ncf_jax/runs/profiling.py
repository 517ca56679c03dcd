"""Times the parts of an epoch on a planned run, each by itself."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from ncf_jax import files
from ncf_jax.parallel import processes, traffic
from ncf_jax.runs import snapshots
from ncf_jax.runs.job import Job
from ncf_jax.runs.profile import Profile
from ncf_jax.runs.progress import Progress
from ncf_jax.runs.saver import Saver
from ncf_jax.training.state import TrainState

SECONDS_FOR_STEPS, SECONDS_FOR_A_PART = 3.0, 0.5


def measure(job: Job, trace: Path | None) -> Profile:
    plan, devices = job.plan("search", job.split.train), job.devices
    trainer, state = job.trainer(job.split.train, plan)
    loading, window = _timed(lambda: trainer.loader.window(0))
    trainer.loader.close()
    state, step = trainer.warm_up(state, window), 0
    program = trainer.lower(state, window).compile()

    def advance() -> int:
        nonlocal state, step
        state, _ = jax.block_until_ready(trainer.advance(state, window))
        step += (taken := trainer.steps_from(step))
        return taken

    def per_epoch(call: Callable[[], object]) -> float:
        """Of a call that does its part for one training call."""
        call()
        calls = plan.windows * -(-plan.steps_per_window // trainer.steps_per_call)
        return calls * statistics.median(seconds for seconds, _ in _repeated(call, SECONDS_FOR_A_PART))

    calls = _repeated(advance, SECONDS_FOR_STEPS)
    training = plan.steps_per_epoch * statistics.median(seconds / steps for seconds, steps in calls)
    if trace:
        with files.writing(trace), jax.profiler.trace(trace, create_perfetto_trace=processes.is_primary()):
            advance()

    draw = devices.pmap(
        lambda window, seed, step, _: trainer.draw(window, seed, step), (None, None, None, 0), 0
    )
    sampling = min(per_epoch(lambda: draw(window, state.seed, state.step, devices.anchor())), training)
    exchange, text = 0.0, program.as_text() or ""
    if devices.count > 1:
        rehearsal = traffic.rehearsal(devices, traffic.collectives(text), trainer.steps_per_call)
        exchange = min(per_epoch(rehearsal), training - sampling)
    waiting = max(plan.windows * loading - training, 0.0) if plan.windows > 1 else 0.0
    seconds = {
        "waiting for data": waiting,
        "sampling": sampling,
        "compute": training - sampling - exchange,
        "exchange": exchange,
        "validation": _validation(job, state),
        "saving": _saving(job, state, step, training),
    }
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves((state, window)))
    return Profile(
        seconds,
        samples_per_second=trainer.samples_per_epoch / (training + waiting),
        bytes_per_step=traffic.bytes_sent(text, devices.count),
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
    checkpoints.write_part(0, jax.process_index(), next(snapshots.parts(state, job.net)))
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
