"""The methods of pairs against plain Python, for one user, who has shorter ways, and for several."""

import numpy as np
import pytest

from ncf_jax.data import pairs as module
from ncf_jax.data.pairs import Pairs

pytestmark = pytest.mark.parametrize(("users", "count"), [(1, 0), (1, 40), (1, 2000), (5, 0), (5, 300)])


def drawn(users, count, seed=0):
    random = np.random.default_rng(seed)
    return Pairs.of(random.integers(users, size=count), random.integers(count + 1, size=count), users)


def listed(pairs):
    return list(zip(pairs.users().tolist(), pairs.items.tolist(), strict=True))


@pytest.mark.parametrize("others", [0, 20, 3000])
def test_places_are_those_in_a_list(users, count, others):
    among, wanted = drawn(users, count), drawn(users, others, seed=1)
    places = {pair: place for place, pair in enumerate(listed(among))}
    expected = [places.get(pair, -1) for pair in listed(wanted)]
    assert among.places_of(wanted).tolist() == among.find(wanted.users(), wanted.items).tolist() == expected


@pytest.mark.parametrize("per_range", [16, 10**6])
def test_where_keeps_the_marked_pairs(users, count, per_range, monkeypatch):
    monkeypatch.setattr(module, "PAIRS_PER_RANGE", per_range)
    pairs = drawn(users, count)
    assert listed(pairs.where(pairs.items % 3 == 0)) == [pair for pair in listed(pairs) if pair[1] % 3 == 0]


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_each_users_entries_are_sorted_stably(users, count, dtype):
    pairs = drawn(users, count)
    keys = (pairs.items % 7).astype(dtype) * (np.iinfo(dtype).max // 7)
    owners = pairs.users()
    assert pairs.order_by(keys).tolist() == sorted(range(len(pairs)), key=lambda n: (owners[n], keys[n]))
