"""Prints the Python reference from the docstrings: `python docs/make_reference.py > docs/reference.md`."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import ncf_jax as ncf

MADE_BY_THE_LIBRARY = ("Evaluation", "Interactions", "Recommender", "Split", "TrainState")
WITHOUT_METHODS = ("NeuMF", "PoolEncoder", "RecurrentEncoder")


def signature(value: Any) -> str:
    """Without annotations, and without the arguments that Python or Flax fill in."""
    kept = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in ("self", "parent", "name")
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(kept)))


def markdown(value: Any) -> str:
    """Turns a docstring's examples into code blocks, and its arguments and attributes into lists."""
    text = inspect.cleandoc(value.__doc__ or "")
    text = re.sub(r"^>>> .*(\n.+)*", lambda example: f"```pycon\n{example[0]}\n```", text, flags=re.MULTILINE)
    prose, *lists = re.split(r"\n^Keyword Args:\n|^(?:Args|Attributes):\n", text, flags=re.MULTILINE)
    entries = (re.sub(r"^    ([*\w]+):", r"- `\1`:", entry, flags=re.MULTILINE) for entry in lists)
    return "".join([prose, *entries]).replace("\n        ", "\n  ").strip()


def sections() -> Iterator[str]:
    yield "# Python reference\n\nThis page is made from the docstrings by `docs/make_reference.py`."
    for name in sorted(set(ncf.__all__) - {"__version__"}, key=lambda name: (name[0].isupper(), name)):
        value = getattr(ncf, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        yield f"## {name}"
        if not is_error and name not in MADE_BY_THE_LIBRARY:
            yield f"`ncf.{name}{signature(value)}`"
        yield markdown(value)
        for member in vars(value) if inspect.isclass(value) and name not in WITHOUT_METHODS else ():
            found = getattr(value, member)
            is_ours = inspect.isroutine(found) and getattr(found, "__module__", "").startswith("ncf_jax")
            if (is_ours or isinstance(found, property)) and found.__doc__ and not member.startswith("_"):
                yield f"### `{name}.{member}{signature(found) if is_ours else ''}`\n\n{markdown(found)}"


if __name__ == "__main__":
    print("\n\n".join(sections()))
