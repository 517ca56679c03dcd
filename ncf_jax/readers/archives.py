"""Compressed files and zip archives, recognised by content. Python's own modules verify their checksums."""

import bz2
import gzip
import lzma
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.table import File
from ncf_jax.readers.workspace import Workspace

_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_FAULTS = (
    *(OSError, EOFError, ValueError, OverflowError, RuntimeError, struct.error),
    *(zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)


def start_of(file: File) -> bytes:
    with readable(file.name), file.path.open("rb") as stream:
        return stream.read(512)


def is_zip(file: File) -> bool:
    return start_of(file).startswith((b"PK\x03\x04", b"PK\x05\x06"))


def unpack(file: File, workspace: Workspace) -> File:
    """A plain file that can be read many times: the same, or a copy from a pipe or a compressed file."""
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
        start = start_of(file)
        opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
        if opener is None:
            return file
        with opener(file.path) as stream:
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
            if archive.getinfo(name).flag_bits & 1:
                raise DataError(f"{file.name} needs a password. Unpack it first.")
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
    except _FAULTS as error:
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
