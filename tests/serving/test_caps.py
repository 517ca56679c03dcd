import numpy as np
import pytest

from ncf_jax.data.pairs import Pairs
from ncf_jax.ranking.lists import NO_ITEM, Lists
from ncf_jax.serving.caps import Caps

USERS, ITEMS, K = 40, 300, 8


@pytest.mark.parametrize(("brands", "depth"), [(3, 4 * K), (12, K), (12, 4 * K), (12, ITEMS)])
def test_capped_lists_equal_a_walk_down_each_whole_ranking(brands, depth):
    random = np.random.default_rng(0)
    scores, eligible = random.normal(size=(USERS, ITEMS)).astype(np.float32), random.random(ITEMS) < 0.8
    columns = [
        np.eye(brands, dtype=bool)[random.integers(brands, size=ITEMS)],
        random.random((ITEMS, 9)) < 0.3,
    ]

    def ranked(users, eligible):
        pairs = Pairs.of(*np.nonzero(np.tile(eligible, (len(users), 1))), len(users))
        return Lists.best_of(pairs, scores[users][:, eligible].ravel(), depth)

    caps = Caps([(Pairs.of(*np.nonzero(has), ITEMS), 2) for has in columns])
    capped = caps.applied(ranked(np.arange(USERS), eligible), K, eligible, ranked)
    for user in range(USERS):
        expected = []
        for item in np.argsort(-scores[user]):
            if eligible[item] and all(has[[*expected, item]].sum(0).max() <= 2 for has in columns):
                expected.append(item)
        assert capped.items[user].tolist() == (expected + [NO_ITEM] * K)[:K]
        assert capped.scores[user].tolist() == (scores[user, expected].tolist() + [-np.inf] * K)[:K]
