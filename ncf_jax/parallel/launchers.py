"""What a process learns from its launcher and its host: its rank, and which GPUs are its own.

JAX's own cluster detection stays off, because it may ask a cloud's metadata server.
"""

import hashlib
import os
import subprocess
from dataclasses import dataclass

from ncf_jax.errors import ConfigError

# Where each launcher says how many processes there are, and which one this is.
_VARIABLES = {
    "slurm": ("SLURM_NTASKS", "SLURM_PROCID"),
    "ompi": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
}


def count_and_rank(launcher: str) -> tuple[int, int]:
    for name in _VARIABLES[launcher]:
        if not os.getenv(name, "").isdecimal():
            raise ConfigError(
                f"--cluster {launcher} needs {name}, which its launcher sets. Start through that."
            )
    count, rank = (int(os.environ[name]) for name in _VARIABLES[launcher])
    return count, rank


@dataclass(frozen=True)
class VisibleGpus:
    """The NVIDIA GPUs that this process could use. Processes that see the same ones have the same label."""

    count: int = 0
    label: str = ""

    @classmethod
    def find(cls) -> "VisibleGpus":
        # Numbers do not identify a GPU: where SLURM confines each task to its own, all of them are GPU 0.
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        try:
            uuids = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        except (OSError, subprocess.CalledProcessError):
            return cls()
        visible = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(uuids)).replace(",", " ").split()
        return cls(len(visible), hashlib.sha256(repr((uuids, visible)).encode()).hexdigest()[:16])

    def share(self, labels: list[str], rank: int) -> list[int] | None:
        """This process's equal part of the GPUs that it sees with others, or None to take all it sees."""
        sharing = [other for other, label in enumerate(labels) if label == self.label]
        count = self.count // len(sharing)
        if len(sharing) == 1 or not count:
            return None
        first = sharing.index(rank) * count
        return list(range(first, first + count))
