import jax.numpy as jnp
import numpy as np
import pytest

from ncf_jax.data.pairs import Pairs
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.serving import ranker
from ncf_jax.serving.ranker import Ranker

USERS, ITEMS = 70, 1401


def dot(_, users, items):
    return users @ items.T if items.ndim == 2 else jnp.einsum("nw,nmw->nm", users, items)


@pytest.mark.parametrize(
    ("tables", "devices", "tile", "k"),
    [
        ("dense", 1, (32, 4096), 7),
        ("dense", 1, (32, 4096), 1500),
        ("dense", 1, (1, 1), 7),
        ("dense", 3, (5, 333), 1),
        ("sharded", 2, (64, 1024), 1500),
        ("sharded", 8, (7, 100), 7),
    ],
)
def test_lists_equal_brute_force_with_ties_for_any_tile_and_devices(monkeypatch, tables, devices, tile, k):
    monkeypatch.setattr(ranker, "_CELLS_PER_CALL", 4096)
    random = np.random.default_rng(0)
    # Small whole numbers make every score exact, and ties common.
    users, items = (random.integers(-3, 4, (rows, 3)).astype(np.float32) for rows in (USERS, ITEMS))
    items[5] = np.nan
    seen = random.random((USERS, ITEMS)) < random.random((USERS, 1)) ** 4
    seen[0], seen[1], seen[2, 9:] = True, False, True
    eligible = random.random(ITEMS) < 0.9
    eligible[5] = True

    placement = Placement(Devices(devices), KINDS[tables])
    table = placement.write(placement.zeros(ITEMS, 3), np.arange(ITEMS), items)
    excluded, top = Pairs.of(*np.nonzero(seen), USERS), Ranker(dot, ITEMS, placement, tile)
    lists, _ = top.top_k(None, table, users, excluded, k, eligible=eligible)

    scores = users @ items.T
    for user in range(USERS):
        allowed = np.flatnonzero(eligible & ~seen[user])
        expected = allowed[np.argsort(-scores[user, allowed], kind="stable")][:k]
        assert lists.items[user].tolist() == [*expected, *[-1] * (min(k, ITEMS) - len(expected))]
    if k == 7:
        np.testing.assert_array_equal(
            top.top_k(None, table, users, excluded, k, evaluating=True)[1], scores[seen]
        )
        np.testing.assert_array_equal(top.pair_scores(None, table, users, excluded), scores[seen])
