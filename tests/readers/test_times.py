"""A spelling of times is read rightly, or refused for its true cause."""

from datetime import datetime

import pytest

from ncf_jax.errors import ConfigError, DataError

BRITISH = ["2024-03-30 10:00:00 GMT", "2024-04-02 10:00:00 BST"], ["2024-03-30T10:00", "2024-04-02T09:00"]
JAVA = ["Fri Mar 01 10:00:00 CST 2024"]


def log(cells):
    return "user\titem\ttime\n" + "".join(f"u{n}\ttea\t{cell}\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cells", "expected", "settings"),
    [
        (["24/03/01 10:15", "24/04/02"], ["2024-03-01T10:15", "2024-04-02"], {"time_format": "year-first"}),
        (["99.03.01", "99.04.02"], ["1999-03-01", "1999-04-02"], {}),
        (["01.03.24", "28.03.24"], ["2024-03-01", "2024-03-28"], {}),
        (["13/3/24", "1/4/24"], ["2024-03-13", "2024-04-01"], {}),
        (["01.01.0001", "13.03.2024", "31.12.9999"], ["0001-01-01", "2024-03-13", "9999-12-31"], {}),
        (["1 Sept 2024", "Tuesday, 3rd of September 2024"], ["2024-09-01", "2024-09-03"], {}),
        (
            ["1:40\u202fPM Jan 31, 2024", "12:05 a.m. 2024 Feb 1"],
            ["2024-01-31T13:40", "2024-02-01T00:05"],
            {},
        ),
        (
            ["1709287200", "1709719200000", "1709719201000000"],
            ["2024-03-01T10", "2024-03-06T10", "2024-03-06T10:00:01"],
            {},
        ),
        (["638448840000000000"], ["2024-03-01T10"], {}),
        (["638448840000000000"], ["1990-03-26T10:54"], {"time_format": "nanoseconds"}),
        (["20240301101500248", "20240329101559999"], ["2024-03-01T10:15:00.248", "2024-03-29T10:16"], {}),
        (["20240301101500.25"], ["2024-03-01T10:15:00.25"], {}),
        (["200000000"], ["1976-05-03T19:33:20"], {"time_format": "seconds"}),
        (*BRITISH, {}),
        (*BRITISH, {"time_format": "%Y-%m-%d %H:%M:%S %Z"}),
        (
            ["2024-03-30 10:00 Europe/Berlin", "2024-03-31 10:00 Europe/Berlin"],
            ["2024-03-30T09", "2024-03-31T08"],
            {},
        ),
        (["2024-07-01 10:00 AEST", "2024-07-01 10:00 MSK"], ["2024-07-01T00", "2024-07-01T07"], {}),
        (["2024-01-01 10:00 PST", "2024-07-01 10:00 PDT"], ["2024-01-01T18", "2024-07-01T17"], {}),
        (JAVA, ["2024-03-01T02"], {"time_region": "Asia/Shanghai"}),
        (
            JAVA,
            ["2024-03-01T16"],
            {"time_region": "America/Chicago", "time_format": "%a %b %d %H:%M:%S %Z %Y"},
        ),
        (["Fri Mar 01 2024 10:00:00 GMT+0800 (China Standard Time)"], ["2024-03-01T02"], {}),
        (
            ["2024-03-01T10:00+01:00[Europe/Paris]", "2024-03-01 10:00:00 -0600 CST"],
            ["2024-03-01T09", "2024-03-01T16"],
            {},
        ),
        (
            ["1 Mar 2024 10:00 UTC+5:30", "2024-03-01 10:00:00.5 UTC"],
            ["2024-03-01T04:30", "2024-03-01T10:00:00.5"],
            {},
        ),
    ],
)
def test_times_are_read_rightly(read, content, cells, expected, settings):
    found = [time for time, _ in content(read(log(cells), **settings)).values()]
    utc = [
        datetime.fromisoformat(time if "T" in time else f"{time}T00").isoformat() + "Z" for time in expected
    ]
    assert found == [datetime.fromisoformat(time).timestamp() for time in utc]


@pytest.mark.parametrize("mark", "/.-")
def test_a_year_that_may_come_first_is_not_taken_for_a_day(read, mark):
    cells = [cell.replace("/", mark) for cell in ("24/03/01", "24/03/29", "24/04/02")]
    with pytest.raises(DataError, match="could be day-first or year-first.*--time-format year-first"):
        read(log(cells))


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (
            ["1709287200", "1709719200000"],
            {"time_format": "milliseconds"},
            "line 2: .*Leave out --time-format",
        ),
        (["1709287200", "253402300799"], {}, "line 3: .* no Unix time"),
        (["133537608000000000"], {}, "no Unix time"),  # Windows counts from 1601
        (["13353760800000000"], {}, "no Unix time"),  # and so does Chrome
        (JAVA, {}, r"'CST', which is .*UTC\+08:00 in Asia.*--time-region"),
        (JAVA, {"time_format": "%a %b %d %H:%M:%S %Z %Y"}, "'CST', which is .*--time-region"),
        (["2024-07-01 10:00 IST"], {}, r"'IST', which is .*UTC\+05:30"),
        (["2024-07-01 10:00 XYZ"], {}, "time zone 'XYZ', which is unknown"),
        (["2024-07-01 10:00 Europe/Nowhere"], {}, "time zone 'Europe/Nowhere', which is unknown"),
        (["1/31/24 13:40 AM"], {}, "an hour"),
    ],
)
def test_a_refusal_names_the_true_cause(read, cells, settings, message):
    with pytest.raises(DataError, match=message):
        read(log(cells), **settings)


def test_an_unknown_region(read):
    with pytest.raises(ConfigError, match="--time-region 'China'"):
        read(log(JAVA), time_region="China")


def test_times_that_a_spreadsheet_has_rounded_are_noted(read):
    assert "last digits" in read(log(["1.70929E+12", "1.7093E+12"])).describe()
    assert "last digits" not in read(log(["1709290000000", "1.709290123456E+12"])).describe()
