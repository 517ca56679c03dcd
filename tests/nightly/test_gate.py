import gzip
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.evaluation import evaluator
from ncf_jax.nightly import quality
from ncf_jax.nightly.days import Batch
from ncf_jax.nightly.quality import HeldOut
from ncf_jax.nightly.record import Day

ONE = {"devices": 1, "quiet": True}
RENUMBERED = {f"article-{item:02}": f"article-{item * 7 % 60:02}" for item in range(60)}
FAULTS = {
    "shuffled": (
        lambda day: day.assign(item=day.item.sample(frac=1, random_state=0).array),
        "a foresight of",
    ),
    "renumbered": (lambda day: day.assign(item=day.item.map(RENUMBERED)), "a foresight of"),
    "new ids": (lambda day: day.assign(item=day.item + "x"), "0% of the items of 2024-02-20 are known"),
    "swapped": (lambda day: day.assign(user=day.item, item=day.user), "0% of the users of 2024-02-20"),
    "next year": (lambda day: day.assign(time=day.time + pd.DateOffset(years=1)), "dated 2025-02-20"),
    "last year": (lambda day: day.assign(time=day.time - pd.DateOffset(years=1)), "dated 2023-02-20"),
    "copies": (lambda day: pd.concat([day] * 8), "at most .* are usual"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_day_among_good_ones_is_refused_before_training(begun, enter, orders, fault):
    enter(begun)
    corrupt, reason = FAULTS[fault]
    for number in (49, 50, 51):
        (corrupt if number == 50 else pd.DataFrame)(orders(number)).to_csv(
            f"exports/{number}.csv", index=False
        )
    with pytest.raises(ncf.GateError, match=reason):
        ncf.update("runs/current", "exports", **ONE)
    assert Path("runs/current").resolve().name == "first"
    assert not list(Path("runs").glob(".update-*/run-*"))


@pytest.fixture
def batch(begun):
    split = ncf.load(begun / "runs/first", devices=1).split
    return lambda rows, recorded=(): Batch(ncf.read(rows), split, list(recorded), 1)


def test_days_are_counted_as_pandas_would(batch, orders):
    rows = pd.concat([orders(47, 49), orders(50).replace({"customer-00": "new"}, regex=True)])
    new = rows[(rows.time > "2024-02-19") & (rows.quantity > 0)]
    days = list(batch(rows[rows.quantity > 0]).days.values())
    assert [(day.date, day.rows, day.users) for day in days] == [
        (str(date), len(some), some.user.nunique()) for date, some in new.groupby(new.time.dt.date)
    ]
    last = pd.Series(new[new.time > "2024-02-20"].user.unique())
    assert days[1].known_users == pytest.approx(last.str.startswith("customer").mean())


def test_a_missing_day_is_a_gap_and_a_sunday_is_none(batch, orders):
    assert batch(orders(*range(49, 58))).gap() == ""
    assert batch(orders(49, 51)).gap() == "No row is dated 2024-02-20."
    after_a_holiday = batch(orders(58))
    assert after_a_holiday.gap() == "No rows are dated on 8 days from 2024-02-19 to 2024-02-27."
    assert after_a_holiday.objections() == []


def test_a_few_rows_are_too_few_unless_they_are_late_or_usual(batch, orders):
    assert "has only 5 new rows" in batch(orders(49).assign(quantity=2)[:5]).objections()[0]
    assert batch(orders(49)[:5], [Day(rows=7)]).objections() == []
    assert batch(orders(47)[:5].assign(item="article-00")).objections() == []


def test_one_mistyped_date_stops_nothing(batch, orders):
    rows = orders(49)
    rows.loc[rows.quantity.idxmax(), "time"] = pd.Timestamp("2042-02-19")
    assert (batch(rows).objections(), batch(rows).gap(), len(batch(rows).days)) == ([], "", 1)


@pytest.fixture
def held_out(begun):
    model, info = ncf.recommender.unwrap(ncf.load(begun / "runs/first", devices=1))
    return HeldOut.of(model, info.config.evaluation)


def test_a_reranker_is_never_judged_among_sampled_items(monkeypatch):
    monkeypatch.setattr(evaluator, "MOST_PAIRS", 1)  # as if the catalogue were large
    trained = ncf.train(ncf.demo(300, 200, 3000), factors=8, epochs=0, devices=1, quiet=True)
    model, info = ncf.recommender.unwrap(trained)
    plain = replace(model.tested, reranker=None)
    reranked, alone = (HeldOut.of(some, info.config.evaluation) for some in (model, plain))
    assert (reranked.evaluator.candidates, alone.evaluator.candidates) == ("all", 999)
    assert reranked.judge([])[0]["protocol"] != alone.judge([])[0]["protocol"]
    assert trained.evaluate(quick=True).protocol["candidates"] == "all"


def test_too_few_test_users_are_joined_by_those_of_the_days_before(held_out):
    ndcg, baseline, protocol = held_out.judge([])[0].values()
    few = held_out._replace(evaluator=held_out.evaluator.sample(quality.FEWEST_USERS - 1))
    assert few.judge([Day(ndcg=2 * ndcg, baseline=baseline, protocol=protocol)])[1]
    assert not few.judge([Day(ndcg=ndcg, baseline=baseline, protocol=protocol)])[1]


def test_a_model_is_refused_only_if_it_is_below_the_usual_and_the_baselines_are_not(held_out):
    figures, _ = held_out.judge([])
    ndcg, baseline, protocol = figures.values()
    for recorded, is_refused in [
        (Day(**figures), False),
        (Day(ndcg=2 * ndcg, baseline=baseline, protocol=protocol), True),
        (Day(ndcg=2 * ndcg, baseline=2 * baseline, protocol=protocol), False),
        (Day(ndcg=2 * ndcg, baseline=baseline, protocol="another"), False),
    ]:
        assert bool(held_out.judge([recorded])[1]) == is_refused


def test_little_evidence_and_a_model_without_an_edge_refuse_nothing():
    assert quality.blindness(np.full(30, 0.5), [Day(foresight=0.8)])
    assert not quality.blindness(np.full(3, 0.5), [Day(foresight=0.8)])
    assert not quality.blindness(np.full(30, 0.5), [Day(foresight=0.52)])


def test_a_file_that_is_not_whole_is_not_taken(updated, enter, orders):
    enter(updated)
    text = orders(50).to_csv(index=False)
    Path("exports/51.csv.part").write_text(text)
    with Path("exports/50.csv").open("w") as file:
        file.write(text[:2000])
        file.flush()
        with pytest.warns(ncf.NcfWarning, match="still being written"):
            assert not ncf.update("runs/current", "exports", **ONE).is_new
    Path("exports/50.csv").write_bytes(gzip.compress(text.encode())[:-200])
    with pytest.raises(ncf.DataError, match="50.csv"):
        ncf.update("runs/current", "exports/*.csv", **ONE)
