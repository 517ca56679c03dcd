"""Ids that may not be what their author meant. They are kept exactly, and pointed out."""

import unicodedata
from collections.abc import Iterator

from ncf_jax.data.interactions import counted
from ncf_jax.readers.formats.table import MISSING, shown
from ncf_jax.readers.workspace import Workspace, literal

# Twins come from typing and from spreadsheets, so a large log is spared the search.
MOST_COMPARED = 100_000
_PLACEHOLDERS = [*MISSING, "undefined", "#ref!", "#value!", "#div/0!", "#name?"]


def placeholders(workspace: Workspace, role: str) -> list[str]:
    """The ids in the table `users` or `items` that tools write where they have none."""
    found = workspace.query(
        f"SELECT {role} FROM {role}s WHERE strlen({role}) <= {max(map(len, _PLACEHOLDERS))} "
        f"AND lower({role}) IN ({', '.join(map(literal, _PLACEHOLDERS))}) ORDER BY {role}_row"
    )
    return [each for (each,) in found]


def notes(workspace: Workspace, role: str, found: list[str], *, is_whole: bool) -> Iterator[str]:
    """Remarks on the placeholders `found`, and on twins if the table holds all of the role's ids."""
    if found:
        yield f"kept as {role} ids, but perhaps meant as missing: {', '.join(map(shown, found[:5]))}"
    if not is_whole or workspace.one(f"SELECT count(*) FROM {role}s") > MOST_COMPARED:
        return
    firsts: dict[str, str] = {}
    ids = [each for (each,) in workspace.query(f"SELECT {role} FROM {role}s ORDER BY {role}_row")]
    twins = [(first, each) for each in ids if (first := firsts.setdefault(_folded(each), each)) != each]
    if twins:
        yield (
            f"{counted(len(twins), f'{role} id')} kept apart from a near twin, "
            f"such as {' and '.join(map(shown, twins[0]))}"
        )


def _folded(text: str) -> str:
    """Without letter case, kinds of space, Unicode's variants of a letter, or the `.0` of a float."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".0")
