import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ncf_jax.data.pairs import Pairs
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.ranking import ranker
from ncf_jax.ranking.lists import Lists
from ncf_jax.ranking.ranker import Ranker

USERS, ITEMS = 70, 1401


def dot(_, users, items):
    return users @ items.T if items.ndim == 2 else jnp.einsum("nw,nmw->nm", users, items)


@pytest.mark.parametrize(
    ("tables", "devices", "tile", "k", "on_cpu"),
    [
        ("dense", 1, (32, 4096), 7, True),
        ("dense", 1, (32, 4096), 1500, True),
        ("dense", 1, (1, 1), 7, True),
        ("dense", 3, (5, 333), 1, True),
        ("sharded", 2, (16, 200), 7, False),
        ("sharded", 2, (64, 1024), 1500, True),
        ("sharded", 8, (7, 100), 7, True),
    ],
)
def test_lists_equal_brute_force_with_ties_for_any_tile_and_devices(
    monkeypatch, tables, devices, tile, k, on_cpu
):
    monkeypatch.setattr(ranker, "_EXCLUDED_PER_CALL", 1024)
    monkeypatch.setattr(ranker, "_MOST_USERS_PER_CALL", 64)
    monkeypatch.setattr(Devices, "on_cpu", on_cpu)
    random = np.random.default_rng(0)
    # Small whole numbers make every score exact, and ties common.
    users, items = (random.integers(-3, 4, (rows, 3)).astype(np.float32) for rows in (USERS, ITEMS))
    items[5] = np.nan
    seen = random.random((USERS, ITEMS)) < random.random((USERS, 1)) ** 4
    seen[0], seen[1], seen[2, 9:] = True, False, True
    eligible = random.random(ITEMS) < 0.9
    eligible[5] = True

    placement = Placement(Devices.take(devices), KINDS[tables])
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


@pytest.mark.parametrize(("tables", "devices"), [("dense", 1), ("sharded", 4)])
def test_for_a_gpu_no_loop_of_top_k_has_a_run_time_bound(monkeypatch, tables, devices, ranking_programs):
    def loops(on_cpu):
        """Whether each loop has a static trip count."""
        monkeypatch.setattr(Devices, "on_cpu", on_cpu)
        bounds, fori_loop = [], jax.lax.fori_loop

        def recorded(lower, upper, *rest):
            bounds.append(isinstance(upper, int))
            return fori_loop(lower, upper, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(jax.lax, "fori_loop", recorded)
            net = NeuMF(10**9, 10**9, layers=())  # far too large to allocate
            programs = ranking_programs(net, Placement(Devices.take(devices), KINDS[tables]))
        assert set(programs) == {"top_k", "competitors", "pair_scores", "bounds"}
        return bounds

    assert not all(loops(on_cpu=True))
    assert all(loops(on_cpu=False))


def test_the_best_pairs_of_users_of_very_different_lengths():
    random = np.random.default_rng(0)
    counts = [0, 1, 2, 3, 5, 900, 4, 0, 7]
    pairs = Pairs(np.cumsum([0, *counts]), np.concatenate([np.arange(count) for count in counts]))
    scores = random.integers(0, 4, len(pairs)).astype(np.float32)
    best = Lists.best_of(pairs, scores, 4)
    for user, own in enumerate(np.split(scores, pairs.offsets[1:-1])):
        expected = sorted(range(len(own)), key=lambda item, own=own: -own[item])[:4]
        assert best.items[user].tolist() == expected + [-1] * (4 - len(expected))
        assert best.scores[user].tolist() == own[expected].tolist() + [-np.inf] * (4 - len(expected))
