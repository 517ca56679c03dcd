"""MovieLens by name: downloaded once, checked, and kept in the user's cache."""

import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ncf_jax import console, files
from ncf_jax.errors import DataError

ADDRESS = "https://files.grouplens.org/datasets/movielens"
CHECKSUMS = {
    "ml-100k": "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "ml-1m": "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "ml-20m": "96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3",
    "ml-25m": "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa",
    "ml-32m": "e4a68655d7386b8f95f2f2424b2ff975dfdd15ffd59e0d864a14dca43e99d6ee",
}
LICENCE = (
    "MovieLens is by GroupLens, and its licence is for research: cite Harper and Konstan (2015), and ask "
    "before any commercial use or redistribution. The README in the archive has the terms"
)
LARGEST_BYTES = 1_000_000_000
TIMEOUT_SECONDS = 30


def archive(name: str) -> Path:
    path = files.cache_folder() / f"{name}.zip"
    with files.writing(path):
        if path.is_file() and files.checksum(path) == CHECKSUMS[name]:
            return path
    address = f"{(os.environ.get('NCF_MOVIELENS_URL') or ADDRESS).rstrip('/')}/{name}.zip"
    by_hand = f"get {address} in another way, and give the path of that file in place of {name}"
    console.note(
        f"{LICENCE}.\nDownloading {address} to {path}{', which is damaged' if path.exists() else ''}"
    )
    with files.atomic(path) as partial:
        try:
            _download(address, partial)
        except _Failed as error:
            remedy = "Try again when online"
            if isinstance(getattr(error.__cause__, "reason", None), ssl.SSLCertVerificationError):
                remedy = "Python does not trust the server's certificate. Set SSL_CERT_FILE to a bundle that has it"
            raise DataError(
                f"Cannot download {name} ({error}). {remedy}; or {by_hand}; "
                "or leave out the data to train on the demo set."
            ) from error
        if files.checksum(partial) != CHECKSUMS[name]:
            raise DataError(
                f"The download of {name} does not have the expected checksum. Try again; or {by_hand}."
            )
    return path


class _Failed(Exception):
    """The network's fault, as opposed to the disk's."""


def _download(address: str, path: Path) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    def attempt(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (OSError, HTTPException, ValueError) as error:
            raise _Failed(str(error)) from error

    with attempt(lambda: urlopen(address, timeout=TIMEOUT_SECONDS)) as response, path.open("wb") as file:
        size = attempt(lambda: int(response.headers.get("Content-Length") or 0))
        with console.progress("Downloading", size or LARGEST_BYTES) as advance:
            while block := attempt(lambda: response.read(1 << 18)):
                file.write(block)
                advance(file.tell(), f"{file.tell() / 1e6:.0f} MB")
                if max(size, file.tell()) > LARGEST_BYTES:
                    raise _Failed("it is far larger than any MovieLens archive")
        if file.tell() < size:
            raise _Failed(f"the connection broke after {file.tell():,} of {size:,} bytes")
