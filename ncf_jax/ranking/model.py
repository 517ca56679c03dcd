"""A model on the devices, in terms of rows and vectors. It knows nothing of ids, runs or checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.features import Features
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split, with_features
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import DENSE, ITEMS, OWN_TABLES, USERS
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.ranking.approximate import Index
from ncf_jax.ranking.counts import ItemCounts
from ncf_jax.ranking.fold_in import FoldIn
from ncf_jax.ranking.lists import Eligible, Lists, Popularity, Rows, UserVectors
from ncf_jax.ranking.live import Live
from ncf_jax.ranking.programs import Programs
from ncf_jax.ranking.ranker import DEVICES
from ncf_jax.ranking.retrieval import Retrieval
from ncf_jax.ranking.users import Users
from ncf_jax.ranking.vectors import IDS_AT_ONCE
from ncf_jax.shapes import PADDING, Bool, Float

T = TypeVar("T")
USERS_SAMPLED = 4096


class once(Generic[T]):
    """A `cached_property` that is computed under `DEVICES`. The lock of Python 3.11's own could deadlock with that."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, _: Any = None) -> T:
        with DEVICES:
            if (name := self._compute.__name__) not in vars(owner):
                vars(owner)[name] = self._compute(owner)
        value: T = vars(owner)[name]
        return value


@dataclass(frozen=True, eq=False)
class Model:
    """Turns users and items into vectors, and ranks and scores by those vectors. Any thread may call it.

    Making one costs nothing: models with the same `net` and `placement` share their compiled programs.
    Wherever a method takes user vectors and pairs, user `n` of the pairs is the one with vector `n`.

    Attributes:
        params: The weights, on the devices as `placement` says.
        trained_on: The parts of `split` that the weights were fitted to.
        share: See `approximate`.
        reranker: What `TwoStages` re-ranks its lists by.
        counts: The re-ranker's, by the parts of the split that they count. They are made when first needed.
    """

    net: NeuMF
    params: Params
    placement: Placement
    split: Split
    config: TrainConfig
    trained_on: tuple[str, ...] = ("train",)
    share: float | None = field(default=None, kw_only=True)
    reranker: Any = None
    counts: dict[tuple[str, ...], ItemCounts] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Neither compiled programs nor devices can be pickled, so the copy takes as many devices anew."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"placement": (self.placement.devices.local, self.placement.tables)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        count, tables = state["placement"]
        devices = Devices.take(count)
        params = {
            name: devices.put(weights, None if name in DENSE else tables.axis)
            for name, weights in state["params"].items()
        }
        vars(self).update(state, params=params, placement=Placement(devices, tables))

    def with_features(self, given: Mapping[str, Features]) -> "Model":
        """A model that also has these ids, or these features for those that it had. No weight changes."""
        old, params = self.split, dict(self.params)
        split = with_features(old, {side: old.features[side].updated(new) for side, new in given.items()})
        for name, (_, _, side) in self.net.tables().items():
            if side and len(ids := getattr(split, side)) > len(getattr(old, side)):
                params[name] = self._spread(params[name], ids.rows(getattr(old, side)), len(ids))
        net = self.net.clone(
            num_users=len(split.users), num_items=len(split.items), features=split.feature_shapes()
        )
        return replace(self, net=net, params=params, split=split, counts={})

    def sources(self, users: Users) -> NDArray[np.str_]:
        """Where each user's vector comes from: "model", "history", or "popular" for one who has none."""
        is_encoded, rows = self.net.user_encoder is not None, np.maximum(users.rows, 0)
        is_stored = users.rows != UNKNOWN
        # The row of a user without training pairs is random, but any history will do for an encoder.
        has_pairs = is_stored & self.split.has_pairs(rows, users.parts if is_encoded else self.trained_on)
        # Features alone give a vector too, but a history says more.
        is_known = has_pairs | is_stored & (
            self._described[rows] if "users" in self.split.features else False
        )
        is_fitted = users.has_given & (is_encoded | users.refit | ~has_pairs)
        if self.reranker:  # which ranks from the stored events, also those that came after training
            is_fitted |= is_stored & ~has_pairs & self.split.has_pairs(rows, users.parts)
        return np.where(is_fitted, "history", np.where(is_known, "model", "popular"))

    def user_vectors(self, users: Users) -> UserVectors:
        """That of a user whose source is "popular" means nothing."""
        if self.net.user_encoder is not None:
            rows = np.where(users.rows == UNKNOWN, PADDING, users.rows)
            if _is_live(users):
                return self._live.encoded_vector(users.sequences(), rows)
            with DEVICES:
                return self.programs.histories.encode(
                    self.tables, users.sequences(), rows, self.net.max_history
                )
        if _is_live(users):
            vectors = self._live.stored_vector(np.maximum(users.rows, 0))
        else:
            with DEVICES:
                vectors = self.placement.read(self.tables[USERS], np.maximum(users.rows, 0))
                vectors = np.array(self.net.tower("users").scale(vectors))
        if (users.given or self.reranker) and (
            fitted := np.flatnonzero(self.sources(users) == "history")
        ).size:
            vectors[fitted] = self._fold_in(users.take(fitted).pairs())
        return vectors

    def item_vectors(self, rows: Rows) -> Float[np.ndarray, "items width"]:
        if _is_live(rows):
            return self._live.item_vectors(rows)
        with DEVICES:
            return self.placement.read(self._items, rows)

    def top_k(self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible = None) -> Lists:
        """Each user's best `k` items among those that are `eligible` and not `excluded`. NaN comes last."""
        return (self._index if self.share else self._exact).top_k(users, excluded, k, eligible)

    def competitors(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible = None
    ) -> tuple[Lists, NDArray[np.float32]]:
        """For evaluation: the best `k` items outside `excluded`, NaN first, and the excluded pairs' scores."""
        with DEVICES:
            return self.programs.ranker.top_k(
                self.network, self._items, users, excluded, k, eligible=eligible, evaluating=True
            )

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> NDArray[np.float32]:
        return self._exact.pair_scores(users, pairs)

    def similar_items(self, rows: Rows, k: int, eligible: Eligible) -> Lists:
        """Each item's nearest others, by the cosine of their GMF or MF factors, or else of their whole vectors."""
        search = self._similar_index if self.share else self._similar
        return search.top_k(*self._as_users(rows), k, eligible)

    def approximate(self, share: float | None) -> "Model":
        """The same model, whose `top_k` and `similar_items` keep about this share of the exact lists."""
        if share is None or share == self.share:
            return self
        if share not in self._approximations:
            other = replace(self, share=share)
            vars(other).update({name: getattr(self, name) for name in ("tables", "_items")})
            self._approximations.setdefault(share, other)
        return self._approximations[share]

    @property
    def network(self) -> Params:
        return self.params["network"]

    @once
    def programs(self) -> Programs:
        return Programs.of(self.net, self.placement)

    @once
    def popularity(self) -> Popularity:
        return Popularity(np.sum([self.split.item_counts(part) for part in self.trained_on], 0, float))

    @once
    def tables(self) -> Params:
        """The weights as `Tower.precomputed` reads them. The row of an id that was not trained is left out."""
        tables = dict(self.params)
        for side, features in self.split.features.items():
            rows = np.arange(len(features.ids))
            trained = (
                self.split.has_pairs(rows, self.trained_on) if side == "users" else self.popularity.counts > 0
            )
            tables[OWN_TABLES[side]] = self.programs.features[side].with_features(
                self.params, features, trained
            )
        return tables

    @once
    def directions(self) -> Float[np.ndarray, "items width"]:
        """The items' factors, or without any their whole vectors, at length 1 and on the host."""
        vectors = self.item_vectors(np.arange(self.net.num_items))[:, : self.net.factors or None]
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    @once
    def _described(self) -> Bool[np.ndarray, "users"]:
        return self.split.features["users"].present()

    @once
    def _items(self) -> Array:
        """The vectors of all items, on the devices as `placement` says."""
        return self.net.tower("items").scale(self.tables[ITEMS])

    @once
    def _fold_in(self) -> FoldIn:
        trained = self.placement.read(self.tables[USERS], _some(np.flatnonzero(self.split.train.counts())))
        vectors_of = self._live.item_vectors if jax.process_count() == 1 else self.item_vectors
        scaled, counts = np.asarray(self.net.tower("users").scale(trained)), self.popularity.counts
        return FoldIn(self.programs.fold_in, self.network, self.config, scaled, counts, vectors_of)

    @once
    def _live(self) -> Live:
        return Live(self.net, self.tables, self._items, self.placement, self.programs.live)

    @once
    def sample(self) -> tuple[UserVectors, Pairs]:
        """The vectors and the stored items of some trained users, in random order."""
        users = Users(self.split, _some(np.flatnonzero(self.split.train.counts())))
        return self.user_vectors(users), users.stored.bare()

    @once
    def _exact(self) -> Retrieval:
        """Bounds are of use only where the MLP is the smaller part, and a GPU needs none for an inner product."""
        paths, net = self.programs.fast_paths, self.net
        is_product = paths.is_inner_product
        pays = self.placement.devices.hardware.fits_cache if is_product else net.factors >= net.hidden_units()
        uses_bounds = bool(paths.factors) and pays
        live = self._live if jax.process_count() == 1 else None
        return Retrieval(self.programs.ranker, self.network, self._items, live, uses_bounds, is_product)

    @once
    def _similar(self) -> Retrieval:
        live = Live(self.net, self.tables, self._items, self.placement, self.programs.live_cosines)
        one = live if jax.process_count() == 1 else None
        uses_bounds = self.placement.devices.hardware.fits_cache
        return Retrieval(self.programs.cosines, {}, self._items, one, uses_bounds, is_product=True)

    @once
    def _index(self) -> Index:
        return Index(self._exact, *self.sample, self.share or 1)

    @once
    def _similar_index(self) -> Index:
        return Index(self._similar, *self._as_users(_some(np.arange(self.net.num_items))), self.share or 1)

    @once
    def _approximations(self) -> dict[float, "Model"]:
        return {}

    def _as_users(self, items: Rows) -> tuple[UserVectors, Pairs]:
        """An item looks for others with its own vector, and leaves out itself."""
        return self.item_vectors(items), Pairs.of(np.arange(len(items)), items, len(items))

    def _spread(self, table: Array, places: Rows, count: int) -> Array:
        """A table of `count` rows, with these at `places` and zeros elsewhere."""
        with DEVICES:
            grown = self.placement.zeros(count, *self.placement.row_shape(table))
            for rows in np.split(np.arange(len(places)), range(IDS_AT_ONCE, len(places), IDS_AT_ONCE)):
                grown = self.placement.write(grown, places[rows], self.placement.read(table, rows))
            return grown


def _is_live(users: Users | UserVectors) -> bool:
    return len(users) == 1 and jax.process_count() == 1


def _some(rows: Rows) -> Rows:
    return np.random.default_rng(0).choice(rows, min(len(rows), USERS_SAMPLED), replace=False)
