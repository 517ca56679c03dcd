"""The vectors of a model's users and items."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ncf_jax.config.training import TrainConfig
from ncf_jax.data.pairs import Pairs
from ncf_jax.data.splits import Split
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import ITEMS, OWN_TABLES, USERS
from ncf_jax.parallel.placement import Placement
from ncf_jax.ranking.fold_in import FoldIn, LeastSquaresFoldIn
from ncf_jax.ranking.lists import Popularity, Rows, UserVectors
from ncf_jax.ranking.live import Live
from ncf_jax.ranking.programs import Programs, once
from ncf_jax.ranking.ranker import DEVICES
from ncf_jax.ranking.users import Entries, Users
from ncf_jax.shapes import PADDING, Bool, Float
from ncf_jax.training.confidence import Confidence

ROWS_SAMPLED = 4096


@dataclass(frozen=True, eq=False)
class Vectors:
    """The fields are those of `Model`. If it `is_reranked`, a user who has only held-out events is fitted to those."""

    net: NeuMF
    params: Params
    placement: Placement
    split: Split
    config: TrainConfig
    trained_on: tuple[str, ...]
    is_reranked: bool

    def sources(self, users: Users) -> NDArray[np.str_]:
        """Where each user's vector comes from: "model", "history", or "popular" for one who has none."""
        is_encoded, rows = self.net.user_encoder is not None, np.maximum(users.rows, 0)
        is_stored = users.rows != UNKNOWN
        # The row of a user without training pairs is random, but any history will do for an encoder.
        has_pairs = is_stored & self.split.has_pairs(rows, users.parts if is_encoded else self.trained_on)
        # Features alone give a vector too, but a history says more.
        is_known = has_pairs | is_stored & self._described[rows]
        # A re-ranker can use any event, and a vector only those with trained items.
        given = users.given and (users.given if self.is_reranked else self._of_trained(users.given))
        is_fitted = (given.counts() > 0 if given else False) & (is_encoded | users.refit | ~has_pairs)
        if self.is_reranked:
            is_fitted |= is_stored & ~has_pairs & self.split.has_pairs(rows, users.parts)
        return np.where(is_fitted, "history", np.where(is_known, "model", "popular"))

    def of_users(self, users: Users) -> UserVectors:
        """That of a user whose source is "popular" means nothing."""
        if self.net.user_encoder is not None:
            rows = np.where(users.rows == UNKNOWN, PADDING, users.rows)
            sequences = self._of_trained(users.sequences())
            if _is_live(users):
                return self.live.encoded_vector(sequences, rows)
            with DEVICES:
                return self.programs.histories.encode(self.tables, sequences, rows, self.net.max_history)
        vectors = self._read_users(np.maximum(users.rows, 0))
        may_be_fitted = users.given or self.is_reranked
        if may_be_fitted and (fitted := np.flatnonzero(self.sources(users) == "history")).size:
            some = users.take(fitted)
            histories: Any = some.events if self._is_solved else some.pairs()
            vectors[fitted] = self._fold_in(self._of_trained(histories))
        return vectors

    def of_items(self, rows: Rows) -> Float[np.ndarray, "items width"]:
        if _is_live(rows):
            return self.live.item_vectors(rows)
        with DEVICES:
            return self.placement.read(self.items, rows)

    @once
    def programs(self) -> Programs:
        return Programs.of(self.net.simplified(self.params["network"]), self.placement)

    @once
    def popularity(self) -> Popularity:
        return Popularity(np.sum([self.split.item_counts(part) for part in self.trained_on], 0, float))

    @once
    def trained_items(self) -> Bool[np.ndarray, "items"]:
        """Those with a training event or with features. The vectors of the others are random."""
        trained = self.popularity.counts > 0
        for part in self.trained_on[1:]:  # whose pairs are only those of the target events
            trained[self.split.entries(part).items] = True
        features = self.split.features.get("items")
        return trained | features.present() if features else trained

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
    def items(self) -> Array:
        """The vectors of all items, on the devices as `placement` says."""
        return self.net.tower("items").scale(self.tables[ITEMS])

    @once
    def on_host(self) -> Float[np.ndarray, "items width"]:
        return self.of_items(np.arange(self.net.num_items))

    @once
    def directions(self) -> Float[np.ndarray, "items width"]:
        """The items' factors, or else their whole vectors, at length 1 and on the host. Untrained ones are 0."""
        vectors = self.on_host[:, : self.net.factors or None]
        lengths = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors / lengths * self.trained_items[:, None]

    @once
    def sample(self) -> tuple[UserVectors, Pairs]:
        """The vectors and the stored items of some trained users, in random order."""
        users = Users(self.split, sample_rows(self.split.train.counts() > 0))
        return self.of_users(users), users.stored.bare()

    @once
    def live(self) -> Live:
        return Live(self.net, self.tables, self.items, self.placement, self.programs.live)

    @once
    def _described(self) -> Bool[np.ndarray, "users"]:
        features = self.split.features.get("users")
        return features.present() if features else np.zeros(len(self.split.users), bool)

    @property
    def _is_solved(self) -> bool:
        return self.config.start == "least-squares" and self.net.is_factorisation()

    @once
    def _fold_in(self) -> FoldIn | LeastSquaresFoldIn:
        """From users' histories, which may be empty, to their vectors."""
        trained = self._read_users(sample_rows(self.split.train.counts() > 0))
        read_items = self.live.item_vectors if jax.process_count() == 1 else self.of_items
        if self._is_solved:
            confidence = Confidence.of(self.split, self.trained_on, self.config)
            return LeastSquaresFoldIn(self.net, confidence, trained, self.of_items, read_items)
        network, counts = self.params["network"], self.popularity.counts
        return FoldIn(self.programs.fold_in, network, self.config, trained, counts, read_items)

    def _of_trained(self, entries: Entries) -> Entries:
        return entries.where(self.trained_items[entries.items])

    def _read_users(self, rows: Rows) -> UserVectors:
        if _is_live(rows):
            return self.live.stored_vector(rows)
        with DEVICES:
            return np.array(self.net.tower("users").scale(self.placement.read(self.tables[USERS], rows)))


def sample_rows(among: Bool[np.ndarray, "rows"]) -> Rows:
    rows = np.flatnonzero(among)
    return np.random.default_rng(0).choice(rows, min(len(rows), ROWS_SAMPLED), replace=False)


def _is_live(rows: Users | Rows) -> bool:
    return len(rows) == 1 and jax.process_count() == 1
