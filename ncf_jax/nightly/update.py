"""The night as one command. Only its last two steps change what others see: a folder appears, and a link moves."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from ncf_jax import console, files
from ncf_jax.config.data import K_CORE, ReadConfig, take_sources
from ncf_jax.config.machine import DeviceConfig, ResourceConfig
from ncf_jax.config.nightly import UpdateConfig
from ncf_jax.config.settings import flag, refuse_unknown
from ncf_jax.data import arrays, merging
from ncf_jax.data.features import Features
from ncf_jax.data.interactions import Interactions, counted, flat
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, StorageError, warn
from ncf_jax.frame import Frame
from ncf_jax.nightly import record
from ncf_jax.nightly.chain import Chain
from ncf_jax.nightly.erasure import SIDES, Erased
from ncf_jax.nightly.exports import Exports
from ncf_jax.nightly.gate import Gate
from ncf_jax.nightly.record import Record
from ncf_jax.nightly.restart import Restart
from ncf_jax.parallel import processes
from ncf_jax.parallel.devices import Devices
from ncf_jax.readers.item_files import read_ids
from ncf_jax.runs import appending, launch, memory
from ncf_jax.runs.custom import Custom
from ncf_jax.runs.driver import Driver
from ncf_jax.runs.folder import Run
from ncf_jax.serving.ids import as_text
from ncf_jax.version import __version__


@dataclass(frozen=True, repr=False)
class Update:
    """What `ncf.update` has done.

    Attributes:
        run: What the link points at now.
        is_new: False if there was nothing to add or erase.
        deleted: The runs that `keep` removed.
        holding: After an erasure, the older runs that still hold erased ids.
    """

    link: Path
    run: Path
    is_new: bool
    deleted: list[Path]
    holding: list[Path]

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain values, as `--json` prints them."""
        paths = {name: list(map(str, getattr(self, name))) for name in ("deleted", "holding")}
        return {"link": str(self.link), "run": str(self.run), "is_new": self.is_new} | paths

    def __repr__(self) -> str:
        lines = [f"{self.link} now points" if self.is_new else f"Nothing is new, so {self.link} still points"]
        lines[0] += f" at {self.run}"
        lines += [f"Deleted {path}" for path in self.deleted]
        return "\n".join(lines + [f"Still holds erased ids: {path}" for path in self.holding])


def update(
    link: str | PathLike[str],
    data: Any = None,
    *,
    erase_users: Path | Iterable[str | int] | None = None,
    erase_items: Path | Iterable[str | int] | None = None,
    keep: int | None = None,
    force: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Update:
    """Makes a new run of a link's run and new rows, and moves the link to it. Raises `GateError` if the gate refuses.

    Args:
        link: A symbolic link to a run.
        data: Whatever `read` takes or gives. Of files, globs and folders, only the files that are new are read.
        erase_users: Ids to leave out from now on, or the `Path` of a file with one on each line.
        erase_items: The same for items.
        keep: Delete all but so many of the latest runs of this chain.
        force: Move the link even if the gate refuses.
        quiet: Show no progress.
        **settings: Those of `read`, `item_features`, `user_features` and `devices`, and your own code as for `train`.
    """
    own = {name: settings.pop(name) for name in vars(Custom()) if not isinstance(settings.get(name, ""), str)}
    config, custom = UpdateConfig(force=force, keep=keep), Custom.take_from(own)
    described, device_config = take_sources(settings), DeviceConfig(devices=settings.pop("devices", None))
    refuse_unknown(settings, ReadConfig, ResourceConfig)
    reading = {name: settings.pop(name) for name in ReadConfig.names() if name in settings}
    if unusable := sorted(reading.keys() & set(K_CORE)):
        raise ConfigError(f"{flag(unusable[0])} cannot be applied to the new rows alone. Leave it out.")
    named = {"users": erase_users, "items": erase_items}
    ids = {
        side: _read_ids(some, side, reading.get("encoding"))
        for side, some in named.items()
        if some is not None
    }
    if data is None and not (ids or described or keep):
        raise ConfigError("Name the DATA with the new rows, or ids to erase. `ncf status` shows the record.")

    devices, machine = processes.start(device_config), settings | {"devices": device_config.devices}
    with console.silenced(quiet), memory.explained(), Chain.open(files.run_path(link)) as chain:
        erased = Erased.of(chain.erased(), ids)
        exports = Exports.find(data, chain.record.exports, chain.run.config.read.further(reading))
        night = _Night(chain, exports, erased, described, custom, devices, machine)
        night.warn_of_unknown(ids)
        if path := night.make_run(config.force):
            chain.point_at(path)
        chain.unfinished(None)
        deleted = chain.prune(config.keep) if config.keep else []
        holding = [other for other in chain.members() if ids and other != path and _holds(other, erased)]
        return Update(chain.link, path or chain.run.path, bool(path), deleted, holding)


def status(link: str | PathLike[str]) -> Frame:
    """The record that the updates up to this link's run, or to this run, have kept: a row for each day."""
    found = Record.open(Run.open(Path(link)).path)
    return record.table(found.days if found else [])


@dataclass(frozen=True)
class _Night:
    """`described` holds the given files or frames of features, and `machine` the flags that change no model."""

    chain: Chain
    exports: Exports
    erased: Erased
    described: dict[str, Any]
    custom: Custom
    devices: Devices
    machine: dict[str, Any]

    def make_run(self, force: bool) -> Path | None:
        """One that has passed the gate, or None if nothing is new."""
        chain, old = self.chain, self.chain.run
        if self._day is None and not self._has_other_changes:
            return None
        self.custom.require_same(old.custom, self.custom.net(old.config.model, self._split), resuming=True)
        gate = Gate(chain, self.custom, self.devices, force)
        gate.judge_rows(self._day, self._split, len(self.exports.new))
        members = chain.members()
        if finished := [path for path, other in members.items() if other.inputs == self._inputs]:
            return finished[-1]
        memory.release()
        if not self._train(path := chain.unfinished(self._inputs)):
            return None
        gate.judge_run(path)

        name = chain.free_name(gate.last_date or str(datetime.now(UTC).date()))
        number = 1 + max(other.number for other in [chain.record, *members.values()])
        kept = gate.record(name), self.exports.taken, self.erased.hashes
        return chain.add(path, Record(chain.record.chain, name, number, self._inputs, *kept))

    def warn_of_unknown(self, ids: dict[str, Vocabulary]) -> None:
        """A header or another spelling would otherwise erase nothing without a word."""
        earlier = Erased.of([self.chain.record.erased], {})
        for side, some in ids.items():
            owners = filter(None, [self._split, self._split.negative_events])
            is_unknown = earlier.keeps(side, some)
            for owner in owners:
                is_unknown &= getattr(owner, side).rows(some) == UNKNOWN
            if unknown := some.where(is_unknown):
                warn(
                    f"{self.chain.link} lacks {len(unknown):,} of the {counted(len(some), side[:-1])} to erase, such "
                    f"as {unknown[0]!r}. Check the spelling. They will be left out of later rows too."
                )

    def _train(self, path: Path) -> bool:
        """False if the rows turn out to be nothing new."""
        start = Restart({}, self.chain.run, None if self._erases else self._split, self._features)
        whole, given = None, dict(self.machine)
        try:
            Run.open(path).split()
        except StorageError:  # it has not been begun, or its data was never written whole
            files.remove(path)
            day = merging.no_rows(self._split, self._read_config) if self._day is None else self._day
            whole = merging.merged(self._split, day, self.chain.scratch / "merged")
            if not (merging.count_new(whole) or self._has_other_changes):
                return False
            whole = self.erased.from_log(whole, self.chain.scratch / "erased")
            whole, given = replace(whole, source=f"{self.chain.link}, updated"), start.given() | given
        with launch.job(path, whole, given, self.custom, self.devices, overwrite=False, start=start) as job:
            Driver(job).train()
        return True

    @cached_property
    def _split(self) -> Split:
        return self.chain.run.split()

    @property
    def _read_config(self) -> ReadConfig:
        return ReadConfig.pick(vars(self.exports.config))

    @cached_property
    def _day(self) -> Interactions | None:
        exports = self.exports
        if exports.new and not self.chain.record.exports and self._split.train.times is None:
            exports = exports.without_history(self._split, self.erased)
        day = exports.read()
        exports.require_unchanged()
        if day is None:
            return None
        console.note(day.describe())
        appending.require_alike(day, self.chain.run, self._split)
        rest = self.erased.from_log(day, self.chain.scratch / "day")
        if dropped := len(day.entries) - len(rest.entries):
            console.note(f"Left out: {counted(dropped, 'row')} of erased users and items")
        return rest if len(rest) or rest.negative_events else None

    @cached_property
    def _features(self) -> dict[str, Features]:
        split, day = self._split, self._day or merging.no_rows(self._split, self._read_config)
        ids = {side: getattr(split, side).union(getattr(day, side)) for side in self.described}
        log = replace(day, source=str(self.chain.link), **ids)
        config = self.chain.run.config
        options = {"may_be_partial": True, "for_cold_items": config.evaluation.items == "cold"}
        found = appending.features(self.described, split.features, log, config.features, **options)
        return {side: self.erased.from_features(features) for side, features in found.items()}

    @cached_property
    def _erases(self) -> bool:
        return any(self.erased.hashes.values()) and self.erased.occur_in(self._split)

    @cached_property
    def _has_other_changes(self) -> bool:
        """Whether something but rows is new."""
        if any(self.erased.hashes[side] != self.chain.record.erased.get(side, []) for side in SIDES):
            return True
        return any(
            side not in self._split.features
            or self._features[side].without_blanks().fingerprint()
            != self._split.features[side].without_blanks().fingerprint()
            for side in self.described
        )

    @cached_property
    def _inputs(self) -> str:
        """With the same ones, an unfinished run goes on."""
        rows = {} if self._day is None else arrays.checksums(flat(self._day))
        others = self.chain.run.id, self._read_config, self.erased.hashes, __version__
        features = {side: self._features[side].fingerprint() for side in self.described}
        return arrays.fingerprint(rows | features | {"others": repr(others)})[:16]


def _read_ids(ids: Any, side: str, encoding: str | None) -> Vocabulary:
    if isinstance(ids, str):  # which could be an id or a file
        raise ConfigError(f"erase_{side}= takes a list of ids, or a pathlib.Path of a file with them.")
    return Vocabulary.of(read_ids(ids, encoding) if isinstance(ids, Path) else as_text(ids, f"erase_{side}="))


def _holds(path: Path, erased: Erased) -> bool:
    """One that cannot be read may."""
    try:
        return erased.occur_in(Run.open(path).split())
    except StorageError:
        return True
