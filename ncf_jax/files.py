"""Files that appear whole or not at all, and that show when they are damaged."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import Any

from ncf_jax.errors import ConfigError, StorageError

PARTIAL = ".partial-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DamagedError(StorageError):
    """A stored file is missing or is not what was written."""


def unreadable(path: Path, error: OSError) -> StorageError:
    """A file that is there may be sound, whatever keeps it from being read now."""
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        return DamagedError(f"{path} cannot be read ({error.strerror})")
    return StorageError(
        f"{path} cannot be read ({error.strerror}). Check the disk and your rights, and try again."
    )


def local_path(path: str | os.PathLike[str]) -> Path:
    """The path of a run or an output as the user gave it, with `~` expanded. A URL is refused."""
    # `Path` has already turned gs://bucket into gs:/bucket, so one slash is enough.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise ConfigError(
            f"{path} is a URL, and only local paths can be used here. "
            "Choose a local folder and copy it afterwards, or mount the bucket."
        )
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise ConfigError(f"There is no home folder for the ~ in {path}. Give the full path.") from error


def run_path(path: str | os.PathLike[str]) -> Path:
    """Like `local_path`, for a folder that checkpoints will be written to."""
    folder = local_path(path)
    # TensorStore, which writes Orbax's arrays, takes a backslash for a separator on every system, and keeps
    # names that end in .__lock for itself. Orbax takes gs:/ anywhere in a path for the start of a URL.
    whole = os.path.realpath(folder)
    if found := re.search(r"\\|\.__lock(?=/|$)|gs:(?=/|$)", whole):
        what = "a backslash" if found[0] == "\\" else f"a name that ends in {found[0]}"
        raise ConfigError(
            f"Checkpoints cannot be stored in {whole}, because that path holds {what}. Choose another folder."
        )
    return folder


def refresh(path: Path) -> None:
    """Makes what another host has just written at `path` visible on this one.

    NFS remembers for up to a minute that a name was missing, unless the folder that holds it is listed.
    """
    path = path.absolute()
    for folder in [*reversed(path.parents), path]:
        with suppress(OSError), os.scandir(folder) as entries:
            next(entries, None)


def stamp(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """Changes when a file is written or replaced. What is no regular file has none."""
    with suppress(OSError, ValueError, RuntimeError):
        if S_ISREG((status := Path(path).expanduser().stat()).st_mode):
            return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    return None


def is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. It tells only the file's owner and root."""
    if sys.platform == "linux":
        with suppress(OSError), path.expanduser().open("rb") as file:
            # A writer that comes now would send a fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            try:
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                return True
    return False


def cache_folder() -> Path:
    if folder := os.environ.get("NCF_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ncf_jax"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a name to write a file or folder under, and renames it to `path` when the block ends.

    A file at `path` is replaced, and keeps its permissions. A folder with anything in it is not replaced.
    """
    private = _beside(path)  # nobody else reads it before it has its permissions
    try:
        with writing(path):
            private.mkdir(mode=0o700, parents=True)
            yield (partial := private / path.name)
            flush(partial)
            _copy_permissions(path, partial)
            partial.replace(path)
            flush(path.parent, below=False)
    finally:
        remove(private)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Like `atomic`, but an old folder makes way, and only once the new one is whole."""
    folder = folder.resolve()
    old = None
    try:
        with atomic(folder) as partial:
            yield partial
            if folder.exists():
                _copy_permissions(folder, partial)
                old = folder.rename(_beside(folder))
    finally:
        if old and folder.exists():
            remove(old)
        elif old:
            old.rename(folder)


def _copy_permissions(old: Path, new: Path) -> None:
    """The mode, access list, group and owner of `old` and of all below it, as far as this user may set them."""
    for path in [*new.rglob("*"), new]:
        before = old / path.relative_to(new)
        with suppress(OSError):  # there is no such file, or the file system or the user's rights refuse
            status = before.stat()
            shutil.copystat(before, path)
            os.utime(path)
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write into an error that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in NO_ROOM
        remedy = "Free some space and run the same command again." if full else "Choose another place."
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def require_room(folder: Path, size: int) -> None:
    """Raises what the system would if `size` bytes were written there, where it can tell beforehand."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                os.posix_fallocate(probe.fileno(), 0, size)
            except OSError as error:
                if error.errno in NO_ROOM:
                    raise


def remove(path: Path) -> None:
    if os.path.isdir(path) and not path.is_symlink():  # noqa: PTH112 - Path.is_dir raises on bad names
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Removes a folder so that no reader, and no kill, ever leaves half of it under its name."""
    if os.path.lexists(path):
        with writing(path):
            remove(path.rename(_beside(path)))


def flush(path: Path, *, below: bool = True) -> None:
    """Waits until `path`, and whatever is below it, would survive a power cut."""
    for entry in [*(path.rglob("*") if below else ()), path]:
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _beside(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}-{path.name[-50:]}")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of every file below `folder`, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def verify(folder: Path, expected: Mapping[str, str]) -> None:
    for name, digest in expected.items():
        try:
            found = checksum(folder / name)
        except OSError as error:
            raise unreadable(folder / name, error) from error
        if found != digest:
            raise DamagedError(f"{folder / name} is damaged (its checksum does not match)")


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def write_sealed(path: Path, content: Mapping[str, Any]) -> None:
    """Writes JSON that carries its own checksum."""
    content = json.loads(json.dumps(content))
    with atomic(path) as partial:
        partial.write_text(json.dumps({**content, "checksum": _digest(content)}, indent=2) + "\n")


def read_sealed(path: Path, *, newest_format: int) -> dict[str, Any]:
    """Reads what `write_sealed` wrote, whose `format` must be one that this release knows."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        raise DamagedError(f"{path} is damaged (it is not valid JSON)") from error
    if not isinstance(content, dict) or content.pop("checksum", None) != _digest(content):
        raise DamagedError(f"{path} is damaged or was edited (its checksum does not match)")
    if content["format"] > newest_format:
        raise StorageError(
            f"{path} has format {content['format']}, and this release reads up to {newest_format}. "
            "Upgrade ncf_jax."
        )
    return content
