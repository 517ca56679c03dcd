"""Which of the given sources a chain has not taken in yet. A file is known by its content, whatever its name."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any

from ncf_jax import console, files
from ncf_jax.config.data import ReadConfig
from ncf_jax.data import arrays, merging
from ncf_jax.data.interactions import PARTS, Interactions, flat
from ncf_jax.data.splits import Split
from ncf_jax.errors import DataError, warn
from ncf_jax.nightly.erasure import Erased
from ncf_jax.readers import archives, reading, sources
from ncf_jax.readers.table import EmptyError, File

# What programs call a file until they have written all of it.
_UNFINISHED = re.compile(r".*(\.(tmp|temp|part|partial|filepart|crdownload|_copying_)|~)", re.IGNORECASE)


@dataclass(frozen=True)
class Exports:
    """`new` holds the sources by their hashes, and `taken` is what the next record will say of all."""

    new: dict[str, Any]
    taken: dict[str, Any]
    config: ReadConfig

    @classmethod
    def find(cls, data: Any, taken: dict[str, Any], config: ReadConfig) -> "Exports":
        paths = [] if data is None else data if isinstance(data, list | tuple) else [data]
        if reading.is_read(data) or not all(isinstance(path, str | os.PathLike) for path in paths):
            day = _read(data, config)
            digest = arrays.fingerprint(arrays.checksums(flat(day)))
            return cls({} if digest in taken else {digest: day}, taken | {digest: None}, config)
        new: dict[str, File] = {}
        taken, stamps = dict(taken), {tuple(stamp) for stamp in taken.values() if stamp}
        for file in (file for path in paths for file in sources.find(os.path.expanduser(path))):  # noqa: PTH111
            if (stamp := files.stamp(file.path)) in stamps:
                continue
            if not stamp:
                raise DataError(f"{file.name} is no regular file. Write the export to one, and name that.")
            if _UNFINISHED.fullmatch(file.path.name) or files.is_open_for_writing(file.path):
                warn(f"{file.name} is still being written, so it is left for the next update.")
                continue
            with archives.readable(file.name):
                digest = arrays.fingerprint({"": files.checksum(file.path), **file.partitions})
            if digest not in new:  # or the stamp would be that of a copy, and not of the file that is read
                new |= {} if digest in taken else {digest: file}
                taken[digest] = stamp
        return cls(new, taken, config)

    def without_history(self, split: Split, erased: Erased) -> "Exports":
        """Without the sources whose pairs a run has all, or has erased. Without times, nothing else tells."""

        def is_history(source: Any) -> bool:
            if (day := replace(self, new={"": source}).read()) is None:
                return True
            rows = split.users.rows(day.users), split.items.rows(day.items)
            users, items = erased.keeps("users", day.users), erased.keeps("items", day.items)
            pairs = day.pairs.where(users[day.pairs.users()] & items[day.pairs.items])
            return bool(len(pairs) and merging.found_in(split, PARTS, pairs, *rows).pair.all())

        with console.silenced():
            return replace(
                self, new={key: source for key, source in self.new.items() if not is_history(source)}
            )

    def read(self) -> Interactions | None:
        """The new sources as one log, or None if they have no rows, as on a holiday."""
        found = list(self.new.values())
        if not found or not isinstance(found[0], File):
            return found[0] if found else None
        try:
            return _read(found, self.config)
        except EmptyError as error:
            warn(str(error))
            return None

    def require_unchanged(self) -> None:
        for digest, file in self.new.items():
            if isinstance(file, File) and files.stamp(file.path) != self.taken[digest]:
                raise DataError(
                    f"{file.name} changed while it was read. Run the same command once it is whole."
                )


def _read(source: Any, config: ReadConfig) -> Interactions:
    day = reading.read(source, config, has_targets=True, is_appended=True)
    day.verify()
    return replace(day, read_config=ReadConfig.pick(vars(day.read_config)))
