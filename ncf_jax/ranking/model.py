"""A model on the devices, in terms of rows and vectors. It knows nothing of ids, runs or checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.features import Features
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split, with_features
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import DENSE
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.ranking.carts.baskets import Baskets, countable
from ncf_jax.ranking.carts.counts import BasketCounts
from ncf_jax.ranking.carts.stage import CartStage, Completion
from ncf_jax.ranking.counts import ItemCounts
from ncf_jax.ranking.lists import Eligible, Lists, Popularity, Rows, UserVectors
from ncf_jax.ranking.programs import Programs, once
from ncf_jax.ranking.ranker import DEVICES
from ncf_jax.ranking.reranking import FittedReranker, SecondStage
from ncf_jax.ranking.search import Search
from ncf_jax.ranking.towers import IDS_AT_ONCE
from ncf_jax.ranking.users import Users
from ncf_jax.ranking.vectors import Vectors
from ncf_jax.shapes import Bool


@dataclass(frozen=True, eq=False)
class Model:
    """Weights with their data, and the `vectors`, `search` and `second_stage` that serve them to any thread.

    Making one costs nothing: models with the same `net` and `placement` share their compiled programs.
    It is itself the first stage's `Scoring` for an evaluation.

    Attributes:
        params: The weights, on the devices as `placement` says.
        trained_on: The parts of `split` that the weights were fitted to.
        share: See `approximate`.
        completion: What `cart_stage` ranks by.
        reranker: What the second stage re-ranks by.
        counts: The re-ranker's, by the parts of the split that they count. They are made when first needed.
        earlier: Gives the model from before this one caught up with the held-out parts.
        unrefit: Gives the model that validation chose, which learnt train alone. Only a run on disk has it.
    """

    net: NeuMF
    params: Params
    placement: Placement
    split: Split
    config: TrainConfig
    trained_on: tuple[str, ...] = ("train",)
    share: float | None = field(default=None, kw_only=True)
    completion: Completion = field(default=Completion(), kw_only=True)
    reranker: FittedReranker | None = None
    counts: dict[tuple[str, ...], ItemCounts] = field(default_factory=dict)
    earlier: Callable[[], "Model"] | None = None
    unrefit: Callable[[], "Model"] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Neither compiled programs nor devices can be pickled, so the copy takes as many devices anew."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        state |= {"earlier": self.earlier and self.tested, "unrefit": None}
        return state | {"placement": (self.placement.devices.local, self.placement.tables)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        count, tables = state["placement"]
        devices = Devices.take(count)
        params = {
            name: devices.put(weights, None if name in DENSE else tables.axis)
            for name, weights in state["params"].items()
        }
        vars(self).update(state, params=params, placement=Placement(devices, tables))
        vars(self)["earlier"] = state["earlier"] and (lambda: state["earlier"])

    @property
    def tested(self) -> "Model":
        """The one that figures on the held-out parts come from."""
        return self._earlier if self.earlier else self

    def before(self, part: str) -> "Model":
        """The one that figures on this held-out part come from. It has learnt that part if no other is kept."""
        return self.unrefit() if self.unrefit and part == "validation" else self.tested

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
        earlier = self.earlier and (lambda: self.tested.with_features(given))
        return replace(self, net=net, params=params, split=split, counts={}, earlier=earlier, unrefit=None)

    def approximate(self, share: float | None) -> "Model":
        """The same model, whose search keeps about this share of the exact lists."""
        if share is None or share == self.share:
            return self
        if share not in self._approximations:
            other = replace(self, share=share)
            vars(other)["vectors"] = self.vectors
            self._approximations.setdefault(share, other)
        return self._approximations[share]

    @once
    def vectors(self) -> Vectors:
        trained = self.net, self.params, self.placement, self.split, self.config, self.trained_on
        return Vectors(*trained, is_reranked=self.reranker is not None)

    @once
    def search(self) -> Search:
        return Search(self.vectors, self.share)

    @property
    def second_stage(self) -> SecondStage | None:
        return SecondStage(self.search, self.reranker, self.counts) if self.reranker else None

    @once
    def cart_stage(self) -> CartStage:
        """Counts that were not stored, or were for other parts or fewer items, are made now."""
        (network, counts, counted), parts = self.completion, countable(self.trained_on)
        if not counts or (counted, counts.demand.shape[1]) != (parts, len(self.split.items)):
            counts = BasketCounts.of(Baskets.sample(self.split, parts), self.split)
        return CartStage(self.vectors, network, counts)

    @property
    def network(self) -> Params:
        return self.params["network"]

    @property
    def programs(self) -> Programs:
        return self.vectors.programs

    @property
    def popularity(self) -> Popularity:
        return self.vectors.popularity

    @property
    def trained_items(self) -> Bool[np.ndarray, "items"]:
        return self.vectors.trained_items

    def trained_users(self, rows: Rows) -> Bool[np.ndarray, "users"]:
        """Those whose vectors mean something."""
        return self.sources(Users(self.split, rows)) != "popular"

    def sources(self, users: Users) -> NDArray[np.str_]:
        return self.vectors.sources(users)

    def user_vectors(self, users: Users) -> UserVectors:
        return self.vectors.of_users(users)

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> NDArray[np.float32]:
        return self.search.pair_scores(users, pairs)

    def competitors(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible = None
    ) -> tuple[Lists, NDArray[np.float32]]:
        return self.search.competitors(users, excluded, k, eligible)

    @once
    def _earlier(self) -> "Model":
        assert self.earlier
        return self.earlier()

    @once
    def _approximations(self) -> dict[float, "Model"]:
        return {}

    def _spread(self, table: Array, places: Rows, count: int) -> Array:
        """A table of `count` rows, with these at `places` and zeros elsewhere."""
        with DEVICES:
            grown = self.placement.zeros(count, *self.placement.row_shape(table))
            for rows in np.split(np.arange(len(places)), range(IDS_AT_ONCE, len(places), IDS_AT_ONCE)):
                grown = self.placement.write(grown, places[rows], self.placement.read(table, rows))
            return grown
