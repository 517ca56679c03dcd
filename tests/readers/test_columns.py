"""Which column is taken for what, and what its times and values mean."""

from datetime import datetime

import pytest

from ncf_jax.config.data import ReadConfig
from ncf_jax.data import pairs
from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers import histories

# test_warnings.py checks these.
pytestmark = pytest.mark.filterwarnings("ignore:.*(has no header|read as cp1252):ncf_jax.errors.NcfWarning")


def column(name, *cells, separator="\t"):
    rows = [("user", "item", name), *((f"u{n}", "tea", cell) for n, cell in enumerate(cells))]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("Qty,Customer Name,SKU,customer_id\n2,Ann,a,7\n", {}, ("customer_id", "SKU", None, "Qty")),
        ("user,item,release_date\n1,2,2020-01-01\n", {}, ("user", "item", None, None)),
        ("user,item,Date,Time\n1,2,2024-01-02,10:30\n", {}, ("user", "item", "Date + Time", None)),
        (
            "user,item,rating,time\n1,2,x,y\n",
            {"time_col": "none", "value_col": "None"},
            ("user", "item", None, None),
        ),
        ("user,item\n1,2\n", {"user_col": 2, "item_col": "1"}, ("item", "user", None, None)),
        ("1,2,1704153600\n", {}, (1, 2, 3, None)),
        ("1,2,1704153600,5\n", {}, (1, 2, 3, 4)),
        ("1,2,5,17\n", {}, (1, 2, 4, 3)),
        ("1,2024-01-02,9\n", {"item_col": 3}, (1, 3, 2, None)),
    ],
)
def test_columns(read, text, settings, expected):
    assert tuple(read(text, **settings).summary()["columns"].values()) == expected


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("user_id,customer_id,item\n1,2,3\n", {}, "'user_id', 'customer_id'.*--user-col"),
        ("number,date,items\n1,2024-01-02,tea\n", {}, "'number', 'date', 'items'.* --user-col\\.$"),
        ("1,2024-01-02,tea\n1,2024-01-03,jam\n", {}, "column 2 looks like times.*--item-col"),
        ("1,1704153600,9\n", {}, "column 2 looks like times"),
        ("1,2,3,4,5\n", {}, "--value-col"),
        ("user,Up,Alien,Heat\nann,5,,3\nbob,,4,1\n", {}, "--item-col. If each column is an item"),
        ("user,item,rating,label\n1,2,3,1\n", {}, "--value-col"),
        ("user,item\n1,2\n", {"user_col": "buyer"}, "no column 'buyer'.*'user', 'item'"),
        ("user,item\n1,2\n", {"time_col": 3}, "from 1 to 2"),
        ("user,item\n1,2\n", {"user_col": 1, "item_col": "user"}, "the same column"),
        ("user,item\n1,2\n", {"min_value": 3}, "--value-col"),
    ],
)
def test_columns_are_never_guessed(read, text, settings, message):
    with pytest.raises(DataError, match=message):
        read(text, **settings)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1706708405.25", "2024-01-31T13:40:05.25Z"),
        ("1706708405250", "2024-01-31T13:40:05.25Z"),
        ("1706708405250000000", "2024-01-31T13:40:05.25Z"),
        ("1,706,708,405", "2024-01-31T13:40:05Z"),
        ("2024-01-31T19:10:05+05:30", "2024-01-31T13:40:05Z"),
        ("2024-01-31 14:40:05,25 +0100", "2024-01-31T13:40:05.25Z"),
        ("2024-01-31 08:40:05 EST", "2024-01-31T13:40:05Z"),
        ("2024-01-31 12:40 AM", "2024-01-31T00:40Z"),
        ("1/31/24 1:40 pm", "2024-01-31T13:40Z"),
        ("31.01.2024 13:40", "2024-01-31T13:40Z"),
        ("2024/1/31", "2024-01-31T00:00Z"),
        ("31-Jan-24", "2024-01-31T00:00Z"),
        ("January 31st, 2024 at 1:40 PM", "2024-01-31T13:40Z"),
        ("Wed, 31 Jan 2024 13:40:05 GMT", "2024-01-31T13:40:05Z"),
        ("Wed Jan 31 14:40:05 +0100 2024", "2024-01-31T13:40:05Z"),
        ("31/Jan/2024:06:40:05 -0700", "2024-01-31T13:40:05Z"),
        ("2024年1月31日", "2024-01-31T00:00Z"),
        ("20240131", "2024-01-31T00:00Z"),
        ("20240131134005", "2024-01-31T13:40:05Z"),
        ("20240131T134005Z", "2024-01-31T13:40:05Z"),
        ("45322.5", "2024-01-31T12:00Z"),
    ],
)
def test_times(read, content, cell, expected):
    assert content(read(column("time", cell)))["u0", "tea"][0] == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    ("later", "time_format", "first"),
    [
        ("13/02/2024", None, "2024-02-01"),
        ("02/13/2024", None, "2024-01-02"),
        ("03/04/2024", "day-first", "2024-02-01"),
        ("03/04/2024", "%m/%d/%Y", "2024-01-02"),
    ],
)
def test_the_last_row_or_a_flag_settles_day_and_month(read, later, time_format, first):
    data = read(column("date", *["01/02/2024"] * 500, later), time_format=time_format)
    assert data.summary()["first_time"] == f"{first}T00:00:00Z"


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (column("date", "01/02/2024", "03/04/2024"), {}, "line 2: .*--time-format day-first"),
        (column("date", "24-01-02", "24-01-03"), {}, "--time-format year-first"),
        (column("date", "13/02/2024", "02/13/2024"), {}, "line 3: .* cannot be day-first"),
        (column("date", "2024-01-02", "2024-02-30"), {}, "line 3: .* not a date"),
        (column("date", "2024-01-02", "2024-01-02 25:00"), {}, "line 3: .* hour"),
        (column("date", "2024-01-02"), {"time_format": "%d.%m.%Y"}, "line 2: .* does not fit"),
        (column("time", "1e40"), {}, "line 2: .* no Unix time"),
        (column("rating", "4", "four"), {}, "line 3: the value 'four' .*--value-col none"),
        (column("rating", "4", "1e300"), {}, "line 3"),
        (column("count", "4", "1,234"), {}, "line 3: .*--decimal"),
        (column("count", "4", "1.234", separator=";"), {}, "line 3: .*--decimal"),
        (column("label", "0", "0"), {}, "no interactions"),
    ],
)
def test_cells_are_never_guessed(read, text, settings, message):
    with pytest.raises(DataError, match=message):
        read(text, **settings)


@pytest.mark.parametrize("time_format", ["iso", "%Q", "seconds"])
def test_a_wrong_time_format(read, time_format):
    with pytest.raises(ConfigError, match="--time-format"):
        read(column("date", "2024-01-02"), time_format=time_format)


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1.125", "3"], {}, [1.125, 3]),
        (["1,125"], {"decimal": "comma"}, [1.125]),
        (["$1,200.50", "1 000", "４．５"], {}, [1200.5, 1000, 4.5]),
        (["0", "3", "n/a"], {}, [0, 3, 1]),
        (["1", "0", "", "1.0"], {}, [None, None]),
        (["TRUE", "false"], {}, [None]),
        (["1", "-1"], {}, [None]),
        (["1", "0"], {"min_value": 0}, [1, 0]),
        (["4.1", "4", "5"], {"min_value": 4.1}, [pytest.approx(4.1), 5]),
    ],
)
def test_values(read, content, cells, settings, expected):
    assert [value for _, value in content(read(column("rating", *cells), **settings)).values()] == expected


def test_every_row_is_accounted_for(read, content):
    rows = "a,x,4,30 a,x,5,20 a,y,4, ,y,4,5 b,,4,5 b,y,1,5 b,x,,5 b,z,3,40"
    data = read("user,item,rating,time\n" + rows.replace(" ", "\n"), min_value=3)
    assert content(data) == {("a", "x"): (20, 5), ("a", "y"): (19.999999, 4), ("b", "z"): (40, 3)}
    summary = data.summary()
    assert (summary["rows"], summary["merged"], summary["first_time"]) == (8, 1, None)
    assert summary["left_out"] == {"no user id": 1, "no item id": 1, "value below 3": 1, "no value": 1}
    for phrase in ("1 row (value below 3)", "1 row without a time", "only an order", "value = 'rating'"):
        assert phrase in data.describe()


@pytest.mark.parametrize(
    ("text", "note", "silencer"),
    [
        ("user,item,qty\na,x,2\na,y,-1\nb,x,0\n", "1 row with a value of 0", {"min_value": 0}),
        ("user,item,Datum\na,x,13.01.2024\n", "'Datum', name it with --time-col", {"time_col": "none"}),
    ],
)
def test_a_default_that_may_surprise_is_noted_until_a_flag_decides(read, text, note, silencer):
    assert note in read(text).describe()
    assert " --" not in read(text, **silencer).describe()


@pytest.mark.parametrize(
    ("one", "other"),
    [("Tea", "tea"), ("17850", "17850.0"), ("é", "e\u0301"), ("a b", "a\xa0b"), ("1", "１")],
)
def test_near_duplicates_are_kept_apart_and_noted(read, one, other):
    data = read(f"user,item\n{one},{one}\n{other},{other}\n007,x\n7,x\n")
    assert (len(data.users), len(data.items)) == (4, 3)
    assert data.summary()["notes"] == [
        f"1 {role} id kept apart from a near-duplicate, such as {one!r} and {other!r}"
        for role in ("item", "user")
    ]


def test_placeholders_are_ids_and_are_noted_in_every_range(read, monkeypatch):
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 4)
    data = read([(user, "tea") for user in ["-", *map(str, range(10, 20)), "null"]])
    assert len(data.users) == 12
    assert data.summary()["notes"] == [
        "kept as user ids, but perhaps meant as missing: '-' (1 row), 'null' (1 row)"
    ]


@pytest.mark.parametrize(
    ("rows", "settings", "values", "positive"),
    [
        ("a,x,1 a,y,0 a,z,0 a,z,1 b,x,", {}, [1, 1], [True, False, False, True, False]),
        ("a,x,1 a,y,1", {}, [1, 1], [True, True]),
        ("a,x,1 a,y,1", {"min_value": 4}, [], [False, False]),
        ("a,x,4.1 a,y,4", {"min_value": 4.1}, [pytest.approx(4.1)], [True, False]),
        ("a,x,1 a,y,1 b,x,1 b,y,0 c,x,0", {"min_per_user": 2}, [1, 1], [True] * 2 + [False] * 3),
    ],
)
def test_a_history_keeps_every_pair_and_marks_the_positive_events(write, rows, settings, values, positive):
    log = histories.read(write("user,item,rating\n" + rows.replace(" ", "\n")), settings, ReadConfig())
    assert log.positive.tolist() == positive
    assert log.events.values[log.positive].tolist() == values
