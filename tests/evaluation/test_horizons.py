"""Events, horizons, targets and baselines, against a few lines of pandas."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import ncf_jax as ncf
from ncf_jax.data import pairs
from ncf_jax.data.interactions import PARTS
from ncf_jax.evaluation.queries import Queries
from ncf_jax.ranking import signals
from ncf_jax.ranking.counts import EventLog

START, DAY = 1_700_000_000, 86_400
QUICK = {
    "preset": "fast",
    "catch_up": False,
    "model": "mf",
    "factors": 8,
    "epochs": 2,
    "batch_size": 500,
    "devices": 1,
    "quiet": True,
}


def events(seed=0, users=150, items=40, rows=4000, days=60):
    """Pure noise, with repeats, baskets and two types."""
    random = np.random.default_rng(seed)
    columns = {"user": random.integers(users, size=rows), "item": random.integers(items, size=rows)}
    frame = pd.DataFrame(columns).astype(str)
    return frame.assign(
        time=START + DAY * random.integers(days, size=rows), event=random.choice(["view", "buy"], rows)
    )


def rows_of(split, *parts):
    found = split.events(*parts)
    return sorted(
        zip(
            split.users.ids(found.users()),
            split.items.ids(found.items),
            (found.times // 10**6).tolist(),
            strict=True,
        )
    )


def by_hand(queries, scores, k=5):
    """Mean NDCG and recall over (left out, targets), where `scores` maps each item to its score."""
    ndcgs, recalls = [], []
    for left_out, targets in queries:
        if targets := targets - left_out:
            ranked = sorted(scores.keys() - left_out, key=lambda item: (-scores[item], item in targets))[:k]
            gain = sum(1 / math.log2(rank + 2) for rank, item in enumerate(ranked) if item in targets)
            ndcgs.append(gain / sum(1 / math.log2(rank + 2) for rank in range(min(k, len(targets)))))
            recalls.append(len(targets & set(ranked)) / len(targets))
    return pytest.approx((np.mean(ndcgs), np.mean(recalls), len(ndcgs)))


def figures(evaluation, metrics=None):
    metrics = metrics or evaluation.metrics
    return metrics["ndcg@5"], metrics["recall@5"], evaluation.protocol["users"]


def cuts(log, horizon, target):
    """For each row, the time from which on its user's events belong to the test."""
    if horizon != "next":
        return pd.Series(log.time.max() - 7 * DAY + 1, log.index)
    return log.time.where(log.event.isin(target or ["view", "buy"])).groupby(log.user).transform("max")


@pytest.mark.parametrize("keep_seen", [False, True])
@pytest.mark.parametrize("target", [None, ["buy"]])
@pytest.mark.parametrize("horizon", ["7d", "next"])
def test_the_protocols_agree_with_an_evaluator_by_hand(horizon, target, keep_seen):
    log = events()
    split = ncf.split(log, horizon=horizon, target=target, **{"event_col": "none"} if not target else {})
    scores = {item: math.sin(int(item)) for item in split.items}
    found = ncf.evaluate(
        lambda rows: np.tile(list(scores.values()), (len(rows), 1)), split, 5, keep_seen=keep_seen
    )

    wanted = log.assign(held=log.time >= cuts(log, horizon, target))[
        log.event.isin(target or ["view", "buy"])
    ]
    sets = [(set(some.item[~some.held]), set(some.item[some.held])) for _, some in wanted.groupby("user")]
    assert figures(found) == by_hand([(set() if keep_seen else had, held) for had, held in sets], scores)
    if keep_seen:
        assert figures(found.breakdown["new"]) == by_hand(sets, scores)
        assert figures(found.breakdown["repeat"]) == by_hand(
            [(scores.keys() - had, held) for had, held in sets], scores
        )


@pytest.mark.parametrize(("least", "keep_seen"), [(1, True), (2, False)])
def test_new_sessions_are_ranked_successively(tmp_path, least, keep_seen, command):
    log = events(users=400, rows=2400, days=1000).drop(columns="event")
    is_new = log.user.astype(int) >= 300
    (tmp_path / "split").mkdir()
    log[~is_new].to_csv(tmp_path / "split/train.csv", index=False)
    log[is_new].to_csv(tmp_path / "split/test.csv", index=False)
    model = ncf.train(
        tmp_path / "split", tmp_path / "run", user_encoder="pool", max_history=8, refit=True, **QUICK
    )
    with pytest.raises(ncf.DataError, match="any earlier event.*--successive"):
        model.evaluate()

    ndcgs, queries = [], []
    for user, some in log[is_new].groupby("user"):
        for item, time in zip(some.item, some.time, strict=True):
            before = (
                some[some.time < time]
                .assign(row=lambda f: model.items.rows(f.item))
                .sort_values(["time", "row"])
            )
            if len(before) >= least and (keep_seen or item not in set(before.item)):
                queries.append((set() if keep_seen else set(before.item), {item}))
                listed = model.recommend(f"new {user}", 5, history=list(before.item), keep_seen=keep_seen)[
                    "item"
                ]
                ndcgs.append(1 / math.log2(listed.index(item) + 2) if item in listed else 0)
    found = model.evaluate(5, successive=least, keep_seen=keep_seen)
    assert (found["ndcg@5"], found.protocol["users"]) == (pytest.approx(np.mean(ndcgs)), len(ndcgs))
    popularity = log[~is_new].drop_duplicates(["user", "item"]).item.value_counts().to_dict()
    assert figures(found, found.popularity) == by_hand(queries, popularity)

    alone = ncf.train(
        log[~is_new], tmp_path / "alone", split="none", user_encoder="pool", max_history=8, **QUICK
    )
    later = alone.evaluate(5, data=log[is_new], successive=least, keep_seen=keep_seen)
    assert figures(later, later.popularity) == by_hand(queries, popularity)
    status, _, error = command(
        "evaluate", tmp_path / "alone", "--data", tmp_path / "split/test.csv", "--devices", 1
    )
    assert (status, "--successive" in error) == (2, True)


def test_the_baselines_count_with_the_decay_that_validation_chose():
    """Each user buys their own item of the month, and one item is in demand each week."""
    rows = [
        (user, f"own {(user + day // 30) % 20}", START + DAY * day)
        for user in range(60)
        for day in range(0, 85, 3)
    ]
    rows += [
        (user, f"hit {day // 21}", START + DAY * day) for user in range(60) for day in range(user % 7, 84, 7)
    ]
    split = ncf.split(rows, horizon="7d")
    found = ncf.evaluate(lambda users: np.zeros((len(users), len(split.items))), split, 2, keep_seen=True)
    assert found.baselines["own_history"]["recall@2"] == 1
    assert found.baselines["recent_popularity"]["hr@2"] == 51 / 60  # the others skip that week's
    assert "half-life" in found.protocol["decays"]["own_history"]
    assert json.loads(json.dumps(found.to_dict()))["baselines"] == found.baselines
    assert "own history" in repr(found)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from(["7d", "next", "time"]), st.sampled_from([None, "buy"]))
def test_nothing_from_a_cut_on_reaches_training_a_history_or_a_count(seed, rule, target):
    """Other items in place of those from the cut on change nothing that is used to predict them."""
    log = events(seed, users=12, items=9, rows=300)
    flags = {"split": "time"} if rule == "time" else {"horizon": rule}
    flags |= {"target": target} if target else {"event_col": "none"}
    split = ncf.split(log, **flags)
    assert rows_of(split, *PARTS) == sorted(map(tuple, log[["user", "item", "time"]].to_numpy().tolist()))

    for part, known in (("validation", PARTS[:1]), ("test", PARTS[:2])):
        held = pd.DataFrame(rows_of(split, *PARTS[len(known) :]), columns=["user", "item", "time"])
        cut = log.user.map(held.groupby("user").time.min()) if rule == "next" else held.time.min()
        assert rows_of(split, *known) == sorted(
            map(tuple, log[~(log.time >= cut)].iloc[:, :3].to_numpy().tolist())
        )
        other = ncf.split(log.assign(item=log.item.where(~(log.time >= cut), "0")), **flags)
        if list(other.items) != list(split.items):
            continue

        def used(split, part=part, known=known):
            users = Queries.of(split, part).users(split, part, keep_seen=False)
            counts = signals.count(signals.defaults(), EventLog(split, known), 1.0)
            found = split.joined(*known), users.events, users.sequences(), users.seen
            return [*map(vars, found), counts.columns, counts.arrays]

        np.testing.assert_equal(used(split), used(other))


@pytest.mark.parametrize("rule", [{"horizon": "7d"}, {"horizon": "next"}, {"split": "time", "rerank": True}])
def test_on_noise_every_protocol_stays_at_chance(rule):
    log = events(users=500, items=400, rows=15_000)
    model = ncf.train(log, target="buy", user_encoder="pool", max_history=16, **rule, **QUICK)
    test = pd.DataFrame(rows_of(model.split, "test"), columns=["user", "item", "time"])
    for protocol in (
        {},
        {"keep_seen": True},
        {"successive": 1, "keep_seen": True},
        {"data": test, "keep_seen": True},
    ):
        found = model.evaluate(**protocol)
        for metrics in (found.metrics, found.popularity, *found.baselines.values()):
            assert metrics["recall@10"] < 2.2 * 10 / 400, protocol


def test_held_out_pairs_are_not_in_the_history_that_scores_them():
    log = events(users=300, items=200).drop(columns="event").drop_duplicates(["user", "item"])
    model = ncf.train(
        log.assign(time=START + log.index), user_encoder="pool", max_history=16, **QUICK | {"epochs": 1}
    )
    users, held = model.users.ids(model.split.test.users()), model.items.ids(model.split.test.items)
    others = model.items.ids(np.random.default_rng(0).integers(200, size=len(users)))
    assert model.evaluate_pairs(users * 2, held + others, np.repeat([1, 0], len(users)))["auc"] < 0.58
    test = list(zip(users, held, model.split.test.times // 10**6, strict=True))
    assert model.evaluate(data=test, keep_seen=True)["hr@10"] < 0.12


def test_events_are_the_same_from_any_ranges_in_a_store_and_after_an_append(tmp_path, monkeypatch):
    log = events().drop_duplicates(["user", "item", "time"]).assign(value=lambda frame: 2 + frame.index % 3)
    log = pd.concat(
        [log[log.user.str.len() == 1].drop_duplicates(["user", "item"]), log[log.user.str.len() > 1]]
    )
    flags = {"events": ["view", "buy"], "min_per_user": 15}
    whole = ncf.read(log, **flags)
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 100)
    for data in (ncf.read(log[::-1], **flags), ncf.prepare(log, tmp_path / "store", **flags)):
        np.testing.assert_equal(vars(data.events()), vars(whole.events()))
    plain = ncf.read(log.drop(columns="event"))  # whose first ranges have no repeats
    assert rows_of(ncf.split(plain, split="none")) == sorted(map(tuple, log.iloc[:, :3].to_numpy().tolist()))
    assert ncf.read(log.drop_duplicates(["user", "item"]).drop(columns="event")).kept_events is None

    ncf.train(
        log[log.time < START + 50 * DAY], tmp_path / "old", horizon="7d", target="buy", rerank=False, **QUICK
    )
    overlapping = log[log.time >= START + 49 * DAY]
    new = ncf.train(overlapping, init_from=tmp_path / "old", append=True, devices=1, quiet=True).split
    assert rows_of(new, "train") == sorted(map(tuple, log.iloc[:, :3].to_numpy().tolist()))
    assert (
        np.bincount(new.events().types).tolist() == log.event.value_counts()[list(new.event_types)].tolist()
    )


def test_without_times_the_views_of_a_held_out_purchase_stay_inputs():
    log = events().drop(columns="time").drop_duplicates()
    split = ncf.split(log, target="buy")
    train, test = split.events("train"), split.events("test")
    assert set(split.event_types.ids(test.types)) == {"buy"}
    assert (np.array(split.event_types.ids(train.types)) == "view").sum() == (log.event == "view").sum()
    assert split.train.contains(split.test.users(), split.test.items).any()


@pytest.mark.parametrize(
    ("change", "flags", "reason"),
    [
        (lambda log: log.drop(columns="time"), {"horizon": "next"}, "needs times"),
        (lambda log: log.assign(time=log.index), {"horizon": "7d"}, "only an order"),
        (lambda log: log, {"horizon": "6w"}, "nothing to train on"),
        (lambda log: log, {"horizon": "soon"}, "such as"),
        (lambda log: log, {"horizon": "7d", "split": "last"}, "Leave one out"),
        (lambda log: log, {"target": "buy"}, "no event types"),
    ],
)
def test_what_the_data_cannot_bear_is_refused(change, flags, reason):
    with pytest.raises(ncf.NcfError, match=reason):
        ncf.split(change(events().drop(columns="event")), **flags)


@pytest.fixture(scope="module")
def shop():
    found = ncf.demo(300, 200, 5000, repeats=0.6).events()
    return pd.DataFrame({"user": found.users(), "item": found.items, "time": found.times // 10**6})


def test_a_model_that_loses_says_so_and_fails_the_gate(shop, tmp_path, command):
    model = ncf.train(shop, tmp_path / "run", horizon="14d", rerank=False, **QUICK)
    with pytest.warns(ncf.NcfWarning, match="clearly below own history"):
        model.evaluate(keep_seen=True)
    assert list(model.history[0]["baseline"]) == ["own_history"]
    status, table, _ = command("compare", tmp_path / "run", "--keep-seen", "--beat-baselines", "--devices", 1)
    assert (status, "Gate: failed" in table, "own history" in table) == (1, True, True)

    shop.to_csv(tmp_path / "shop.csv", index=False)
    _, _, notes = command(
        "train", tmp_path / "shop.csv", "--out", tmp_path / "plain", "--epochs", 1, "--devices", 1
    )
    assert ("--horizon 7d" in notes, "--preset next" in notes) == (True, False)
    with pytest.warns(ncf.NcfWarning, match="Only 20 validation users"):
        ncf.train(shop[shop.user < 20], **QUICK)


def test_the_gate_needs_evidence_and_counts_lost_users(shop, tmp_path):
    cut = shop.time.quantile(0.8)
    old, later = ncf.train(shop[shop.time < cut], split="none", **QUICK), shop[shop.time >= cut]
    few = ncf.train(shop[(shop.time < cut) & (shop.user < 30)], split="none", **QUICK)
    table = ncf.compare({"old": old, "few": few}, data=later, keep_seen=True, max_drop=0.02)
    assert (table.failed, table.protocol["users"] > 200) == (["few"], True)
    assert 0 < table.list_changes["few"] <= 1
    assert ncf.compare({"a": old, "b": old}, data=later, keep_seen=True).list_changes == {"b": 0}
    with pytest.raises(ncf.DataError, match="too little evidence.*check the ids"):
        ncf.compare(
            {"a": old, "b": old}, data=later.assign(item="sku-" + later.item.astype(str)), max_drop=0.02
        )


def test_an_append_can_hold_out_its_latest_baskets_for_the_gate(shop, tmp_path):
    log = shop.assign(time=shop.time // DAY * DAY).drop_duplicates()
    old, day = log[log.time < log.time.quantile(0.7)], log[log.time >= log.time.quantile(0.7)]
    before = ncf.train(old, tmp_path / "old", split="none", **QUICK)
    trial = ncf.train(day, init_from=tmp_path / "old", append=True, hold_out=0.2, devices=1, quiet=True)
    late = day[day.time > trial.split.events().times.max() // 10**6]
    assert len(trial.split.events()) + len(late) == len(log)
    assert len(late) / len(day) == pytest.approx(0.2, abs=0.02)
    table = ncf.compare([before, trial], data=day, keep_seen=True)
    assert table == ncf.compare([before, trial], data=late, keep_seen=True)


def test_a_day_with_one_date_holds_out_some_users(tmp_path):
    log, day = events(), events(1, rows=500, days=1).assign(time=START + 70 * DAY)
    log, day = log.drop(columns="event"), day.drop(columns="event").drop_duplicates()
    before = ncf.train(log, tmp_path / "old", split="none", **QUICK)
    trial = ncf.train(day, init_from=tmp_path / "old", append=True, hold_out=0.2, devices=1, quiet=True)
    kept = {user for user, _, time in rows_of(trial.split) if time == day.time[0]}
    assert len(kept) / day.user.nunique() == pytest.approx(0.8, abs=0.01)
    assert len(trial.split.events()) - len(before.split.events()) == day.user.isin(kept).sum()


def test_an_append_needs_new_events_and_their_types(tmp_path):
    log, appending = events().drop_duplicates(), {"init_from": tmp_path / "old", "append": True, "devices": 1}
    ncf.train(log, tmp_path / "old", target="buy", split="none", rerank=False, **QUICK)
    with pytest.raises(ncf.DataError, match="nothing is new"):
        ncf.train(log[log.time > START + 30 * DAY], **appending)
    with pytest.raises(ncf.DataError, match="no event types"):
        ncf.train(events(1).drop(columns="event"), **appending)


def test_a_few_impossible_dates_move_neither_the_cut_nor_the_clock():
    log = events().drop(columns="event")
    dirty = pd.concat([log, log[:2].assign(time=[4_102_444_800, DAY])])
    split = ncf.split(dirty, horizon="7d")
    assert split.description == ncf.split(log, horizon="7d").description
    assert EventLog(split, PARTS).clock.now == log.time.max() * 10**6
