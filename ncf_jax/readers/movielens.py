"""MovieLens by name: downloaded once, checked, and kept in the user's cache."""

import os
import ssl
from collections.abc import Iterator
from pathlib import Path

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
        with partial.open("wb") as file:
            file.writelines(_download(name, address, by_hand))
        if files.checksum(partial) != CHECKSUMS[name]:
            raise DataError(
                f"The download of {name} does not have the expected checksum. Try again; or {by_hand}."
            )
    return path


def _download(name: str, address: str, by_hand: str) -> Iterator[bytes]:
    """The caller writes the blocks, so that a fault of the disk is not taken for the network's."""
    from http.client import HTTPException
    from urllib.request import urlopen

    try:
        with urlopen(address, timeout=TIMEOUT_SECONDS) as response:
            size, done = int(response.headers.get("Content-Length") or 0), 0
            with console.progress("Downloading", size or LARGEST_BYTES) as advance:
                while block := response.read(1 << 18):
                    advance(done := done + len(block), f"{done / 1e6:.0f} MB")
                    if max(size, done) > LARGEST_BYTES:
                        raise ValueError("it is far larger than any MovieLens archive")
                    yield block
        if done < size:
            raise ConnectionError(f"the connection broke after {done:,} of {size:,} bytes")
    except (OSError, HTTPException, ValueError) as error:
        remedy = "Try again when online"
        if isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
            remedy = (
                "Python does not trust the server's certificate. Set SSL_CERT_FILE to a bundle that has it"
            )
        raise DataError(
            f"Cannot download {name} ({error}). {remedy}; or {by_hand}; or leave out the data to train on the demo set."
        ) from error
