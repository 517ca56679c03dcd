"""What a container or a batch job may use of its host, under cgroup v2 or v1."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")


def memory_room() -> Iterator[int]:
    """The bytes that each limit leaves. The file cache can be given up, and does not count."""
    for group, is_v2 in _groups("memory"):
        with suppress(OSError, ValueError):
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            limit = int((group / ("memory.max" if is_v2 else "memory.limit_in_bytes")).read_text())
            names = ("anon", "shmem") if is_v2 else ("total_rss", "total_shmem")
            yield limit - sum(int(used.get(name, 0)) for name in names)


def cpu_quotas() -> Iterator[int]:
    """The whole cores that each quota allows."""
    for group, is_v2 in _groups("cpu"):
        with suppress(OSError, ValueError):
            names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                yield max(quota // period, 1)


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and of those above it, and whether they are of v2."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group, mount = Path(path.lstrip("/")), ROOT / "sys/fs/cgroup" / (controllers and controller)
                yield from ((mount / folder, not controllers) for folder in (group, *group.parents))
