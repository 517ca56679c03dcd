"""Vocabularies and pairs as named arrays: the form in which they are built, hashed and stored."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.events import Events
from ncf_jax.data.negatives import NegativeEvents
from ncf_jax.data.pairs import Pairs, Ragged
from ncf_jax.data.vocabulary import NO_IDS, Vocabulary

Arrays = Mapping[str, NDArray[Any]]
# Successive pieces of named arrays, so that a producer never has to hold a whole one.
Pieces = Iterable[tuple[str, NDArray[Any]]]

HEADER_BYTES = 128


def flatten(**members: Vocabulary | Ragged | NegativeEvents | NDArray[Any] | None) -> dict[str, NDArray[Any]]:
    """Names each array `member.field`, and leaves out what is None."""
    arrays: dict[str, Any] = {}
    for name, member in members.items():
        if isinstance(member, Vocabulary | Ragged):
            arrays |= {f"{name}.{field.name}": getattr(member, field.name) for field in fields(member)}
        elif isinstance(member, NegativeEvents):
            arrays |= flatten(**{f"{name}.{field}": value for field, value in member._asdict().items()})
        else:
            arrays[name] = member
    return {name: array for name, array in arrays.items() if array is not None}


def vocabulary_in(arrays: Arrays, name: str) -> Vocabulary:
    return (
        Vocabulary(arrays[f"{name}.text"], arrays[f"{name}.offsets"]) if f"{name}.text" in arrays else NO_IDS
    )


def pairs_in(arrays: Arrays, name: str) -> Pairs:
    offsets, items = arrays[f"{name}.offsets"], arrays[f"{name}.items"]
    return Pairs(offsets, items, arrays.get(f"{name}.times"), arrays.get(f"{name}.values"))


def events_in(arrays: Arrays, name: str = "events") -> Events | None:
    columns = {field.name: arrays.get(f"{name}.{field.name}") for field in fields(Events)}
    return Events(**columns) if f"{name}.items" in arrays else None  # type: ignore[arg-type]


def negatives_in(arrays: Arrays) -> NegativeEvents | None:
    users, items = (vocabulary_in(arrays, f"negatives.{name}") for name in ("users", "items"))
    events = events_in(arrays, "negatives.events")
    return None if events is None else NegativeEvents(users, items, events)


def candidates_in(arrays: Arrays) -> Pairs | None:
    return pairs_in(arrays, "candidates") if "candidates.items" in arrays else None


def appended(name: str, entries: Ragged, ends: Counter[str]) -> Pieces:
    """The pieces that add further users to the entries of that name, which `ends` counts."""
    yield f"{name}.offsets", ends[name] + entries.offsets[name in ends :]
    yield from ((f"{name}.{column}", array) for column, array in entries.columns().items())
    ends[name] += len(entries)


def joined(pieces: Pieces) -> Arrays:
    by_name = defaultdict(list)
    for name, piece in pieces:
        by_name[name].append(piece)
    return {name: np.concatenate(by_name.pop(name)) for name in list(by_name)}


def npy_header(dtype: np.dtype[Any], length: int) -> bytes:
    """Spelled out, because its size must not depend on the length, nor its bytes on NumPy's version."""
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': ({length},), }}"
    size = HEADER_BYTES - 10
    return b"\x93NUMPY\x01\x00" + size.to_bytes(2, "little") + text.ljust(size - 1).encode() + b"\n"


def checksums(arrays: Arrays) -> dict[str, str]:
    """The SHA-256 that each array's file has, or would have."""
    sums = {}
    for name, array in arrays.items():
        digest = hashlib.sha256(npy_header(array.dtype, len(array)))
        digest.update(np.ascontiguousarray(array).data)
        sums[f"{name}.npy"] = digest.hexdigest()
    return sums


def fingerprint(checksums: Mapping[str, str]) -> str:
    """Made from the files' checksums, so that what is stored knows its own without reading anything."""
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()
