"""One run with its rules, which answers requests through the same path as `ncf recommend`."""

import uuid
from collections.abc import Callable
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
from ncf_jax.serving.carts import Carts
from ncf_jax.serving.history import VISITOR, GivenHistory
from ncf_jax.serving.request import Request
from ncf_jax.serving.rules import Rules
from ncf_jax.serving.similar import find_similar
from ncf_jax.serving.steering import check_pins

Json = dict[str, Any]
Method = Callable[["Answers", Any], Json]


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
        carts = Carts.of_items(query.cart, [user], model) if query.cart else None
        with collected_warnings() as warnings:  # of the rules, which the caller can mend
            rules = self.rules.narrow({}, query.allow)
            request = Request.of(rules, config, [user], history, excluded, pin=query.pin or None, carts=carts)
            with collected_warnings():  # such as that the user is unknown, which `source` says
                (block,) = recommendations.answer(request)
            check_pins(request.pins, block)
        return self._listed(block, warnings)

    @collected_warnings()
    @console.silenced()  # or a terminal would get a progress bar for each
    def similar(self, query: SimilarQuery) -> Json:
        rows = _row(self.rules.model.split.items, query.item, "item")
        config = ListConfig.pick({"k": query.k, "where": query.where, "approximate": self.approximate})
        rules = self.rules.narrow({}, exclude=query.exclude or None)
        with collected_warnings() as warnings:
            (block,) = find_similar(rules.narrow(config.filters()), rows, config)
        return self._listed(block, warnings)

    def warm_up(self, longest: int) -> None:
        """Makes each kind of request, so that none has to compile, read a file or check the index later."""
        split, features = self.rules.model.split, self.rules.catalogue.read_all()
        user, item = split.users[int(split.train.counts().argmax())], split.items[0]
        steps = (size * 10**power for power in range(1, len(str(longest))) for size in (1, 2, 5))
        for k in {longest, *(step for step in steps if step < longest and self.approximate)}:
            self.similar(SimilarQuery(item=item, k=k))
            for cap in ({}, dict.fromkeys(features[:1], k)):
                self.recommendations(ListQuery(user=user, k=k, cap=cap))
        for cart in ([], [item]):
            self.recommendations(ListQuery(user=user, cart=cart, novelty=1, explain=True))
        for history in ([], [Event(item=item)]):
            self.recommendations(ListQuery(history=history, explain=True))

    def _listed(self, block: Block, warnings: list[str]) -> Json:
        _, item, _, *others = (columns := block.frame().to_dict())
        shown = {"item": columns[item]} | {name: columns[name] for name in others if name != "source"}
        source = "model" if block.sources is None else str(block.sources[0])
        listed = {"id": uuid.uuid4().hex, "items": list(Frame(shown)), "source": source, "run": self.name}
        return listed | ({"warnings": warnings} if warnings else {})


def _row(ids: Vocabulary, wanted: str, noun: str) -> np.ndarray:
    if UNKNOWN in (rows := ids.rows([wanted])):
        raise UnknownIdError(f"The model does not know the {noun} {wanted!r}.")
    return rows
