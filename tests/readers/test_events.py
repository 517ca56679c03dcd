"""Event types and repeats."""

from dataclasses import replace

import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.config.data import ReadConfig
from ncf_jax.readers import reading

LOG = """user,item,event_type,time,quantity
ann,tea,view,1700000010,
ann,tea,View ,1700000020,
ann,tea,buy,1700000030,3
ann,jam,remove_from_cart,1700000040,1
bob,tea,cart,1700000050,2
bob,jam,,1700000060,
"""
WEIGHTS = ["view=1", "cart=3", "BUY=5"]


@pytest.mark.parametrize(
    ("settings", "ann", "bob"),
    [
        ({}, (10, 15), (50, 6)),
        ({"value_col": "none"}, (10, 5), (50, 3)),
        ({"repeats": "count", "repeat_time": "last"}, (30, 7), (50, 3)),
        ({"repeats": "sum"}, (10, 17), (50, 6)),
    ],
)
def test_rows_are_kept_weighed_and_merged(read, content, settings, ann, bob):
    data = read(LOG, events=WEIGHTS, **settings)
    found = {pair: (time - 1.7e9, value) for pair, (time, value) in content(data).items()}
    assert found == {("ann", "tea"): ann, ("bob", "tea"): bob}
    assert data.summary()["left_out"] == {"event type 'remove_from_cart'": 1, "no event type": 1}
    assert data.summary()["columns"]["event"] == "event_type"


def test_frames_dicts_and_stores_give_the_same(read, write, tmp_path):
    expected, weights = read(LOG, events=WEIGHTS).fingerprint(), {"view": 1, "cart": 3, "buy": 5}
    assert ncf.read(pd.read_csv(write(LOG))[::-1], events=weights).fingerprint() == expected
    store = ncf.prepare(write(LOG), tmp_path / "store", events=weights)
    assert store.fingerprint() == expected
    assert store.read_config.implied() == {"value_weights": "linear"}


def test_types_that_are_not_used_are_listed(read):
    with pytest.warns(ncf.NcfWarning, match=r"'view' \(2\).*'remove_from_cart' \(1\).*--events"):
        warned = read(LOG)
    assert (len(warned), len(read(LOG, event_col="none"))) == (3, 4)


def test_codes_in_a_file_without_a_header_are_not_taken_for_values(read, content):
    data = read("a1,x1,1\na1,x2,4\na2,x1,2\n", user_col=1, item_col=2, event_col=3, events=["1", "4"])
    assert content(data) == {("a1", "x1"): (None, None), ("a1", "x2"): (None, None)}


def test_an_event_needs_no_quantity_where_all_others_are_1(read, content):
    data = read("user,item,event,quantity\na,x,view,\na,y,buy,1\n", events={"view": 1, "buy": 5})
    assert content(data) == {("a", "x"): (None, 1), ("a", "y"): (None, 5)}


def test_repeats_are_counted_without_events(read, content):
    assert content(read("user,item\na,x\na,x\na,y\n", repeats="count")) == {
        ("a", "x"): (None, 2),
        ("a", "y"): (None, 1),
    }


def test_held_out_files_need_no_event_column(read, write):
    write("user,item\nann,jam\n", "split/test.csv")
    data = read(write(LOG, "split/train.csv").parent, events=["buy"])
    assert data.summary()["parts"] == {"train": 1, "validation": 0, "test": 1}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (LOG, {"events": ["purchase=2"]}, "no events of the type 'purchase'. Its types are 'view'"),
        (LOG, {"events": ["view=0"]}, "cannot take 'view=0'"),
        (LOG, {"events": ["view=1,buy=2"]}, "spaces between them"),
        (LOG, {"events": ["view", "View=2"]}, "each type once"),
        ("user,item\na,x\n", {"events": ["buy"]}, "no column of event types"),
        ("user,item\na,x\n", {"repeats": "sum"}, "needs values"),
    ],
)
def test_what_is_refused(read, text, settings, message):
    with pytest.raises(ncf.NcfError, match=message):
        read(text, **settings)


RUN = ReadConfig(
    user_col="buyer", event_col="kind", events=["buy"], min_value=2, repeats="sum", time_format="day-first"
)


@pytest.mark.parametrize(
    "text",
    [
        "user,item\na,x\n",
        "user,item,time\na,x,1700000000\n",
        "user,buyer,item,kind\nb,a,x,\nb,a,y,view\n",
        "user,item,event,rating\na,x,buy,2\na,y,buy,1\na,z,view,2\n",
    ],
)
def test_a_further_file_takes_the_flags_of_the_run_that_fit_it(write, content, text):
    assert list(content(reading.read(write(text), RUN.further({})))) == [("a", "x")]


@pytest.mark.parametrize("name", ["user_col", "event_col", "events", "min_value", "time_format"])
def test_a_flag_that_the_user_gives_must_fit_a_further_file(write, name):
    with pytest.raises(ncf.NcfError, match=name.replace("_", "-")):
        reading.read(write("user,item\na,x\n"), RUN.further({name: getattr(RUN, name)}))


def test_a_header_overrules_the_column_numbers_of_the_run(write, content):
    config = ReadConfig(user_col=2, item_col=1, value_col="none").further({})
    for text in ("user,item\na,x\n", "first,second\nx,a\n"):
        assert list(content(reading.read(write(text), replace(config, layout="header")))) == [("a", "x")]


def test_a_plain_day_follows_a_run_with_events_and_quantities(write, tmp_path):
    rows = [f"u{n % 5},i{n % 7},buy,{1700000000 + n},{n % 3 + 1}" for n in range(20)]
    log = write("\n".join(["user,item,event,time,quantity", *rows]))
    small = {"model": "mf", "epochs": 1, "split": "none", "quiet": True}
    old = ncf.train(log, tmp_path / "old", events=["buy"], **small)
    later = write("user,item,time\nu0,i6,1800000000\n", "later.csv")
    assert old.evaluate(data=later, k=7)["hr@7"] == 1
    day = write("user,item,event,time,quantity\nu9,i6,buy,1800000000,1\n", "day.csv")
    train = ncf.train(day, init_from=tmp_path / "old", append=True, quiet=True).split.train
    assert train.values.tolist() == [*old.split.train.values, 1]
