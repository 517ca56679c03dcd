"""Days that do not fit the run that they are appended to, and days with returns."""

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf

START, DAY = 1_709_251_200, 86_400
QUICK = {"epochs": 1, "devices": 1, "quiet": True}


def orders(count, first_day, days):
    random = np.random.default_rng(first_day)
    return pd.DataFrame(
        {
            "user": [f"{user:04}" for user in random.integers(100, 140, count)],
            "item": random.integers(500, 524, count).astype(str),
            "time": START + DAY * first_day + np.sort(random.choice(DAY * days, count, replace=False)),
            "quantity": random.integers(2, 5, count),
        }
    )


HISTORY, TODAY, TOMORROW = orders(300, 0, 21), orders(40, 21, 1), orders(40, 22, 1)


@pytest.fixture(scope="module")
def append(tmp_path_factory):
    old = tmp_path_factory.mktemp("old")
    ncf.train(HISTORY, old, split="none", repeats="sum", model="mf", factors=4, **QUICK)
    return lambda day, **more: ncf.train(day, init_from=old, append=True, **QUICK, **more)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": TODAY.user.str.lstrip("0")}, r"ids of users.*'(1\d\d)' for '0\1'"),
        ({"user": TODAY.user.str.lstrip("0") + ".0"}, r"ids of users.*'(1\d\d).0' for '0\1'"),
        ({"item": TODAY.item + ".0"}, r"ids of items.*'(5\d\d).0' for '\1'"),
        ({"time": range(1, 41)}, "give dates.*give only an order"),
    ],
)
def test_a_day_of_another_kind_is_refused(append, change, message):
    with pytest.raises(ncf.DataError, match=message):
        append(TODAY.assign(**change))


def test_rows_that_the_run_has_are_not_new_under_any_repeats(append):
    with pytest.raises(ncf.DataError, match="nothing is new"):
        append(HISTORY[-50:])


def test_a_stray_row_is_shown_and_does_not_hide_the_next_day(append):
    stray = pd.DataFrame({"user": ["0138"], "item": ["new"], "time": [START + 6600 * DAY], "quantity": [3]})
    with pytest.warns(ncf.NcfWarning, match="apart from 1 row far later, up to 2042"):
        model = append(pd.concat([TODAY, stray]))
    assert model.evaluate(data=TOMORROW, keep_seen=True).protocol["trained_pairs"] == 0


@pytest.mark.parametrize("others", [0, 40])
def test_a_return_takes_back_a_purchase_of_an_earlier_day(append, others):
    user, item = HISTORY.iloc[0, :2]
    returned = HISTORY[:1].assign(time=START + 22 * DAY, quantity=-100)
    split = append(pd.concat([TODAY[:others], returned])).split
    assert not split.train.contains(split.users.rows([user]), split.items.rows([item])).any()
    assert split.items.ids(split.rejected([user]).items) == [item]
