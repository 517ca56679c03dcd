"""Times the parts of an epoch on a planned run, each by itself, and says what to do about the longest."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax

from ncf_jax import files
from ncf_jax.frame import Frame
from ncf_jax.parallel import processes, traffic
from ncf_jax.runs.checkpoints.saver import Saver
from ncf_jax.runs.checkpoints.state import parts
from ncf_jax.runs.job import Job
from ncf_jax.runs.phases.sgd import Sgd
from ncf_jax.runs.progress import Progress, Results
from ncf_jax.training.state import TrainState, first_params

SECONDS_FOR_STEPS, SECONDS_FOR_A_PART = 3.0, 0.5
ADVICE = {
    "waiting for data": "Raise --data-memory, or put the run folder on a faster disk.",
    "sampling": "Draw fewer --negatives, or share them with --shared-negatives, which need no search.",
    "compute": "The devices are busy with the model, as they should be. Narrower --layers or more devices "
    "with a larger --batch-size make it faster, and on a GPU so may --precision bfloat16.",
    "exchange": "Raise --batch-size, so that the devices exchange less often, or use fewer devices. Sharded "
    "tables send half the bytes with --exchange-precision bfloat16.",
    "validation": "Validate against fewer items, as with --candidates 99.",
    "saving": "Put the run folder on a faster disk, or use --optimizer rowwise-adagrad, which has less state.",
}


@dataclass(frozen=True, repr=False)
class Profile:
    """What `ncf.profile` measured.

    Attributes:
        seconds: Each part of one epoch, scaled up from the steps that were timed.
        samples_per_second: Of training alone, as in `metrics.jsonl`.
        bytes_per_step: What each device sends in a step, read from the compiled program.
        bytes_per_device: Memory for the state, the data and the program's temporaries.
        devices: How many, and of what kind.
        tables: The kind of table.
    """

    seconds: dict[str, float]
    samples_per_second: float
    bytes_per_step: int
    bytes_per_device: int
    devices: str
    tables: str

    @property
    def bottleneck(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def advice(self) -> str:
        advice = ADVICE[self.bottleneck]
        if self.bottleneck == "exchange" and self.tables != "sharded":
            advice += " With tables much larger than the batch, --tables sharded sends the least."
        if self.bottleneck == "compute" and self.tables == "sparse":
            advice += " To gain from more devices, use --tables sharded."
        if "virtual" in self.devices:
            advice += " Virtual devices gain nothing beyond one for each core."
        return advice

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"bottleneck": self.bottleneck, "advice": self.advice}

    def __repr__(self) -> str:
        seconds = list(self.seconds.values())
        shares = [f"{part / sum(seconds):4.0%}" for part in seconds]
        table = Frame({"in an epoch": list(self.seconds), "seconds": seconds, "share": shares})
        return (
            f"{table}\n\n{self.samples_per_second:,.0f} samples/s on {self.devices}, {self.tables} tables\n"
            f"Each device holds {self.bytes_per_device / 1e6:,.1f} MB, "
            f"and sends {self.bytes_per_step / 1e6:,.2f} MB a step\n"
            f"Bottleneck: {self.bottleneck}. {self.advice}"
        )


def measure(job: Job, trace: Path | None) -> Profile:
    plan = next(phase for phase in job.run.plan.phases if phase.kind == "sgd")
    phase, devices = Sgd(job, plan, Results()), job.placement.devices
    batching, train, loader = phase.batching, phase.train_step, phase.loader
    with closing(phase):
        state = phase.begin(first_params(job.placement, job.net, job.run.config.train.seed), 0)
        loading, window = _timed(lambda: loader.load(0))
        batches = loader.batches(0)
        sampling = _median_seconds(lambda: loader.batches(0), SECONDS_FOR_A_PART)
    program, step = train.compile(state, *batches), 0

    def advance() -> None:
        nonlocal state, step
        state, _ = jax.block_until_ready(train.run(state, *batches))
        step += loader.steps_per_call

    def per_epoch(call: Callable[[], object], seconds: float) -> float:
        """Of a function that does its part for one training call."""
        call()
        return calls * _median_seconds(call, seconds)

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
        samples_per_second=phase.samples / (training + waiting),
        bytes_per_step=traffic.bytes_sent(collectives, devices.count),
        bytes_per_device=held + getattr(program.memory_analysis(), "temp_size_in_bytes", 0),
        devices=str(devices),
        tables=job.placement.tables.name,
    )


def _validation(job: Job, state: TrainState) -> float:
    if not job.run.plan.validation:
        return 0.0
    job.validate(state.params)
    return _timed(lambda: job.validate(state.params))[0]


def _saving(job: Job, state: TrainState, step: int, training: float) -> float:
    """How long training is held up: for the copy, and for writing that outlasts the next epoch."""
    checkpoints = job.run.checkpoints()
    # The first part of a process pays for compiling, and for importing Orbax.
    checkpoints.write_part(0, jax.process_index(), next(parts(state, job.net, job.placement)))
    with closing(Saver(checkpoints, job.net, job.placement, job.resources.keep_checkpoints)) as saver:
        copying, _ = _timed(lambda: saver.save(state, Progress(step)))
        return copying + max(_timed(saver.wait)[0] - training, 0.0)


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(work())
    return time.perf_counter() - started, result


def _median_seconds(work: Callable[[], Any], seconds: float) -> float:
    """Repeats `work` for that long, at least three times, and in every process equally often."""
    timings: list[float] = []
    while len(timings) < 3 or processes.anyone(sum(timings) < seconds)[0]:
        timings.append(_timed(work)[0])
    return statistics.median(timings)
