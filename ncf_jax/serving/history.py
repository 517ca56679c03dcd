"""The interactions that come with a request. Every form of them becomes the same events, in the model's rows."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.events import Events
from ncf_jax.data.interactions import counted
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.ranking.model import Model
from ncf_jax.readers import histories, reading
from ncf_jax.readers.table import EmptyError
from ncf_jax.serving.ids import is_id

VISITOR = "(visitor)"  # the id of a user who has none


@dataclass(frozen=True)
class GivenHistory:
    """`seen`, `rejected` and `positives` have a line for each of `users`, and an empty last one for everybody else.

    The positives stand in the order of their times, and then in the order given. `rejected` holds what was
    disliked or wholly returned, and not taken again. An event of a type that the run left out is only seen.
    """

    users: Vocabulary
    seen: Pairs
    rejected: Pairs
    positives: Events
    repeats: str

    @classmethod
    def read(
        cls, source: Any, model: Model, given: Mapping[str, Any], of_run: ReadConfig, warns: bool = True
    ) -> "GivenHistory":
        """`given` holds the reading flags of the request, which win over the run's."""
        log = histories.read(source, given, of_run, bool(model.split.task.targets))
        places = model.split.items.rows(log.items)
        rows = places[log.events.items]
        if warns and (skipped := log.events.items[log.positive & (rows == UNKNOWN)]).size:
            warn(
                f"Skipped {counted(len(skipped), 'interaction')} of the history, with "
                f"{counted(len(np.unique(skipped)), 'item')} that the model does not know, "
                f"such as {log.items[int(skipped.min())]!r}."
            )
        events = replace(log.events, offsets=np.append(log.events.offsets, len(rows)), items=rows, parts=None)
        events = events.retyped(log.types, model.split.event_types)
        is_target = model.split.task.is_target(events, model.split.event_types)
        rejected = Pairs(np.append(log.rejected.offsets, len(log.rejected)), places[log.rejected.items])
        rejected = rejected.where(rejected.items != UNKNOWN)
        seen = events.bare().where(is_target & (rows != UNKNOWN)).merged().union(rejected)
        repeats = given.get("repeats", of_run.repeats)
        return cls(log.users, seen, rejected, events.where(log.positive & (rows != UNKNOWN)), repeats)

    @classmethod
    def of_exclusions(cls, source: Any, model: Model, encoding: str | None) -> "GivenHistory | None":
        """Every pair of the source, whatever its time and value. There may be none."""
        if source is None or (isinstance(source, list | tuple) and not source):
            return None
        ids_alone = {"encoding": encoding, "time_col": "none", "value_col": "none", "event_col": "none"}
        is_table = not (isinstance(source, list | tuple) or reading.is_read(source))
        try:
            return cls.read(source, model, ids_alone if is_table else {}, ReadConfig(), warns=False)
        except EmptyError:
            return None

    def lines(self, ids: list[str]) -> NDArray[np.int32]:
        return self.users.rows(ids) % self.seen.num_users


def with_user(source: Any, users: list[str] | None, items: Vocabulary) -> Any:
    """A bare list of items, or of dicts that name no user, belongs to the request's only user or to a visitor."""
    if not isinstance(source, list | tuple) and getattr(source, "ndim", None) != 1:
        return source
    rows = list(source)
    if rows and all(map(is_id, rows)):
        if all(_names_a_file(str(row)) and row not in items for row in rows):
            return source
        rows = [{"item": row} for row in rows]
    if not rows or not all(isinstance(row, dict) and row.keys() <= {"item", "time", "event"} for row in rows):
        return source
    if users is not None and len(users) != 1:
        raise ConfigError(
            "A list of items that names no user is for one user. For several, give (user, item) pairs."
        )
    return [{"user": users[0] if users else VISITOR} | row for row in rows]


def _names_a_file(text: str) -> bool:
    return bool(Path(text).suffix) or os.path.lexists(text)


def usable_weights(events: Events, is_read: NDArray[np.bool_], ids: list[str]) -> Events:
    """For a run that weighs pairs by their values. An event of weight 0 teaches nothing, and is dropped."""
    if (values := events.values) is None:
        return events
    if (wrong := np.flatnonzero((values < 0) & is_read[events.users()])).size:
        raise DataError(
            f"This run weighs interactions by their values (--value-weights), and the history of "
            f"{ids[events.users()[wrong[0]]]!r} has the value {values[wrong[0]]:g}, which cannot be a weight. "
            "Mend it, or add --min-value 0 to count rows below 0 only as seen."
        )
    return events.where(values > 0)
