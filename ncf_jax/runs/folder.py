"""The run folder: what defines the run, its data, its checkpoints and its log.

What this module has ever written must open for ever: add a format, and never change one.
"""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ncf_jax import files, migrations
from ncf_jax.config.run import Config
from ncf_jax.data import store
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.splits import Split
from ncf_jax.errors import StorageError, warn
from ncf_jax.runs import tensorboard
from ncf_jax.runs.checkpoints.storage import Checkpoints
from ncf_jax.runs.plan import Lineage, Plan
from ncf_jax.runs.progress import Epoch
from ncf_jax.serving import export
from ncf_jax.version import __version__

FORMAT = 4
CONFIG, METRICS, DATA, CHECKPOINTS, REFIT = "config.json", "metrics.jsonl", "data", "checkpoints", "refit"
TENSORBOARD, EXPORT, RERANKER, CARTS = "tensorboard", "export", "reranker", "carts"
NO_RERANKER = "no-reranker"  # an empty file, which tells a run that could fit none from one that has lost it
RECORD = "update.json"
LEAST_SQUARES, REFIT_SGD = "least-squares", "refit-sgd"
CATCH_UP, CATCH_UP_SGD = "catch-up", "catch-up-sgd"
_PHASES = (
    CATCH_UP_SGD,
    CATCH_UP,
    REFIT_SGD,
    REFIT,
    CHECKPOINTS,
    LEAST_SQUARES,
)  # the folders of those with checkpoints
_CLEARED = (
    RECORD,
    CARTS,
    RERANKER,
    NO_RERANKER,
    *_PHASES,
    METRICS,
    DATA,
    f"{TENSORBOARD}/{tensorboard.EVENTS}",
)


@dataclass(frozen=True)
class Run:
    """A run as `config.json` defines it.

    Attributes:
        id: Marks its checkpoints.
        data: Where the interactions came from, their sizes, and the fingerprints of them and of their split.
        plan: What was decided automatically, once.
        custom: The signatures of the user's own scorer, encoder, optimizer and loss.
        saved: Where the weights are from, if `Recommender.save` wrote the folder, which then cannot resume.
    """

    path: Path
    id: str
    config: Config
    data: dict[str, Any]
    plan: Plan
    lineage: Lineage
    custom: dict[str, Any]
    saved: str | None = None

    @classmethod
    def open(cls, path: Path) -> "Run":
        files.refresh(path := files.run_path(path))
        if not is_run(path):
            what = "is not a run folder" if os.path.lexists(path) else "does not exist"
            raise StorageError(f"{path} {what}. Name the folder that `ncf train --out` wrote.")
        try:
            stored = migrations.run(files.read_sealed(path / CONFIG, newest_format=FORMAT))
        except files.DamagedError as error:
            raise files.DamagedError(
                f"{error}. Put it back from a copy, or train anew: into another folder, or with --overwrite."
            ) from error
        config = Config.of(stored["settings"], stored["origins"])
        if unknown := stored["settings"].keys() - config.flat().keys():
            raise StorageError(
                f"{path} was written by ncf_jax {stored['ncf_jax']}, with a setting that this release lacks "
                f"({min(unknown)}). Upgrade ncf_jax."
            )
        plan, lineage = Plan.from_json(stored["plan"]), Lineage(**stored["lineage"])
        return cls(
            path, stored["id"], config, stored["data"], plan, lineage, stored["custom"], stored["saved"]
        )

    def save(self) -> None:
        content = {
            "ncf_jax": __version__,
            "format": FORMAT,
            "id": self.id,
            "settings": self.config.flat(),
            "origins": self.config.origins,
            "data": self.data,
            "plan": asdict(self.plan),
            "lineage": asdict(self.lineage),
            "custom": self.custom,
            "saved": self.saved,
        }
        files.write_sealed(self.path / CONFIG, content)

    def checkpoints(self, phase: str = CHECKPOINTS) -> Checkpoints:
        return Checkpoints(self.path / phase, self.id + f"-{phase}" * (phase != CHECKPOINTS))

    def split(self, *, in_memory: bool = False) -> Split:
        files.refresh(self.path / DATA)
        try:
            split = store.open_split(self.path / DATA, in_memory=in_memory)
            if not self.has(split):
                raise files.DamagedError(f"{self.path / DATA} belongs to another run")
        except files.DamagedError as error:
            raise files.DamagedError(
                f"{error}. Run the same `ncf train` command, with its data, to write it again."
            ) from error
        return split

    def has(self, split: Split) -> bool:
        """Whether this is the run's split, with the run's features."""
        return all(self.data.get(name, {}) == value for name, value in fingerprints(split).items())

    def save_split(self, split: Split) -> None:
        files.discard(self.path / DATA)
        store.save_split(split, self.path / DATA)

    def log(self, epoch: Epoch) -> None:
        with files.writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(epoch) + "\n")
        if (self.path / TENSORBOARD / tensorboard.EVENTS).exists() and find_spec("tensorboardX"):
            tensorboard.append(self.path / TENSORBOARD, [epoch])

    def rewrite_log(self, history: list[Epoch], with_tensorboard: bool) -> None:
        """A run that has a TensorBoard log keeps it up, asked or not."""
        events = self.path / TENSORBOARD / tensorboard.EVENTS
        if with_tensorboard or (events.exists() and find_spec("tensorboardX")):
            files.discard(events)
            tensorboard.append(events.parent, history)
        with files.atomic(self.path / METRICS) as partial:
            partial.write_text("".join(json.dumps(epoch) + "\n" for epoch in history))


def facts_of(data: Interactions) -> dict[str, Any]:
    """What `Run.data` says of a log."""
    summary = data.summary()
    names = ("source", "synthetic", "users", "items", "interactions", "first_time", "last_time")
    hashes = {"fingerprint": data.fingerprint(), "events": data.events_fingerprint()}
    return {name: summary[name] for name in names} | hashes


def fingerprints(split: Split) -> dict[str, Any]:
    """What `Run.data` says of a split."""
    features = {side: known.fingerprint() for side, known in split.features.items()}
    return {"split_fingerprint": split.fingerprint(), "features": features}


def is_run(path: Path) -> bool:
    """Also true of a run whose `config.json` is damaged or gone, so that it is reported as such."""
    with suppress(OSError), (path / CONFIG).open("rb") as file:
        if file.read(13) == b'{\n  "ncf_jax"':
            return True
    try:
        return "arrays" in files.read_sealed(path / DATA / store.SPLIT_MANIFEST, newest_format=sys.maxsize)
    except StorageError:
        return False


def holds(path: Path, other: Path) -> bool:
    """Whether `other` lies among what `clear` removes."""
    return any(other.resolve().is_relative_to(path.resolve() / name) for name in _CLEARED)


def foreign_files(path: Path) -> list[str]:
    return sorted(entry.name for entry in path.iterdir() if entry.name not in (CONFIG, *_CLEARED))


def clear(path: Path) -> None:
    """Removes a run's own files, but for the config that the next run replaces: until then it is that run."""
    for name in _CLEARED:
        files.discard(path / name)
    names = {entry.name for entry in (path / EXPORT).glob("*")}
    if export.MANIFEST in names and names <= set(export.FILES):  # it holds the old model, and nothing else
        files.discard(path / EXPORT)


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Makes this process the only writer of a run or an empty folder, and sweeps up after a killed one.

    The lock is the system's own, on the folder itself, and so ends with the process.
    """
    created = not os.path.lexists(path)
    with files.writing(path):
        if not created and not path.is_dir():
            raise StorageError(f"{path} is a file. Name a new or empty folder with --out.")
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    try:
        _lock(descriptor, path)
        leftovers = [entry for name in ("", *_PHASES) for entry in (path / name).glob(f"{files.PARTIAL}*")]
        if not is_run(path) and any(entry not in leftovers for entry in path.iterdir()):
            raise StorageError(f"{path} holds files and is not a run. Name a new or empty folder with --out.")
        for leftover in leftovers:
            # A list of recommendations may be on its way into the folder.
            if leftover.parent != path or leftover.name.endswith(
                (CONFIG, METRICS, DATA, *_PHASES, RERANKER, CARTS)
            ):
                files.remove(leftover)
        try:
            yield
        finally:
            if created and not any(path.iterdir()):
                path.rmdir()
    finally:
        os.close(descriptor)


def _lock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StorageError(
            f"Another process is training {path}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        warn(f"{path} cannot be locked ({error.strerror}), so see to it that only one process trains it.")
