"""Keeps the answers up to date with the run that a path leads to, and with the files of the rules."""

import gc
import os
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ncf_jax import console, files
from ncf_jax.config.serving import ServerConfig
from ncf_jax.errors import NcfError, warn
from ncf_jax.frame import shown
from ncf_jax.parallel.devices import Devices
from ncf_jax.runs import folder, loading, memory
from ncf_jax.runs.custom import Custom
from ncf_jax.server.answers import Answers
from ncf_jax.server.browsing import with_demo_catalogue
from ncf_jax.server.metrics import Metrics
from ncf_jax.serving.rules import Rules, RulesReader

Stamps = tuple[tuple[int, ...] | None, ...]


class _Loaded(NamedTuple):
    path: Path
    stamp: Hashable
    reader: RulesReader
    run: loading.RunInfo
    rules: Stamps = ()  # the stamps of their files


@dataclass
class Watcher:
    """`answers` is None until the first load. A request takes it once, and so meets one model and one set of rules."""

    link: Path
    paths: Mapping[str, Path]
    encoding: str | None
    approximate: float | None
    config: ServerConfig
    modules: Mapping[str, Any] = field(default_factory=dict)  # the user's own, for the runs that need them
    answers: Answers | None = None
    metrics: Metrics = field(default_factory=Metrics)
    _loaded: _Loaded | None = None

    def watch(self, devices: Devices) -> NoReturn:
        """The first load must work. A later change must stay for two polls, since a file may be half written."""
        tried = before = self._stamps()
        self._load(devices)
        while True:
            time.sleep(self.config.poll_seconds)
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
        link = os.path.islink(self.link) and _modified(self.link)  # noqa: PTH114 - it never raises
        return link, _stamp_of_run(self.link), self._stamps_of_rules()

    def _load(self, devices: Devices) -> None:
        started, path, loaded = time.monotonic(), self.link.resolve(), self._loaded
        stamp = _stamp_of_run(path)
        if loaded is None or loaded.stamp != stamp:
            with memory.explained():
                (own,) = Custom.choices(self.modules, folder.Run.open(path).custom)
                model, run = loading.load(path, Custom.take_from(own), devices, to_serve=True)
            loaded = _Loaded(path, stamp, RulesReader(model, run.config), run)
        written = max(map(_modified, _files_of_run(path)))
        self._switch(loaded, started)
        self.metrics.age.set_function(lambda: time.time() - written)
        self.metrics.loads.labels("served").inc()
        self.metrics.stale.set(0)

    def _renew_rules(self) -> None:
        if self._loaded and self._loaded.rules != self._stamps_of_rules():
            self._switch(self._loaded, time.monotonic())

    def _switch(self, loaded: _Loaded, started: float) -> None:
        with memory.explained():
            rules, stamps = self._read_rules(loaded.reader)
            rules = with_demo_catalogue(rules, loaded.run)
            answers = Answers(shown(loaded.path.name), loaded.run, rules, self.approximate)
            answers.warm_up(self.config.max_k)
        self.answers, self._loaded = answers, loaded._replace(rules=stamps)
        console.note(
            f"Serving {shown(str(loaded.path))} ({loaded.run.checkpoint}) with {rules.eligible.sum():,} eligible "
            f"items, ready after {console.duration(time.monotonic() - started)}."
        )

    def _read_rules(self, reader: RulesReader) -> tuple[Rules, Stamps]:
        """Reads the files again until none has changed meanwhile. No file is opened after this."""
        described = {"items": self.paths["item_features"]} if "item_features" in self.paths else {}
        allow, block, titles = map(self.paths.get, ("allow", "block", "titles"))
        while True:
            stamps = self._stamps_of_rules()
            self._wait_for_writers(stamps)
            rules = reader.read(described, allow, block, titles, self.encoding)
            rules.catalogue.read_all()
            if stamps == self._stamps_of_rules():
                return rules, stamps

    def _wait_for_writers(self, stamps: Stamps) -> None:
        """A served file that is written over, as by `cp` or `>`, is whole only when its writer closes it."""
        served = self._loaded.rules if self._loaded else ()
        for path, now, before in zip(self.paths.values(), stamps, served, strict=False):
            if now and before and now != before and now[:2] == before[:2] and files.is_open_for_writing(path):
                console.note(f"Waiting until {shown(path)} is closed by the program that writes it.")
                self.metrics.stale.set(1)
                while files.is_open_for_writing(path):
                    time.sleep(self.config.poll_seconds)

    def _stamps_of_rules(self) -> Stamps:
        return tuple(map(files.stamp, self.paths.values()))


def _files_of_run(path: Path) -> list[Path]:
    """Without an export, and without a log or a list that the user keeps in the run's folder."""
    found = [path / folder.CONFIG, path / folder.NO_RERANKER]
    for parent, folders, names in os.walk(path):
        if parent == str(path):
            folders[:] = [name for name in folders if not name.startswith((folder.EXPORT, files.PARTIAL))]
        else:
            found += [Path(parent, name) for name in names]
    return found


def _stamp_of_run(path: Path) -> Hashable:
    return frozenset(map(files.stamp, _files_of_run(path)))


def _modified(path: Path) -> float:
    with suppress(OSError):
        return path.lstat().st_mtime
    return 0
