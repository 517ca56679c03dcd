"""Events that hold a list of items."""

import json

import pandas as pd
import pyarrow as pa
import pytest

import ncf_jax as ncf
from ncf_jax.errors import DataError, NcfWarning

DAY = 1704153600


def forms(rows, write):
    frame = pd.DataFrame(rows)
    lines = write("\n".join(map(json.dumps, rows)), "log.jsonl")
    files = [lines, write(frame.to_csv(index=False)), write(frame.to_parquet(), "log.parquet")]
    return [rows, frame, pa.Table.from_pylist(rows), *files]


def test_a_list_of_ids(read, write, content):
    rows = [{"user": "a", "items": ["x", "y, z"]}, {"user": "b", "items": ["x"]}, {"user": "c", "items": []}]
    for source in [*forms(rows, write), [tuple(row.values()) for row in rows]]:
        data = read(source)
        assert set(content(data)) == {("a", "x"), ("a", "y, z"), ("b", "x")}
        assert data.summary()["left_out"] == {"no item id": 1}
        assert "each item of a list is a row" in data.describe()


@pytest.mark.parametrize(
    ("field", "flags"), [("item_id", {}), ("id", {}), ("ean", {"item_col": "items.ean"})]
)
def test_a_list_of_records_as_in_google_analytics(read, write, content, field, flags):
    items = [{field: "x", "quantity": 2}, {field: "y", "quantity": 3}]
    rows = [
        {
            "event_params": [{"key": "page"}],
            "user_pseudo_id": "a",
            "event_timestamp": DAY * 10**6,
            "items": items,
        }
    ]
    for source in forms(rows, write):
        assert content(read(source, **flags)) == {("a", "x"): (DAY, 2), ("a", "y"): (DAY, 3)}


def test_a_list_of_events_as_in_otto(read, write, content):
    events = [
        {"aid": 7, "ts": DAY * 1000, "type": "clicks"},
        {"aid": 8, "ts": DAY * 1000 + 1000, "type": "carts"},
    ]
    for source in forms([{"session": 0, "events": events}], write):
        assert content(read(source, events=["carts"])) == {("0", "8"): (DAY + 1, None)}


def test_other_lists_and_brackets_leave_a_log_as_it_is(read):
    rows = [{"user": "a", "item": item, "also": [{"item_id": "z"}]} for item in ("[REC]", "{4f2a}")]
    assert list(read(rows).items) == ["[REC]", "{4f2a}"]


def test_a_damaged_list_is_refused(read):
    with pytest.raises(DataError, match="row 3.*not a list like the others"):
        read([{"user": "a", "items": items} for items in ([{"id": 1}], [{"id": 2}], "oops")])
    text = "user,item\na,x\nb,y\nc,\"['x', 'y']\"\n"
    assert len(read(text)) == 4
    with pytest.raises(DataError, match="line 5.*not a list like the others"):
        read(text + "d,\"['x', 'y\"\n")


def test_lists_that_are_not_read_are_pointed_out(read):
    text = "user,items\na,tea|jam\nb,jam|oil|tea\nc,oil\n"
    with pytest.warns(NcfWarning, match="read as one item, even 'jam|oil|tea'"):
        read(text)
    assert len(read(text, item_col="items")) == 3
    text = "session_id:token\titem_id_list:token_seq\titem_id:token\ns\tp0 p1\tp2\n"
    with pytest.warns(NcfWarning, match="'item_id_list:token_seq' seems to hold each row's earlier items"):
        read(text)
    assert list(read(text, item_col="item_id_list").items) == ["p0", "p1"]


def baskets_of(data):
    """Each user's baskets, oldest first."""
    events, found = data.events(), {}
    for user, item, starts in zip(events.users(), events.items, events.basket_starts(), strict=True):
        baskets = found.setdefault(data.users[user], [])
        baskets += [""] * int(starts)
        baskets[-1] += data.items[item]
    return found


ORDERS = """user,item,time,quantity,order
u,a,2024-01-01 10:00,1,10
u,b,2024-01-01 10:07,1,10
u,c,2024-01-01 10:00,1,9
u,d,2024-01-02 09:00,1,
u,e,2024-01-03 09:00,1,NULL
v,a,2024-01-01 11:00,1,10
v,b,2024-01-01 11:00,1,12
v,b,2024-01-01 11:00,-1,11
"""


def test_a_column_of_baskets_joins_and_parts_the_rows_that_times_would_not(read):
    assert baskets_of(read(ORDERS)) == {"u": ["ac", "b", "d", "e"], "v": ["a"]}
    data = read(ORDERS, basket_col="order")
    assert baskets_of(data) == {"u": ["c", "ab", "d", "e"], "v": ["a"]}
    assert "basket = 'order'" in data.describe()
    assert data.summary()["first_time"] == "2024-01-01T10:00:00Z"


def test_baskets_without_times_or_users(read):
    data = read("user,item,order\nu,a,1700000002\nu,b,7\nu,c,1700000002\n", basket_col="order")
    assert baskets_of(data) == {"u": ["b", "ac"]}
    assert data.summary()["first_time"] is None
    data = read("receipt,item\nx,a\ny,b\nx,c\n", basket_col="receipt")
    assert baskets_of(data) == {"x": ["ac"], "y": ["b"]}
    assert data.pairs.times is None
    with pytest.raises(ncf.DataError, match="no column 'bag' for --basket-col"):
        read("receipt,item\nx,a\n", basket_col="bag")
