"""Checkpoints: folders of Orbax parts, with a manifest of checksums that is written last.

A part holds a fixed range of logical rows as host arrays and is written by one process alone. So what is
stored knows nothing of devices or processes, and no host has to hold a whole table.
"""

import errno
import itertools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ncf_jax import files, migrations
from ncf_jax.errors import StorageError
from ncf_jax.runs.progress import Progress

FORMAT = 2
MANIFEST = "checkpoint.json"
SECONDS_FOR_OTHER_PROCESSES = 900
_STEP = re.compile(r"step-(\d+)")

# The groups "params" and "optimizer", each with arrays by name.
Part = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class Checkpoint:
    """One whose files have been checked against their checksums."""

    path: Path
    progress: Progress
    part_rows: int
    contents: list[dict[str, list[str]]]  # the names in each group of each part

    def parts(self, group: str) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Each part's first row, and its arrays in that group."""
        for index, content in enumerate(self.contents):
            if group not in content:
                continue
            wanted = {group: dict.fromkeys(content[group], 0)}
            path = _part_path(self.path, index)
            try:
                with _orbax() as (orbax, checkpointer):
                    request = orbax.args.PyTreeRestore(item=wanted, partial_restore=True)
                    part = checkpointer.restore(path.absolute(), request)
            except (OSError, ValueError, KeyError) as error:
                raise files.DamagedError(f"{path} cannot be read ({_first_line(error)})") from error
            yield index * self.part_rows, part[group]


@dataclass(frozen=True)
class Checkpoints:
    """Those of one folder. `run` tells them from another run's that were copied there."""

    folder: Path
    run: str

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:010d}"

    def steps(self) -> list[int]:
        """Newest first, damaged ones too."""
        files.refresh(self.folder)
        matches = (_STEP.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def progress(self, step: int) -> Progress:
        return Progress(**self._manifest(step)["progress"])

    def open(self, step: int) -> Checkpoint:
        manifest = self._manifest(step)
        with ThreadPoolExecutor() as pool:
            checks = [{name: digest} for name, digest in manifest["checksums"].items()]
            list(pool.map(lambda check: files.verify(self.path(step), check), checks))
        progress = Progress(**manifest["progress"])
        return Checkpoint(self.path(step), progress, manifest["part_rows"], manifest["contents"])

    def write_part(self, step: int, index: int, part: Part) -> None:
        path = _part_path(self._staging(step), index)
        with files.writing(self.folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            # TensorStore answers a full disk with a traceback for each write that was under way.
            files.require_room(path.parent, size_of(part) + (1 << 20))
            try:
                with _orbax() as (_, checkpointer):
                    checkpointer.save(path.absolute(), part)
            except ValueError as error:  # how TensorStore reports the system's errors
                code = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
                number = int(code[1] or code[2]) if code else errno.EIO
                raise OSError(number, os.strerror(number) if code else _first_line(error)) from error
            for marker in path.glob("commit_success.txt"):
                marker.write_text("")  # it would tell whoever gets the run where it was trained
            files.flush(path)
        receipt = {
            "checksums": files.checksums(path),
            "content": {group: list(part[group]) for group in part},
        }
        with files.atomic(path.with_suffix(".json")) as partial:
            partial.write_text(json.dumps(receipt))

    def commit(self, progress: Progress, parts: int, part_rows: int, abandoned: threading.Event) -> None:
        """Waits for every process's parts, and only then gives the checkpoint its name."""
        staging, deadline = self._staging(progress.step), time.monotonic() + SECONDS_FOR_OTHER_PROCESSES
        checksums, contents = dict[str, str](), []
        with files.writing(self.folder):
            for index in range(parts):
                receipt = _part_path(staging, index).with_suffix(".json")
                while not receipt.exists():
                    files.refresh(staging)
                    if abandoned.wait(0.02) or time.monotonic() > deadline:
                        raise StorageError(
                            f"Another process did not write its part of {self.path(progress.step)}. "
                            "The run folder must lie on a file system that all processes share."
                        )
                written = json.loads(receipt.read_text())
                checksums |= {
                    f"{receipt.stem}/{name}": digest for name, digest in written["checksums"].items()
                }
                contents.append(written["content"])
                receipt.unlink()
            manifest = {
                "format": FORMAT,
                "run": self.run,
                "progress": asdict(progress),
                "part_rows": part_rows,
            }
            files.write_sealed(staging / MANIFEST, manifest | {"contents": contents, "checksums": checksums})
            staging.rename(self.path(progress.step))
            files.flush(self.folder, below=False)

    def abandon(self, step: int) -> None:
        files.remove(self._staging(step))

    def prune(self, keep: int, progress: Progress) -> None:
        """Keeps the newest few and the best."""
        best = progress.best()
        for step in self.steps()[keep:]:
            if not best or step != best["step"]:
                files.discard(self.path(step))

    def set_aside(self, step: int) -> None:
        """Makes room for a damaged checkpoint to be written again, and keeps it for a look."""
        names = (self.folder / f"damaged-{number}-{self.path(step).name}" for number in itertools.count(1))
        with files.writing(self.folder):
            self.path(step).rename(next(name for name in names if not name.exists()))

    def _staging(self, step: int) -> Path:
        return self.folder / f"{files.PARTIAL}{self.path(step).name}"

    def _manifest(self, step: int) -> dict[str, Any]:
        manifest = migrations.checkpoint(files.read_sealed(self.path(step) / MANIFEST, newest_format=FORMAT))
        if (manifest["run"], manifest["progress"]["step"]) != (self.run, step):
            raise files.DamagedError(f"{self.path(step)} belongs to another run or step")
        return manifest


def size_of(part: Part) -> int:
    return sum(values.nbytes for group in part.values() for values in group.values())


def _part_path(checkpoint: Path, index: int) -> Path:
    return checkpoint / f"part-{index:05d}"


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]


@contextmanager
def _orbax() -> Iterator[tuple[Any, Any]]:
    """Orbax, and a checkpointer for this process alone."""
    # Where the root logger has no handler Orbax adds one, which would disable the user's `basicConfig`.
    logging.root.addHandler(stand_in := logging.NullHandler())
    try:
        import orbax.checkpoint as orbax

        me = jax.process_index()
        alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        # Trained weights hardly compress.
        handler = orbax.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
        yield orbax, orbax.Checkpointer(handler, multiprocessing_options=alone)
    finally:
        logging.root.removeHandler(stand_in)
