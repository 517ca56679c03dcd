"""How many devices a run's batch can keep busy, and the warnings for settings that do not suit their number."""

from ncf_jax.errors import warn
from ncf_jax.parallel.devices import Devices
from ncf_jax.runs.fit import Job
from ncf_jax.runs.plan import place_tables

# What a step costs each device beside its share of the batch, in samples of a small NeuMF. A collective takes
# about 0.3 ms between two CPU cores. An accelerator's figure is assumed: 0.1 ms at 100M samples/s.
COLLECTIVE_ON_CPU, COLLECTIVE_ON_ACCELERATOR = 600, 10_000
# Dense tables are exchanged whole, and so many of their numbers cost as much as a sample.
DENSE_NUMBERS_PER_SAMPLE = 400


def cores_to_use(job: Job, cores: int) -> int:
    """For a job that was planned on one CPU device. Each further one may need as much memory again."""
    count = int(min(cores, _paying_devices(job), job.needs.free / job.needs.total / 2))
    if count < 2:
        return 1
    config, devices = job.run.config.train, Devices.take(count)
    spread = place_tables(
        job.net, job.custom.optimizer_for(config), config, job.run.plan.touched_only, devices
    )
    # With sparse tables each device repeats the whole update, which costs more than sharing the batch saves.
    return 1 if spread.tables.name == "sparse" else count


def warn_if_nothing_is_exchanged(job: Job) -> None:
    is_exchanged = job.placement.tables.name == "sharded" and job.placement.devices.count > 1
    if job.run.config.train.exchange_precision != "float32" and not is_exchanged:
        warn("--exchange-precision has no effect here: it is for sharded tables on several devices.")


def warn_if_too_many(job: Job) -> None:
    devices, paying = job.placement.devices, _paying_devices(job)
    size = job.run.plan.search.positives * (1 + job.run.config.train.negatives)
    if devices.count > max(paying, 1):
        enough = 1 << int(size * devices.count / paying).bit_length()
        warn(
            f"A batch of {size:,} samples is too small for {devices}, which will spend most of a step exchanging "
            f"gradients. Use fewer --devices, or a --batch-size of about {enough}."
        )


def _paying_devices(job: Job) -> float:
    """With more than this, each spends less time on its share of the batch than on the exchange."""
    plan, numbers = job.run.plan, sum(rows * width for rows, width in job.net.shapes().values())
    collective = COLLECTIVE_ON_CPU if job.placement.devices.on_cpu else COLLECTIVE_ON_ACCELERATOR
    overhead = 3 * collective if plan.touched_only else collective + numbers / DENSE_NUMBERS_PER_SAMPLE
    return plan.search.work(job.net, job.run.config.train) / overhead
