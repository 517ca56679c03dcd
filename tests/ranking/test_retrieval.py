import re
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.data.pairs import Pairs
from ncf_jax.models.fast_paths import Factors, FastPaths
from ncf_jax.models.scorers import MFScorer, NeuMFScorer
from ncf_jax.parallel import cgroups
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.hardware import ACCELERATOR, CPU
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.ranking import retrieval
from ncf_jax.ranking.approximate import Index
from ncf_jax.ranking.ranker import Ranker
from ncf_jax.ranking.retrieval import Retrieval

USERS, ITEMS = 150, 25_001


def random_network(net, size):
    random = np.random.default_rng(1)
    outline = net.outline()["network"]
    return jax.tree.map(lambda leaf: jnp.asarray(random.normal(0, size, leaf.shape), "float32"), outline)


@pytest.mark.parametrize("layers", [(8, 4), (8, 6, 5, 3)])
def test_no_score_exceeds_its_bound_even_beside_a_broken_user(layers):
    net, random = ncf.NeuMF(5, 5, 4, layers), np.random.default_rng(0)
    network, factors = random_network(net, 1), FastPaths.of(net).factors
    users, items = (random.normal(size=(500, 8)).astype(np.float32) for _ in range(2))
    users[:, 4:] *= 0.1
    scores = np.asarray(net.score(network, users, items))
    users[0], users[1] = np.nan, np.inf
    excess = np.asarray(factors.bounds(network, users, items)).T[2:] - scores[2:]
    assert excess.min() > -1e-4
    assert np.median(excess) < scores.std()
    assert np.median(factors.bounds(network, users[2:22], items).T - scores[2:22]) < 0.3 * scores.std()


@pytest.mark.parametrize("size", [1e6, -1e6, 1e12, -1e20, 3e38])
def test_a_user_with_huge_numbers_spoils_no_other_list(monkeypatch, size):
    monkeypatch.setattr(retrieval, "FEWEST_PAIRS", 0)
    net, random = ncf.NeuMF(40, ITEMS, 8, (8, 4, 3)), np.random.default_rng(0)
    network, placement = random_network(net, 0.7), Placement(Devices.take(1), KINDS["dense"])
    users, items = (random.normal(size=(count, 12)).astype(np.float32) for count in (40, ITEMS))
    users[0, 8:] = size
    ranker = Ranker.of(net, placement, FastPaths.of(net))
    search = Retrieval(ranker, network, jnp.asarray(items), None, uses_bounds=True, is_product=False)
    lists = search.top_k(users, Pairs.of([], [], 40), 5, None)
    np.testing.assert_array_equal(lists.items[1:], np.argsort(-net.score(network, users[1:], items))[:, :5])


def test_a_bound_that_does_not_hold_is_not_used(monkeypatch, capsys):
    keys = NeuMFScorer.search_keys

    def without_margin(*arguments):
        estimate, margin = keys(*arguments)
        return estimate, 0 * margin

    monkeypatch.setattr(NeuMFScorer, "search_keys", without_margin)
    assert FastPaths.of(ncf.NeuMF(5, 5, 4, (8, 4, 3))).factors is None
    assert "disagree" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scorer", "tables", "devices", "hardware"),
    [
        (None, "dense", 1, CPU),
        (None, "dense", 1, ACCELERATOR._replace(bounds_tile=(512, 4096))),
        (None, "sharded", 2, CPU),
        (MFScorer(11), "dense", 3, CPU),
    ],
)
def test_lists_equal_brute_force_whether_or_not_the_bounds_decide(
    monkeypatch, scorer, tables, devices, hardware
):
    monkeypatch.setattr(Devices, "hardware", hardware)
    monkeypatch.setattr(retrieval, "FEWEST_PAIRS", 0)
    monkeypatch.setattr(retrieval, "ITEMS_PER_CANDIDATE", 128)
    net, random = ncf.NeuMF(USERS, ITEMS, 8, (8, 4, 3), scorer=scorer), np.random.default_rng(0)
    network = random_network(net, 0.7)
    users, items = (
        random.normal(size=size).astype(np.float32) for size in zip((USERS, ITEMS), net.widths(), strict=True)
    )
    users[:, :8] *= np.geomspace(0.01, 10, USERS)[:, None]  # the MLP decides for some, and GMF for others
    items[7] = np.nan
    seen, eligible = random.random((USERS, ITEMS)) < 0.0005, random.random(ITEMS) < 0.7
    seen[-1, 3:], seen[-2, :300], eligible[7] = True, True, True
    seen[-1, 7] = True

    placement = Placement(Devices.take(devices), KINDS[tables])
    table = placement.write(placement.zeros(ITEMS, 12), np.arange(ITEMS), items)
    ranker, asked = Ranker.of(net, placement, FastPaths.of(net)), []
    for name in ("_search", "_in_full"):
        method = getattr(Retrieval, name)
        monkeypatch.setattr(Retrieval, name, lambda *a, f=method, **o: asked.append(len(a[1])) or f(*a, **o))
    search = Retrieval(ranker, network, table, None, uses_bounds=True, is_product=False)
    bias = random.normal(0, 0.3, ITEMS).astype(np.float32) if scorer else None
    lists = search.top_k(users, Pairs.of(*np.nonzero(seen), USERS), 5, eligible, bias)

    scores = np.asarray(net.score(network, users, items)) + (0 if bias is None else bias)
    scores = np.where(eligible & ~seen, np.nan_to_num(scores, nan=-1e9), -np.inf)
    best = np.argsort(-scores, axis=1)[:, :5]
    expected = np.take_along_axis(scores, best, 1)
    np.testing.assert_array_equal(lists.items, np.where(expected > -np.inf, best, -1))
    np.testing.assert_allclose(lists.scores, expected, atol=1e-4)
    if scorer:  # whose bounds are its scores
        assert asked == [USERS - 2, 2]
    else:
        first, wider, in_full = asked
        assert first == USERS - 2
        assert 2 < in_full < wider < USERS - 30


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("approximate") / "run"
    settings = {"factors": 16, "layers": (8, 4), "epochs": 4, "learning_rate": 0.03, "batch_size": 1024}
    ncf.train(
        ncf.demo(1500, 3000, 45_000), path, preset="fast", split="none", devices=1, quiet=True, **settings
    )
    return path


@pytest.fixture(scope="module")
def model(run):
    return ncf.load(run, devices=1)


def kept(found, exact):
    found, exact = (set(zip(*list(frame.to_dict().values())[:2], strict=True)) for frame in (found, exact))
    return len(found & exact) / len(exact)


@pytest.mark.parametrize(("approximate", "share"), [(0.6, 0.6), (True, 0.9)])
def test_approximate_lists_keep_their_share_and_say_so(run, capsys, approximate, share):
    model = ncf.load(run, devices=2 if share == 0.6 else 1)
    for lists in (model.recommend, lambda **options: model.similar_items(None, **options)):
        found, exact = lists(k=100, approximate=approximate), lists(k=100)
        said = float(re.search(r"kept ([\d.]+)% of the exact top 100 ", capsys.readouterr().err)[1]) / 100
        assert len(found) == len(exact)
        assert share <= kept(found, exact) < 1
        assert kept(found, exact) == pytest.approx(said, abs=0.03)
        assert lists(approximate=approximate)["score"][:10] == found["score"][:10]


@pytest.mark.parametrize("has_genres", [False, True])
def test_the_index_takes_the_clusters_that_suit_the_lists(has_genres, capsys):
    """Lists lie either among the longest twentieth of the vectors, or around one of many directions."""
    random, count = np.random.default_rng(0), 40_000
    users, items = (random.normal(size=(rows, 32)).astype("f") for rows in (1100, count))
    if has_genres:
        genres = 10 * random.normal(size=(100, 32)).astype("f")
        users, items = (rows + genres[np.arange(len(rows)) % 100] for rows in (users, items))
    else:
        items[::20] *= 5
    factors = Factors.exact(lambda _, rows: rows, lambda _, rows: rows)
    placement = Placement(Devices.take(1), KINDS["dense"])

    def score(_, some, others):
        return jnp.einsum("nw,mw->nm" if others.ndim == 2 else "nw,nmw->nm", some, others)

    ranker = Ranker(score, count, placement, (128, 131072), factors)
    exact = Retrieval(ranker, {}, placement.devices.put(items), None, uses_bounds=False, is_product=True)
    index = Index(exact, users[:1024], Pairs.empty(1024), 0.9)
    for eligible in (
        None,
        np.arange(count) % 3 == 0,
        np.arange(count) % 20 > 0,
    ):  # unchecked for so few users
        found = index.top_k(users[1024:], Pairs.empty(76), 100, eligible).items
        best = np.argsort(-(users[1024:] @ items.T) * (1 if eligible is None else eligible))[:, :100]
        assert (found[:, :, None] == best[:, None]).any(2).mean() >= 0.9
    assert float(re.search(r"searching ([\d.]+)%", capsys.readouterr().err)[1]) <= 6
    assert index._clusters.centroids[:, :-1].any() == has_genres


def test_approximate_lists_obey_the_rules_and_carry_the_models_scores(model):
    allowed, exact = list(model.items)[::3], model.recommend(k=1)
    exclude = pd.DataFrame({"user": exact["user"], "item": exact["item"]})
    found = model.recommend(approximate=True, allow=allowed, exclude=exclude)
    assert kept(found, model.recommend(allow=allowed, exclude=exclude)) >= 0.9
    assert kept(found, exact) == 0
    assert set(found["item"]) <= set(allowed)
    assert not model.split.train.contains(
        model.users.rows(found["user"]), model.items.rows(found["item"])
    ).any()
    np.testing.assert_allclose(found["score"], model.score(found["user"], found["item"]), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
@pytest.mark.parametrize("users", ["u3", None])
@pytest.mark.parametrize("allowed", [1, 4, 40])
def test_a_narrow_filter_gives_no_short_lists(model, users, allowed):
    options = {"allow": list(model.items)[:allowed], "keep_seen": True}
    assert len(model.recommend(users, approximate=True, **options)) == len(model.recommend(users, **options))


def test_a_single_request_gets_the_list_of_a_batch_and_compiles_once(model, compilations):
    batch = model.recommend(["u1", "u2"], approximate=True)
    assert model.recommend("u1", approximate=True)["item"] == batch["item"][:10]
    compilations.clear()
    assert model.recommend("u2", 7, approximate=True)["item"] == batch["item"][10:17]
    assert not compilations


def test_a_log_of_one_user_gets_its_exact_lists():
    log = pd.DataFrame({"user": "u", "item": list("abcdef")})
    model = ncf.train(log, preset="fast", split="none", devices=1, quiet=True)
    found = model.recommend(keep_seen=True, approximate=True)
    assert found["item"] == model.recommend(keep_seen=True)["item"]


def test_the_flag_and_its_errors(run, command, monkeypatch):
    status, lists, notes = command("similar", run, "--items", "i1", "--devices", 1, "--approximate")
    assert (status, lists.count("\n"), "kept" in notes) == (0, 11, True)
    assert (
        "--approximate must be below 1" in command("recommend", run, "--devices", 1, "--approximate", 90)[2]
    )
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert "[ann]" in command("recommend", run, "--devices", 1, "--approximate")[2]


def test_the_exported_search_vectors_rank_nearly_as_the_model_does(model, tmp_path):
    model.export(tmp_path / "export")
    users, items, own = (
        np.load(tmp_path / "export" / f"{name}_vectors.npy")
        for name in ("user_search", "item_search", "user")
    )
    np.testing.assert_array_equal(users, np.column_stack([own[:, :16], np.ones(len(own))]))
    listed = model.items.rows(model.recommend(keep_seen=True)["item"]).reshape(-1, 10)
    best = np.argsort(-users @ items.T)[:, :20]
    assert (listed[:, :, None] == best[:, None]).any(2).mean() > 0.98


@pytest.mark.parametrize(("variable", "expected"), [("", 2), ("6", 6)])
def test_faiss_keeps_to_the_cpu_quota_in_every_thread(trained, monkeypatch, variable, expected):
    faiss = pytest.importorskip("faiss")
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(cgroups, "cpu_quotas", lambda: iter([3, 2]))

    def threads():
        faiss.omp_set_num_threads(6)  # as on a host with six cores
        ncf.load(trained(), devices=1).recommend("u1", approximate=True)
        return faiss.omp_get_max_threads()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(threads).result() == expected
