import json

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf


def frame_of(log):
    users, items = log.users.ids(log.pairs.users()), log.items.ids(log.pairs.items)
    return pd.DataFrame({"user": users, "item": items, "time": log.pairs.times // 10**6})


@pytest.fixture(scope="module")
def later():
    """Some repeats of earlier pairs, 5 unknown users and 10 unknown items."""
    random = np.random.default_rng(0)
    rows = [(f"u{user}", f"i{item}") for user in range(150, 205) for item in random.choice(130, 12, False)]
    return pd.DataFrame(rows, columns=["user", "item"]).assign(time=1_800_000_000)


def ndcg(scores, items, seen, targets):
    ranked = [items[row] for row in np.argsort(-scores, kind="stable") if items[row] not in seen][:10]
    gains = 1 / np.log2(np.arange(2, 12))
    return gains @ np.isin(ranked, list(targets)) / gains[: len(targets)].sum()


@pytest.mark.parametrize("keep_seen", [False, True])
def test_a_refit_model_is_evaluated_as_by_hand(trained, log, later, keep_seen):
    model, rows = ncf.load(trained(refit="all"), devices=1), frame_of(log)
    result, items, expected = model.evaluate(data=later, keep_seen=keep_seen), list(log.items), {}
    for user, group in later[later.user.isin(rows.user)].groupby("user"):
        seen = set() if keep_seen else set(rows[rows.user == user].item)
        expected[user] = ndcg(model.score(user, items), items, seen, set(group.item) - seen)
    per_user = result.per_user()
    assert dict(zip(per_user["user"], per_user["ndcg@10"], strict=True)) == pytest.approx(expected)
    counts = [result.protocol[name] for name in ("unknown_users", "unknown_items", "repeated_pairs")]
    assert counts == [5, 10, 0 if keep_seen else len(later.merge(rows, on=["user", "item"]))]
    assert result.intervals()["ndcg@10"][0] < result["ndcg@10"]
    assert result.popularity["ndcg@10"] > 0
    assert "5 unknown users" in repr(result)


def test_rows_that_were_trained_on_are_reported_and_left_out(trained, log, later):
    model, rows = ncf.load(trained(refit="all"), devices=1), frame_of(log)
    with pytest.warns(ncf.NcfWarning, match="trained on 100 of"):
        mixed = model.evaluate(data=pd.concat([rows[:100], later]), keep_seen=True)
    assert mixed["ndcg@10"] == pytest.approx(model.evaluate(data=later, keep_seen=True)["ndcg@10"])
    with pytest.raises(ncf.DataError, match="4,000 were trained on"):
        model.evaluate(data=log)


def test_cold_and_warm_items_and_sampled_candidates(trained, later):
    model = ncf.load(trained(), devices=1)
    every, cold, warm = (model.evaluate(data=later, items=each) for each in ("all", "cold", "warm"))
    assert cold.protocol["pairs"] == every.protocol["pairs_with_unknown_items"] > 0
    assert cold.protocol["pairs"] + warm.protocol["pairs"] == every.protocol["pairs"]
    assert (cold["hr@10"], warm["hr@10"]) == (0, every["hr@10"])
    assert model.evaluate(data=later, candidates=500)["ndcg@10"] == pytest.approx(every["ndcg@10"])


def test_runs_with_other_data_meet_the_same_users_and_the_gate_exits_with_1(
    trained, log, small, tmp_path, command
):
    rows = frame_of(log)
    held = rows.sample(frac=0.2, random_state=0)
    held.assign(time=1_800_000_000).to_csv(tmp_path / "later.csv", index=False)
    rest, good, bad = rows.drop(held.index), tmp_path / "good", tmp_path / "bad"
    ncf.train(rest, good, split="none", **small | {"epochs": 12})
    ncf.train(
        rest[(rest.user != "u1") & (rest.item != "i1")], bad, learning_rate=1e-9, **small | {"epochs": 1}
    )
    flags = ["--data", tmp_path / "later.csv", "--max-drop", 0.02, "--devices", 1]

    status, output, _ = command("compare", bad, good, *flags, "--json")
    table = json.loads(output)
    assert (status, table["failed"], table["protocol"]["unknown_users"]) == (0, [], 1)
    status, output, _ = command("compare", good, bad, *flags)
    assert (status, str(bad) in output) == (1, True)
    both = ncf.compare([good, bad], data=held, devices=1)
    assert both.protocol["unknown_users"] == 0  # the user whom the new model has lost counts against it
    drop = 1 - both["ndcg@10"][1] / both["ndcg@10"][0]
    failed = [
        ncf.compare([good, bad], data=held, max_drop=drop + each, devices=1).failed for each in (-1e-3, 1e-3)
    ]
    assert failed == [[str(bad)], []]


def test_flags_without_their_partners_are_refused(trained, later):
    model = ncf.load(trained(), devices=1)
    for match, options in {
        "--keep-seen applies": {"keep_seen": True},
        "--user-col applies": {"user_col": 1},
        "Leave out --on": {"data": later, "on": "validation"},
    }.items():
        with pytest.raises(ncf.ConfigError, match=match):
            model.evaluate(**options)
    with pytest.raises(ncf.ConfigError, match="needs two runs"):
        ncf.compare([model], max_drop=0.1)
