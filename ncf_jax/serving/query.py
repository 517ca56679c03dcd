"""Whom lists are made for: known users, new users with a history, and cold-start users."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.hashing import id_hashes
from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.serving.model import Model

Ids = str | int | Iterable[str | int]


def as_text(ids: Ids, what: str) -> list[str]:
    """Ids are text. A whole number stands for its digits; any other number could stand for several texts."""
    values: list[Any] = (
        [ids] if isinstance(ids, str | bytes | Path) or not isinstance(ids, Iterable) else list(ids)
    )
    for value in values:
        if not isinstance(value, str | Integral) or isinstance(value, bool):
            raise ConfigError(f"{what} must be ids, as text or whole numbers, and {value!r} is neither.")
    return [str(value) for value in values]


def known_rows(vocabulary: Vocabulary, ids: Ids, noun: str) -> NDArray[np.int32]:
    texts = as_text(ids, f"{noun}s")
    rows = vocabulary.rows(texts)
    if (unknown := np.flatnonzero(rows == UNKNOWN)).size:
        raise DataError(
            f"The model does not know {counted(len(unknown), noun)}, such as {texts[unknown[0]]!r}."
        )
    return rows


class Group(NamedTuple):
    """Some users of a query."""

    ids: list[str]
    rows: NDArray[np.int32]  # in the model's table, or UNKNOWN
    history: Pairs  # what was given for them
    liked: Pairs  # that part of it which passes the run's --min-value
    keys: NDArray[np.uint32]  # a hash of each id that has a history

    @property
    def sources(self) -> NDArray[np.str_]:
        return np.where(
            self.rows != UNKNOWN, "model", np.where(self.liked.counts() > 0, "history", "popular")
        )

    def vectors(self, model: Model) -> NDArray[np.float32]:
        """A cold-start user's is arbitrary."""
        vectors = model.user_vectors(np.maximum(self.rows, 0))
        if (new := np.flatnonzero(self.sources == "history")).size:
            vectors[new] = model.fitted_vectors(self.liked.of_users(new), self.keys[new])
        return vectors

    def seen(self, model: Model) -> Pairs:
        stored = model.seen(np.maximum(self.rows, 0).astype(np.int64))
        return stored.where(self.rows[stored.users()] != UNKNOWN).union(self.history)


@dataclass(frozen=True)
class Query:
    vocabulary: Vocabulary
    ids: list[str] | None  # None for all of the vocabulary
    rows: NDArray[np.int32]
    lines: NDArray[np.int32]  # each user's line of `histories`, whose last is empty
    histories: Pairs
    liked: Pairs
    keys: NDArray[np.uint32]
    mixed: bool  # whether some lists may not come from a trained row

    @classmethod
    def of(
        cls, model: Model, users: Ids | None, history: Interactions | None, min_value: float | None
    ) -> "Query":
        vocabulary = model.split.users
        ids = (
            as_text(users, "users") if users is not None else None if history is None else list(history.users)
        )
        rows = np.arange(len(vocabulary), dtype=np.int32) if ids is None else vocabulary.rows(ids)
        lines, histories, keys = np.zeros(len(rows), np.int32), Pairs.of([], [], 1), np.zeros(1, np.uint32)
        if history is not None and ids is not None:
            histories = _in_model_rows(history, model.split.items)
            lines = history.users.rows(ids) % histories.num_users
            keys = np.append(id_hashes(history.users, 0).astype(np.uint32), keys)
        liked, least = histories, min_value
        if least is not None and histories.values is not None:
            liked = histories.where(histories.values >= np.float32(least))
        cold = np.flatnonzero((rows == UNKNOWN) & (liked.counts()[lines] == 0))
        if ids and len(cold):
            warn(
                f"Popular items go to {counted(len(cold), 'user')} whom the model does not know and who "
                f"came with no usable --history, such as {ids[cold[0]]!r}."
            )
        return cls(
            vocabulary, ids, rows, lines, histories, liked, keys, history is not None or bool(len(cold))
        )

    def __len__(self) -> int:
        return len(self.rows)

    def group(self, part: slice) -> Group:
        ids = self.vocabulary.ids(self.rows[part]) if self.ids is None else self.ids[part]
        lines = self.lines[part]
        return Group(
            ids, self.rows[part], self.histories.of_users(lines), self.liked.of_users(lines), self.keys[lines]
        )


def _in_model_rows(history: Interactions, items: Vocabulary) -> Pairs:
    rows = items.rows(history.items)
    pairs = history.pairs
    known = pairs.where(rows[pairs.items] != UNKNOWN)
    if len(known) < len(pairs):
        missing = np.flatnonzero(rows == UNKNOWN)
        warn(
            f"Skipped {counted(len(pairs) - len(known), 'interaction')} of the history, with "
            f"{counted(len(missing), 'item')} that the model does not know, "
            f"such as {history.items.ids(missing[:1])[0]!r}."
        )
    # Both vocabularies order ids in the same way, so each user's items still rise.
    return Pairs(np.append(known.offsets, len(known)), rows[known.items], known.times, known.values)
