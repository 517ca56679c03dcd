"""Less usual places and names of columns, and less usual sources."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

from ncf_jax.config.data import ReadConfig, SplitConfig
from ncf_jax.data.splitting import split
from ncf_jax.errors import DataError
from ncf_jax.readers import staging, workspace
from ncf_jax.readers.item_files import keyed_table

DAY = 1704153600


@pytest.mark.parametrize("source", ["label=7/log", "label=7/log/**/*.csv"])
@pytest.mark.parametrize("date", ["date=2024-01-02%2000%3A00", "dt=20240102", "year=2024/month=1/day=2"])
def test_columns_in_the_path(read, write, content, tmp_path, source, date):
    for folder, item in [("label=0", "x"), ("label=1", "y"), ("label=1/_temporary/0", "z")]:
        write(f"user,item\na,{item}\n", f"label=7/log/{date}/{folder}/part-0.csv")
    data = read(tmp_path / source)
    assert content(data) == {("a", "y"): (DAY, None)}


def test_ids_in_the_path_and_own_columns_first(read, write, content, tmp_path):
    for item in ("x", "it's"):
        frame = pd.DataFrame({"user": ["a"], "event_time": [DAY]})
        write(frame.to_parquet(), f"log/date=2020-01-01/item={item}/part-0.parquet")
    assert content(read(tmp_path / "log")) == {("a", "x"): (DAY, None), ("a", "it's"): (DAY, None)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"household_id,goods_id,create_time\n1,2,{DAY}", ("household_id", "goods_id", "create_time", None)),
        ("用户ID,商品ID,评分\nu1,i1,5", ("用户ID", "商品ID", None, "评分")),
        ("用户,商品\n张三,茶\n李四,米", ("用户", "商品", None, None)),
        ("user_id,goods_id,title\n1,2,Tea", ("user_id", "goods_id", None, None)),
        ("session,household_id,item,评分\n1,2,3,4", ("household_id", "item", None, "评分")),
        ("Sales,of,March\nhousehold_id,goods_id\n1,2\n3,4", ("household_id", "goods_id", None, None)),
        ("user,item,day,标签\n1,2,Monday,喜剧", ("user", "item", None, None)),
        ("user,item,day\n1,2,2024-01-02", ("user", "item", "day", None)),
    ],
)
def test_each_role_has_one_ranking_of_names(read, text, expected):
    assert tuple(read(text).summary()["columns"].values()) == expected


def test_labels_under_a_chinese_name(read):
    assert list(read("user,item,标签\na,x,1\na,y,0\na,z,1\n").items) == ["x", "z"]


@pytest.mark.parametrize("name", ["created_at", "create_time"])
def test_an_ambiguous_date_is_refused_under_any_name(read, name):
    with pytest.raises(DataError, match="--time-format"):
        read(f"user,item,{name}\n1,2,01/02/2024")


@pytest.mark.parametrize("time", ["2024-01-02 14", "2024-01-02T14Z", "2024-01-02T15+01:00"])
def test_a_date_with_only_an_hour(read, content, time):
    assert content(read(f"user,item,time\na,x,{time}"))["a", "x"][0] == DAY + 14 * 3600


def test_structs(read, content):
    table = pa.table({"event": [{"on": {"x": 1}, "time": DAY}], "user": [{"id": "a"}], "item": [{"id": 7}]})
    assert content(read(table, time_col="event.time")) == {("a", "7"): (DAY, None)}


@pytest.mark.parametrize("frame", [pa.table, pd.DataFrame])
def test_whole_decimals(read, frame):
    data = read(frame({"user": [Decimal("10.0000"), Decimal("1.5000")], "item": [1, 1]}))
    assert list(data.users) == ["10", "1.5000"]


def test_nan_in_a_matrix(read, content):
    data = read(scipy.sparse.csr_array(np.array([[np.nan, 3], [2, np.nan]])))
    assert set(content(data)) == {("0", "1"), ("1", "0")}


def test_a_list_of_frames_is_one_log(read, content):
    frames = [pd.DataFrame({"user": ["a"], "item": [1]}), pa.table({"item": [2], "user": ["b"]})]
    assert set(content(read(frames))) == {("a", "1"), ("b", "2")}
    with pytest.raises(DataError, match="row 1"):
        read([frames[0], 5])


def test_an_id_that_starts_like_a_total_keeps_the_fast_parser(read, monkeypatch):
    monkeypatch.delattr(staging, "_spool")
    assert list(read("user,item\nann,1\nsummer,2\n").users) == ["ann", "summer"]


def test_small_parts_share_one_query(read, write, content, tmp_path, monkeypatch):
    for n in range(20):
        write(f"user,item\nu{n},i{n}\n", f"log/part-{n}.csv")
    writes, real = [], workspace.Workspace.write
    monkeypatch.setattr(workspace.Workspace, "write", lambda *given: writes.append(1) or real(*given))
    assert set(content(read(tmp_path / "log"))) == {(f"u{n}", f"i{n}") for n in range(20)}
    assert len(writes) < 5


def test_a_user_who_is_only_in_the_test_file(read, write, tmp_path):
    write("user,item\na,1\na,2\nb,1\n", "ready/train.csv")
    write("user,item\na,3\nc,1\nd,1\n", "ready/test.csv")
    described = split(read(tmp_path / "ready"), SplitConfig()).describe()
    assert described.endswith("left in train: 1 user; only held out, with nothing to train on: 2 users")


FEATURES = pd.DataFrame({"genre": ["Video", "jazz"], "item_id": ["a", "b"], "price": [1.5, 2.5]})


@pytest.mark.parametrize("save", [None, "to_csv", "to_parquet"])
def test_a_table_of_items_has_all_its_columns(write, save):
    source = write(getattr(FEATURES, save)(index=False)) if save else FEATURES
    with keyed_table(source, "item", ReadConfig()) as table:
        assert table.header == ["genre", "item_id", "price"]
        assert [cells for _, cells in table.rows({})] == [["Video", "a", "1.5"], ["jazz", "b", "2.5"]]
