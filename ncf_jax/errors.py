"""The errors and warnings that users see. Each names its cause and what to do next."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec

_MESSAGES_REMEMBERED = 16
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


class NcfError(Exception):
    """Something that the user can put right. The command prints it and exits with 2."""


class ConfigError(NcfError, ValueError):
    """A setting or an argument is wrong."""


class DataError(NcfError, ValueError):
    """The data cannot be read, or cannot be used as asked."""


class StorageError(NcfError):
    """A run or a store is missing, damaged, in use or too new, or cannot be written."""


class TrainingError(NcfError):
    """Training cannot go on. The run keeps its last good checkpoint."""


class GateError(NcfError):
    """An update was refused for these `reasons`, and its link was left alone. The command exits with 1."""

    def __init__(self, message: str, reasons: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.reasons = list(reasons)


class NcfWarning(UserWarning):
    """Work goes on, but the user should know. The command prints it as a `warning:` line."""


def warn(message: str) -> None:
    """Python remembers every message that it has shown. Ours can hold ids, so a server would run out of memory."""
    if len(shown := globals().get("__warningregistry__", {})) > _MESSAGES_REMEMBERED:
        shown.clear()
    if (collected := _collected.get()) is None:
        warnings.warn(message, NcfWarning, stacklevel=1)
    else:
        collected.append(message)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Keeps this thread's warnings from being shown, which a filter could do only for all threads."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def require_extra(module: str, extra: str) -> None:
    """pip checks the versions of an extra only when it is asked for that extra."""
    if not find_spec(module):
        raise ConfigError(f"This needs {module}: install it, or ncf_jax with its extra [{extra}].")
    from importlib import metadata

    from packaging.requirements import Requirement

    with suppress(metadata.PackageNotFoundError):  # as for Faiss's GPU build, which has another name
        for wanted in map(Requirement, metadata.requires("ncf_jax") or ()):
            if wanted.marker and wanted.marker.evaluate({"extra": extra}):
                found = metadata.version(wanted.name)
                if not wanted.specifier.contains(found, prereleases=True):
                    raise ConfigError(
                        f"This needs {wanted.name}{wanted.specifier}, and {found} is installed. Upgrade it, or "
                        f"install ncf_jax with its extra [{extra}]."
                    )
