"""Dislikes, returns and cancelled orders, and events that two logs share."""

import shutil

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.config.data import ReadConfig
from ncf_jax.data import merging, pairs, store
from ncf_jax.readers import histories

START, DAY = 1_704_067_200, 86_400


def log(columns, *rows):
    """A row a day."""
    lines = [f"{row},{START + DAY * number}" for number, row in enumerate(rows)]
    return "\n".join([f"user,item,{columns},time", *lines])


def rejected(split, parts=("train", "validation", "test"), users=("a", "b", "c")):
    found = split.rejected(list(users), parts)
    return {
        (users[line], item) for line, item in zip(found.users(), split.items.ids(found.items), strict=True)
    }


@pytest.mark.filterwarnings("ignore:.*seems to have event types")
@pytest.mark.parametrize(
    ("columns", "rows", "settings", "values", "is_rejected"),
    [
        ("quantity", "3 -3", {}, [], True),
        ("quantity", "3 -1", {}, [2], False),
        ("quantity", "3 4 -5", {}, [2], False),
        ("quantity", "3 -3 2", {}, [2], False),
        ("quantity", "-3 2", {}, [2], False),
        ("quantity", "-3", {}, [], True),
        ("quantity", "0.1 0.2 -0.3", {}, [], True),
        ("quantity", "3 -3", {"min_value": 1}, [], True),
        ("quantity", "3 -3", {"min_value": -5}, [3, -3], False),
        ("quantity", "1", {"min_value": 2}, [], False),
        ("quantity", "3 -1", {"repeats": "count"}, [1], False),
        ("rating", "1", {"min_value": 4}, [], True),
        ("rating", "5 1", {"min_value": 4}, [5], True),
        ("rating", "1 5", {"min_value": 4}, [5], False),
        ("rating", "5 -5", {}, [5], True),
        ("label", "2 0", {}, [2], True),
        ("event,qty", "buy,3 Return,1", {}, [2], False),
        ("event,qty", "buy,3 buy,2 refund,", {}, [3], False),
        ("event,qty", "buy,3 view, return,", {}, [1], True),
        ("event,qty", "buy,3 return, view,", {}, [1], True),
        ("event,qty", "buy,3 return,1", {"events": ["buy=5"]}, [10], False),
        ("event,qty", "buy,3 return,1", {"events": ["buy", "return"]}, [3, 1], False),
        ("event,qty", "buy,3 dislike,", {}, [3], True),
        ("event,qty", "remove_from_cart,2", {}, [], False),
        ("order_status,qty", "Cancelled,2", {}, [], True),
        ("order_status,qty", "completed,3 cancelled,3", {}, [3], False),
        ("is_returned,qty", "0,3 1,2", {}, [3], False),
    ],
)
def test_what_stays_of_one_pair(read, columns, rows, settings, values, is_rejected):
    other = "b,x,buy,5" if "," in columns else "b,x,5"
    data = read(log(columns, other, *(f"a,x,{row}" for row in rows.split())), **settings)
    events = data.events()
    assert events.values[np.array(data.users.ids(events.users())) == "a"].tolist() == values
    assert list(data.users) == ["a", "b"][not values :]
    assert rejected(ncf.split(data, split="none")) == ({("a", "x")} if is_rejected else set())


def test_every_row_is_counted_and_shown(read):
    data = read(log("quantity", "a,x,1", "a,x,-1", "a,y,1", "b,z,-1", "b,y,"))
    assert data.summary()["left_out"] == {"return": 2, "taken back by a return": 1}
    assert (data.summary()["rows"], list(data.items)) == (5, ["y"])
    assert "negative events: 2 " in data.describe()


def test_a_log_whose_purchases_were_all_returned_is_refused(read):
    with pytest.raises(ncf.DataError, match="no interactions.*return: 1, taken back by a return: 1"):
        read(log("quantity", "a,x,2", "a,x,-2"))


def test_stores_and_stored_splits_keep_them(write, tmp_path):
    source = write(log("label", "a,x,1", "a,y,0", "b,y,1", "c,x,0"))
    for _ in range(2):
        data = ncf.prepare(source, tmp_path / "store", overwrite=True)
    store.save_split(ncf.split(data, split="none"), tmp_path / "split")
    split = store.open_split(tmp_path / "split")
    assert rejected(split) == {("a", "y"), ("c", "x")}
    assert split.rejected(np.array([1, 0, -1, 0])).counts().tolist() == [0, 1, 0, 1]
    assert data.fingerprint() == ncf.read([("a", "x", START), ("b", "y", START + 2 * DAY)]).fingerprint()


def test_a_part_knows_nothing_of_later_ones(read):
    rows = ["b,p,1", "b,q,1", "b,r,1", "a,x,1", "a,p,0", "a,y,1", "a,q,0", "a,z,1", "a,r,0", "c,x,1"]
    split = ncf.split(read(log("label", *rows)))
    assert rejected(split, ("train",)) == {("a", "p")}
    assert rejected(split, ("train", "validation")) == {("a", "p"), ("a", "q")}
    assert rejected(split) == {("a", "p"), ("a", "q"), ("a", "r")}


def test_the_labels_of_a_test_file_are_not_known_in_training(write, tmp_path):
    write("user,item,label\na,x,1\na,y,0\nb,y,1\nb,z,1\nb,w,1\n", "ready/train.csv")
    write("user,item,label\na,z,1\na,w,0\n", "ready/test.csv")
    split = ncf.split(tmp_path / "ready", validation_share=0)
    assert rejected(split, ("train", "validation")) == {("a", "y")}
    assert rejected(split) == {("a", "y"), ("a", "w")}


@pytest.mark.parametrize("given", [{}, {"layout": "auto"}])
def test_a_history_rejects_items_too(given):
    events = [("x", "buy"), ("y", "buy"), ("x", "return"), ("z", "return"), ("z", "buy"), ("w", "dislike")]
    found = histories.read(
        [{"user": "a", "item": item, "event": kind} for item, kind in events], given, ReadConfig()
    )
    assert found.items.ids(found.rejected.items) == ["w", "x"]
    assert found.items.ids(found.events.items[found.positive]) == ["y", "z"]


def test_a_history_that_was_read_already_rejects_items_too(read):
    found = histories.read(read(log("label", "a,x,1", "a,y,0")), {}, ReadConfig())
    assert found.items.ids(found.rejected.items) == ["y"]


def orders(count=900):
    random = np.random.default_rng(0)
    columns = {"user": random.integers(40, size=count), "item": random.integers(12, size=count)}
    rows = pd.DataFrame(columns | {"quantity": random.choice([-4, -1, 1, 2, 3], count)})
    rows["time"] = START + 3600 * np.arange(count)
    return pd.concat([rows, rows[::7]]).sort_values("time")  # equal rows in one file are two events


def stock(rows):
    """What each user still has of each item."""
    left = {}
    for user, item, quantity, _ in rows.itertuples(index=False):
        left[str(user), str(item)] = max(left.get((str(user), str(item)), 0) + quantity, 0)
    return left


@pytest.mark.parametrize("repeats", ["max", "count", "sum"])
def test_overlapping_files_and_appends_give_what_one_file_does(content, tmp_path, monkeypatch, repeats):
    rows, users = orders(), [str(user) for user in range(40)]
    early, late = rows[rows.time < START + 3600 * 600], rows[rows.time >= START + 3600 * 400]
    whole, old, day = (ncf.read(some, repeats=repeats) for some in (rows, early, late))
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 300)
    files = ncf.read([early, late], repeats=repeats)
    appended = merging.merged(ncf.split(old, split="none"), day, tmp_path / "merged")
    left = stock(rows)
    for data in (whole, files, appended):
        assert content(data, data.pairs) == content(whole)
        assert content(data).keys() == {pair for pair, quantity in left.items() if quantity}
        assert sorted(data.events().values) == sorted(whole.events().values)
        assert rejected(ncf.split(data, split="none"), users=users) == left.keys() - content(data).keys()
    if repeats == "sum":
        assert {pair: value for pair, (_, value) in content(whole).items()} == {
            p: n for p, n in left.items() if n
        }
    summary = files.summary()
    assert summary["rows"] == len(files) + summary["merged"] + sum(summary["left_out"].values())


def test_a_copied_file_adds_nothing(read, write, tmp_path):
    path = write(log("quantity", "a,x,2", "a,y,3"), "log/a.csv")
    shutil.copy(path, path.with_name("b.csv"))
    data = read(tmp_path / "log", repeats="sum")
    assert (data.pairs.values.tolist(), data.summary()["left_out"]) == ([2, 3], {"also in another file": 2})


@pytest.mark.parametrize("settings", [{}, {"events": ["paid"]}, {"events": ["paid=3"], "repeats": "count"}])
def test_an_order_that_a_later_export_has_as_cancelled_is_cancelled(read, write, content, tmp_path, settings):
    first = read(write(log("status", "a,x,paid", "a,y,paid", "b,x,paid"), "log/a.csv"), **settings)
    second = read(write(log("status", "a,x,refunded", "a,y,paid"), "log/b.csv"), **settings)
    for data in (
        read(tmp_path / "log", **settings),
        merging.merged(ncf.split(first, split="none"), second, tmp_path / "m"),
    ):
        assert set(content(data)) == {("a", "y"), ("b", "x")}
        assert rejected(ncf.split(data, split="none")) == {("a", "x")}


def test_counted_rows_of_two_files_differ_by_their_quantities(read, write, content, tmp_path):
    first = read(write(log("quantity", "b,x,2", "a,x,5", "a,x,-2"), "log/a.csv"), repeats="count")
    second = read(write(log("quantity", "b,x,3", "b,y,1", "a,x,-3"), "log/b.csv"), repeats="count")
    for data in (
        read(tmp_path / "log", repeats="count"),
        merging.merged(ncf.split(first, split="none"), second, tmp_path / "m"),
    ):
        assert {pair: value for pair, (_, value) in content(data).items()} == {("b", "x"): 2, ("b", "y"): 1}


@pytest.mark.parametrize("missing", ["NULL", "\\N", "#N/A", "(not set)"])
def test_what_tools_write_for_no_id_is_none(read, missing):
    data = read(f"user,item\n{missing},x\nNA,x\nNA,x\nNA,{missing}\n")
    assert (list(data.users), list(data.items)) == (["NA"], ["x"])
    assert data.summary()["left_out"] == {"no user id": 1, "no item id": 1}


@pytest.mark.parametrize("form", [lambda rows: rows, lambda rows: rows.to_dict("records")])
def test_a_date_in_three_columns(form):
    rows = pd.DataFrame(
        {"user": [1, 2], "item": [1, 2], "Day": [3, 28], "Month": [2, 4], "Year": [2024, 2024]}
    )
    summary = ncf.read(form(rows)).summary()
    assert (summary["first_time"][:10], summary["last_time"][:10]) == ("2024-02-03", "2024-04-28")


@pytest.mark.parametrize("days", [[4], [10], [25, 26, 7000]])
def test_strays_move_no_cut_and_are_shown(days):
    rows = orders().drop(columns="quantity")
    strays = rows[: len(days)].assign(time=rows.time.max() + DAY * np.array(days))
    data = ncf.read(pd.concat([rows, strays]))
    assert f"apart from {len(days)} row" in data.describe()
    assert ncf.split(data, horizon="7d").description == ncf.split(rows, horizon="7d").description


def test_a_few_rows_after_a_usual_weekend_are_no_strays():
    days = [day for day in range(56) if day % 7 < 5] * 50 + [56]
    data = ncf.read(pd.DataFrame({"user": range(len(days)), "item": 1, "time": START + DAY * np.array(days)}))
    assert ncf.split(data, split="none").time_range("train")[1] == (START + 56 * DAY) * 10**6
