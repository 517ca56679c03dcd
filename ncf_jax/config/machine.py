"""Settings of the machine that runs a job. They do not change the model, and a run does not store them."""

from dataclasses import dataclass
from typing import Literal

from ncf_jax.config.settings import Settings, setting
from ncf_jax.errors import ConfigError, require_extra


@dataclass(frozen=True, kw_only=True)
class DeviceConfig(Settings):
    """Devices"""

    devices: Literal["auto"] | int | None = setting(
        None,
        "how many to use in each process; auto, as by default, is all GPUs, or the CPU cores that pay",
        least=1,
    )
    coordinator: str | None = setting(
        None, "where the first of several processes listens", metavar="HOST:PORT"
    )
    processes: int | None = setting(None, "how many processes take part", least=1)
    process_id: int | None = setting(None, "which of them this is, from 0", least=0)
    cluster: Literal["slurm", "ompi"] | None = setting(None, "take the two above from this launcher")
    peer_timeout: int = setting(120, "seconds to wait for a missing or silent process", least=1, below=10**9)

    def __post_init__(self) -> None:
        super().__post_init__()
        numbers = [self.processes, self.process_id]
        if self.coordinator is None and self.cluster is None and numbers == [None, None]:
            return
        if self.coordinator is None or numbers.count(None) != (2 if self.cluster else 0):
            raise ConfigError(
                "Several processes need --coordinator, and either --processes with --process-id or --cluster."
            )
        host, _, port = self.coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ConfigError(f"--coordinator must be HOST:PORT, not {self.coordinator!r}.")
        if self.processes and self.process_id is not None and self.process_id >= self.processes:
            raise ConfigError(
                f"--process-id counts from 0, so it must be below --processes {self.processes}."
            )


@dataclass(frozen=True, kw_only=True)
class ResourceConfig(Settings):
    """Memory, checkpoints and logs"""

    data_memory: float | None = setting(
        None, "gigabytes of each device for training data; more is streamed", above=0, metavar="GB"
    )
    checkpoint_minutes: float = setting(10.0, "save this often within a long epoch", above=0)
    keep_checkpoints: int = setting(2, "how many of the latest to keep, beside the best", least=2)
    tensorboard: bool = setting(False, "also log each epoch to RUN/tensorboard")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tensorboard:
            require_extra("tensorboardX", "tensorboard")
