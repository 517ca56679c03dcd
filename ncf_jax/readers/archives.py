"""Compressed files and zip archives, recognised by content. Their checksums are verified."""

import os
import stat
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.table import File
from ncf_jax.readers.workspace import Workspace

_DAMAGE = (OSError, EOFError, ValueError, OverflowError, zipfile.BadZipFile)
# By name, since the decompressors that xopen uses differ between platforms, and share no base class.
_DECOMPRESSOR_ERRORS = ("error", "IsalError", "LZMAError", "ZstdError")


def start_of(file: File) -> bytes:
    with readable(file.name), file.path.open("rb") as stream:
        return stream.read(512)


def is_zip(file: File) -> bool:
    return start_of(file).startswith((b"PK\x03\x04", b"PK\x05\x06"))


def unpack(file: File, workspace: Workspace) -> File:
    """A plain file that can be read many times: the same, or a copy from a pipe or a compressed file."""
    from xopen import xopen

    with readable(file.name):
        mode = file.path.stat().st_mode
        pipe = file.path.open("rb") if stat.S_ISFIFO(mode) else None
    if pipe:
        with pipe:
            file = replace(file, path=_copy(file.name, pipe, limits.UNPACKED_CEILING_BYTES, workspace))
    elif not stat.S_ISREG(mode):
        raise DataError(f"{file.name} is not a file or a pipe. Check the path.")
    packed_bytes = file.path.stat().st_size
    for _ in range(limits.PACKING_DEPTH + 1):
        with readable(file.name):
            descriptor = os.open(file.path, os.O_RDONLY)  # which has no name for xopen to trust
        with os.fdopen(descriptor, "rb") as packed, xopen(packed, "rb", threads=0) as stream:
            if stream is packed:
                return file
            file = replace(file, path=_copy(file.name, stream, packed_bytes, workspace))
    raise DataError(
        f"{file.name} is compressed more than {limits.PACKING_DEPTH} times over. Unpack it first."
    )


def members(file: File) -> dict[str, int]:
    """The unpacked size of each file in a zip archive."""
    with unpacking(file.name), zipfile.ZipFile(file.path) as archive:
        return {entry.filename: entry.file_size for entry in archive.infolist() if entry.filename[-1:] != "/"}


def extract(file: File, names: Iterable[str], workspace: Workspace) -> Iterator[File]:
    """Each member under a scratch name, so that its own name cannot lead anywhere."""
    with unpacking(file.name):
        archive = zipfile.ZipFile(file.path)  # only once, since it parses the list of all members
    with archive:
        for name in names:
            with unpacking(file.name):
                stream = archive.open(name)
            with stream:
                path = _copy(f"{file.name}/{name}", stream, file.path.stat().st_size, workspace)
            yield File(f"{file.name}/{name}", path)


@contextmanager
def unpacking(name: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except RuntimeError as error:  # which is how zipfile refuses both
        raise DataError(f"{name} needs a password or an unusual decompressor. Unpack it first.") from error
    except Exception as error:
        if not isinstance(error, _DAMAGE) and type(error).__name__ not in _DECOMPRESSOR_ERRORS:
            raise
        raise DataError(f"{name} is truncated or damaged ({error}). Copy or download it again.") from error


@contextmanager
def readable(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"{name} cannot be read ({error.strerror}). Check the path and its permissions."
        ) from error


def _copy(name: str, stream: IO[bytes], packed_bytes: int, workspace: Workspace) -> Path:
    path = workspace.new_path()
    with path.open("wb") as copy:
        while True:
            with unpacking(name):
                block = stream.read(1 << 20)
            if not block:
                return path
            copy.write(block)
            limits.check_unpacked(name, packed_bytes, copy.tell())
