"""Every released name, signature and flag, as `tests/interface.json` records them, must keep working.

`python tests/test_interface.py` prints today's interface, for the record of a new release.
"""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import ncf_jax as ncf
from ncf_jax.cli import parser

RECORD = Path(__file__).with_name("interface.json")
MADE_BY_THE_LIBRARY = ("Evaluation", "Interactions", "Recommender", "Split", "TrainState")
# Public in spelling alone: the manual never named them.
UNDOCUMENTED = {
    "NeuMF": set(vars(ncf.NeuMF)) - {field.name for field in dataclasses.fields(ncf.NeuMF)},
    "TrainState": {"axes", "on", "placement", "slots"},
}


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        f"{each.kind.name.lower()} {each.name}"
        + ("" if each.default is each.empty else f"={getattr(each.default, '__name__', each.default)!r}")
        for each in found
        if each.name not in ("parent", "name") or each.default is each.empty
    ]


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    hidden = UNDOCUMENTED.get(cls.__name__, set()) | {"name", "parent", "scope"}
    names = [name for name in {*vars(cls), *fields} - hidden if not name.startswith("_")]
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
            found |= {f"{name}.{member}": each for member, each in members(value).items()}
    return found


def flags():
    """For each command, the least number of values that each of its flags and arguments takes."""
    (commands,) = (each for each in parser.build()._actions if isinstance(each, argparse._SubParsersAction))
    least = {None: 1, "+": 1, "?": 0, "*": 0, 0: 0}
    return {
        name: {
            flag: least[each.nargs] for each in sub._actions for flag in each.option_strings or [each.dest]
        }
        for name, sub in commands.choices.items()
    }


def released(part):
    return json.loads(RECORD.read_text())[part].items()


def test_released_names_take_the_same_arguments():
    today = python_interface()
    for name, before in released("python"):
        assert name in today
        assert [each for each in today[name] if each in before] == before, name
        for added in set(today[name]) - set(before):
            assert "=" in added or added.startswith("var_"), f"{name} has a new required {added}"
        positional = [each for each in before if each.startswith("positional")]
        assert today[name][: len(positional)] == positional, name


def test_released_flags_remain():
    today = flags()
    for command, before in released("flags"):
        assert {flag: today[command].get(flag) for flag in before} == before


if __name__ == "__main__":
    print(json.dumps({"python": python_interface(), "flags": flags()}, indent=1))
