"""Files as people save them. Each gives what its clean twin gives, or a message that names the cause."""

import csv
import json
from pathlib import Path

import pytest

from ncf_jax.config.data import ReadConfig
from ncf_jax.readers.reading import read

FOLDER = Path(__file__).parent
with (FOLDER / "inputs" / "clean.csv").open(encoding="utf-8", newline="") as file:
    CLEAN = list(csv.reader(file))
LIKED = [row for row in CLEAN[1:] if float(row[2]) >= 4]


def table(columns, *rows):
    """A header of user, item and any further `columns`, above rows whose fields are separated by `|`."""
    return [["user", "item", *columns.split()], *(row.split("|") for row in rows)]


def at(time):
    return table("time", f"u0|tea|2024-01-31T{time}Z")


def rated(*values):
    return table("rating", *(f"u{n}|tea|{value}" for n, value in enumerate(values)))


# Patterns of names in `inputs`, their clean twin, and any settings that the files need and the twin does not.
TWINS = [
    ("archive.zip bom-crlf.csv compressed.csv.gz double-colon.dat iso-times.tsv lines.jsonl", CLEAN, {}),
    ("milliseconds.csv no-header.tsv other-names-and-order.csv pandas-index.csv repeats.csv", CLEAN, {}),
    ("semicolon-* sheet.xlsx table.parquet title-and-* typed-header.inter utf16-tabs.txt", CLEAN, {}),
    ("threshold.csv", [CLEAN[0], *LIKED], {"min_value": 4}),
    ("clicks.csv", [[*row[:2], row[3]] for row in [CLEAN[0], *LIKED]], {}),
    (
        "odd-names.csv",
        [[*row[:2], row[3]] for row in CLEAN],
        {"user_col": 'who"; --', "item_col": "what's that", "time_col": "when"},
    ),
    ("text-*", table("rating", "ann|7|4.5", "ann|007|3", "bob|7|2"), {}),
    ("folders-and-* json-?.txt workbooks-1.xlsx", table("", "a|1", "b|2"), {}),
    ("workbooks-2.xlsx", table("", "made|today"), {"sheet": "notes"}),
    ("a-header-sorted-*", table("", *(f"u{n}|i{n}" for n in range(300))), {}),
    ("json-numbers-*", table("", "1e3|1", "1000|1", "1.10|1", "123456789012345678901234567890|1"), {}),
    ("nan-in-json-*", table("", "NaN|1"), {}),
    ("names-stay-*", table("", "a'|b"), {"user_col": "x'); DROP VIEW staged; --", "item_col": 'y" {} $1 ?'}),
    ("every-row-*", table("rating time", "a|x|5|20", "a|y|4|", "b|z|3|40"), {"min_value": 3}),
    ("columns-1.txt", table("rating", "7|a|2"), {}),
    ("columns-2.txt", table("", "1|2"), {}),
    ("columns-3.txt", table("time", "1|2|2024-01-02T10:30Z"), {}),
    ("columns-4.txt", table("", "1|2"), {"time_col": "none", "value_col": "None"}),
    ("columns-5.txt", table("", "2|1"), {"user_col": 2, "item_col": "1"}),
    ("columns-6.txt", table("time", "1|2|2024-01-02"), {}),
    ("columns-7.txt", table("time rating", "1|2|2024-01-02|5"), {}),
    ("columns-8.txt", table("time rating", "1|2|17|5"), {}),
    ("columns-9.txt", table("time", "1|9|2024-01-02"), {"item_col": 3}),
    ("pairs-1.txt", table("", "a|b,c", "a|d,e"), {"separator": ";"}),
    ("pairs-2.txt", table("", "who|what", "ann|tea"), {"layout": "no-header"}),
    ("pairs-3.txt", table("", "tea|ann"), {"user_col": "WHAT", "item_col": "1", "layout": "header"}),
    ("pairs-4.txt", table("", "0|5", "0|3", "1|4", "1|2"), {"layout": "lists"}),
    ("pairs-5.txt", table("", "0|5", "0|3", "1|a b"), {"layout": "lists"}),
    ("pairs-6.txt", table("", "0|5", "0|3", "0|8", "1|4"), {}),
    ("pairs-7.txt", table("", "Анна|чай"), {"encoding": "cp1251"}),
    ("pairs-8.txt", table("", "Zoë|€5 café"), {}),
    ("pairs-10.txt", table("", 'a|"Weird Al" live', 'b|"7 inch', 'c|12"'), {}),
    ("pairs-11.txt", table("", 'a|say "hi", Bo'), {}),
    ("pairs-12.txt", table("", "ann|tea", "bob|jam"), {}),
    ("times-[1236].txt", at("13:40:05.25"), {}),
    ("times-[457].txt times-1[4569].txt times-20.txt", at("13:40:05"), {}),
    ("times-9.txt times-1[03].txt", at("13:40:00"), {}),
    ("times-1[1278].txt", at("00:00:00"), {}),
    ("times-8.txt", at("00:40:00"), {}),
    ("times-21.txt", at("12:00:00"), {}),
    ("values-[12].txt", rated(1234, 2.5), {}),
    ("values-3.txt", rated("1.1250", 3), {}),
    ("values-4.txt", rated("1.1250"), {"decimal": "comma"}),
    ("values-5.txt", rated(1200.5, 1000, 4.5), {}),
    ("values-6.txt", rated(0, 3, 1), {}),
    ("values-7.txt", table("", "u0|tea", "u3|tea"), {}),
    ("values-[89].txt", table("", "u0|tea"), {}),
    ("values-11.txt", table("rating", "u0|tea|4.1", "u2|tea|5"), {"min_value": 4.1}),
]
CASES = {
    path.name: (twin, settings)
    for patterns, twin, settings in TWINS
    for pattern in patterns.split()
    for path in (FOLDER / "inputs").glob(pattern)
}
NAMES = sorted(path.name for path in (FOLDER / "inputs").iterdir() if path.name != "clean.csv")


def interactions(data):
    pairs = data.pairs
    numbers = [column if column is None else column.tolist() for column in (pairs.times, pairs.values)]
    return list(data.users.ids(pairs.users())), list(data.items.ids(pairs.items)), *numbers


@pytest.mark.filterwarnings("ignore::ncf_jax.errors.NcfWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_what_its_clean_twin_gives(tmp_path, name):
    twin, settings = CASES[name]
    with (tmp_path / "twin.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(twin)
    found = read(FOLDER / "inputs" / name, ReadConfig(**settings))
    assert interactions(found) == interactions(read(tmp_path / "twin.csv", ReadConfig()))


EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize(("name", "expected"), EXPECTED.items(), ids=EXPECTED)
def test_a_hard_case_is_read_correctly_or_reported(command, name, expected):
    status, out, err = command("inspect", FOLDER / "cases" / name, "--json", *expected.get("flags", []))
    message = err.replace(name, "")
    assert status == (2 if "error" in expected else 0)
    if "error" in expected:
        assert expected["error"] in message
    elif "warning" in expected:
        assert expected["warning"] in message.partition("warning:")[2].partition("\n")[0]
    else:
        summary = json.loads(out)
        for key in expected.keys() - {"flags"}:
            assert (summary[key][:10] if "time" in key else summary[key]) == expected[key]
