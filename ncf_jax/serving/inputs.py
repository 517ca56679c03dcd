"""Reads what comes with a request: histories, exclusions, features and titles."""

from collections.abc import Mapping
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ncf_jax.config.data import SOURCES, ReadConfig
from ncf_jax.config.serving import ListConfig
from ncf_jax.config.settings import flag
from ncf_jax.data.interactions import Interactions
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, warn
from ncf_jax.readers import item_files, reading, requests
from ncf_jax.readers.features.reading import further
from ncf_jax.readers.table import EmptyError
from ncf_jax.serving.model import LATEST, Model
from ncf_jax.serving.query import GivenHistory, as_text

Titles = str | PathLike[str] | Mapping[Any, str]

_PLAIN = ReadConfig()


def read_config(settings: Mapping[str, Any]) -> ReadConfig:
    """Checking the defaults anew would take a good part of a live request's time."""
    return _PLAIN if settings.keys().isdisjoint(vars(_PLAIN)) else ReadConfig.pick(settings)


def list_config(k: int, settings: Mapping[str, Any]) -> ListConfig:
    is_plain = type(k) is int and not settings
    return _plain_lists(k) if is_plain else ListConfig.pick({**settings, "k": k})


@lru_cache(1024)
def _plain_lists(k: int) -> ListConfig:
    return ListConfig(k=k)


def history(
    source: Any, config: ReadConfig, of_run: ReadConfig, in_order: bool, *, may_be_empty: bool
) -> GivenHistory | None:
    """A row counts in an item's favour if it passes the `min_value` of `config`, or else the run's.

    With `in_order`, rows in memory that have no times are taken as the latest, oldest first.
    """
    if source is None or (may_be_empty and isinstance(source, list | tuple) and not source):
        return None
    if config == _PLAIN and (data := requests.read(source, config, LATEST if in_order else None)):
        return GivenHistory(data, np.ones(len(data), bool))
    data, positive = reading.read_history(source, config)
    data.verify()
    if config.min_value is None and of_run.min_value is not None and data.pairs.values is not None:
        positive = positive & (data.pairs.values >= np.float32(of_run.min_value))
    return GivenHistory(data, positive)


def warn_if_unordered(given: GivenHistory) -> None:
    if given.data.pairs.times is None and given.data.pairs.counts().max() > 1:
        warn(
            "This model reads the order of a history, and this one has no times, so its order is ignored. Add a "
            "time column. In Python, a plain list of (user, item) without reading flags also counts as oldest first."
        )


def exclusions(source: Any, encoding: str | None) -> Interactions | None:
    """Every pair of the source, whatever its value. There may be none."""
    if source is None or (isinstance(source, list | tuple) and not source):
        return None
    if data := requests.read(source, _PLAIN):
        return data
    try:
        ids_alone = ReadConfig(encoding=encoding, time_col="none", value_col="none")
        data, _ = reading.read_history(source, _PLAIN if reading.is_read(source) else ids_alone)
    except EmptyError:
        return None
    data.verify()
    return data


def with_features(model: Model, sources: Mapping[str, Any], encoding: str | None) -> Model:
    known = model.split.features
    if lacking := [flag(SOURCES[side]) for side in sources if side not in known]:
        raise ConfigError(
            f"{lacking[0]} needs a model that was trained with {lacking[0]}, and this one was not."
        )
    given = {side: further(source, known[side], encoding) for side, source in sources.items()}
    return model.with_features(given) if given else model


def titles(given: Titles | None, encoding: str | None, items: Vocabulary) -> Mapping[str, str] | None:
    if given is None:
        return None
    named = (
        item_files.read_titles(Path(given), encoding) if isinstance(given, str | PathLike) else dict(given)
    )
    ids = as_text(list(named), "The keys of titles")
    if (items.rows(ids) == UNKNOWN).all():
        warn(f"None of the titles is for an item of this model, whose ids are such as {items[0]!r}.")
    return dict(zip(ids, named.values(), strict=True))
