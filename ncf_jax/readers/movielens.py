"""MovieLens by name: downloaded once, checked, and kept in the user's cache."""

import os
import ssl
from pathlib import Path
from types import SimpleNamespace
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


def archive(name: str) -> Path:
    import pooch
    import requests

    pooch.get_logger().setLevel("WARNING")  # its notes would ignore --quiet
    folder, file_name = files.cache_folder(), f"{name}.zip"
    address = f"{(os.environ.get('NCF_MOVIELENS_URL') or ADDRESS).rstrip('/')}/{file_name}"
    by_hand = f"get {address} in another way, and give the path of that file in place of {name}"
    with files.writing(folder / file_name):
        try:
            return Path(pooch.retrieve(address, CHECKSUMS[name], file_name, folder, downloader=_download))
        except requests.RequestException as error:
            remedy = "Try again when online"
            if isinstance(error, requests.exceptions.SSLError):
                remedy = "Set SSL_CERT_FILE to a bundle that has the server's certificate"
            raise DataError(
                f"Cannot download {name} ({error}). {remedy}; or {by_hand}; or leave out the data to train on "
                "the demo set."
            ) from error
        except ValueError as error:
            raise DataError(
                f"The download of {name} does not have the expected checksum. Try again; or {by_hand}."
            ) from error


def _download(address: str, partial: str, *_: Any) -> None:
    import pooch

    console.note(f"{LICENCE}.\nDownloading {address} to {Path(partial).parent}")
    with console.progress("Downloading", 1) as advance:

        def update(size: int) -> None:
            bar.done += size
            advance(bar.done / max(bar.done, bar.total, 1), "")

        bar = SimpleNamespace(done=0, update=update, reset=lambda: None, close=lambda: None)
        # The system's certificates, which a company's proxy needs, and not the ones that come with requests.
        trusted = ssl.get_default_verify_paths().cafile or True
        pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 18, verify=trusted)(address, partial, None)
