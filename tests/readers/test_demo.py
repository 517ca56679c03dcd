import numpy as np
import pytest

from ncf_jax.config.data import SplitConfig
from ncf_jax.data import pairs
from ncf_jax.data.demo import demo
from ncf_jax.data.splitting import split
from ncf_jax.errors import ConfigError


@pytest.mark.parametrize("sizes", [(1, 2, 1), (10, 20, 100), (1200, 101, 9000)])
def test_sizes_are_exact(content, monkeypatch, sizes):
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 1000)
    data = demo(*sizes)
    assert (len(data.users), len(data.items), len(content(data))) == sizes
    assert list(data.users) == [f"u{n}" for n in range(sizes[0])]
    assert np.all(np.diff(data.pairs.users().astype(np.int64) << 32 | data.pairs.items) > 0)
    assert data.summary()["synthetic"]


def test_the_seed_decides():
    assert demo(seed=1).fingerprint() == demo(seed=1).fingerprint() != demo().fingerprint()
    with pytest.raises(ConfigError, match="half of the items"):
        demo(10, 10, 51)


def test_there_is_a_long_tail_and_more_to_learn_than_popularity():
    parts = split(demo(), SplitConfig())
    seen = np.zeros((2000, 1000), np.float32)
    seen[parts.train.users(), parts.train.items] = 1
    popularity = seen.sum(0)
    assert np.sort(popularity)[-100:].sum() > 0.25 * seen.sum()

    def hit_rate(scores):
        scores = np.where(seen, -np.inf, scores)
        return np.mean((scores >= scores[np.arange(2000), parts.test.items, None]).sum(1) <= 10)

    assert hit_rate(seen @ (seen.T @ seen)) > 2 * hit_rate(popularity)
