"""One user's request, the rules and the exported encoder, against NumPy."""

import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import jax
import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf

NEXT = {"preset": "next", "max_history": 8, "shared_negatives": 16, "epochs": 2, "refit": "none"}
ITEMS = [f"i{n}" for n in range(120)]
CATALOGUE = pd.DataFrame(
    {
        "item": ITEMS,
        "shelf": [n % 40 if n % 3 == 0 else 99 for n in range(120)],  # two thirds share one
        "tags": ["|".join(f"t{d}" for d in (2, 3, 5, 7) if n % d == 0) for n in range(120)],
    }
)


@pytest.fixture(scope="module")
def model(trained):
    return ncf.load(trained(), devices=1)


@pytest.fixture(scope="module")
def sequential(trained):
    return ncf.load(trained(**NEXT), devices=1)


def past(log, user):
    pairs = log.pairs.of_users(log.users.rows([user]))
    return log.items.ids(pairs.items[np.argsort(pairs.times)])


def brute_force(model, user, k, banned=(), caps={}):  # noqa: B006
    chosen, counts, table = [], Counter(), CATALOGUE.set_index("item")
    for row in np.argsort(-model.score(user, ITEMS), kind="stable"):
        values = [(name, each) for name in caps for each in str(table[name].iloc[row]).split("|") if each]
        if ITEMS[row] not in banned and all(counts[each] < caps[each[0]] for each in values):
            chosen.append(ITEMS[row])
            counts.update(values)
    return chosen[:k]


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("settings", [{}, NEXT])
def test_a_request_opens_and_compiles_nothing_from_any_thread(
    trained, settings, devices, compilations, monkeypatch
):
    model = ncf.load(trained(**settings), devices=devices)
    asked = [(f"u{n}", 1 + 9 * n, [(f"u{n}", each) for each in ITEMS[n : 3 * n]]) for n in range(16)]
    together = model.recommend(
        [user for user, _, _ in asked], 120, history=[row for each in asked for row in each[2]]
    )
    model.recommend("u99", history=[("u99", "i1")])
    compilations.clear()
    monkeypatch.setattr(duckdb, "connect", None)
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    with ThreadPoolExecutor(4) as pool:
        frames = list(pool.map(lambda each: model.recommend([each[0]], each[1], history=each[2]), asked))
    assert not compilations
    for (user, k, _), frame in zip(asked, frames, strict=True):
        expected = [row for row in together if row["user"] == user][:k]
        assert frame["item"] == [row["item"] for row in expected]
        assert frame["score"] == pytest.approx([row["score"] for row in expected], abs=1e-4)


def test_clicks_follow_the_stored_history_in_their_order(sequential, log):
    def scores(user, items):
        return sequential.recommend(user, 120, history=[(user, each) for each in items], keep_seen=True)[
            "score"
        ]

    before = past(log, "u3")
    clicks = [each for each in ITEMS if each not in before][:2] + before[-1:]
    assert scores("u3", clicks) == pytest.approx(scores("twin", before[:-1] + clicks), abs=1e-4)
    assert scores("u3", clicks) != pytest.approx(scores("u3", clicks[::-1]), abs=1e-2)
    assert scores("u3", clicks) != pytest.approx(scores("u3", []), abs=1e-2)


def test_a_model_of_ids_refits_a_known_user_only_when_asked(trained, log):
    model = ncf.load(trained(epochs=30), devices=1)  # long enough for its users to differ
    clicks = [("u3", each) for each in past(log, "u17")]
    kept = model.recommend("u3", 120, history=clicks, keep_seen=True)
    assert (kept["item"], kept["source"][0]) == (model.recommend("u3", 120, keep_seen=True)["item"], "model")
    refit = model.recommend("u3", 120, history=clicks, keep_seen=True, refit_users=True)
    assert refit["source"][0] == "history"
    own, clicked = (set(past(log, each)) for each in ("u3", "u17"))

    def place(frame, items):
        return np.mean([frame["item"].index(each) for each in items])

    assert place(refit, clicked - own) < 0.7 * place(kept, clicked - own)
    visitor = model.recommend("new", 120, history=past(log, "u17"), keep_seen=True)
    assert place(refit, own) < place(visitor, own)


@pytest.mark.parametrize("caps", [{}, {"shelf": 1}, {"tags": 2}, {"shelf": 3, "tags": 4}])
@pytest.mark.parametrize("k", [4, 60])
def test_lists_under_the_rules_equal_brute_force(model, log, caps, k):
    users, blocked = ["u1", "u2", "u3"], ITEMS[10:20]
    exclude = [(user, item) for user in users[:2] for item in brute_force(model, user, 9)[::2]]
    rules = {"exclude": [*exclude, ("nobody", "i1"), ("u1", "nothing")], "block": blocked}
    rules |= {"cap": caps, "item_features": CATALOGUE} if caps else {}
    for asked, keep_seen in ((users, False), (users, True), (users[:1], False)):
        frame = model.recommend(asked, k, keep_seen=keep_seen, **rules)
        for user in asked:
            banned = {
                *blocked,
                *(item for who, item in exclude if who == user),
                *past(log, user) * (not keep_seen),
            }
            assert [row["item"] for row in frame if row["user"] == user] == brute_force(
                model, user, k, banned, caps
            )


def test_caps_use_the_models_own_features_also_for_cold_users(log, small, tmp_path, command):
    described = {"item_features": CATALOGUE, "feature_cols": ["shelf:category", "tags"]}
    model = ncf.train(log, tmp_path / "run", **described, **small | {"epochs": 1})
    expected = brute_force(model, "u1", 30, [*past(log, "u1"), "i0"], {"shelf": 2, "tags": 5})
    (tmp_path / "no.csv").write_text("user,item\nu1,i0\n")
    flags = ["--cap", "shelf=2", "tags=5", "--exclude", tmp_path / "no.csv", "--devices", 1, "--json"]
    _, output, _ = command("recommend", tmp_path / "run", "--users", "u1", "stranger", "-k", 30, *flags)
    rows = pd.DataFrame(json.loads(output)["recommendations"]).merge(CATALOGUE, how="left")
    assert list(rows[rows.user == "u1"].item) == expected
    assert rows[rows.user == "stranger"].shelf.value_counts().max() == 2
    # A file overrides the stored values of its items, and only of those.
    moved = CATALOGUE[:1].assign(item=expected[0], shelf="elsewhere")
    shelves = CATALOGUE.set_index("item").shelf.drop(expected[0])
    listed = model.recommend("u1", 120, cap={"shelf": 1}, item_features=moved)["item"]
    assert expected[0] in listed
    assert shelves.reindex(listed).value_counts().max() == 1


@pytest.mark.parametrize("where", [{"shelf": 99}, {"shelf": [0, "3.0", 99], "tags": ["t2", "t7"]}])
def test_filtered_lists_equal_brute_force(model, log, where):
    wanted = CATALOGUE.shelf.isin([99] if len(where) == 1 else [0, 3, 99])
    wanted &= CATALOGUE.tags.str.contains("t2|t7") | (len(where) == 1)
    for users in (["u1"], ["u1", "u2"]):
        frame = model.recommend(users, 20, where=where, cap={"tags": 9}, item_features=CATALOGUE)
        banned = {*CATALOGUE.item[~wanted], *past(log, "u1")}
        assert [row["item"] for row in frame if row["user"] == "u1"] == brute_force(
            model, "u1", 20, banned, {"tags": 9}
        )
    with pytest.warns(ncf.NcfWarning, match="No item has 't4'"):
        both = model.recommend("u1", where={"tags": ["t2", "t4"]}, item_features=CATALOGUE)
    assert both == model.recommend("u1", where={"tags": "t2"}, item_features=CATALOGUE)


def test_files_are_read_once_until_they_change(model, tmp_path, monkeypatch):
    CATALOGUE.assign(title=ITEMS).to_csv(items := tmp_path / "items.csv", index=False)
    (stock := tmp_path / "stock").write_text("i2\ni4\ni5\n")
    rules = {
        "allow": stock,
        "titles": items,
        "item_features": items,
        "where": {"tags": "t2"},
        "keep_seen": True,
    }
    assert set((first := model.recommend("u1", **rules))["title"]) == {"i2", "i4"}
    with monkeypatch.context() as patch:
        patch.setattr(duckdb, "connect", None)
        patch.setattr(tempfile, "mkdtemp", None)
        assert len(model.recommend("u1")) == 10
        assert model.recommend("u1", **rules) == first
    stock.write_text("i2\ni6\ni5\n")
    assert set(model.recommend("u1", **rules)["title"]) == {"i2", "i6"}


def test_rules_that_cannot_apply_are_refused(model, tmp_path):
    for match, options in {
        "whole number of 1": {"cap": {"shelf": 0}},
        "no such item feature": {"cap": {"shelf": 1}},
        "--where needs categories": {"where": {"shelf": 1}},
        "a feature and a value": {"where": ["shelf"]},
        "columns of": {"cap": {"colour": 1}, "item_features": CATALOGUE},
        "applies to --history": {"refit_users": True},
    }.items():
        with pytest.raises(ncf.ConfigError, match=match):
            model.recommend("u1", **options)
    (tmp_path / "none.csv").write_text("user,item\n")
    assert model.recommend("u1", exclude=tmp_path / "none.csv") == model.recommend("u1")


def test_the_related_items_table_equals_brute_force(model, trained, command, tmp_path):
    model.export(tmp_path / "export")
    vectors = np.load(tmp_path / "export/item_vectors.npy")[:, :8]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    (tmp_path / "allow").write_text("\n".join(ITEMS[::2]))
    (tmp_path / "block").write_text("\n".join(ITEMS[::3]))
    flags = [trained(), "-k", 3, "--allow", tmp_path / "allow", "--block", tmp_path / "block", "--devices", 1]
    for _ in range(2):  # yesterday's table is replaced
        assert command("similar", *flags, "--out", tmp_path / "similar.csv")[0] == 0
    table, rows = pd.read_csv(tmp_path / "similar.csv"), np.arange(120)
    cosines = np.where((rows % 2 == 0) & (rows % 3 > 0) & (rows != rows[:, None]), vectors @ vectors.T, -9)
    assert list(table.columns) == ["item", "similar", "rank", "score"]
    assert list(table.similar) == [ITEMS[each] for each in np.argsort(-cosines)[:, :3].ravel()]
    listed = json.loads(command("similar", *flags, "--items", "i5", "--json")[1])["similar"]
    assert [row["similar"] for row in listed] == list(table[table.item == "i5"].similar)


@pytest.mark.parametrize(
    "settings", [NEXT, {"user_encoder": "pool", "model": "gmf", "max_history": 8, "epochs": 1}]
)
def test_the_manuals_server_answers_as_the_model_does(trained, log, settings, tmp_path, monkeypatch):
    model = ncf.load(trained(**settings), devices=1)
    model.export(tmp_path / "FOLDER")
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    (code,) = (each.split("```")[0] for each in page.split("```python\n") if "def answer" in each)
    assert "ncf" not in code
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    for clicks in (ITEMS[5:8], ITEMS[40:20:-1]):
        expected = model.recommend("new", 10, history=[("new", each) for each in clicks])
        assert names["answer"](clicks, 10) == expected["item"]


def test_the_exported_encoder_adds_a_known_users_features(log, small, tmp_path):
    people = pd.DataFrame({"user": list(log.users), "group": ["a", "b"] * 100})
    settings = small | {"user_encoder": "pool", "max_history": 8, "epochs": 1}
    ncf.train(log, user_features=people, **settings).export(tmp_path)
    encoder = jax.export.deserialize(bytearray((tmp_path / "encoder.jaxexport").read_bytes()))
    items, weights = log.items.rows(past(log, "u3")[-8:]), dict(np.load(tmp_path / "encoder_weights.npz"))
    known, new = (encoder.call(weights, items, np.int32(user)) for user in (3, -1))
    np.testing.assert_allclose(known, np.load(tmp_path / "user_vectors.npy")[3], atol=1e-6)
    assert not np.allclose(known, new, atol=1e-4)


def test_an_export_with_an_encoder_keeps_its_layout(sequential, tmp_path):
    kept = Path(__file__).parents[1] / "formats/encoder-export"
    assert sequential.export(tmp_path).keys() > json.loads((kept / "export.json").read_text()).keys()
    ours, theirs = (dict(np.load(folder / "encoder_weights.npz")) for folder in (tmp_path, kept))
    assert ours.keys() == {*theirs, "user_rows", "item_rows"}
    assert all(
        (ours[name].ndim, ours[name].dtype) == (table.ndim, table.dtype) for name, table in theirs.items()
    )


def test_a_user_known_by_features_alone_gets_the_same_list_alone_as_in_a_batch():
    kept = ncf.load(Path(__file__).parents[1] / "formats/2/run", devices=1)
    model = kept.with_features(user_features={"user": ["new"], "region": ["north"], "age": [70]})
    alone, among_others = model.recommend(["new"], 3), model.recommend(["new", kept.users[0]], 3)
    assert alone["score"] == pytest.approx(among_others["score"][:3], abs=1e-4)


def test_exclusions_need_no_readable_dates(model, tmp_path):
    first, second = model.recommend(["u1"], 2)["item"]
    (tmp_path / "returned.csv").write_text(f"user,item,date\nu1,{first},05/01/2024\n")
    assert model.recommend(["u1"], 1, exclude=tmp_path / "returned.csv")["item"] == [second]
