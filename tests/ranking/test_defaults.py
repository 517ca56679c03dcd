"""What no list may lean on: one user's many events, stray times, rejected items and untrained vectors."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.data.interactions import PARTS
from ncf_jax.models.towers import ITEMS, USERS
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import EventLog

pytestmark = pytest.mark.filterwarnings("ignore::ncf_jax.NcfWarning")
SETTINGS = {
    "preset": "fast",
    "catch_up": False,
    "model": "mf",
    "factors": 8,
    "epochs": 2,
    "batch_size": 500,
    "devices": 1,
    "quiet": True,
}
START, DAY, COLUMNS = 1_700_000_000, 86_400, ["user", "item", "time"]


def shop(*more):
    """Items with low numbers are popular. `more` holds rows of a user, an item and a day."""
    random = np.random.default_rng(0)
    rows = [(f"u{n % 100}", f"i{int(60 * random.random() ** 2)}", 60 * random.random()) for n in range(2000)]
    log = pd.DataFrame([*rows, *more], columns=COLUMNS)
    return log.assign(time=START + (log.time * DAY).astype(int))


def counts_of(log):
    split = ncf.split(log, horizon="7d")
    return split, signals.count(signals.defaults(), EventLog(split, PARTS), 1.0)


def test_a_user_counts_once_for_an_item_however_many_events_they_have():
    def counts(rounds):
        visits = [
            ("bot", item, 59 - n / 100 - item.count("i0") / 200)
            for n in range(rounds)
            for item in ("i0", "x")
        ]
        log = shop(*visits)
        return counts_of(log.assign(event=np.where(log.index % 2, "buy", "view")))

    (split, few), (_, many) = counts(2), counts(1500)
    np.testing.assert_equal(many.arrays, few.arrays)
    counted = [name not in ("item_first", "item_last") for name in many.names]
    np.testing.assert_array_equal(many.columns[:, counted], few.columns[:, counted])
    age = (shop().time.max() - START - 59 * DAY) / (7 * DAY)
    assert many.arrays["recent"][split.items.rows(["x"])] == pytest.approx(0.5**age)


@pytest.mark.parametrize("day", [70, 85, 30_000])
def test_a_stray_time_moves_no_clock(day):
    assert counts_of(shop(("u1", "i1", day)))[1].clock == counts_of(shop())[1].clock


@pytest.fixture(scope="module", params=["id", "pool", "re-ranked"])
def partly_trained(request):
    """The item "late" and the user "newcomer" occur only after the training data."""
    late = [(f"u{n}", "late", day) for n in range(40) for day in (50, 58)]
    log = shop(*late, ("newcomer", "i50", 50), ("newcomer", "i0", 58))
    kind = (
        {"rerank": True} if request.param == "re-ranked" else {"rerank": False, "user_encoder": request.param}
    )
    return ncf.train(log, horizon="7d", refit="none", **kind, **SETTINGS)


def with_untrained_rows(model, value):
    inner, params = model._model, dict(model._model.params)
    for table, rows in ((ITEMS, model.items.rows(["late"])), (USERS, model.users.rows(["newcomer"]))):
        if table in params:
            rows_of_value = np.full_like(inner.placement.read(params[table], rows), value)
            params[table] = inner.placement.write(params[table].copy(), rows, rows_of_value)
    return ncf.Recommender(replace(inner, params=params), model._run)


def test_nothing_depends_on_an_untrained_vector(partly_trained):
    def results(model):
        users = [f"u{n}" for n in range(100)]
        lists = model.recommend(users, keep_seen=True), model.recommend("u1", 70), model.similar_items(None)
        found = (model.evaluate(keep_seen=True, candidates=candidates) for candidates in ("all", 20))
        return lists, [
            list(result.per_user().to_pandas().set_index("user")["ndcg@10"].drop("newcomer"))
            for result in found
        ]

    high, low = (results(with_untrained_rows(partly_trained, value)) for value in (9, -9))
    assert high == low


def test_only_a_reranker_reads_an_untrained_item_in_a_history(partly_trained):
    both, one, alone = (
        partly_trained.recommend("visitor", history=items) for items in (["i3", "late"], ["i3"], ["late"])
    )
    is_read = bool(partly_trained.config["rerank"])
    assert (both != one, alone["source"][0]) == (is_read, "history" if is_read else "popular")


def test_an_untrained_item_has_no_similar_items_and_is_similar_to_none(partly_trained):
    with pytest.warns(ncf.NcfWarning, match="no similar items for 1 item .*'late'"):
        similar = partly_trained.similar_items(None, 100)
    assert set(similar["item"]) == set(similar["similar"]) == set(partly_trained.items) - {"late"}


@pytest.mark.parametrize("partly_trained", ["id"], indirect=True)
def test_evaluation_ranks_for_a_user_without_a_vector_as_their_list_does(partly_trained):
    assert partly_trained.recommend("newcomer", 1, keep_seen=True)["item"] == ["i0"]
    per_user = partly_trained.evaluate(1, keep_seen=True).per_user().to_pandas().set_index("user")
    assert per_user["hr@1"]["newcomer"] == 1


def orders(*more):
    """`shop` with quantities, where "i0" is the most popular. `more` holds a user, a day and a quantity of it."""
    log = shop(*((f"u{n}", "i0", day) for n in range(100) for day in (5, 45, 52, 59)))
    own = pd.DataFrame([(user, "i0", START + day * DAY, quantity) for user, day, quantity in more])
    return pd.concat([log.assign(quantity=1), own.set_axis([*COLUMNS, "quantity"], axis=1)])


@pytest.fixture(scope="module", params=[False, True], ids=["model", "re-ranked"])
def with_returns(request):
    """Three users have wholly returned "i0". "gone" has nothing else, and "again" buys it anew in the test."""
    returned = [
        (user, day, quantity) for user in ("sorry", "again", "gone") for day, quantity in ((10, 2), (11, -2))
    ]
    log = orders(*returned, ("partly", 10, 2), ("partly", 11, -1), ("again", 58, 1), ("partly", 58, 1))
    others = shop()[:40].assign(user=["sorry", "again", "partly", "sorry"] * 10, quantity=1)
    log = pd.concat([log, others[others.item != "i0"]])
    return ncf.train(log, horizon="7d", rerank=request.param, **SETTINGS)


@pytest.mark.parametrize("options", [{}, {"keep_seen": True}, {"keep_seen": True, "approximate": True}])
def test_what_was_wholly_returned_is_not_listed(with_returns, options):
    users = ["sorry", "gone", "partly", "again", "stranger"]
    expected = {"partly", "again", "stranger"} if options else {"stranger"}
    together = with_returns.recommend(users, 60, **options).to_pandas()
    assert set(together.user[together.item == "i0"]) == expected
    assert {user for user in users if "i0" in with_returns.recommend(user, 60, **options)["item"]} == expected
    everyone = with_returns.recommend(k=60, **options).to_pandas()
    assert "sorry" not in set(everyone.user[everyone.item == "i0"])


@pytest.mark.parametrize(
    ("user", "events", "is_listed"),
    [
        ("sorry", ["buy"], True),
        ("gone", ["buy"], True),
        ("sorry", ["buy", "return"], False),
        ("u1", ["dislike"], False),
        ("stranger", ["dislike"], False),
        ("stranger", ["dislike", "buy"], True),
    ],
)
def test_a_requests_history_rejects_an_item_or_takes_it_again(with_returns, user, events, is_listed):
    history = [{"item": "i0", "event": event} for event in events]
    assert ("i0" in with_returns.recommend(user, 60, history=history, keep_seen=True)["item"]) == is_listed


@pytest.mark.parametrize("candidates", ["all", 20])
def test_evaluation_does_not_list_what_had_been_returned_by_then(with_returns, candidates):
    found = with_returns.evaluate(60, candidates, keep_seen=True)
    line = list(found.per_user()["user"]).index
    held_out = with_returns.split.test.counts()[with_returns.users.rows(["again"])][0]
    for values in (found.per_user(), *found._baseline_values.values()):
        assert values["recall@60"][line("again")] == pytest.approx(1 - 1 / held_out)
        assert values["recall@60"][line("partly")] == 1


def test_nor_does_that_on_a_later_log(with_returns):
    later = [(user, "i0", START + 61 * DAY) for user in ("partly", "sorry")]
    found = with_returns.evaluate(60, data=pd.DataFrame(later, columns=COLUMNS), keep_seen=True)
    for values in (found.per_user(), *found._baseline_values.values()):
        assert dict(zip(found.per_user()["user"], values["hr@60"], strict=True)) == {"partly": 1, "sorry": 0}
