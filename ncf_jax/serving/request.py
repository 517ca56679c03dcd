"""A request for lists: whom they are for, what came with them and which rules apply, all read and checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax.config.data import SOURCES, ReadConfig, take_sources
from ncf_jax.config.run import Config
from ncf_jax.config.serving import ListConfig
from ncf_jax.config.settings import flag, refuse_unknown
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.readers import item_files
from ncf_jax.readers.features.reading import further
from ncf_jax.serving.caps import Caps
from ncf_jax.serving.history import GivenHistory, with_user
from ncf_jax.serving.ids import Ids, as_text, rows_of
from ncf_jax.serving.model import Model
from ncf_jax.shapes import Bool

Listed = Ids | PathLike[str] | None
Titles = str | PathLike[str] | Mapping[Any, str]


@dataclass(frozen=True)
class Request:
    """What `recommendations.answer` takes.

    Attributes:
        model: With any features that came with the request.
        users: None stands for all of the model's.
        eligible: The items that may be listed for anybody.
        excluded: Its `seen` pairs are never listed.
        retriever: The model ranks only what this one finds.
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

    @classmethod
    def read(
        cls,
        model: Model,
        run: Config,
        users: Ids | None,
        k: int,
        retriever: Model | None = None,
        /,
        *,
        history: Any = None,
        allow: Listed = None,
        block: Listed = None,
        exclude: Any = None,
        titles: Titles | None = None,
        **settings: Any,
    ) -> "Request":
        """From the arguments of `Recommender.recommend`."""
        described = take_sources(settings)
        refuse_unknown(settings, ListConfig, ReadConfig)
        reading = {name: settings.pop(name) for name in list(settings) if name in vars(run.read)}
        config = ListConfig(k=k, **settings) if settings or type(k) is not int else _plain_config(k)
        encoding = ReadConfig(**reading).encoding if reading else None
        has_files = any(isinstance(given, str | PathLike) for given in (titles, exclude, *described.values()))
        if (
            history is None
            and reading
            and ReadConfig(**reading) != ReadConfig(encoding=encoding if has_files else None)
        ):
            raise ConfigError(
                "The reading flags apply to --history, and --encoding also to --titles. Leave them out, or add "
                "the file that they are for."
            )
        if "retrieve" in settings and retriever is None:
            raise ConfigError("--retrieve applies to --retrieve-with, and none was given.")
        if config.refit_users and history is None:
            raise ConfigError("--refit-users applies to --history, and none was given.")

        catalogue = described.get("items")
        if config.cap and "items" not in model.split.features:  # then the file is for the caps alone
            described.pop("items", None)
        model, caps = with_features(model, described, encoding), None
        if config.cap:
            caps = Caps.of(config.caps(), model.split, run.features.min_feature_count, catalogue, encoding)
        if retriever:
            _check_retriever(model, retriever := with_features(retriever, described, encoding), config)
            retriever = retriever.approximate(config.approximate)
        else:
            model = model.approximate(config.approximate)

        items, ids, given = model.split.items, None if users is None else as_text(users, "users"), None
        if history is not None and not (
            ids is not None and isinstance(history, list | tuple) and not history
        ):
            given = GivenHistory.read(with_user(history, ids, items), model, reading, run.read)
            ids = list(given.users) if ids is None else ids
        excluded = GivenHistory.of_exclusions(exclude, model, encoding)
        eligible, named = eligible_items(items, allow, block), read_titles(titles, encoding, items)
        return cls(model, config, ids, eligible, given, excluded, caps, retriever, named)


@lru_cache(1024)
def _plain_config(k: int) -> ListConfig:
    """Checking the defaults anew would take a good part of a live request's time."""
    return ListConfig(k=k)


def with_features(model: Model, sources: Mapping[str, Any], encoding: str | None) -> Model:
    known = model.split.features
    if lacking := [flag(SOURCES[side]) for side in sources if side not in known]:
        raise ConfigError(
            f"{lacking[0]} needs a model that was trained with {lacking[0]}, and this one was not."
        )
    given = {side: further(source, known[side], encoding) for side, source in sources.items()}
    return model.with_features(given) if given else model


def read_titles(given: Titles | None, encoding: str | None, items: Vocabulary) -> Mapping[str, str] | None:
    if given is None:
        return None
    named = (
        item_files.read_titles(Path(given), encoding) if isinstance(given, str | PathLike) else dict(given)
    )
    ids = as_text(list(named), "The keys of titles")
    if (items.rows(ids) == UNKNOWN).all():
        warn(f"None of the titles is for an item of this model, whose ids are such as {items[0]!r}.")
    return dict(zip(ids, named.values(), strict=True))


def eligible_items(items: Vocabulary, allow: Listed, block: Listed) -> Bool[np.ndarray, "items"]:
    eligible = np.full(len(items), allow is None)
    for name, ids in (("allow", allow), ("block", block)):
        if isinstance(ids, Mapping):
            raise ConfigError(
                f"{name}= takes one list of item ids for all users, not a dict. For lists that differ by user, "
                "call recommend once for each user."
            )
        if ids is not None:
            texts = item_files.read_ids(Path(ids)) if isinstance(ids, PathLike) else as_text(ids, name)
            rows = rows_of(items, texts, f"item of the {name} list", skip_unknown=True)
            eligible[rows[rows != UNKNOWN]] = name == "allow"
    return eligible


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
