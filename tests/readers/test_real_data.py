"""The public data sets in the folder that NCF_SHARED names."""

import pytest

from ncf_jax.config.data import SplitConfig
from ncf_jax.data.splitting import split
from ncf_jax.readers.item_files import read_titles


@pytest.mark.parametrize(
    ("name", "settings", "counts"),
    [
        ("ml-100k", {}, (100_000, 943, 1682)),
        ("ml-100k/ml-100k.inter", {}, (100_000, 943, 1682)),
        ("ml-latest-small", {}, (100_836, 610, 9724)),
        ("lastfm", {}, (92_834, 1892, 17_632)),
        ("groceries", {"user_col": "transaction_number"}, (34_766, 3898, 167)),
    ],
)
def test_public_sets(shared, read, name, settings, counts):
    data = read(shared / "data" / name, **settings)
    assert (len(data), len(data.users), len(data.items)) == counts


def test_the_split_of_he_et_al(shared, read):
    parts = split(read(shared / "data/ml-1m-he"), SplitConfig())
    assert (len(parts.users), len(parts.items)) == (6040, 3706)
    assert (len(parts.train), len(parts.validation), len(parts.test)) == (994_169 - 6040, 6040, 6040)
    lines = (shared / "data/ml-1m-he/ml-1m.test.negative").read_text().splitlines()
    given = [set(cells[1:]) - {cells[0][:-1].split(",")[1]} for cells in map(str.split, lines)]
    assert parts.candidates.counts().tolist() == list(map(len, given))
    assert not parts.candidates.contains(parts.test.users(), parts.test.items).any()


@pytest.mark.parametrize(("name", "count"), [("ml-100k/u.item", 1682), ("ml-latest-small/movies.csv", 9742)])
@pytest.mark.filterwarnings("ignore:.*read as cp1252")
def test_titles(shared, name, count):
    titles = read_titles(shared / "data" / name)
    assert (len(titles), titles["1"]) == (count, "Toy Story (1995)")
