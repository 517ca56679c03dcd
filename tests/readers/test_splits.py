import dataclasses

import numpy as np
import pytest

from ncf_jax.config.data import SplitConfig
from ncf_jax.data import pairs
from ncf_jax.data.demo import demo
from ncf_jax.data.splitting import split
from ncf_jax.errors import ConfigError, DataError

DATA = demo(300, 200, 6000)


def sides(content, parts):
    return [set(content(parts, side)) for side in (parts.train, parts.validation, parts.test)]


@pytest.mark.parametrize("method", ["last", "time", "random", "none"])
def test_every_pair_is_on_one_side_whatever_the_ranges(content, monkeypatch, method):
    parts = split(DATA, SplitConfig(split=method))
    train, validation, test = sides(content, parts)
    assert len(train) + len(validation) + len(test) == len(DATA)
    assert train | validation | test == set(content(DATA))
    for side in (parts.train, parts.validation, parts.test):
        assert content(parts, side).items() <= content(DATA).items()
    assert parts.train.counts().min() > 0
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 70)
    assert split(DATA, SplitConfig(split=method)).fingerprint() == parts.fingerprint()


def test_last_by_hand(read, content):
    data = read("user,item,time\na,w,4\na,x,1\na,y,3\na,z,2\nb,x,9\nb,y,8\n")
    parts = split(data, SplitConfig())
    assert sides(content, parts)[1:] == [{("a", "y")}, {("a", "w")}]
    assert "left in train: 1 user" in parts.describe()
    assert sides(content, split(data, SplitConfig(validation_share=0)))[1:] == [
        set(),
        {("a", "w"), ("b", "x")},
    ]


def test_time_by_hand(read, content):
    rows = [("a", item, item) for item in range(1, 9)] + [("a", 9, 8), ("late", 1, 10)]
    parts = split(read(rows, time_col=3), SplitConfig(split="time", test_share=0.3, validation_share=0.2))
    assert sides(content, parts)[1:] == [{("a", "6"), ("a", "7")}, {("a", "8"), ("a", "9"), ("late", "1")}]


def test_ties_favour_no_item(read):
    users, items = np.divmod(np.arange(20_000), 10)
    data = read({"user": users, "item": items, "time": np.ones_like(users)})
    held_out = np.bincount(split(data, SplitConfig()).test.items, minlength=10)
    assert np.abs(held_out - 200).max() < 50


def test_random_sides_belong_to_the_ids(read, content):
    today = list(content(DATA))
    tomorrow = today + [(f"a{user}", f"a{item}") for user, item in today[:500]]
    before, after = (sides(content, split(read(rows), SplitConfig())) for rows in (today, tomorrow))
    assert all(old <= new for old, new in zip(before, after, strict=True))
    assert [len(side) / len(today) for side in before] == pytest.approx([0.8, 0.1, 0.1], abs=0.015)
    reseeded = sides(content, split(DATA, SplitConfig(split="random", split_seed=1)))
    assert len(reseeded[2] & before[2]) < 0.2 * len(before[2])


def test_the_held_out_pairs_never_change(read, content):
    """Runs are resumed and compared by their split, so a release must make the same one as the last."""
    data = read([(user, f"item-number-{item}") for user in "ab" for item in range(9)])
    assert split(data, SplitConfig(test_share=0.3)).test.items.tolist() == [5, 6, 0, 3, 8]


def test_what_cannot_be_split(read):
    sparse = read("user,item,time\na,x,1\nb,y,1\n")
    for method in ("last", "time", "random"):
        with pytest.raises(DataError, match="--split none"):
            split(sparse, SplitConfig(split=method))
    timeless = dataclasses.replace(DATA, pairs=dataclasses.replace(DATA.pairs, times=None))
    assert split(timeless, SplitConfig()).method == "random"
    with pytest.raises(DataError, match="--time-col"):
        split(timeless, SplitConfig(split="last"))
    with pytest.raises(ConfigError, match="nothing to train on"):
        SplitConfig(test_share=0.5, validation_share=0.5)
