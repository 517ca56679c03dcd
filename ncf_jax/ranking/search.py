"""The first stage: the best items for users' vectors, and each item's nearest others."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.approximate import Index
from ncf_jax.ranking.lists import Bias, Eligible, Lists, Rows, UserVectors
from ncf_jax.ranking.live import Live
from ncf_jax.ranking.products import HostScorer
from ncf_jax.ranking.programs import once
from ncf_jax.ranking.ranker import DEVICES
from ncf_jax.ranking.retrieval import Retrieval
from ncf_jax.ranking.users import Users
from ncf_jax.ranking.vectors import Vectors, sample_rows


@dataclass(frozen=True, eq=False)
class Search:
    """Lists keep about this `share` of the exact ones, or all. User `n` of any pairs is the one with vector `n`.

    An item that was not trained is never found, and its score is minus infinity.
    """

    vectors: Vectors
    share: float | None = None

    def top_k(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible = None, bias: Bias = None
    ) -> Lists:
        """Each user's best `k` items among those that are `eligible` and not `excluded`. NaN comes last."""
        if bias is not None:  # of which an index knows nothing
            return self._exact.top_k(users, excluded, k, self._trained(eligible), bias)
        return self._for_users.top_k(users, excluded, k, self._trained(eligible))

    def competitors(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible = None
    ) -> tuple[Lists, NDArray[np.float32]]:
        """For evaluation: the best `k` items outside `excluded`, NaN first, and the excluded pairs' scores."""
        exact, eligible = self._exact, self._trained(eligible)
        with DEVICES:
            lists, scores = exact.ranker.top_k(
                exact.network, exact.items, users, excluded, k, eligible=eligible, evaluating=True
            )
        return lists, np.where(self.vectors.trained_items[excluded.items], scores, -np.inf)

    def pair_scores(self, users: UserVectors, pairs: Pairs) -> NDArray[np.float32]:
        return np.where(
            self.vectors.trained_items[pairs.items], self._exact.pair_scores(users, pairs), -np.inf
        )

    def similar_items(self, rows: Rows, k: int, eligible: Eligible) -> Lists:
        """Trained items' nearest others, by the cosine of their GMF or MF factors, or else of their whole vectors."""
        return self._for_items.top_k(*self._as_users(rows), k, self._trained(eligible))

    def _trained(self, eligible: Eligible) -> Eligible:
        trained = self.vectors.trained_items
        return eligible if trained.all() else trained if eligible is None else eligible & trained

    @once
    def _exact(self) -> Retrieval:
        """Bounds are of use only where the MLP is the smaller part, and a GPU needs none for an inner product."""
        vectors, net = self.vectors, self.vectors.net
        paths, fits_cache = vectors.programs.fast_paths, vectors.placement.devices.hardware.fits_cache
        pays = fits_cache if paths.is_inner_product else net.factors >= net.hidden_units()
        live, uses_bounds = vectors.live if jax.process_count() == 1 else None, bool(paths.factors) and pays
        ranker, network = vectors.programs.ranker, vectors.params["network"]
        is_built_in = net.scorer is None or net.is_product()
        is_for_host = fits_cache and live and is_built_in and paths.is_inner_product
        on_host = (lambda: self._host_scorer) if is_for_host else None
        return Retrieval(ranker, network, vectors.items, live, uses_bounds, paths.is_inner_product, on_host)

    @once
    def _host_scorer(self) -> HostScorer:
        """A built-in scorer's queries are an affine function of the user's vector."""
        vectors, width = self.vectors, self.vectors.net.widths()[0]
        inner_product: Any = vectors.programs.fast_paths.inner_product
        queries, bias = jax.jit(inner_product)(
            jax.device_get(vectors.params["network"]), np.eye(width + 1, width, dtype="f")
        )
        matrix, offset = np.split(np.asarray(queries), [width])
        return HostScorer(vectors.on_host, matrix - offset, offset, np.asarray(bias, np.float32))

    @once
    def _for_users(self) -> Retrieval | Index:
        return Index(self._exact, *self.vectors.sample, self.share) if self.share else self._exact

    @once
    def _for_items(self) -> Retrieval | Index:
        vectors, programs = self.vectors, self.vectors.programs
        live = Live(vectors.net, vectors.tables, vectors.items, vectors.placement, programs.live_cosines)
        one = live if jax.process_count() == 1 else None
        fits_cache = vectors.placement.devices.hardware.fits_cache
        exact = Retrieval(programs.cosines, {}, vectors.items, one, uses_bounds=fits_cache, is_product=True)
        if not self.share:
            return exact
        return Index(exact, *self._as_users(sample_rows(vectors.trained_items)), self.share)

    def _as_users(self, items: Rows) -> tuple[UserVectors, Pairs]:
        """An item looks for others with its own vector, and leaves out itself."""
        return self.vectors.of_items(items), Pairs.of(np.arange(len(items)), items, len(items))


class Context(NamedTuple):
    """Some users with their vectors in the model, and in any `retriever` that proposes items in its place."""

    users: Users
    vectors: UserVectors
    retriever: Search | None = None
    retrieving: Any = None
    retrieve: int = 0

    @classmethod
    def of(
        cls, users: Users, search: Search, retriever: Search | None = None, retrieve: int = 0
    ) -> "Context":
        retrieving = retriever and retriever.vectors.of_users(users.within(retriever.vectors.split))
        return cls(users, search.vectors.of_users(users), retriever, retrieving, retrieve)

    def take(self, which: Rows) -> "Context":
        retrieving = self.retriever and self.retrieving[which]
        return self._replace(users=self.users.take(which), vectors=self.vectors[which], retrieving=retrieving)

    def first_stage(
        self, search: Search, excluded: Pairs, k: int, eligible: Eligible, bias: Bias = None
    ) -> Lists:
        """The model's best `k`, among at least `retrieve` that any retriever finds."""
        if self.retriever is None:
            return search.top_k(self.vectors, excluded, k, eligible, bias)
        found = self.retriever.top_k(self.retrieving, excluded, max(self.retrieve, k), eligible, bias).pairs()
        return Lists.best_of(found, search.pair_scores(self.vectors, found), k, bias=bias)
