"""How a setting is declared and checked."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from ncf_jax.errors import ConfigError

_NOUNS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
# No setting reaches these: a whole number has to fit in 64 bits, and any other to survive a change of units.
_LIMITS = {int: 2**63, float: 1e200}


def setting(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    metavar: str | None = None,
    alone: Any = None,
) -> Any:
    """A field of a `Settings` class. The bounds hold for a number, or for each number of a tuple.

    A setting that is off by default may have a value `alone`: that of its bare flag, and of True in Python.
    """
    metadata = {"help": help, "metavar": metavar, "alone": alone, "bounds": (least, above, below)}
    return dataclasses.field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else "--" + name.replace("_", "-")


def as_typed(value: Any) -> str:
    """A value as it follows its flag."""
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "none" if value is None else str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A group of settings, checked against their annotations and bounds when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            # Checking the defaults too would take a good part of a live request's time.
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, _checked(field, value))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """The group made from those of `values` that belong to it."""
        return cls(**{name: values[name] for name in cls.names() if name in values})


def refuse_unknown(given: Iterable[str], *groups: type[Settings]) -> None:
    known = [name for group in groups for name in group.names()]
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are {', '.join(known)}."
            raise ConfigError(f"There is no setting {name!r} here. {hint}")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or the annotation alone."""
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    if isinstance(value, bool) and field.metadata["alone"] is not None:
        value = field.metadata["alone"] if value else field.default
    # The word unsets an optional setting, unless that names a column, a sheet or a folder.
    can_be_unset = NoneType in alternatives(field.type) and field.metadata["metavar"] not in (
        "COL",
        "NAME",
        "RUN",
    )
    if can_be_unset and isinstance(value, str | list) and value in ("none", ["none"]):
        return None
    for option in alternatives(field.type):
        try:
            value = _convert(option, value)
            break
        except (TypeError, OverflowError):
            continue
    else:
        wanted = " or ".join(_describe(kind) for kind in alternatives(field.type) if kind is not NoneType)
        raise ConfigError(f"{flag(field.name)} must be {wanted}, not {value!r}.")

    least, above, below = field.metadata["bounds"]
    for number in value if isinstance(value, tuple) else (value,):
        if not isinstance(number, int | float):
            continue
        if least is not None and number < least:
            raise ConfigError(f"{flag(field.name)} must be at least {least}, not {number}.")
        if above is not None and number <= above:
            raise ConfigError(f"{flag(field.name)} must be above {above}, not {number}.")
        if below is not None and number >= below:
            raise ConfigError(f"{flag(field.name)} must be below {below}, not {number}.")
        if abs(number) >= (limit := _LIMITS.get(type(number), math.inf)):
            raise ConfigError(f"{flag(field.name)} is too large. Keep it below {limit:.0e}.")
    return value


def _convert(annotation: Any, value: Any) -> Any:
    """`value` as a plain Python value of that type, so that NumPy numbers and lists are welcome."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if origin is Literal and isinstance(value, str) and value in arguments:
        return str(value)
    if origin is tuple and isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(_convert(arguments[0], element) for element in value)
    if annotation is int and is_number and isinstance(value, numbers.Integral):
        return int(value)
    if annotation is float and is_number and math.isfinite(value):
        return float(value)
    if annotation in (str, bool, NoneType) and isinstance(value, annotation):
        return value
    raise TypeError


def _describe(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "one of " + ", ".join(get_args(annotation))
    if get_origin(annotation) is tuple:
        return "a list of names" if str in get_args(annotation) else "a list of whole numbers"
    return _NOUNS[annotation]
