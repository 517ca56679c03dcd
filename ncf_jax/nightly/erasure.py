"""Users and items that a chain leaves out for good. It keeps their ids' hashes, so no export brings them back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data import arrays, store
from ncf_jax.data.features import Features
from ncf_jax.data.hashing import id_hashes, mix
from ncf_jax.data.interactions import Interactions, assemble
from ncf_jax.data.negatives import NegativeEvents
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import Vocabulary

SIDES = ("users", "items")
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Erased:
    hashes: dict[str, list[int]]  # by side

    @classmethod
    def of(cls, earlier: Iterable[Mapping[str, list[int]]], ids: Mapping[str, Vocabulary]) -> "Erased":
        every = [*earlier, {side: _hashes(ids[side]).tolist() for side in ids}]
        return cls(
            {side: sorted({value for some in every for value in some.get(side, ())}) for side in SIDES}
        )

    def keeps(self, side: str, ids: Vocabulary) -> Mask:
        erased = np.array(self.hashes[side], np.uint64)
        return ~np.isin(_hashes(ids), erased) if len(erased) else np.ones(len(ids), bool)

    def occur_in(self, log: Split | Interactions) -> bool:
        owners = [log] if log.negative_events is None else [log, log.negative_events]
        return not all(self.keeps(side, getattr(owner, side)).all() for owner in owners for side in SIDES)

    def from_log(self, data: Interactions, scratch: Path) -> Interactions:
        """What is left of a log, mapped from files in `scratch`."""
        if not self.occur_in(data):
            return data
        return assemble(
            store.spilled(self._pieces(data), scratch), data.source, data.read_config, data.report
        )

    def from_features(self, features: Features) -> Features:
        """What is left of them, without the values that no other id has."""
        if (keeps := self.keeps(features.of, features.ids)).all():
            return features
        features, schema = features.aligned(features.ids.where(keeps)), features.schema
        is_used = np.array([not value.partition(":")[2] for value in schema.values], bool)  # the pools stay
        is_used[features.entries.items] = True
        entries = replace(features.entries, items=_new_rows(is_used)[features.entries.items])
        schema = replace(schema, values=schema.values.where(is_used), idf=schema.idf[is_used])
        return replace(features, entries=entries, schema=schema)

    def _pieces(self, data: Interactions) -> arrays.Pieces:
        users, items = self.keeps("users", data.users), self.keeps("items", data.items)
        ids = {"users": data.users.where(users), "items": data.items.where(items)}
        negative = data.negative_events and self._from_negatives(data.negative_events)
        yield from arrays.flatten(**ids, types=data.event_types or None, negatives=negative).items()
        ends: Counter[str] = Counter()
        for name, log in {
            "pairs": data.pairs,
            "events": data.kept_events,
            "candidates": data.candidates,
        }.items():
            for first, span, some in log.ranges() if log is not None else ():
                rest, is_kept = _among(some, users[first : first + some.num_users], items)
                yield from arrays.appended(name, rest, ends)
                if name == "pairs" and data.parts is not None:
                    yield "parts", data.parts[span][is_kept]

    def _from_negatives(self, log: NegativeEvents) -> NegativeEvents | None:
        users, items = self.keeps("users", log.users), self.keeps("items", log.items)
        return NegativeEvents.of(
            log.users.where(users), log.items.where(items), _among(log.events, users, items)[0]
        )


def _among(log: Any, users: Mask, items: Mask) -> tuple[Any, Mask]:
    """The entries of the marked users and items, with those numbered anew, and which entries they are."""
    is_kept = users[log.users()] & items[log.items]
    log = log.where(is_kept)
    return replace(
        log, offsets=log.offsets[np.append(True, users)], items=_new_rows(items)[log.items]
    ), is_kept


def _new_rows(is_kept: Mask) -> NDArray[np.int32]:
    return np.cumsum(is_kept, dtype=np.int32) - 1


def _hashes(ids: Vocabulary) -> NDArray[np.uint64]:
    """`id_hashes` alone could be run backwards."""
    hashes = id_hashes(ids, 0)
    return mix(hashes) ^ hashes
