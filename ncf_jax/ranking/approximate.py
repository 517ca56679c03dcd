"""Approximate top-K: an inverted file index of Faiss finds candidates by inner product, and the model scores them.

How many of its clusters are searched is chosen by comparing with the exact lists of a sample of users.
"""

import math
import os
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ncf_jax import console
from ncf_jax.data.pairs import Pairs
from ncf_jax.errors import ConfigError, require_extra
from ncf_jax.parallel import cgroups, processes
from ncf_jax.ranking.clusters import ITEMS_PER_PROBE, SPARE, Clusters, Queries
from ncf_jax.ranking.lists import USUAL_LENGTH, Eligible, Lists, UserVectors
from ncf_jax.ranking.ranker import DEVICES
from ncf_jax.ranking.retrieval import Retrieval, estimates

USERS_TO_TRAIN, USERS_TO_CHECK, MANY_USERS = 256, 512, 128
# Searching more than this share of the items is no faster than exact lists.
MOST_SEARCHED = 0.25
_POINTS_PER_CLUSTER, _ITEMS_AT_ONCE, _WIDTHS_KEPT = 40, 1 << 16, 32
# Candidates for each item of a list, and how much of what may be lost is left to the choice of clusters.
# With more than half, the lists still keep their share, but can lose over 2% of their NDCG.
_ATTEMPTS = ((1.5, 0.5), (4, 0.4), (16, 0.25))


class Width(NamedTuple):
    clusters: int
    candidates: int


class Index:
    """Its `top_k` keeps `share` of what that of `exact` lists, for users like `sample` with their `seen` items."""

    def __init__(self, exact: Retrieval, sample: UserVectors, seen: Pairs, share: float) -> None:
        require_extra("faiss", "ann")
        ranker = exact.ranker
        if not ranker.factors:
            raise ConfigError("--approximate needs a built-in scorer. For your own, use --retrieve-with.")
        self._exact, self._sample, self._seen, self._share = exact, sample, seen, share
        self._estimates, keys_of = (estimates(side, exact.network, sample) for side in ranker.factors)
        self._quotas = [] if os.getenv("OMP_NUM_THREADS") else list(cgroups.cpu_quotas())
        self._widths: dict[tuple[int, bytes | None], Width | None] = {}

        blocks = np.array_split(np.arange(ranker.num_items), ranker.num_items // _ITEMS_AT_ONCE + 1)
        keys = np.concatenate([keys_of(ranker.placement.read(exact.items, rows)) for rows in blocks])
        keys = np.nan_to_num(keys, copy=False, posinf=0, neginf=0)
        # The other columns change no order, such as those of an MLP that has no weight.
        self._columns = np.flatnonzero(self._estimates(sample).any(0) & (keys != keys[0]).any(0))
        self._build(np.pad(keys.take(self._columns, 1), [(0, 0), (0, 1)]))

    def top_k(self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible) -> Lists:
        """A filter is checked too for `MANY_USERS`. Otherwise the search widens by what the filter leaves out.

        That is its share of the catalogue or of the usual lists, whichever is more.
        """
        # Few lengths are checked, so that requests wait for few checks, and a short list starts a longer one.
        power = max(10 ** (len(str(k)) - 1), USUAL_LENGTH)
        length = next(size * power for size in (1, 2, 5, 10) if size * power >= k)
        eligible = None if eligible is None or eligible.all() else eligible
        key = length, None if eligible is None else np.packbits(eligible).tobytes()
        if eligible is None or key in self._widths or len(users) >= MANY_USERS:
            width = self._width(key, eligible)
        elif width := self._width((length, None), None):
            left = min(np.count_nonzero(some) / len(some) for some in (eligible, eligible[self._listed]))
            width = Width(round(width.clusters / max(left, 1 / len(eligible))), width.candidates)
        return self._top_k(users, excluded, k, eligible, width)

    def _top_k(
        self, users: UserVectors, excluded: Pairs, k: int, eligible: Eligible, width: Width | None
    ) -> Lists:
        """A user for whom too few are left gets more clusters and candidates, and in the end an exact list."""
        if width is None:
            return self._exact.top_k(users, excluded, k, eligible)
        depths = [width.candidates << doubling for doubling in range(7)]
        depths = [depth for depth in depths if depth <= MOST_SEARCHED * len(self._clusters.of_items)]
        lists = self._exact.rescored(
            users, excluded, max(k, USUAL_LENGTH), eligible, partial(self._search, width), depths
        )
        return Lists(lists.items[:, :k], lists.scores[:, :k])

    def _search(
        self, width: Width, users: UserVectors, depth: int, eligible: Eligible
    ) -> tuple[Lists, NDArray[np.float32]]:
        faiss, clusters = self._faiss(), width.clusters * depth // width.candidates
        bits = None if eligible is None else np.packbits(eligible, bitorder="little")
        selector = None if bits is None else faiss.IDSelectorBitmap(bits)
        options = faiss.SearchParametersIVF(nprobe=min(clusters, self._index.nlist), sel=selector)
        queries = self._queries(users)
        items = processes.share_rows(lambda own: self._index.search(own, depth, params=options)[1], queries)
        return Lists(items, None), np.full(len(users), -np.inf, np.float32)

    def _queries(self, users: UserVectors) -> NDArray[np.float32]:
        queries = np.full((len(users), len(self._columns) + 1), SPARE, np.float32)
        queries[:, :-1] = self._estimates(users)[:, self._columns]
        return queries

    def _build(self, keys: NDArray[np.float32]) -> None:
        """It learns from random items and from listed ones. Those are few and far out, and need clusters too."""
        faiss, some = self._faiss(), np.arange(len(self._sample))[: 2 * USERS_TO_TRAIN]
        queries = np.nan_to_num(self._queries(self._sample[some]), posinf=0, neginf=0)
        lists = self._exact.top_k(self._sample[some], self._seen.of_users(some), USUAL_LENGTH, None).pairs()
        # The clusters fit the lists that they have learnt, so other users choose among them.
        listed, others = lists.of_users(some[::2]), some[min(len(some) - 1, 1) :: 2]
        draw = partial(np.random.default_rng(0).choice, size=math.isqrt(len(keys)) * _POINTS_PER_CLUSTER // 2)
        self._listed = draw(listed.items if len(listed) else len(keys))
        rows = np.concatenate([draw(len(keys)), self._listed])

        def cost(clusters: Clusters) -> tuple[bool, float]:
            count, share = self._needed(
                clusters, queries[others], lists.of_users(others), _ATTEMPTS[0][1], None
            )
            return share > MOST_SEARCHED, share * len(keys) + count * ITEMS_PER_PROBE

        ways = Clusters.by_direction(faiss, keys, rows), Clusters.by_highest_score(keys, queries)
        centroids, of_items = self._clusters = min(ways, key=cost)
        (count, width), keys[:, -1] = centroids.shape, centroids[of_items, -1]
        nearest, self._coarse = faiss.IndexFlatL2(width), faiss.IndexFlatIP(width)
        nearest.add(centroids)
        self._coarse.add(centroids)

        # Codes of four bits a number stay in the cache, and are precise enough to pick candidates.
        self._index = faiss.IndexIVFPQFastScan(nearest, width, count, width, 4, faiss.METRIC_INNER_PRODUCT)
        self._index.by_residual, self._index.pq.cp.min_points_per_centroid = True, 1
        self._index.train(keys[rows])
        self._index.add(keys)
        self._index.quantizer = self._coarse
        self._coarse.thisown = True  # that assignment gave it up, and the index would never free it

    def _needed(
        self, clusters: Clusters, queries: Queries, wanted: Pairs, loss: float, eligible: Eligible
    ) -> tuple[int, float]:
        """Rounding may differ among processes, which must all take the same way."""
        found = clusters.needed(queries, wanted, 1 - loss * (1 - self._share), eligible)
        count, share = processes.exchange(list(found))[0]
        return count, share

    def _faiss(self) -> Any:
        """OpenMP ignores a container's CPU quota, and keeps its number of threads for each calling thread."""
        import faiss

        faiss.omp_set_num_threads(min([faiss.omp_get_max_threads(), *self._quotas]))
        return faiss

    def _width(self, key: tuple[int, bytes | None], eligible: Eligible) -> Width | None:
        with suppress(KeyError):
            return self._widths[key]
        with DEVICES:
            if key not in self._widths:
                latest = dict(list(self._widths.items())[-_WIDTHS_KEPT:])
                self._widths = latest | {key: self._checked(key[0], eligible)}
            return self._widths[key]

    def _checked(self, k: int, eligible: Eligible) -> Width | None:
        """The first width that keeps the share, less two standard errors, for the last users of the sample."""
        some = np.arange(len(self._sample))[-USERS_TO_CHECK:]
        users, seen = self._sample[some], self._seen.of_users(some)
        wanted = self._exact.top_k(users, seen, k, eligible).pairs()
        queries = self._queries(users)
        for candidates, loss in _ATTEMPTS if len(wanted) else ():
            clusters, share_searched = self._needed(self._clusters, queries, wanted, loss, eligible)
            if share_searched > MOST_SEARCHED:
                break
            width = Width(clusters, int(candidates * k) + 30)
            found = self._top_k(users, seen, k, eligible, width).pairs()
            missed = wanted.where(~found.contains(wanted.users(), wanted.items))
            kept = 1 - missed.counts() / np.maximum(wanted.counts(), 1)
            if kept.mean() - 2 * kept.std() / len(kept) ** 0.5 >= self._share:
                console.note(
                    f"Approximate search kept {kept.mean():.1%} of the exact top {k} in a sample of {len(kept):,} "
                    f"lists, searching {share_searched:.1%} of the items."
                )
                return width
        console.note(f"No faster search keeps that share of the top {k}, so the lists are exact (100% kept).")
        return None
