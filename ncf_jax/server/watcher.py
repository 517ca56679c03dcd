"""Keeps the answers up to date with the run that a path leads to, and with the files of the rules."""

import gc
import os
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from ncf_jax import console, files
from ncf_jax.errors import DataError, NcfError, warn
from ncf_jax.frame import shown
from ncf_jax.parallel.devices import Devices
from ncf_jax.runs import folder, loading, memory
from ncf_jax.runs.custom import Custom
from ncf_jax.server.answers import Answers
from ncf_jax.server.metrics import Metrics
from ncf_jax.serving.rules import RulesReader

_WATCHED = (folder.CONFIG, folder.DATA, folder.CHECKPOINTS, folder.REFIT, folder.RERANKER, folder.NO_RERANKER)


class _Loaded(NamedTuple):
    path: Path
    stamp: Hashable
    reader: RulesReader
    run: loading.RunInfo
    rules: Hashable = None  # the stamps of their files


class Watcher:
    """`answers` is None until the first load. A request takes it once, and so meets one model and one set of rules."""

    def __init__(
        self,
        link: Path,
        paths: Mapping[str, Path],
        encoding: str | None,
        approximate: float | None,
        max_k: int,
    ) -> None:
        self.answers: Answers | None = None
        self.metrics = Metrics()
        self._link, self._paths, self._encoding = link, paths, encoding
        self._approximate, self._max_k = approximate, max_k
        self._loaded: _Loaded | None = None

    def watch(self, devices: Devices, seconds: float) -> NoReturn:
        """The first load must work. A later change must stay for two polls, since a file may be half written."""
        tried = before = self._stamps()
        self._load(devices)
        while True:
            time.sleep(seconds)
            if (now := self._stamps()) == before != tried:
                tried = now
                try:
                    self._load(devices)
                except Exception as error:  # whatever is wrong with the new one, the old one works
                    self.metrics.loads.labels("failed").inc()
                    self.metrics.stale.set(1)
                    cause = str(error) if isinstance(error, NcfError) else repr(error)
                    warn(f"The change is not served, and the last model stays. {shown(cause)}")
                    with suppress(Exception):  # a damaged run must not hold back today's stock
                        self._renew_rules()
                gc.collect()  # the model that is not served has cycles, and may be gigabytes
            before = now

    def _stamps(self) -> Hashable:
        """With the link's own, so that making it anew tries a failed run again."""
        link = os.path.islink(self._link) and _modified(self._link)  # noqa: PTH114 - it never raises
        return link, _stamp_of_run(self._link), self._stamps_of_rules()

    def _load(self, devices: Devices) -> None:
        started, path, loaded = time.monotonic(), self._link.resolve(), self._loaded
        stamp = _stamp_of_run(path)
        if loaded is None or loaded.stamp != stamp:
            with memory.explained():
                model, run = loading.load(path, Custom(), devices, to_serve=True)
            loaded = _Loaded(path, stamp, RulesReader(model, run.config), run)
        written = max(_modified(path / name) for name in _WATCHED)
        self._switch(loaded, started)
        self.metrics.age.set_function(lambda: time.time() - written)
        self.metrics.loads.labels("served").inc()
        self.metrics.stale.set(0)

    def _renew_rules(self) -> None:
        if self._loaded and self._loaded.rules != self._stamps_of_rules():
            self._switch(self._loaded, time.monotonic())

    def _switch(self, loaded: _Loaded, started: float) -> None:
        paths, stamps = self._paths, self._stamps_of_rules()
        described = {"items": paths["item_features"]} if "item_features" in paths else {}
        allow, block, titles = map(paths.get, ("allow", "block", "titles"))
        with memory.explained():
            rules = loaded.reader.read(described, allow, block, titles, self._encoding)
            if not rules.eligible.any():
                raise DataError(
                    "--allow and --block leave no item to recommend. Check that their files are whole."
                )
            answers = Answers(shown(loaded.path.name), loaded.run, rules, self._approximate)
            answers.warm_up(self._max_k)
        self.answers, self._loaded = answers, loaded._replace(rules=stamps)
        console.note(
            f"Serving {shown(str(loaded.path))} ({loaded.run.checkpoint}) with {rules.eligible.sum():,} eligible "
            f"items, ready after {console.duration(time.monotonic() - started)}."
        )

    def _stamps_of_rules(self) -> Hashable:
        return tuple(map(files.stamp, self._paths.values()))


def _stamp_of_run(path: Path) -> Hashable:
    return files.stamp(path / folder.CONFIG), *(_modified(path / name) for name in _WATCHED)


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.lstat().st_mtime
    return 0
