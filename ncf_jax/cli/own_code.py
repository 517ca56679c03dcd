"""The user's own objects, which a flag names as MODULE:NAME. Only a typed flag ever imports one."""

import importlib
import inspect
import os
import sys
from operator import attrgetter
from pathlib import Path
from typing import Any

from ncf_jax.config.serving import OWN_MODULES
from ncf_jax.config.settings import flag
from ncf_jax.errors import ConfigError


def import_named(command: str, flags: dict[str, Any]) -> dict[str, Any]:
    """The same flags, with the objects in place of their names. In training, a bare word names a built-in one."""

    def resolve(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolve(name, element) for element in value]
        is_built_in = command in ("train", "profile") and name != "reranker" and ":" not in str(value)
        return value if is_built_in else _import(name, str(value))

    names = flags.keys() & {*OWN_MODULES, "optimizer", "loss"}
    return flags | {name: resolve(name, flags[name]) for name in names}


def _import(name: str, text: str) -> Any:
    """The module is looked for as by `python -m`, or is a .py file. A class or a function makes the object."""
    module, _, attribute = text.rpartition(":")
    folder, given = Path.cwd(), f"{flag(name)} {text}"
    if module.endswith(".py"):
        folder, module = Path(module).expanduser().absolute().parent, Path(module).stem
    if not all(part.isidentifier() for part in f"{module.replace('-', '_')}.{attribute}".split(".")):
        raise ConfigError(f"{given} is not of the form MODULE:NAME, such as scorers:Projected.")
    sys.path.insert(0, os.fspath(folder))
    try:
        imported = importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{given} cannot be imported from {folder} or an installed package: {error}."
        ) from None
    finally:  # so that no file there stands in for a library that is imported later
        sys.path.remove(os.fspath(folder))
        sys.path.append(os.fspath(folder))
    try:
        found = attrgetter(attribute)(imported)
    except AttributeError:
        raise ConfigError(f"{given}: there is no {attribute} in {imported!r}.") from None
    if name == "loss" or not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise ConfigError(
            f"{given} needs arguments ({error}). Make an instance of it in that module, and name the instance."
        ) from None
    return found()
