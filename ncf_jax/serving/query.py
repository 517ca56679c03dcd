"""Whom lists are made for: known users, new users with a history, and cold-start users."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.interactions import Interactions, counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.serving.model import Model, UserVectors
from ncf_jax.shapes import Bool

Ids = str | int | Iterable[str | int]

_NOTHING = Pairs.of([], [], 1)


def as_text(ids: Ids, what: str) -> list[str]:
    """Ids are text. A whole number stands for its digits; any other number could stand for several texts."""
    if hasattr(ids, "columns"):
        raise ConfigError(f"{what} must be ids, and this is a table. Give one of its columns.")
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


def warn_of_untrained(model: Model, rows: NDArray[np.integer]) -> None:
    """For callers that hand out users' own vectors or scores, where popular items cannot stand in."""
    if (untrained := np.unique(rows[~model.knows(rows)])).size:
        warn(
            f"The vectors and scores of {counted(len(untrained), 'user')} without training interactions, such "
            f"as {model.split.users[int(untrained[0])]!r}, mean nothing. Train with --refit all to include them."
        )


class GivenHistory(NamedTuple):
    """Interactions that come with a query."""

    data: Interactions
    positive: Bool[np.ndarray, "pairs"]  # the others were seen, but say nothing in an item's favour


class Group(NamedTuple):
    """Some users of a query."""

    ids: list[str]
    rows: NDArray[np.int32]  # in the model's split, or UNKNOWN
    sources: NDArray[np.str_]  # where each list comes from: "model", "history" or "popular"
    trained: NDArray[np.bool_]  # whether the model knows the user without the history
    history: Pairs  # all that was given for them
    positives: Pairs
    excluded: Pairs  # by the caller

    def vectors(self, model: Model) -> UserVectors:
        """A cold-start user's is arbitrary."""
        vectors = np.zeros((len(self.rows), model.user_width), np.float32)
        if (stored := np.flatnonzero(self.sources == "model")).size:
            vectors[stored] = model.user_vectors(self.rows[stored])
        if (new := np.flatnonzero(self.sources == "history")).size:
            rows = np.where(self.trained[new], self.rows[new], UNKNOWN)
            vectors[new] = model.fitted_vectors(
                self.positives.of_users(new), rows, [self.ids[each] for each in new]
            )
            if (failed := new[~np.isfinite(vectors[new]).all(1)]).size:
                raise DataError(
                    f"No vector can be fitted to the history of {self.ids[failed[0]]!r}. Check its values, or "
                    "leave them out with --value-col none."
                )
        return vectors

    def seen(self, model: Model) -> Pairs:
        return self.history.union(self.excluded, *model.stored(self.rows))


@dataclass(frozen=True)
class Query:
    """The users whom lists are wanted for, in order, with whatever history came with them."""

    vocabulary: Vocabulary
    ids: list[str] | None  # None for all of the vocabulary
    rows: NDArray[np.int32]
    known: NDArray[np.bool_]  # whether the user was trained
    lines: NDArray[np.int32]  # each user's line of `histories`, whose last is empty
    histories: Pairs
    positives: Pairs
    refits: bool  # whether a history changes the vector of a user who was trained
    exclusions: tuple[Vocabulary, Pairs] | None  # with an empty last line, too

    @classmethod
    def of(
        cls,
        models: Sequence[Model],
        users: Ids | None,
        history: GivenHistory | None,
        exclude: Interactions | None,
        refit_users: bool,
    ) -> "Query":
        """`models` are the stages that will rank, which have the same ids."""
        refits = refit_users or models[0].net.user_encoder is not None
        split = models[0].split
        ids = None if users is None else as_text(users, "users")
        if ids is None and history is not None:
            ids = list(history.data.users)
        rows = np.arange(len(split.users), dtype=np.int32) if ids is None else split.users.rows(ids)
        known = (rows != UNKNOWN) & np.all([model.has_pairs(np.maximum(rows, 0)) for model in models], axis=0)

        lines, histories, positives = np.zeros(len(rows), np.int32), _NOTHING, _NOTHING
        if history is not None and ids is not None:
            histories, positives = _in_model_rows(history, split.items)
            lines = history.data.users.rows(ids) % histories.num_users
            if any(model.config.value_weights != "none" for model in models):
                positives = _with_usable_weights(positives, lines[refits | ~known], history.data.users)

        # Features alone give a vector too, but a history says more.
        is_empty = positives.counts()[lines] == 0
        if not known.all():
            described = np.all(
                [rows != UNKNOWN, *(each.knows(np.maximum(rows, 0)) for each in models)], axis=0
            )
            known |= described & (is_empty | (models[0].net.user_encoder is not None))
        exclusions = None
        if exclude is not None:
            everything = GivenHistory(exclude, np.zeros(len(exclude), bool))
            exclusions = exclude.users, _in_model_rows(everything, split.items)[0]
        query = cls(split.users, ids, rows, known, lines, histories, positives, refits, exclusions)
        if (cold := np.flatnonzero(~known & is_empty)).size:
            (example,) = query.group(slice(cold[0], cold[0] + 1)).ids
            warn(
                f"Popular items go to {counted(len(cold), 'user')} whom the model does not know from training "
                f"and who came with no usable --history, such as {example!r}."
            )
        return query

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def is_mixed(self) -> bool:
        """Whether some lists may not come from a trained vector."""
        return self.histories.num_users > 1 or not self.known.all()

    def group(self, part: slice) -> Group:
        ids = self.vocabulary.ids(self.rows[part]) if self.ids is None else self.ids[part]
        lines = self.lines[part]
        positives = self.positives.of_users(lines)
        known, has_history = self.known[part], positives.counts() > 0
        sources = np.where(
            has_history & (self.refits | ~known), "history", np.where(known, "model", "popular")
        )
        excluded = Pairs(np.zeros(len(ids) + 1, np.int64), np.zeros(0, np.int32))
        if self.exclusions:
            users, pairs = self.exclusions
            excluded = pairs.of_users(users.rows(ids) % pairs.num_users)
        histories = self.histories.of_users(lines)
        return Group(ids, self.rows[part], sources, known, histories, positives, excluded)


def _in_model_rows(history: GivenHistory, items: Vocabulary) -> tuple[Pairs, Pairs]:
    """All pairs whose items the model knows, and the positive ones, each with an empty last line."""
    pairs = history.data.pairs
    rows = items.rows(history.data.items)[pairs.items]
    if (skipped := pairs.items[history.positive & (rows == UNKNOWN)]).size:
        missing = np.unique(skipped)
        warn(
            f"Skipped {counted(len(skipped), 'interaction')} of the history, with "
            f"{counted(len(missing), 'item')} that the model does not know, "
            f"such as {history.data.items[int(missing[0])]!r}."
        )
    # Both vocabularies order ids in the same way, so each user's items still rise.
    renumbered = Pairs(np.append(pairs.offsets, len(pairs)), rows, pairs.times, pairs.values)
    return renumbered.bare().where(rows != UNKNOWN), renumbered.where(history.positive & (rows != UNKNOWN))


def _with_usable_weights(positives: Pairs, fitted: NDArray[np.int32], users: Vocabulary) -> Pairs:
    """For a run that weighs pairs by their values. A pair of weight 0 teaches nothing, and is dropped."""
    if positives.values is None:
        return positives
    owners, values = positives.users(), positives.values
    if (wrong := np.flatnonzero(~(np.isfinite(values) & (values >= 0)) & np.isin(owners, fitted))).size:
        raise DataError(
            f"This run weighs interactions by their values (--value-weights), and the history of "
            f"{users[int(owners[wrong[0]])]!r} has the value {values[wrong[0]]:g}, which cannot be a weight. "
            "Mend it, or add --min-value 0 to count rows below 0 only as seen."
        )
    return positives.where(values > 0)
