"""Events that hold a list of items."""

import json

import pandas as pd
import pyarrow as pa
import pytest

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
