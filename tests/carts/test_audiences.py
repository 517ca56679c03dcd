import subprocess
import sys
from pathlib import Path

import pytest

import ncf_jax as ncf
from ncf_jax.data import pairs


def test_an_audience_holds_the_items_regulars_who_still_come(shop):
    found = shop.audience("r7-0", 5, keep_seen=True)
    assert set(found["user"]) == {f"u{user}" for user in range(67, 200, 30)}  # and not u7 or u37
    assert found["rank"] == [1, 2, 3, 4, 5]
    assert found["score"] == sorted(found["score"], reverse=True)


def test_who_has_had_or_returned_the_item_is_left_out(shop, orders):
    had = set(orders["user"][orders["item"] == "r0-0"])
    assert set(shop.audience("r0-0", 10**9)["user"]) == set(shop.users) - had
    assert set(shop.audience("r0-0", keep_seen=True)["user"]) == set(shop.users) - {"u60"}


def test_it_depends_neither_on_the_other_items_nor_on_how_the_users_are_cut(shop, monkeypatch):
    alone = shop.audience("r3-1", 20)
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 1500)
    found = shop.audience(["r3-1", "extra2", "r3-1"], 20)
    assert found["item"] == ["r3-1"] * 20 + ["extra2"] * 20
    assert found["user"][:20] == alone["user"]
    assert found["score"][:20] == pytest.approx(alone["score"], abs=1e-3)


@pytest.mark.parametrize("times", [[], [1_700_000_000]], ids=["no times", "one time"])
def test_a_log_with_no_last_period_has_audiences_too(quickly, times):
    log = [
        (f"u{user}", f"p{user % 2}{n}", *times) for user in range(20) for n in range(4) if (user, n) != (5, 0)
    ]
    model = ncf.train(log, preset="fast", split="none", **quickly)
    assert model.audience("p10", 1)["user"] == ["u5"]


@pytest.mark.experiments
def test_the_experiment_runs_small(tmp_path):
    script = Path(__file__).parents[2] / "experiments/carts.py"
    output = subprocess.check_output([sys.executable, script, "--out", tmp_path, "--mails", "30"], text=True)
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ncf_jax")]
    assert [len(row) for row in rows] == [4, 3]
    assert min(float(cell) for row in rows for cell in row[1:]) > 0.12  # chance has 0.07 and 0.1
