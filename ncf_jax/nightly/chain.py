"""A link, and the runs that `ncf update` has made for it. They lie beside the run that it points at."""

import fcntl
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from ncf_jax import console, files
from ncf_jax.errors import StorageError, warn
from ncf_jax.nightly.record import Record
from ncf_jax.runs import folder
from ncf_jax.runs.folder import Run

_DISPENSABLE = re.compile(rf"{folder.EXPORT}|{folder.TENSORBOARD}|\.DS_Store|{re.escape(files.PARTIAL)}.*")


@dataclass(frozen=True)
class Chain:
    """`run` is the one that the link pointed at when the chain was opened, and `record` is that run's."""

    link: Path
    run: Run
    record: Record
    work: Path  # a hidden folder for the unfinished run, and for whatever is on its way out

    @classmethod
    @contextmanager
    def open(cls, link: Path) -> Iterator["Chain"]:
        """Makes this process the only one that updates the link, until the block or the process ends."""
        _require_link(link)
        runs = Run.open(Path(os.path.realpath(link))).path.parent
        name = os.path.relpath(link.parent.resolve() / link.name, runs)
        with files.writing(work := runs / f".update-{quote(name, safe='')}"):
            work.mkdir(exist_ok=True)
            lock = (work / "lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(f"Another process is updating {link}. Wait for it to end.") from None
            run = Run.open(link.resolve())  # which that process may have moved meanwhile
            record = Record.open(run.path) or Record([""], "")
            if (record.chain[0], record.name) != (name, run.path.name):
                record = replace(record, chain=[name, run.path.name, run.id], name=run.path.name, number=0)
            chain = cls(link, run, record, work)
            files.remove(chain.scratch)
            try:
                with files.writing(work):
                    chain.scratch.mkdir()
                yield chain
            finally:
                files.remove(chain.scratch)

    @property
    def scratch(self) -> Path:
        return self.work / "scratch"

    def members(self) -> dict[Path, Record]:
        """Oldest first, with those that the link was moved back from. A copy of one is none."""
        chain, found = self.record.chain, {}
        _, first, first_id = chain
        with suppress(StorageError, OSError):
            if not (path := self.run.path.with_name(first)).is_symlink() and Run.open(path).id == first_id:
                found[path] = Record(chain, first)
        found |= {
            path: other for path, other in self._records() if (other.chain, other.name) == (chain, path.name)
        }
        return dict(sorted(found.items(), key=lambda member: member[1].number))

    def erased(self) -> list[dict[str, list[int]]]:
        """By any update of this link, also if it has since been pointed at a copy or at a run trained anew."""
        others = (other for _, other in self._records() if other.chain[0] == self.record.chain[0])
        return [record.erased for record in (self.record, *others)]

    def unfinished(self, inputs: str | None) -> Path:
        """The folder of the run with these inputs. One that was begun with others is removed."""
        path = self.work / f"run-{inputs}"
        for other in set(self.work.glob("run-*")) - {path}:
            self._remove(other)
        return path

    def free_name(self, date: str) -> str:
        names = (f"{self.link.name}-{date}" + f".{number}" * (number > 1) for number in itertools.count(1))
        return next(name for name in names if not os.path.lexists(self.run.path.with_name(name)))

    def add(self, finished: Path, record: Record) -> Path:
        record.save(finished)
        with files.writing(path := self.run.path.with_name(record.name)):
            finished.rename(path)
            files.flush(path.parent, below=False)
        return path

    def point_at(self, path: Path) -> None:
        """In one step. A relative link stays relative."""
        link, new = self.link, self.link.with_name(f"{files.PARTIAL}{self.link.name}")
        if not link.is_symlink() or link.resolve() != self.run.path:
            raise StorageError(
                f"{link} was changed during the update, so it is left alone. {path} is finished."
            )
        with files.writing(link):
            new.unlink(missing_ok=True)
            new.symlink_to(
                path if link.readlink().is_absolute() else os.path.relpath(path, link.parent.resolve())
            )
            new.replace(link)
            files.flush(link.parent, below=False)

    def prune(self, keep: int) -> list[Path]:
        """Deletes all but `keep - 1` of the runs before the link's own, unless they have another use.

        Those that the link was moved back from go first, since the others are the ones to fall back on.
        """
        members, current, deleted = self.members(), self.link.resolve(), []
        if current not in members:
            return []
        neighbours = [*self.link.parent.iterdir(), *current.parent.iterdir()]
        links = {Path(os.path.realpath(entry)): entry for entry in neighbours if entry.is_symlink()}
        ancestors = {day.run for day in members[current].days}
        older = list(itertools.takewhile(lambda path: path != current, members))
        older.sort(key=lambda path: path.name in ancestors)
        for path in older[: max(len(older) + 1 - keep, 0)]:
            foreign = [name for name in folder.foreign_files(path) if not _DISPENSABLE.fullmatch(name)]
            if path in links:
                console.note(f"{path} is kept, since {links[path]} points at it.")
            elif foreign:
                warn(
                    f"{path} is kept, since it holds {foreign[0]}, which is no part of a run. Move that away."
                )
            else:
                self._remove(path)
                deleted.append(path)
        return deleted

    def _records(self) -> Iterator[tuple[Path, Record]]:
        for path in self.run.path.parent.iterdir():
            with suppress(StorageError, OSError):
                if not path.is_symlink() and (record := Record.open(path)):
                    yield path, record

    def _remove(self, path: Path) -> None:
        """What a kill leaves of it lies where the next update removes it."""
        with files.writing(path):
            files.remove(path.rename(self.scratch / f"removed-{path.name}"))


def _require_link(link: Path) -> None:
    if os.path.islink(link):  # noqa: PTH114 - it never raises
        return
    if folder.is_run(link):
        name = "latest" if link.name == "current" else "current"
        command = shlex.join(["ln", "-s", link.resolve().name, str(link.resolve().with_name(name))])
        raise StorageError(
            f"{link} is a run, and an update changes no run: it moves a link. Make one with `{command}`, and "
            "update and serve that."
        )
    what = "is not a symbolic link" if os.path.lexists(link) else "does not exist"
    raise StorageError(
        f"{link} {what}. Begin with `ncf train DATA --out {link.parent / 'first'}` and `ln -s first {link}`."
    )
