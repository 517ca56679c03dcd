"""A model on the devices, in terms of rows and vectors. It knows nothing of ids, runs or checkpoints."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.features import Features
from ncf_jax.data.hashing import id_hashes
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split, with_features
from ncf_jax.data.vocabulary import UNKNOWN, Vocabulary
from ncf_jax.models.network import DENSE, ITEMS, OWN_TABLES, USERS, NeuMF, Params
from ncf_jax.models.scorers import DotProduct, MFScorer
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.tables import PADDING
from ncf_jax.serving import live
from ncf_jax.serving.features import encoded_table, regrown
from ncf_jax.serving.fold_in import FoldIn
from ncf_jax.serving.histories import HistoryEncoder
from ncf_jax.serving.lists import Lists, Popularity, Rows
from ncf_jax.serving.programs import shared
from ncf_jax.serving.pruning import PrunedRanker
from ncf_jax.serving.ranker import Ranker
from ncf_jax.shapes import Bool, Float
from ncf_jax.training.feature_slots import trained

UserVectors = Float[np.ndarray, "users width"]

LATEST = 2**62  # a time after all real ones
# Held while a program with collectives runs, since those of two threads could wait for each other.
DEVICES = threading.RLock()
_PAIRS_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class Model:
    """Turns users and items into vectors, and ranks and scores by those vectors.

    Making one costs nothing: models with the same `net` and `placement` share their compiled programs.
    Wherever a method takes user vectors and pairs, user `n` of the pairs is the one with vector `n`.

    Attributes:
        params: The weights, on the devices as `placement` says.
        trained_on: The parts of `split` that the weights were fitted to.
    """

    net: NeuMF
    params: Params
    placement: Placement
    split: Split
    config: TrainConfig
    trained_on: tuple[str, ...] = ("train",)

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
        old = self.split
        split = with_features(old, {side: old.features[side].updated(each) for side, each in given.items()})
        params = dict(self.params)
        for name, (_, _, side) in self.net.tables().items():
            if side and len(getattr(split, side)) > len(getattr(old, side)):
                params[name] = regrown(params[name], self.placement, getattr(old, side), getattr(split, side))
        net = self.net.clone(
            num_users=len(split.users), num_items=len(split.items), features=split.feature_shapes()
        )
        return replace(self, net=net, params=params, split=split)

    def knows(self, rows: Rows) -> Bool[np.ndarray, "users"]:
        """Whether each user has a meaningful vector, from interactions or from features."""
        return self.has_pairs(rows) | (self._described[rows] if "users" in self.split.features else False)

    def has_pairs(self, rows: Rows) -> Bool[np.ndarray, "users"]:
        """Whether each user's vector comes from interactions. The row of one without training pairs is random."""
        parts = self.trained_on if self.net.user_encoder is None else PARTS  # any history will do
        offsets = [getattr(self.split, part).offsets for part in parts]
        return np.any([each[rows + 1] > each[rows] for each in offsets], axis=0)

    def user_vectors(self, rows: Rows, history: Sequence[str] = PARTS) -> UserVectors:
        """`history` names the parts of the split that the model may know. A plain lookup needs none."""
        if self.net.user_encoder is None and self._is_live(rows):
            return self._live.stored_vector(rows[0])[None]
        if self.net.user_encoder is None:
            return np.array(self.net.scaled_users(self.placement.read(self._tables[USERS], rows)))
        first, *others = self.stored(rows, history)
        return self._encoded(first.union(*others), rows, self.split.chronology.user_hashes[rows])

    def fitted_vectors(self, given: Pairs, rows: Rows, ids: Sequence[str]) -> UserVectors:
        """Vectors from each user's `given` items, of which there is one at least, and their pairs in the split.

        The row of a user who has none there is UNKNOWN. Random draws follow from the `ids`.
        """
        histories, known = given, rows != UNKNOWN
        if known.any():
            histories = _completed(given, LATEST).union(
                *(_completed(each, -LATEST) for each in self.stored(rows))
            )
        if self.net.user_encoder is None:
            with DEVICES:
                return self._fold_in(histories, _keys(ids))
        hashes = self.split.chronology.user_hashes[rows]
        hashes = hashes if known.all() else np.where(known, hashes, _keys(ids))
        return self._encoded(histories, np.where(known, rows, PADDING), hashes)

    def stored(self, rows: Rows, parts: Sequence[str] = PARTS) -> list[Pairs]:
        """These users' pairs in each of the parts. A row that is UNKNOWN has none."""
        found: list[Pairs] = [getattr(self.split, part).of_users(np.maximum(rows, 0)) for part in parts]
        return [each.where(rows[each.users()] != UNKNOWN) for each in found] if UNKNOWN in rows else found

    def item_vectors(self, rows: Rows) -> Float[np.ndarray, "items width"]:
        return self.placement.read(self._items, rows)

    def top_k(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Bool[np.ndarray, "items"] | None = None
    ) -> Lists:
        """Each user's best `k` items among those that are `eligible` and not `excluded`. NaN comes last."""
        if self._is_live(users):
            return self._live.top_k(users[0], excluded.items, k, eligible)
        if PrunedRanker.pays(self.net, len(users), k):
            pruned = shared(PrunedRanker, self.net, self.placement)
            return pruned.top_k(self._ranker, self._network, self._items, users, excluded, k, eligible)
        return self._ranker.top_k(self._network, self._items, users, excluded, k, eligible=eligible)[0]

    def competitors(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Bool[np.ndarray, "items"] | None = None
    ) -> tuple[Lists, NDArray[np.float32]]:
        """For evaluation: the best `k` items outside `excluded`, NaN first, and the excluded pairs' scores."""
        return self._ranker.top_k(
            self._network, self._items, users, excluded, k, eligible=eligible, evaluating=True
        )

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> NDArray[np.float32]:
        return self._ranker.pair_scores(self._network, self._items, users, pairs)

    def scores(self, users: Rows, items: Rows) -> NDArray[np.float32]:
        """The scores of pairs that are given as two columns of rows."""
        scores = np.empty(len(users), np.float32)
        for first in range(0, len(users), _PAIRS_AT_ONCE):
            part = slice(first, first + _PAIRS_AT_ONCE)
            pairs = Pairs(np.arange(len(items[part]) + 1), items[part])
            scores[part] = self.pair_scores(self.user_vectors(users[part]), pairs)
        return scores

    def similar_items(self, rows: Rows, k: int, eligible: Bool[np.ndarray, "items"]) -> Lists:
        """Each item's nearest others, by the cosine of their GMF or MF factors, or else of their whole vectors."""
        is_built_in = self.net.scorer is None or type(self.net.scorer) is MFScorer
        width = (self.net.factors or None) if is_built_in else None
        ranker = Ranker.of_cosines(width, self.net.num_items, self.placement)
        themselves = Pairs.of(np.arange(len(rows)), rows, len(rows))
        return ranker.top_k(None, self._items, self.item_vectors(rows), themselves, k, eligible=eligible)[0]

    def encoder_weights(self) -> Params:
        """The weights with the tables as the user encoder reads them: with features added, and not scaled."""
        return self._tables

    def users_per_call(self, k: int) -> int:
        """How many users one call of the top-K program takes. Multiples of this waste nothing on padding."""
        return self._ranker.users_per_call(k)

    def scorer(self) -> jax.tree_util.Partial:
        """A function from user vectors `[n, width]` and item vectors `[m, width]` to the scores `[n, m]`."""
        return jax.tree_util.Partial(self.net.score, jax.device_get(self._network))

    @cached_property
    def user_width(self) -> int:
        return self.net.widths()[0]

    @cached_property
    def dot_product(self) -> DotProduct | None:
        """The scorer as an inner product, where it is one."""
        return DotProduct.of(self.net.module(), self._network)

    @cached_property
    def popularity(self) -> Popularity:
        return Popularity(self.net.num_items, *(getattr(self.split, part) for part in self.trained_on))

    def _is_live(self, users: Rows | UserVectors) -> bool:
        return len(users) == 1 and jax.process_count() == 1

    def _encoded(self, histories: Pairs, rows: Rows, hashes: NDArray[np.uint64]) -> UserVectors:
        order = replace(self.split.chronology, user_hashes=hashes).order(histories, np.arange(len(rows)))
        if self._is_live(rows):
            return self._live.encoded_vector(histories.items[order], -1 if rows[0] == PADDING else rows[0])[
                None
            ]
        encoder = shared(HistoryEncoder, self.net, self.placement)
        vectors = encoder(
            self.params, self._tables[ITEMS], Pairs(histories.offsets, histories.items[order]), rows
        )
        if "users" not in self.split.features:
            return vectors
        vectors[rows != PADDING] += self.placement.read(self._tables[USERS], rows[rows != PADDING])
        return np.array(self.net.scaled_users(vectors))

    @cached_property
    def _tables(self) -> Params:
        """The weights, with the whole vectors in place of the rows of a side that has features."""
        tables, parts = dict(self.params), [getattr(self.split, part) for part in self.trained_on]
        for side, features in self.split.features.items():
            has_row = trained(side, len(features.ids), *parts)
            tables[OWN_TABLES[side]] = encoded_table(self.net, self.params, self.placement, features, has_row)
        return tables

    @cached_property
    def _described(self) -> Bool[np.ndarray, "users"]:
        return self.split.features["users"].present()

    @cached_property
    def _items(self) -> Array:
        """The vectors of all items, on the devices as `placement` says."""
        return self.net.scaled_items(self._tables[ITEMS])

    @property
    def _network(self) -> Params:
        return self.params["network"]

    @cached_property
    def _ranker(self) -> Ranker:
        return shared(Ranker.of, self.net, self.placement)

    @cached_property
    def _fold_in(self) -> FoldIn:
        return FoldIn(self.net, self._tables, self.config, self.split.train, self.placement)

    @property
    def _live(self) -> live.Live:
        """Not a `cached_property`, whose own lock in Python 3.11 could deadlock with `DEVICES`."""
        if "_made_live" not in vars(self):
            with DEVICES:
                programs = shared(live.Programs, self.net, self.placement)
                vars(self)["_made_live"] = live.Live(
                    self.net, self._tables, self._items, self.placement, programs
                )
        made: live.Live = vars(self)["_made_live"]
        return made


def _keys(ids: Sequence[str]) -> NDArray[np.uint32]:
    vocabulary = Vocabulary.of(ids)
    return id_hashes(vocabulary, 0).astype(np.uint32)[vocabulary.rows(ids)]


def _completed(pairs: Pairs, time: int) -> Pairs:
    """With this time, and the value 1, where the pairs have none."""
    times = np.full(len(pairs), time) if pairs.times is None else pairs.times
    values = np.ones(len(pairs), np.float32) if pairs.values is None else pairs.values
    return Pairs(pairs.offsets, pairs.items, times, values)
