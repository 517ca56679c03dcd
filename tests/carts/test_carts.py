import pickle
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.data import pairs
from ncf_jax.data.interactions import PARTS
from ncf_jax.ranking.carts import baskets, counts
from ncf_jax.recommender import unwrap


def lists(frame):
    return pd.DataFrame(frame.to_dict()).groupby("user")["item"].agg(list).to_dict()


def test_a_cart_is_completed_from_its_baskets_and_its_user(shop):
    assert unwrap(shop)[0].completion.network
    found = shop.recommend(cart=["r7-0"], k=3)
    assert (set(found["item"]), set(found["source"])) == ({"r7-1", "r7-2", "r7-3"}, {"cart"})
    cart = ["r7-0", "r7-1"]
    for user, extra in {"u73": "extra13", "u74": "extra14"}.items():
        assert set(shop.recommend(user, 3, cart=cart, keep_seen=True)["item"]) == {"r7-2", "r7-3", extra}
    assert "extra13" not in shop.recommend("u73", 100, cart=cart)["item"]


def test_rules_apply_and_the_first_ten_do_not_depend_on_k(shop):
    cart = ["r0-1", "r0-2"]
    longest = shop.recommend("u60", 100, cart=cart, keep_seen=True)["item"]
    assert len(longest) == 100
    assert not {*cart, "r0-0"} & set(longest)  # which was returned
    assert shop.recommend("u60", 10, cart=cart, keep_seen=True)["item"] == longest[:10]
    with pytest.warns(ncf.NcfWarning, match="pin does not override.*'r0-1'"):
        steered = shop.recommend("u60", 3, cart=cart, keep_seen=True, block=longest[:1], pin=["r9-0", "r0-1"])
    assert steered["item"] == ["r9-0", *longest[1:3]]
    assert shop.recommend(cart=cart, allow=["r5-1", "r0-1"])["item"] == ["r5-1"]


def test_a_log_of_carts_gives_the_lists_of_single_requests(shop, tmp_path):
    (file := tmp_path / "carts.csv").write_text(
        "cart_id,customer,sku\nu73,,r7-0\nu73,,r3-1\nb,u73,r7-0\nb,u73,r3-1\nc,stranger,r2-2\n"
    )
    requests = {"u73": (None, ["r7-0", "r3-1"]), "b": ("u73", ["r3-1", "r7-0"]), "c": (None, "r2-2")}
    expected = {name: shop.recommend(user, cart=cart)["item"] for name, (user, cart) in requests.items()}
    assert lists(shop.recommend(carts=file)) == expected
    assert expected["u73"] != expected["b"]  # a cart's id is never taken for a user's
    for form in ({"c": ["r2-2"]}, [("c", "r2-2")], pd.DataFrame({"trolley": ["c"], "item": ["r2-2"]})):
        assert lists(shop.recommend(carts=form)) == {"c": expected["c"]}
    assert lists(shop.recommend(["c"], carts=file)) == {"c": expected["c"]}


def test_bad_carts(shop):
    with pytest.warns(ncf.NcfWarning, match="Skipped 1 item of the cart.*'gone'"):
        assert shop.recommend(cart=["gone", "r7-0"])["item"] == shop.recommend(cart=["r7-0"])["item"]
    with pytest.warns(ncf.NcfWarning):
        assert set(shop.recommend(cart=["gone"])["source"]) == {"popular"}
    with pytest.raises(ncf.DataError, match="cart 'a' has more than one user"):
        shop.recommend(carts={"cart": ["a", "a"], "user": ["u1", "u2"], "item": ["r1-0", "r1-1"]})
    with pytest.raises(ncf.DataError, match="chooses among the carts.*'u1'"):
        shop.recommend("u1", carts=[("a", "r1-0")])
    with pytest.raises(ncf.ConfigError, match="use carts="):
        shop.recommend(cart=Path("carts.csv"))


def test_only_the_first_cart_compiles(shop, compilations):
    shop.recommend("u70", cart=["r1-0"])
    compilations.clear()
    for size in (1, 7, 90):
        shop.recommend("u71", size, cart=list(shop.items)[:size], keep_seen=True)
        shop.recommend(k=size, cart=list(shop.items)[:size])
    assert not compilations


def test_carts_are_saved_pickled_and_mended(shop, run, tmp_path, quickly):
    def listed(model):
        return model.recommend("u73", cart=["r7-0"]).to_dict()

    shop.save(tmp_path / "saved")
    assert listed(ncf.load(tmp_path / "saved", devices=1)) == listed(shop)
    assert listed(pickle.loads(pickle.dumps(shop))) == listed(shop)
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "carts/ease.npy").write_bytes(b"")
    with pytest.raises(ncf.StorageError, match="ease.npy is damaged.*ncf train"):
        ncf.load(copy, devices=1)
    assert listed(ncf.train(out=copy, **quickly)) == listed(shop)


def test_an_append_counts_the_new_baskets(run, orders, tmp_path):
    time = orders["time"].max() + 4000
    day = [(f"u{user}", item, time + user, 1) for user in range(60, 100) for item in ("new", "r3-0")]
    day = pd.DataFrame(day, columns=orders.columns)
    model = ncf.train(day, tmp_path / "next", init_from=run, append=True, devices=1, quiet=True)
    assert model.recommend(cart=["new"], k=1)["item"] == ["r3-0"]


def test_a_run_without_stored_carts_counts_them_but_not_the_users_own_test(orders, quickly):
    secret = [(f"u{user}", item, 1_710_400_000, 1) for user in range(200) for item in ("r1-0", "r2-0")]
    log = pd.concat([orders, pd.DataFrame(secret, columns=orders.columns)])
    model = ncf.train(log, preset="fast", split="time", **quickly)
    assert unwrap(model)[0].completion == (None, None, ())
    assert set(model.recommend(cart=["r1-0"], k=3)["item"]) == {"r1-1", "r1-2", "r1-3"}
    assert "r2-0" not in model.recommend(cart=["r1-0"], k=6)["item"]


def test_a_users_own_items_count_only_where_items_are_bought_again(orders, quickly):
    for log, has_repeats in ((orders, True), (orders.drop_duplicates(["user", "item"]), False)):
        model = ncf.train(log, preset="fast", split="none", **quickly)
        known, visitor = (model.recommend(user, cart=["r7-0"], keep_seen=True) for user in ("u73", None))
        assert (known["item"] != visitor["item"]) == has_repeats


def test_the_older_baskets_of_a_small_log_still_count():
    partners = ["usual"] * 60 + ["latest"] * 15
    log = [(n, item, 1_700_000_000 + n) for n, partner in enumerate(partners) for item in ("tea", partner)]
    split = ncf.split(log, split="none", preset="fast")
    demand = counts.BasketCounts.of(baskets.Baskets.sample(split, PARTS), split).demand
    latest, usual = demand[0, split.items.rows(["latest", "usual"])]
    assert usual > 3.5 * latest


def test_without_baskets_events_in_a_row_stand_in_for_them():
    split = ncf.split([("u", f"{n:02}", 1_700_000_000 + n) for n in range(11)], split="none", preset="fast")
    assert not baskets.has_baskets(split, PARTS)
    found = baskets.Baskets.sample(split, PARTS).items
    assert (found.items.tolist(), found.counts().tolist()) == ([*range(3, 11), 0, 1, 2], [8, 3])


def test_a_log_of_single_events_answers_with_any_other_items(quickly):
    model = ncf.train([("u", "a"), ("v", "b"), ("w", "c")], preset="fast", split="none", **quickly)
    assert sorted(model.recommend(cart=["a"])["item"]) == ["b", "c"]


def test_a_large_log_is_cut_to_its_newest_baskets(shop, orders, monkeypatch):
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 1000)
    monkeypatch.setattr(baskets, "MOST_WORK", 10 * 4 * (4 + baskets.WORK_PER_ITEM))
    found = baskets.Baskets.sample(shop.split, PARTS)
    assert (found.times // 10**6).tolist() == sorted(set(orders["time"]), reverse=True)[:10]


def test_ease_is_a_ridge_regression_of_each_item_on_the_others():
    held = np.random.default_rng(0).random((60, 6)).argsort(1) < 3
    split = ncf.split(np.argwhere(held), split="none", preset="fast")
    found = counts.BasketCounts.of(baskets.Baskets.sample(split, PARTS), split)
    others, ridge = held[:, 1:].astype(float), counts.RIDGE * held.sum(0).mean()
    weights = np.linalg.solve(others.T @ others + ridge * np.eye(5), others.T @ held[:, 0])
    np.testing.assert_allclose(found.ease[:, 0], [0, *weights], atol=1e-3)


def test_an_item_from_no_basket_is_taken_as_its_nearest(orders, quickly):
    fans = orders[orders["user"].str[1:].astype(int) % 30 == 7].drop_duplicates("user")
    alone = fans.assign(item="alone", time=fans["time"] + 1)
    model = ncf.train(pd.concat([orders, alone]), preset="fast", split="none", **quickly)
    assert {item[:3] for item in model.recommend(cart=["alone"], k=3)["item"]} == {"r7-"}


def test_the_recipes_of_the_manual(run, tmp_path, monkeypatch, command):
    page = (Path(__file__).parents[2] / "docs/carts.md").read_text().replace("runs/a", str(run))
    page = page.replace("teapot", "r7-0").replace("teacup", "r7-1")
    monkeypatch.chdir(tmp_path)
    Path("carts.csv").write_text("cart,item\na,r1-0\n")
    for line in re.findall("^ncf (.*)", page, re.MULTILINE):
        assert command(*shlex.split(line, comments=True), "--devices", 1)[0] == 0
    exec("\n".join(re.findall("```python\n(.*?)```", page, re.DOTALL)), {"ncf": ncf})
    assert set(pd.read_csv("lists.csv")["item"][:3]) == {"r1-1", "r1-2", "r1-3"}
    together = pd.read_csv("together.csv").query("user == 'r7-0' and rank <= 3")
    assert set(together["item"]) == {"r7-1", "r7-2", "r7-3"}
    assert list(pd.read_csv("mail.csv")) == ["item", "rank", "user", "score"]
