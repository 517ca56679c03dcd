"""A guess that could be wrong gets one warning. Any other warning fails these tests."""

import pytest

from ncf_jax.errors import DataError, NcfWarning
from ncf_jax.readers.item_files import read_titles


def test_roles_by_position_are_shown_once(read, write, tmp_path):
    for n in range(3):
        write(f"B1,A{n},5,1704153600\n", f"log/{n}.csv")
    with pytest.warns(NcfWarning, match="user = column 1 .such as 'B1'.*'A0'.*'1704153600'.*'5'") as caught:
        read(tmp_path / "log")
    assert len(caught) == 1
    assert list(read(tmp_path / "log", user_col=2, item_col=1, value_col=3, time_col=4).items) == ["B1"]


@pytest.mark.parametrize("name", ["u.data", "ratings.dat", "ml-1m.train.rating"])
def test_published_layouts_need_no_warning(read, write, name):
    assert list(read(write("1\t2\t5\t978300760\n", name)).items) == ["2"]


def test_lists_are_shown_until_confirmed(read):
    with pytest.warns(NcfWarning, match="user .such as '0'.*items .such as '5'.*--layout lists"):
        read("0 5 3 8\n1 4\n2\n")
    assert len(read("0 5 3 8\n1 4\n2\n", layout="lists")) == 4


def test_a_guessed_encoding_is_shown_once(read, write, tmp_path):
    for n in range(2):
        path = write(f"user,item,title\nMichał,{n},żurek\n".encode("cp1250"), f"log/{n}.csv")
    with pytest.warns(NcfWarning, match="cp1252.*Micha³.*--encoding") as caught:
        read(tmp_path / "log")
    assert len(caught) == 1
    assert list(read(tmp_path / "log", encoding="cp1250").users) == ["Michał"]
    assert read_titles(path, "cp1250") == {"1": "żurek"}


def test_a_delta_table(read, write, tmp_path):
    write("{}", "delta/_delta_log/0.json")
    write("user,item\na,1\n", "delta/part-0.csv")
    for source in ("delta", "delta/**"):
        with pytest.raises(DataError, match="is a Delta table.*to_pyarrow_table"):
            read(tmp_path / source)
    with pytest.warns(NcfWarning, match="deleted and replaced rows"):
        read(tmp_path / "delta/*.csv")


def test_most_rows_left_out_names_a_fuller_column(read):
    text = "user_id,user_pseudo_id,item_id\nc0,v0,undefined\n,v1,p1\n,v2,p1\n"
    with pytest.warns(NcfWarning, match="2 of the 3 rows are left out.*'user_pseudo_id'.*--user-col"):
        read(text)
    data = read(text, user_col="user_pseudo_id")
    assert len(data) == 3
    assert "perhaps meant as missing: 'undefined' (1 row)" in data.describe()


def test_most_rows_left_out_as_labels_until_that_is_confirmed(read):
    text = "user,item,weight\na,x,1\na,y,0\na,z,\n"
    with pytest.warns(NcfWarning, match="2 of the 3 rows are left out.*--value-col none.*--min-value 1"):
        read(text)
    assert (len(read(text, min_value=1)), len(read(text, value_col="none"))) == (1, 3)
