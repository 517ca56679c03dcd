"""Data in memory."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from ncf_jax.errors import ConfigError, DataError

BIG = 2**53 + 1
TIMES = [datetime.fromtimestamp(1704153600 + n, UTC) for n in range(3)]
COLUMNS = {"user": [BIG, BIG - 1, 7], "item": ["007", " 7", "NA"], "rating": [4.5, 3.0, 2.0], "time": TIMES}
EXPECTED = {
    (str(user), item): (time.timestamp(), rating)
    for user, item, rating, time in zip(*COLUMNS.values(), strict=True)
}
FRAME = pd.DataFrame(COLUMNS)
SOURCES = {
    "pandas": FRAME,
    "pandas, other types": FRAME.astype({"user": "Int64", "item": "category", "rating": "float16"}),
    "pandas, objects": FRAME.astype(object),
    "pandas, Arrow types": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "pandas, other zone": FRAME.assign(time=FRAME.time.dt.tz_convert("Asia/Tokyo"), extra=[object()] * 3),
    "pandas, index": FRAME.set_index(["time", "user"]),
    "pandas, no names": FRAME.set_axis(range(4), axis=1),
    "Polars": pl.DataFrame(COLUMNS),
    "Polars, lazy": pl.LazyFrame(COLUMNS),
    "Arrow": pa.table(COLUMNS),
    "dictionary": COLUMNS,
    "records": FRAME.to_dict("records"),
    "rows": list(zip(*COLUMNS.values(), strict=True)),
    "structured": FRAME.assign(time=FRAME.time.dt.tz_convert(None)).to_records(index=False),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_frames(read, content, source):
    assert content(read(source)) == EXPECTED


def test_a_stream_that_can_be_read_once(read, content):
    assert content(read(pa.table(COLUMNS).to_reader())) == EXPECTED


def test_arrays_and_matrices(read, content):
    rows = np.array([[0, 2, 3.5], [4, 1, 2]])
    matrix = scipy.sparse.coo_array(([3.0, 0.5, 2, 0], ([0, 0, 4, 1], [2, 2, 1, 1])))
    for source in (rows, tuple(rows.T), matrix, scipy.sparse.csr_matrix(matrix)):
        assert content(read(source)) == {("0", "2"): (None, 3.5), ("4", "1"): (None, 2)}
    assert matrix.nnz == 4


@pytest.mark.parametrize("users", [[1, None, 2], ["1", None, 2], pd.array([1, None, 2], "Int64")])
def test_gaps_do_not_change_ids(read, users):
    data = read(pd.DataFrame({"user": users, "item": 5}))
    assert list(data.users) == ["1", "2"]
    assert data.summary()["left_out"] == {"no user id": 1}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"user": [BIG, None], "item": 1}), "too large to have kept"),
        (np.array([[2**24 + 1, 1]], np.float32), "too large to have kept"),
        (pd.DataFrame({"item": [1], "user": [[1, 2]]}), "the user id .* is a list"),
        (pa.table({"item": [1], "user": [[1, 2]]}), "is a list"),
        (pl.DataFrame({"user": [1], "item": TIMES[:1]}), "is a date"),
        (pd.DataFrame({"user": [1, 2], "item": 1, "rating": ["3", "x"]}), "row 2: the value 'x'"),
        (pd.DataFrame({"user": ["\ud800"], "item": 1}, dtype=object), "pandas DataFrame"),
        (FRAME[:0], "empty"),
        (np.ones((9, 9)), "scipy.sparse"),
        ({"user": [1], "item": [1, 2]}, "different lengths"),
        ([], "empty"),
        (FRAME.user, "Cannot read a Series"),
        (None, "Cannot read a NoneType"),
    ],
)
def test_refusals(read, source, message):
    with pytest.raises(DataError, match=message):
        read(source)


def test_flags_for_files_are_refused(read):
    with pytest.raises(ConfigError, match="--separator"):
        read(FRAME, separator=";")
