"""A reason is checked by asking again without the item that it names."""

import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.serving import reasons

NEXT = {"preset": "next", "max_history": 8, "shared_negatives": 16, "epochs": 2, "refit": "none"}
CLICKS = ["i5", "i40", "i60", "i7"]


@pytest.fixture(scope="module")
def ratings(log):
    """Every fifth item gets the lowest rating."""
    pairs = log.pairs
    frame = pd.DataFrame({"user": log.users.ids(pairs.users()), "item": log.items.ids(pairs.items)})
    return frame.assign(rating=[4.0 if item % 5 else 0.5 for item in pairs.items], time=pairs.times // 10**6)


@pytest.fixture(scope="module")
def solved(ratings):
    return ncf.train(ratings, preset="fast", split="last", factors=16, epochs=0, devices=1, quiet=True)


def named(lists):
    return [row for row in lists if row["reason"] == "goes with"]


def test_a_click_is_credited_only_where_the_model_reads_it(solved):
    plain = solved.recommend("u3", 20, explain=True, keep_seen=True)
    clicks = [row["item"] for row in named(plain)][:3]
    assert (
        solved.recommend("u3", 20, history=clicks, explain=True, keep_seen=True)["reason"] == plain["reason"]
    )
    assert not set(clicks) & set(solved.recommend("u3", history=clicks, explain=True)["because_of"])
    assert set(clicks) & set(
        solved.recommend("u3", history=clicks, explain=True, refit_users=True)["because_of"]
    )


def test_neither_a_poorly_rated_item_nor_a_held_out_one_is_named(solved, ratings):
    rows = named(solved.recommend(explain=True))
    train = solved.split.train
    trained = set(zip(solved.users.ids(train.users()), solved.items.ids(train.items), strict=True))
    liked = ratings[ratings.rating > 1]
    assert len(rows) > 1500
    assert {(row["user"], row["because_of"]) for row in rows} <= trained & set(
        zip(liked.user, liked.item, strict=True)
    )


@pytest.mark.parametrize("kind", ["solved", "encoder"])
def test_without_the_named_click_the_score_is_lower(kind, solved, trained):
    model = solved if kind == "solved" else ncf.load(trained(**NEXT), devices=1)
    rows = named(model.recommend("new", 100, history=CLICKS, explain=True))
    assert len({row["because_of"] for row in rows}) > 1
    for row in rows:
        others = [item for item in CLICKS if item != row["because_of"]]
        assert model.recommend("new", history=others, allow=[row["item"]])["score"][0] < row["score"]


def test_an_encoder_names_only_what_it_reads(trained, ratings):
    rows = named(ncf.load(trained(**NEXT), devices=1).recommend("u3", 100, explain=True))
    latest = ratings[ratings.user == "u3"].sort_values("time").item[-NEXT["max_history"] :]
    assert rows
    assert {row["because_of"] for row in rows} <= set(latest)


def test_a_batch_has_the_reasons_of_single_requests_and_few_trials(solved, monkeypatch):
    histories = {f"new{n}": [f"i{item}" for item in range(n, 120, 3 + 9 * n)] for n in range(5)}
    single = [solved.recommend(user, 30, history=items, explain=True) for user, items in histories.items()]
    trials, raises = [], reasons._raises
    monkeypatch.setattr(reasons, "_raises", lambda *arguments: trials.append(1) or raises(*arguments))
    pairs = [(user, item) for user, items in histories.items() for item in items]
    batch = solved.recommend(k=30, history=pairs, explain=True)
    assert batch["because_of"] == [item for lists in single for item in lists["because_of"]]
    assert len(trials) == reasons.MOST_TRIALS


def test_without_the_named_item_of_a_cart_the_score_is_lower(solved):
    rows = named(solved.recommend(k=30, cart=CLICKS, explain=True))
    assert len({row["because_of"] for row in rows}) > 1
    for row in rows:
        others = [item for item in CLICKS if item != row["because_of"]]
        assert solved.recommend(cart=others, allow=[row["item"]])["score"][0] < row["score"]
