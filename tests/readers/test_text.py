"""Delimited text as people and tools leave it."""

import pytest

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers import limits

# test_warnings.py checks these.
pytestmark = pytest.mark.filterwarnings("ignore:.*(has no header|read as cp1252):ncf_jax.errors.NcfWarning")

PLAIN = "user,item,rating\nann,7,4.5\nann,007,3\nbob,7,2\n"
EXPECTED = {("ann", "7"): (None, 4.5), ("ann", "007"): (None, 3), ("bob", "7"): (None, 2)}
FORMATS = {
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "mixed line ends": PLAIN.replace("\n", "\r\n", 2),
    "spaces everywhere": PLAIN.replace(",", " ,  ").replace("\n", "\xa0\n"),
    "spaces before quotes": 'user,item,rating\nann,  "7",4.5\nann,  "007",3\nbob,  "7",2\n',
    "spaces after quotes": 'user,item,text,rating\nann,"7" ,"a, b" ,4.5\nann,"007" ,,3\nbob,"7" ,,2\n',
    "a bare quote within quotes": 'user,item,x,rating\n"ann","7","12" pie",4.5\nann,007,,3\nbob,7,,2\n',
    "quotes between double colons": PLAIN.replace(",", "::").replace("ann", '"ann"'),
    "Hive's separator": PLAIN.replace(",", "\x01"),
    "padding with NUL": PLAIN + "\0" * 40,
    "details above": "Report\nUser:,someone\n\n" + PLAIN,
    "separator hint": "sep=:\n" + PLAIN.replace(",", ":"),
    "blank first line and no header": "\n" + PLAIN.partition("\n")[2],
    "comments": "# made by a script\n" + PLAIN.replace("bob", "# a remark\nbob"),
    "commented header": "# " + PLAIN.replace(",", " "),
    "header repeated by cat": PLAIN.replace("bob", "\ufeffuser,item,rating\nbob"),
    "header sorted to the end": "".join(sorted(PLAIN.splitlines(True))),
    "header sorted into the middle": "ann,007,3\nann,7,4.5\nuser,item,rating\nbob,7,2\n",
    "details above and no header": "Exported by,Ann\n\n" + PLAIN.partition("\n")[2],
    "blank rows": PLAIN.replace("bob", "  \n,,\nbob") + ",,\n",
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "trailing separators below the header": PLAIN.replace("\n", ",\n").replace("rating,", "rating"),
    "totals": PLAIN + "Total,3,9.5\n",
    "R's row numbers": '"user" "item" "rating"\n"1" "ann" "7" 4.5\n"2" "ann" "007" 3\n"3" "bob" "7" 2\n',
    "aligned": "user   item  rating\n ann      7     4.5\n ann    007       3\n bob      7       2\n",
    "psql": " user | item | rating\n---+---+---\n ann | 7 | 4.5\n ann | 007 | 3\n bob | 7 | 2\n(3 rows)\n",
    "Markdown": "```\n|user|item|rating|\n|---|---|---|\n|ann|7|4.5|\n|ann|007|3|\n|bob|7|2|\n```\n",
    "decimal commas and no header": "ann;7;4,5\nann;007;3,0\nbob;7;2,0\n",
    "a review over two lines": 'user,item,text,rating\nann,7,"so,\ngood",4.5\nann,007,,3\nbob,7,x,2\n',
    "UTF-16 BE without a mark": PLAIN.encode("utf-16-be"),
    "UTF-32": PLAIN.encode("utf-32"),
}


@pytest.mark.parametrize("text", FORMATS.values(), ids=FORMATS)
def test_forms(read, content, text):
    data = read(text)
    assert content(data) == EXPECTED
    summary = data.summary()
    assert summary["rows"] == 3 + sum(summary["left_out"].values())


MANY = "user,item\n" + "".join(f"u{n},i{n}\n" for n in range(300))
REFUSED = {
    "short row far down": (MANY + "u1\nu2,i9\n", r"log.csv, line 302: 1 field where the table has 2"),
    "long row": (MANY + "u1,café, large\n", r"line 302: 3 fields .* quotes"),
    "unclosed quote": (MANY + 'u1,"i2\nu2,i3\n', r"line 302: a quote opens"),
    "two stray quotes": (MANY + 'u1,"i2\nu2,i3\nu3,i4"\n', r"line 302: a quote opens"),
    "two stray quotes in an unused column": (
        'user,item,x\na,1,"p\nb,2,q\nc,3,r"\n',
        r"line 2: a quote opens",
    ),
    "line break in an id": (MANY + 'u1,"i\n2"\n', r"line 302: the item id .* line break"),
    "NUL in an id": (MANY + "u\0v,i1\n", r"line 302: the user id .* NUL"),
    "long id": (MANY + "u1," + "x" * 5000 + "\n", r"line 302: .* limit of 4,096 bytes"),
    "long id in an irregular file": (
        MANY + " \nu1," + "x" * 3_000_000 + "\n",
        r"line 303: .* limit of 4,096",
    ),
    "too many columns": ("1," * 10_001, r"limit is 10,000"),
    "row numbers first": ("0,u1,i1\n1,u1,i2\n2,u2,i1\n3,u2,i5\n", r"row numbers.*--user-col"),
    "lists in cells": ("1\t2,3,4\n2\t5\n3\t1,7\n", r"lists of items.*--item-col"),
    "one column": ("ann\nbob\n", r"single column.*--separator"),
    "either separator": ("a;b,c\na;d,e\n", r"--separator"),
    "header or data": ("who,what\nann,tea\nbob,jam\n", r"line 1: .*--layout header"),
    "table or lists": ("0 5 3\n1 4 2\n2 6 1\n", r"--layout lists"),
    "Cyrillic": ("user,item\nАнна,чай\n".encode("cp1251"), r"line 2: .*--encoding"),
    "damaged UTF-8": ("user,item\nZoë,a\nZoë,b\n".encode() + b"Zo\xeb,c\n", r"line 4: .*--encoding"),
    "binary": (bytes(range(256)) * 4, r"not text"),
    "web page": ("<!DOCTYPE html>\n<p>Sign in, please</p>", r"web page"),
    "Matrix Market": ("%%MatrixMarket matrix coordinate real general\n5 5 1\n1 2 2.5\n", r"mmread"),
    "header only": ("user,item\n", r"no rows"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "settings", "pairs"),
    [
        ("a;b,c\na;d,e\n", {"separator": ";"}, {("a", "b,c"), ("a", "d,e")}),
        ("who,what\nann,tea\n", {"layout": "no-header"}, {("who", "what"), ("ann", "tea")}),
        ("who,what\nann,tea\n", {"user_col": "WHAT", "item_col": "1", "layout": "header"}, {("tea", "ann")}),
        ("0 5 3\n1 4 2\n", {"layout": "lists"}, {("0", "5"), ("0", "3"), ("1", "4"), ("1", "2")}),
        ("0,5,3\n1,a b\n2\n", {"layout": "lists"}, {("0", "5"), ("0", "3"), ("1", "a b")}),
        ("0 5 3 8\n1 4\n2\n", {}, {("0", "5"), ("0", "3"), ("0", "8"), ("1", "4")}),
        ("user,item\nАнна,чай\n".encode("cp1251"), {"encoding": "cp1251"}, {("Анна", "чай")}),
        ("user,item\nZoë,€5 café\n".encode("cp1252"), {}, {("Zoë", "€5 café")}),
        (
            "user,item\n#1,NA\nnull,1e3\ntotal,1\ntotal,2\n",
            {},
            {("#1", "NA"), ("null", "1e3"), ("total", "1"), ("total", "2")},
        ),
        (
            'user\titem\na\t"Weird Al" live\nb\t"7 inch\nc\t12"\n',
            {},
            {("a", '"Weird Al" live'), ("b", '"7 inch'), ("c", '12"')},
        ),
        ('user,item\na,"say \\"hi\\", Bo"\n', {}, {("a", 'say "hi", Bo')}),
        ("0,1\nann,tea\nbob,jam\n", {}, {("ann", "tea"), ("bob", "jam")}),
    ],
)
def test_pairs(read, content, text, settings, pairs):
    assert set(content(read(text, **settings))) == pairs


def test_lists_with_two_separators(read):
    with pytest.raises(DataError, match="',' or by ' '.*--separator"):
        read("0\t5,3\n1\t4,2,6\n", layout="lists")


def test_a_header_sorted_far_down(read):
    assert len(read("".join(sorted(MANY.splitlines(True))))) == 300


def test_rounded_ids_are_pointed_out(read):
    assert "rounded by a spreadsheet" in read("user,item\n9.0072E+15,2\n").describe()


def test_a_line_beyond_the_limit(read):
    with pytest.raises(DataError, match="line 2: longer than the limit"):
        read("user,item\n" + "x" * (limits.LINE_BYTES + 1) + "\n")


def test_rows_beyond_the_limit(read, monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 100)
    with pytest.raises(DataError, match="limit of 100 rows"):
        read(MANY)


@pytest.mark.parametrize(
    "settings",
    [
        {"encoding": "klingon"},
        {"encoding": "zip"},
        {"separator": '"'},
        {"sheet": "a"},
        {"time_format": "seconds"},
    ],
)
def test_flags_that_cannot_apply(read, settings):
    with pytest.raises(ConfigError, match="--" + next(iter(settings)).replace("_", "-")):
        read(PLAIN, **settings)


def test_names_stay_text(read, write, content):
    header = """"x'); DROP VIEW staged; --","y"" {} $1 ?"\n"""
    write("user,item\nwrong,file\n", "it's 1.csv")
    path = write(header + "a',b\n", "it's [1].csv")
    data = read(path, user_col="x'); DROP VIEW staged; --", item_col='y" {} $1 ?')
    assert set(content(data)) == {("a'", "b")}
