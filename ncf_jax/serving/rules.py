"""What is the same for many requests: the catalogue, the stock and the titles. A file is read once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ncf_jax import files
from ncf_jax.config.data import SOURCES
from ncf_jax.config.run import Config
from ncf_jax.config.settings import flag
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.errors import ConfigError, DataError, warn
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.model import Model
from ncf_jax.readers import item_files
from ncf_jax.readers.features.reading import further
from ncf_jax.serving.categories import Catalogue
from ncf_jax.serving.ids import Ids, as_text, listed_rows
from ncf_jax.shapes import Bool

T = TypeVar("T")
Listed = Ids | PathLike[str] | None
Titles = str | PathLike[str] | Mapping[Any, str]


class Rules(NamedTuple):
    model: Model  # with any further features
    catalogue: Catalogue
    eligible: Bool[np.ndarray, "items"]
    titles: Mapping[str, str] | None

    def narrow(
        self, where: Mapping[str, Sequence[str]], allow: Ids | None = None, exclude: Ids | None = None
    ) -> "Rules":
        """With the further limits of one request, which may leave no item."""
        eligible, items = self.eligible, self.model.split.items
        for name, values in where.items():
            eligible = eligible & _mark(
                len(items), np.concatenate(self.catalogue.holders(name, values, "--where"))
            )
        if allow is not None:
            eligible = eligible & _mark_ids(items, allow, "allow")
        if exclude is not None:
            eligible = eligible & ~_mark_ids(items, exclude, "exclude")
        return self._replace(eligible=eligible)


class RulesReader:
    """For one model. It keeps what it made of the latest files of each kind, until they change."""

    def __init__(self, model: Model, run: Config) -> None:
        self.model, self.run = model, run
        self._kept: dict[str, tuple[Hashable, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RulesReader, (self.model, self.run)

    def read(
        self,
        described: Mapping[str, Any],
        allow: Listed = None,
        block: Listed = None,
        titles: Titles | None = None,
        encoding: str | None = None,
    ) -> Rules:
        """`described` holds the features by side."""

        def with_catalogue() -> tuple[Model, Catalogue]:
            model = with_features(self.model, self.for_the_model(described), encoding)
            pooled_below = self.run.features.min_feature_count
            return model, Catalogue(model.split, pooled_below, described.get("items"), encoding)

        model, catalogue = self._once("features", [*map(described.get, SOURCES)], encoding, with_catalogue)
        items = model.split.items
        lists = [[ids] if isinstance(ids, str) else ids for ids in (allow, block)]  # there, text is an id
        eligible = self._once(
            "lists", lists, (items, encoding), lambda: _eligible(items, allow, block, encoding)
        )
        named = self._once("titles", [titles], encoding, lambda: _titles(titles, encoding, items))
        return Rules(model, catalogue, eligible, named)

    def for_the_model(self, described: Mapping[str, Any]) -> dict[str, Any]:
        """An item file is for the rules alone, if the model was trained without one."""
        known = self.model.split.features
        return {side: source for side, source in described.items() if side != "items" or side in known}

    def _once(self, kind: str, sources: list[Any], context: Hashable, make: Callable[[], T]) -> T:
        given = [source for source in sources if source is not None]
        if not all(isinstance(source, str | PathLike) and files.stamp(source) for source in given):
            return make()
        kind = kind if given else f"no {kind}"  # so that a call without the files does not displace them
        key = context, *(source and files.stamp(source) for source in sources)
        if (kept := self._kept.get(kind)) is None or kept[0] != key:
            kept = self._kept[kind] = key, make()
        made: T = kept[1]
        return made


def with_features(model: Model, sources: Mapping[str, Any], encoding: str | None) -> Model:
    known = model.split.features
    require_trained_with(model, sources)
    given = {side: further(source, known[side], encoding) for side, source in sources.items()}
    return model.with_features(given) if given else model


def require_trained_with(model: Model, sources: Mapping[str, Any]) -> None:
    if lacking := [flag(SOURCES[side]) for side in sources if side not in model.split.features]:
        raise ConfigError(
            f"{lacking[0]} needs a model that was trained with {lacking[0]}, and this one was not."
        )


def require_items(eligible: Bool[np.ndarray, "items"], rule: str) -> None:
    if not eligible.any():
        raise DataError(f"{rule} leaves no item to recommend. Check that it is complete and rightly spelt.")


def _titles(given: Titles | None, encoding: str | None, items: Vocabulary) -> Mapping[str, str] | None:
    if given is None:
        return None
    named = (
        item_files.read_titles(Path(given), encoding) if isinstance(given, str | PathLike) else dict(given)
    )
    ids = as_text(list(named), "The keys of titles")
    if (items.rows(ids) == UNKNOWN).all():
        warn(f"None of the titles is for an item of this model, whose ids are such as {items[0]!r}.")
    return dict(zip(ids, named.values(), strict=True))


def _eligible(
    items: Vocabulary, allow: Listed, block: Listed, encoding: str | None
) -> Bool[np.ndarray, "items"]:
    eligible = np.ones(len(items), bool)
    for name, ids in (("allow", allow), ("block", block)):
        if ids is not None:
            texts = item_files.read_ids(Path(ids), encoding) if isinstance(ids, PathLike) else ids
            eligible &= _mark_ids(items, texts, name) == (name == "allow")
            require_items(eligible, f"--{name}")
    return eligible


def _mark_ids(items: Vocabulary, ids: Ids, name: str) -> Bool[np.ndarray, "items"]:
    return _mark(len(items), listed_rows(items, ids, name))


def _mark(count: int, rows: Rows) -> Bool[np.ndarray, "items"]:
    marked = np.zeros(count, bool)
    marked[rows] = True
    return marked
