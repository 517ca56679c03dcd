"""One run with its rules, which answers requests through the same path as `ncf recommend`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncf_jax import console
from ncf_jax.config.serving import ListConfig
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import DataError, collected_warnings
from ncf_jax.frame import Frame
from ncf_jax.readers.histories import Checked
from ncf_jax.runs.loading import RunInfo
from ncf_jax.server.messages import Event, ListQuery, SimilarQuery
from ncf_jax.serving import recommendations
from ncf_jax.serving.blocks import Block
from ncf_jax.serving.history import VISITOR, GivenHistory
from ncf_jax.serving.request import Request
from ncf_jax.serving.rules import Rules

Json = dict[str, Any]


class UnknownIdError(DataError):
    pass


@dataclass(frozen=True, eq=False)
class Answers:
    """Any thread may call it. `name` is that of the run's folder."""

    name: str
    run: RunInfo
    rules: Rules
    approximate: float | None

    @collected_warnings()  # unknown ids are usual here, and would flood the log
    def recommendations(self, query: ListQuery) -> Json:
        model, user, history = self.rules.model, query.user or VISITOR, None
        if query.history:
            rows = Checked({"user": user} | event.model_dump(exclude_none=True) for event in query.history)
            history = GivenHistory.read(rows, model, {}, self.run.config.read)
        pairs = Checked({"user": user, "item": item} for item in query.exclude)
        settings = {name: value for name, value in query if name in ListConfig.names() and value}
        config = ListConfig(approximate=self.approximate, **settings)
        excluded = GivenHistory.of_exclusions(pairs, model, None)
        with collected_warnings() as warnings:  # of the filters and caps
            request = Request.of(self.rules, config, [user], history, excluded)
        return self._listed(recommendations.answer(request)) | ({"warnings": warnings} if warnings else {})

    @console.silenced()  # or a terminal would get a progress bar for each
    def similar(self, query: SimilarQuery) -> Json:
        model, _, eligible, titles = self.rules
        rows = _row(model.split.items, query.item, "item")
        return self._listed(
            recommendations.similar(model.approximate(self.approximate), rows, query.k, eligible, titles)
        )

    def warm_up(self, longest: int) -> None:
        """Makes each kind of request, so that none has to compile, read a file or check the index later."""
        split, features = self.rules.model.split, self.rules.catalogue.read_all()
        user, item = split.users[int(split.train.counts().argmax())], split.items[0]
        steps = (size * 10**power for power in range(1, len(str(longest))) for size in (1, 2, 5))
        for k in {longest, *(step for step in steps if step < longest and self.approximate)}:
            self.similar(SimilarQuery(item=item, k=k))
            for cap in ({}, dict.fromkeys(features[:1], k)):
                self.recommendations(ListQuery(user=user, k=k, cap=cap))
        for history in ([], [Event(item=item)]):
            self.recommendations(ListQuery(history=history, explain=True))

    def _listed(self, blocks: Iterator[Block]) -> Json:
        (block,) = blocks
        _, item, _, *others = (columns := block.frame().to_dict())
        shown = {"item": columns[item]} | {name: columns[name] for name in others if name != "source"}
        source = "model" if block.sources is None else str(block.sources[0])
        return {"items": list(Frame(shown)), "source": source, "run": self.name}


def _row(ids: Vocabulary, wanted: str, noun: str) -> np.ndarray:
    if UNKNOWN in (rows := ids.rows([wanted])):
        raise UnknownIdError(f"The model does not know the {noun} {wanted!r}.")
    return rows
