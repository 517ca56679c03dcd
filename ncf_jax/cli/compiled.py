"""JAX's compilation cache, which the command turns on for its own process. The library never does."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ncf_jax import files

MOST_PROGRAMS = 2000
_SETTING = "JAX_COMPILATION_CACHE_DIR"


def enable() -> None:
    """The cache holds machine code, so it is kept where only this user can write."""
    if _SETTING in os.environ or "jax" in sys.modules:
        return
    with suppress(OSError, RuntimeError):
        if len(list(_folder().glob("*"))) > MOST_PROGRAMS:
            files.remove(_folder())
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        status = _folder().stat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            os.environ[_SETTING] = str(_folder())
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def clear_if_damaged(warning: str) -> bool:
    """Empties our cache if the warning is about it, since JAX never replaces an entry that a kill cut short."""
    if "persistent compilation cache entry" not in warning or os.getenv(_SETTING) != str(_folder()):
        return False
    for entry in _folder().glob("*"):
        with suppress(OSError):
            entry.unlink()
    return True


def _folder() -> Path:
    return files.cache_folder() / "compiled"
