import csv
import dataclasses
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.config.run import Config
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.runs.loading import RunInfo
from ncf_jax.serving import recommendations

MODELS = ["neumf", "gmf", "mlp", "mf"]


def numpy_scores(arrays, name):
    """All users by all items, from a checkpoint's arrays."""
    users, items = arrays["params/user_table"], arrays["params/item_table"]
    network = {key.removeprefix("params/network."): values for key, values in arrays.items()}
    if name == "mf":
        return users @ items[:, :-1].T + items[:, -1]
    factors, output = 0 if name == "mlp" else 8, network["output"][:, 0]
    scores = np.full((len(users), len(items)), network["bias"])
    if factors:
        scores += (users[:, :8] * output[:8].clip(-1, 1)) @ items[:, :8].T
    if name != "gmf":
        hidden = np.concatenate(
            np.broadcast_arrays(users[:, None, factors:], items[None, :, factors:]), axis=2
        )
        for depth in range(2):
            hidden = np.maximum(hidden @ network[f"kernel_{depth}"] + network[f"bias_{depth}"], 0)
        scores += hidden @ output[factors:]
    return scores


def table_of(log):
    return pd.DataFrame({"user": log.users.ids(log.pairs.users()), "item": log.items.ids(log.pairs.items)})


@pytest.fixture(scope="module")
def model(trained):
    return ncf.load(trained(learning_rate=0.03), devices=1)


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_lists_and_scores_equal_brute_force(trained, stored, log, name, devices):
    run = trained(model=name, validation_share=0)
    scores, model = numpy_scores(stored(run), name), ncf.load(run, devices=devices)
    np.testing.assert_allclose(model.score("u7", log.items), scores[7], atol=1e-5)
    np.testing.assert_allclose(
        model.score(["u9", "u2", "u9"], ["i4", "i0", "i4"]), scores[[9, 2, 9], [4, 0, 4]], atol=1e-5
    )

    scores[log.pairs.users(), log.pairs.items] = -np.inf
    frame = model.recommend(k=6)
    assert frame["user"] == [user for user in log.users for _ in range(6)]
    assert frame["rank"] == [1, 2, 3, 4, 5, 6] * 200
    listed = log.items.rows(frame["item"]).reshape(200, 6)
    best = -np.sort(-scores)[:, :6]
    np.testing.assert_allclose(np.take_along_axis(scores, listed, 1), best, atol=1e-5)
    np.testing.assert_allclose(frame["score"], best.ravel(), atol=1e-5)


def test_allowed_blocked_and_seen_items(model, log):
    seen = set(log.items.ids(log.pairs.of_users(np.array([3])).items))
    unseen = sorted(set(log.items) - seen)
    assert set(model.recommend("u3", 500)["item"]) == set(unseen)
    assert set(model.recommend("u3", 500, keep_seen=True)["item"]) == set(log.items)
    with pytest.warns(ncf.NcfWarning, match="1 item of the allow list"):
        short = model.recommend("u3", allow=[*unseen[:3], *seen, "nothing"], block=unseen[0])
    assert set(short["item"]) == set(unseen[1:3])
    assert len(model.recommend([])) == 0


@pytest.mark.filterwarnings("ignore:No item has")
def test_rules_that_leave_no_item_are_an_error_and_the_file_stays(model, tmp_path):
    model.recommend_to(path := tmp_path / "lists.csv", "u1")
    before, catalogue = path.read_bytes(), pd.DataFrame({"item": list(model.items), "brand": ["a", "b"] * 60})
    (tmp_path / "stock").touch()
    for flag, rules in [
        ("allow", {"allow": tmp_path / "stock"}),
        ("block", {"allow": ["i1"], "block": ["i1"]}),
        ("where", {"where": {"brand": "c"}, "item_features": catalogue}),
        ("where", {"where": {"brand": "b"}, "item_features": catalogue, "allow": model.items[0]}),
    ]:
        with pytest.raises(ncf.DataError, match=f"--{flag} leaves no item"):
            model.recommend_to(path, overwrite=True, **rules)
    with pytest.raises(ncf.DataError, match="--allow leaves no item"):
        model.similar_items_to(path, overwrite=True, allow=[])
    assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (before, 2)


def test_any_number_of_users_needs_no_new_program(model, compilations):
    model.recommend(["u1", "u2"])  # a single user has a program of their own
    compilations.clear()
    for count in (2, 7, 33, 200):
        assert len(model.recommend(list(model.users)[:count])) == 10 * count
    assert not compilations


def test_cold_start_users_get_popular_items_marked_as_such(trained, log):
    model = ncf.load(trained(split="none"), devices=1)
    counts = np.bincount(log.pairs.items)
    order = log.items.ids(np.argsort(-counts, kind="stable"))
    with pytest.warns(ncf.NcfWarning, match="1 user whom the model does not know"):
        frame = model.recommend(["who", "u1"], 3, block=order[0])
    assert frame["source"] == ["popular"] * 3 + ["model"] * 3
    assert (frame["item"][:3], frame["score"][:3]) == (order[1:4], [None] * 3)


@pytest.mark.parametrize("devices", [1, 3])
def test_a_twin_folded_in_from_a_history_gets_much_the_same_list(trained, log, devices):
    model = ncf.load(trained(learning_rate=0.03, split="none", epochs=10), devices=devices)
    history = table_of(log).assign(user=lambda table: "twin of " + table.user)
    twins, originals = model.recommend(history=history), model.recommend()
    assert set(twins["source"]) == {"history"}
    lists = [set(zip(frame["user"], frame["item"], strict=True)) for frame in (twins, originals)]
    assert not lists[0] & set(zip(history.user, history.item, strict=True))
    assert len({(user.removeprefix("twin of "), item) for user, item in lists[0]} & lists[1]) > 0.6 * len(
        originals
    )
    alone = model.recommend(history=history[history.user == "twin of u77"])
    np.testing.assert_allclose(alone["score"], twins["score"][770:780], atol=1e-3)


def test_unknown_items_of_a_history_are_counted_and_known_users_keep_their_row(model):
    first, *rest = model.recommend("u1", 4)["item"]
    history = pd.DataFrame({"user": ["u1", "new", "new", "lost"], "item": [first, "i1", "what", "what"]})
    with pytest.warns(ncf.NcfWarning) as caught:
        frame = model.recommend(k=3, history=history)
    assert "Skipped 2 interactions of the history, with 1 item" in str(caught[0].message)
    assert dict(zip(frame["user"], frame["source"], strict=True)) == {
        "u1": "model",
        "new": "history",
        "lost": "popular",
    }
    assert frame["item"][:3] == rest


def test_two_stages_rank_just_what_was_retrieved(model, trained):
    retriever = trained(model="gmf", learning_rate=0.03)
    retrieved = ncf.load(retriever, devices=1).recommend("u5", 12)["item"]
    expected = [retrieved[n] for n in np.argsort(-model.score("u5", retrieved))[:5]]
    assert model.recommend("u5", 5, retrieve_with=retriever, retrieve=12)["item"] == expected
    assert model.recommend(retrieve_with=retriever)["item"] == model.recommend()["item"]
    with pytest.raises(ncf.ConfigError, match="gmf or mf"):
        model.recommend(retrieve_with=model)
    with pytest.raises(ncf.ConfigError, match="--retrieve 3"):
        model.recommend(retrieve_with=retriever, retrieve=3)


def test_similar_items_are_the_nearest_by_cosine(trained, stored, log):
    run = trained(model="neumf", validation_share=0)
    vectors = stored(run)["params/item_table"][:, :8]
    cosines = vectors @ vectors[4] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[4])
    frame = ncf.load(run, devices=2).similar_items("i4", 5)
    assert frame["similar"] == log.items.ids(np.argsort(-cosines)[1:6])
    np.testing.assert_allclose(frame["score"], -np.sort(-cosines)[1:6], atol=1e-5)


def test_collapsed_lists_are_reported(trained):
    model = ncf.load(trained(model="mf", l2=10.0), devices=1)
    with pytest.warns(ncf.NcfWarning, match="collapsed"):
        model.recommend(k=5)
    assert model.evaluate(5)["coverage@5"] < 0.3


def test_bad_requests(model):
    with pytest.raises(ncf.DataError, match="'nobody'"):
        model.score("nobody", "i1")
    with pytest.raises(ncf.ConfigError, match="2 users.*3 items"):
        model.score(["u1", "u2"], ["i1", "i2", "i3"])
    with pytest.raises(ncf.ConfigError, match="1.5 is neither"):
        model.recommend([1.5])
    with pytest.raises(ncf.ConfigError, match="-k must be at least 1"):
        model.recommend("u1", 0)


def variant(model, split=None, **settings):
    """The same weights without a run, as if they had been trained with other settings or on another split."""
    config = Config.of(model.config | settings)
    return ncf.Recommender(
        dataclasses.replace(model._model, config=config.train, split=split or model.split), RunInfo(config)
    )


def test_other_weights_need_no_new_program(model, compilations):
    # Not the fixture's own programs, which the models of other tests may have pushed out of the cache.
    before = variant(model).recommend("u1")
    params = jax.tree.map(lambda weights: -weights, model._model.params)
    compilations.clear()
    other = ncf.Recommender(dataclasses.replace(model._model, params=params), RunInfo(Config.of({})))
    assert other.recommend("u1") != before
    assert not compilations


@pytest.mark.parametrize("devices", [1, 3])
def test_a_model_that_has_served_can_be_pickled(trained, devices):
    model = ncf.load(trained(learning_rate=0.03), devices=devices)
    lists = model.recommend("u1")
    assert pickle.loads(pickle.dumps(model)).recommend("u1") == lists


def test_rows_labelled_0_count_as_seen_and_not_as_liked(model):
    first, *rest = model.recommend("u1", 4)["item"]
    history = pd.DataFrame({"user": ["u1", "u1", "new"], "item": [first, "i0", "i0"], "label": [0, 1, 0]})
    with pytest.warns(ncf.NcfWarning, match="such as 'new'"):
        frame = model.recommend(["u1", "new"], 120, history=history)
    assert frame["item"][:3] == rest
    assert "i0" not in frame["item"]
    assert frame["source"][-1] == "popular"


def test_a_history_rated_only_1_does_not_escape_the_runs_min_value(model):
    history, strict = (
        pd.DataFrame({"user": "new", "item": ["i1", "i2"], "rating": 1}),
        variant(model, min_value=4),
    )
    with pytest.warns(ncf.NcfWarning, match="Popular items"):
        assert set(strict.recommend(history=history)["source"]) == {"popular"}
    assert set(strict.recommend(history=history, min_value=1)["source"]) == {"history"}


def test_a_negative_value_of_a_history_is_no_weight_and_keeps_its_item_out(model):
    weighted = variant(model, value_weights="log")
    history = pd.DataFrame({"user": "new", "item": ["i1", "i2", "i3"], "rating": [3, -1, 5]})
    expected = weighted.recommend(history=history[history.rating > 0], block="i2", k=120)
    assert weighted.recommend(history=history, k=120) == expected


def test_a_user_without_training_pairs_is_not_served_from_an_untrained_row(model):
    train = model.split.train
    partial = variant(model, dataclasses.replace(model.split, train=train.where(train.users() != 5)))
    with pytest.warns(ncf.NcfWarning, match="Popular items go to 1 user.*'u5'"):
        frame = partial.recommend(k=1)
    assert [row["user"] for row in frame if row["source"] == "popular"] == ["u5"]
    history = pd.DataFrame({"user": "u5", "item": ["i1", "i2"]})
    assert partial.recommend(k=1, history=history)["source"] == ["history"]


def test_a_dict_or_a_table_is_no_list_of_items(model):
    with pytest.raises(ncf.ConfigError, match="not a dict"):
        model.recommend("u1", block={"u1": ["i1"]})
    with pytest.raises(ncf.ConfigError, match="one of its columns"):
        model.recommend("u1", allow=pd.DataFrame({"i1": ["i2"]}))


def test_encoding_applies_to_titles_without_a_history(model, tmp_path):
    path = tmp_path / "items.csv"
    path.write_text("item,title\n" + "".join(f"{item},Michał\n" for item in model.items), "cp1250")
    assert model.recommend("u1", 1, titles=path, encoding="cp1250")["title"] == ["Michał"]
    with pytest.raises(ncf.ConfigError, match="--history"):
        model.recommend("u1", separator=";")


def test_a_huge_k_lists_everything(model):
    assert model.recommend("u3", 10**18) == model.recommend("u3", 500)


def test_json_is_streamed_block_by_block(model, trained, command, monkeypatch):
    monkeypatch.setattr(recommendations, "MOST_USERS_AT_ONCE", 1)
    users, run = list(model.users) * 6, trained(learning_rate=0.03)
    output = command("recommend", run, "--json", "--devices", 1, "--users", *users)[1]
    assert json.loads(output) == {"recommendations": list(model.recommend(users))}
    assert command("recommend", run, "--json", "--devices", 1, "--history", "missing.csv")[:2] == (2, "")


def test_output_paths_expand_the_home_folder_and_refuse_urls(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model.recommend_to("~/lists.csv", "u1")
    assert (tmp_path / "lists.csv").exists()
    for write in (model.recommend_to, model.export):
        with pytest.raises(ncf.ConfigError, match="URL"):
            write("gs://bucket/lists.csv")


FORMATS = Path(__file__).parents[1] / "formats"


def with_long_item_id(model):
    items = Vocabulary.of([*model.items[:-1], "é" * 2000])
    return variant(model, dataclasses.replace(model.split, items=items))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_exports_are_written_as_their_kept_examples(tmp_path, number):
    """The examples lack the scorer, whose bytes change with JAX."""
    kept, run = FORMATS / "exports" / str(number), FORMATS / "1" / "run"
    model = ncf.load(run, devices=1)
    manifest = (with_long_item_id(model) if number == 2 else model).export(tmp_path / "export")
    changed = {"format": 3, "ids": "json" if number == 2 else "npy"}
    assert manifest.items() >= (json.loads((kept / "export.json").read_text()) | changed).items()
    if number == 1:
        assert (manifest["run"], manifest["run_id"]) == (
            str(run),
            json.loads((run / "config.json").read_text())["id"],
        )
    written = {path.name: path.read_bytes() for path in (tmp_path / "export").iterdir()}
    scorer = jax.export.deserialize(bytearray(written.pop("scorer.jaxexport")))
    for path in (FORMATS / "exports" / "search-vectors").glob("*.npy"):
        np.testing.assert_allclose(np.load(io.BytesIO(written.pop(path.name))), np.load(path), atol=1e-6)
    assert manifest["search_vectors"]
    assert written.keys() == {path.name for path in kept.iterdir()}
    assert all(written[name] == (kept / name).read_bytes() for name in written.keys() - {"export.json"})
    assert scorer.in_avals[0].shape[1] == np.load(kept / "user_vectors.npy").shape[1]


def test_the_exported_scorer_asks_for_full_precision(model, tmp_path):
    with jax.default_matmul_precision("default"):
        model.export(tmp_path / "export")
    scorer = jax.export.deserialize(bytearray((tmp_path / "export" / "scorer.jaxexport").read_bytes()))
    products = [line for line in scorer.mlir_module().splitlines() if "dot_general %" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


AWKWARD = ["=1+1", "007", "7", 'café, "large"', "-5", "<b>", "NA", "@x", "1e3"]


@pytest.fixture(scope="module")
def awkward(small):
    return ncf.train(pd.DataFrame({"user": AWKWARD, "item": AWKWARD}), split="none", **small)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_files_keep_ids_exactly(awkward, tmp_path, suffix):
    path, titles = tmp_path / f"it's [1]{suffix}", {item: f"Title\r{item}" for item in AWKWARD}
    for _ in range(2):
        assert awkward.recommend_to(path, titles=titles, escape_formulas=False) == 9 * 8
    with path.open(newline="", encoding="utf-8") as file:
        readers = {".csv": csv.DictReader, ".jsonl": lambda file: map(json.loads, file)}
        found = pd.DataFrame(readers[suffix](file)) if suffix in readers else pd.read_parquet(path)
    expected = awkward.recommend(titles=titles).to_pandas()
    pd.testing.assert_frame_equal(found.astype({"rank": "int64", "score": float}), expected, atol=1e-6)
    assert list(tmp_path.iterdir()) == [path]
    assert awkward.recommend_to(path, [], overwrite=True) == 0


def test_the_command_escapes_formulas_unless_told_not_to(awkward, command, tmp_path):
    awkward.save(tmp_path / "run")
    for flags, first in (([], "'=1+1"), (["--no-escape-formulas"], "=1+1")):
        _, text, error = command("recommend", tmp_path / "run", "--devices", 1, *flags)
        assert {row["item"] for row in csv.DictReader(io.StringIO(text))} == {first, *AWKWARD[1:]}
        assert ("--no-escape-formulas" in error) == (not flags)
    assert "&lt;b&gt;" in awkward.recommend("7")._repr_html_()


def test_other_files_and_earlier_lists_are_not_lost(model, tmp_path):
    path = tmp_path / "orders.csv"
    path.write_text("user,item\na,b\n")
    with pytest.raises(ncf.StorageError, match="--overwrite"):
        model.recommend_to(path)
    model.recommend_to(path, "u1", overwrite=True)
    before = path.read_bytes()
    with pytest.raises(ncf.NcfError):
        model.recommend_to(path, history=tmp_path / "missing.csv")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


OUTSIDER = """
import json, sys, faiss, jax, numpy as np
results = []
for folder in sys.argv[1:]:
    users, items = np.load(f"{folder}/user_vectors.npy"), np.load(f"{folder}/item_vectors.npy")
    ids, about = np.load(f"{folder}/item_ids.npy"), json.load(open(f"{folder}/export.json"))
    scorer = jax.export.deserialize(bytearray(open(f"{folder}/scorer.jaxexport", "rb").read()))
    scores = np.asarray(scorer.call(users, items))
    lists = [(ids[np.argsort(-scores)[:, :5]], -np.sort(-scores)[:, :5])]
    if about["inner_product"]:
        index = faiss.IndexFlatIP(items.shape[1])
        index.add(items)
        products, rows = index.search(users, 5)
        lists.append((ids[rows], products + about["bias"]))
    flat = [[each.ravel().tolist() for each in pair] for pair in lists]
    results.append([np.load(f"{folder}/user_ids.npy").tolist(), flat])
assert "ncf_jax" not in sys.modules
print(json.dumps(results))
"""


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
def test_faiss_and_the_exported_scorer_give_the_same_lists_without_ncf_jax(trained, tmp_path):
    models = {name: ncf.load(trained(model=name, validation_share=0), devices=1) for name in MODELS}
    for name, model in models.items():
        model.export(tmp_path / name)
    output = subprocess.check_output([sys.executable, "-c", OUTSIDER, *MODELS], cwd=tmp_path)
    for name, (users, lists) in zip(MODELS, json.loads(output), strict=True):
        expected = models[name].recommend(k=5, keep_seen=True)
        assert users == list(models[name].users)
        assert len(lists) == (2 if name in ("gmf", "mf") else 1)
        for items, scores in lists:
            np.testing.assert_allclose(scores, expected["score"], atol=1e-5)
            # Only items whose scores differ by rounding may change places.
            np.testing.assert_allclose(models[name].score(expected["user"], items), scores, atol=1e-5)
    with pytest.raises(ncf.StorageError, match="--overwrite"):
        models["mf"].export(tmp_path / "mf")
    with pytest.raises(ncf.StorageError, match="not an export"):
        models["mf"].export(tmp_path, overwrite=True)
