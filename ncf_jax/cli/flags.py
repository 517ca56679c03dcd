"""Flags derived from the settings. One that is not given is absent, which is what resuming compares by."""

import argparse
import copy
import dataclasses
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, NoReturn, get_args, get_origin

from ncf_jax.config.derived import RULES
from ncf_jax.config.settings import Settings, alternatives, as_typed, flag
from ncf_jax.errors import ConfigError


class _FullHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(parser.format_help(), end="")
        parser.exit()


class Parser(argparse.ArgumentParser):
    _short: argparse.ArgumentParser | None = None

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today could be made ambiguous by tomorrow's flag.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_settings(
        self, *groups: type[Settings], defaults: bool = True, only: tuple[str, ...] = ()
    ) -> None:
        for group in groups:
            section = self.add_argument_group(group.__doc__)
            for field in dataclasses.fields(group):
                if not only or field.name in only:
                    section.add_argument(flag(field.name), help=_help(field, defaults), **_parsing(field))

    def shorten_help(self, *flags: str) -> None:
        """--help then shows the positional arguments and these flags, and --help-all everything."""
        self.add_argument("--help-all", action=_FullHelp, nargs=0, help="show every flag and exit")
        self._short = argparse.ArgumentParser(self.prog, self.usage, self.description, add_help=False)
        named = [self._option_string_actions[name] for name in (*flags, "--help-all")]
        for action in (*self._get_positional_actions(), *named):
            self._short._add_action(copy.copy(action))

    def print_help(self, file: Any = None) -> None:
        argparse.ArgumentParser.print_help(self._short or self, file)


def _help(field: dataclasses.Field[Any], with_default: bool) -> str:
    default, alone = field.default, field.metadata["alone"]
    has_default = with_default and default is not None and default is not False
    remarks = [f"default: {as_typed(default)}"] * has_default
    remarks += [f"alone: {alone}"] * (alone is not None)
    return field.metadata["help"].replace("%", "%%") + (f" ({'; '.join(remarks)})" if remarks else "")


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kinds = [kind for kind in alternatives(field.type) if kind is not NoneType]
    if kinds == [bool]:
        return {
            "action": argparse.BooleanOptionalAction if field.default or field.name in RULES else "store_true"
        }

    def convert(text: str) -> Any:
        """A number where one fits. The settings check the rest, in the same words as for Python."""
        for number in (int, float):
            if str not in (*kinds, *get_args(kinds[0])):
                with suppress(ValueError):
                    return number(text)
        return text

    words = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    choices = (
        "{" + ",".join(words + ["N"] * (int in kinds)) + "}" if words else "X" if float in kinds else "N"
    )
    options = {"type": convert, "metavar": field.metadata["metavar"] or choices}
    if get_origin(kinds[0]) is tuple:
        # A second --where adds to the first, which would otherwise be dropped without a word.
        return options | {"nargs": "+", "action": "extend" if str in get_args(kinds[0]) else "store"}
    alone = field.metadata["alone"]
    return options if alone is None else options | {"nargs": "?", "const": alone}
