"""The names, signatures and flags that the user docs have shown, as `tests/interface.json` records them.

`python tests/test_interface.py` prints the record with what today's docs add to it, for a new release.
"""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import ncf_jax as ncf
from ncf_jax.cli import parser

RECORD = Path(__file__).with_name("interface.json")
REFERENCE = Path(__file__).parents[1] / "docs/reference.md"
MADE_BY_THE_LIBRARY = ("Evaluation", "Interactions", "Recommender", "Split", "TrainState")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        f"{parameter.kind.name.lower()} {parameter.name}"
        + (
            ""
            if parameter.default is parameter.empty
            else f"={getattr(parameter.default, '__name__', parameter.default)!r}"
        )
        for parameter in found
        if parameter.name not in ("parent", "name") or parameter.default is parameter.empty
    ]


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = [name for name in {*vars(cls), *fields} if not name.startswith("_")]
    values = {name: getattr(cls, name, None) for name in sorted(names)}
    return {name: parameters(value) if callable(value) else [] for name, value in values.items()}


def python_interface():
    found = {}
    for name in ncf.__all__:
        value = getattr(ncf, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            found[name] = [base.__name__ for base in value.__mro__[1:]]
            continue
        found[name] = parameters(value) if callable(value) and name not in MADE_BY_THE_LIBRARY else []
        if inspect.isclass(value):
            found |= {f"{name}.{member}": taken for member, taken in members(value).items()}
    return found


def is_documented(name):
    """A member has a heading in the reference, or its class's own section quotes it or takes it as an argument."""
    owner, _, member = name.partition(".")
    section = REFERENCE.read_text().partition(f"\n## {owner}\n")[2].partition("\n## ")[0]
    introduction = section.partition("\n### ")[0]
    is_named = re.search(rf"`{member}`|[( ]{member}=", introduction) or re.search(rf"`{name}[`(]", section)
    return not member or bool(is_named)


def flags():
    """For each command, the least number of values that each of its flags and arguments takes."""
    (commands,) = (
        action for action in parser.build()._actions if isinstance(action, argparse._SubParsersAction)
    )
    least = {None: 1, "+": 1, "?": 0, "*": 0, 0: 0}
    return {
        name: {
            flag: least[action.nargs]
            for action in sub._actions
            for flag in action.option_strings or [action.dest]
        }
        for name, sub in commands.choices.items()
    }


def released(part):
    return json.loads(RECORD.read_text())[part].items()


def test_released_names_take_the_same_arguments():
    today = python_interface()
    for name, before in released("python"):
        assert name in today
        assert [parameter for parameter in today[name] if parameter in before] == before, name
        for added in set(today[name]) - set(before):
            assert "=" in added or added.startswith("var_"), f"{name} has a new required {added}"
        positional = [parameter for parameter in before if parameter.startswith("positional")]
        assert today[name][: len(positional)] == positional, name


def test_released_flags_remain():
    today = flags()
    for command, before in released("flags"):
        assert {flag: today[command].get(flag) for flag in before} == before


if __name__ == "__main__":
    pinned = dict(released("python"))
    shown = {
        name: taken for name, taken in python_interface().items() if name in pinned or is_documented(name)
    }
    print(json.dumps({"python": shown, "flags": flags()}, indent=1))
