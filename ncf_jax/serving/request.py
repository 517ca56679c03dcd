"""A request for lists: whom they are for, what came with them and which rules apply, all read and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ncf_jax.config.data import ReadConfig, take_sources
from ncf_jax.config.serving import ListConfig
from ncf_jax.config.settings import refuse_unknown
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.ranking.carts.stage import CartStage
from ncf_jax.ranking.lists import Bias, Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.reranking import SecondStage
from ncf_jax.serving.caps import Caps
from ncf_jax.serving.carts import Carts
from ncf_jax.serving.history import GivenHistory, with_user
from ncf_jax.serving.ids import Ids, as_text
from ncf_jax.serving.rules import (
    Listed,
    Rules,
    RulesReader,
    Titles,
    require_items,
    require_trained_with,
    with_features,
)
from ncf_jax.serving.steering import find_bias, find_pins
from ncf_jax.shapes import Bool


@dataclass(frozen=True)
class Request:
    """What `recommendations.answer` takes.

    Attributes:
        model: With any features that came with the request.
        users: None stands for all of the model's.
        eligible: The items that may be listed for anybody.
        excluded: Its `seen` pairs are never listed.
        retriever: The model ranks only what this one finds.
        pins: The items that go first.
        bias: What boosts and novelty add to each item's score.
    """

    model: Model
    config: ListConfig
    users: list[str] | None
    eligible: Bool[np.ndarray, "items"]
    history: GivenHistory | None = None
    excluded: GivenHistory | None = None
    caps: Caps | None = None
    retriever: Model | None = None
    titles: Mapping[str, str] | None = None
    pins: Rows | None = None
    bias: Bias = None
    carts: Carts | None = None

    @classmethod
    def read(
        cls,
        reader: RulesReader,
        users: Ids | None,
        k: int,
        retriever: Model | None = None,
        /,
        *,
        history: Any = None,
        cart: Ids | None = None,
        carts: Any = None,
        allow: Listed = None,
        block: Listed = None,
        exclude: Any = None,
        pin: Ids | None = None,
        titles: Titles | None = None,
        **settings: Any,
    ) -> "Request":
        """From the arguments of `Recommender.recommend`."""
        described = take_sources(settings)
        refuse_unknown(settings, ListConfig, ReadConfig)
        reading = {name: settings.pop(name) for name in list(settings) if name in vars(reader.run.read)}
        config = ListConfig(k=k, **settings)
        encoding = ReadConfig(**reading).encoding if reading else None
        if (
            history is None
            and carts is None
            and reading
            and ReadConfig(**reading) != ReadConfig(encoding=encoding)
        ):
            raise ConfigError("The reading flags apply to --history and --carts. Leave them out, or add one.")
        if "retrieve" in settings and retriever is None:
            raise ConfigError("--retrieve applies to --retrieve-with, and none was given.")
        if config.refit_users and history is None:
            raise ConfigError("--refit-users applies to --history, and none was given.")

        if not (config.cap or config.where or config.boost):
            require_trained_with(reader.model, described)

        rules = reader.read(described, allow, block, titles, encoding)
        model, ids, given = rules.model, None if users is None else as_text(users, "users"), None
        if retriever:
            retriever = with_features(retriever, reader.for_the_model(described), encoding)
            _check_retriever(model, retriever, config)
        if found := Carts.read(cart, carts, ids, model, reading, reader.run.read):
            ids = found.users
        is_empty = ids is not None and isinstance(history, list | tuple) and not history
        if history is not None and not is_empty:
            history = with_user(history, ids, model.split.items)
            given = GivenHistory.read(history, model, reading, reader.run.read)
            ids = list(given.users) if ids is None else ids
        excluded = GivenHistory.of_exclusions(
            with_user(exclude, ids or [], model.split.items), model, encoding
        )
        request = cls.of(rules, config, ids, given, excluded, retriever, pin, found)
        if config.where:
            require_items(request.eligible, "--where")
        return request

    @classmethod
    def of(
        cls,
        rules: Rules,
        config: ListConfig,
        users: list[str] | None,
        history: GivenHistory | None = None,
        excluded: GivenHistory | None = None,
        retriever: Model | None = None,
        pin: Ids | None = None,
        carts: Carts | None = None,
    ) -> "Request":
        """From parts that have been read already."""
        model, rules = rules.model, rules.narrow(config.filters())
        if retriever:
            retriever = retriever.approximate(config.approximate)
        else:
            model = model.approximate(config.approximate)
        caps = rules.catalogue.caps(config.caps()) if config.cap else None
        pins, bias = None if pin is None else find_pins(rules, pin), find_bias(rules, config)
        limits = rules.eligible, history, excluded, caps
        return cls(model, config, users, *limits, retriever, rules.titles, pins, bias, carts)

    @property
    def stage(self) -> CartStage | SecondStage | None:
        """What ranks in place of the first stage."""
        return self.model.cart_stage if self.carts else self.model.second_stage


def _check_retriever(model: Model, retriever: Model, config: ListConfig) -> None:
    if not retriever.programs.fast_paths.is_inner_product:
        raise ConfigError("--retrieve-with needs a run trained with --model gmf or mf, and this one is not.")
    for side in ("users", "items"):
        ours, theirs = getattr(model.split, side), getattr(retriever.split, side)
        if not (np.array_equal(ours.offsets, theirs.offsets) and np.array_equal(ours.text, theirs.text)):
            raise DataError(
                "--retrieve-with names a run with other users or items. Train both on the same data."
            )
    if config.retrieve < min(config.k, len(model.split.items)):
        raise ConfigError(
            f"--retrieve {config.retrieve} is fewer than the {config.k} items asked for. Raise it."
        )
