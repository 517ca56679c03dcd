import shutil

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import ncf_jax as ncf

FIRST_DAY, HISTORY = pd.Timestamp("2024-01-01"), 49  # a Monday, and seven weeks


@pytest.fixture(scope="session")
def orders():
    """`orders(n)` gives day n of a shop that closes on Sundays. Each customer keeps to one of five departments."""

    def of_day(number):
        random, count = np.random.default_rng(number), 100 * (number % 7 != 6)
        users, seconds = random.integers(120, size=count), random.choice(36_000, count, replace=False)
        items = 12 * (users % 5) + random.integers(12, size=count)
        return pd.DataFrame(
            {
                "user": [f"customer-{user:03}" for user in users],
                "item": [f"article-{item:02}" for item in items],
                "time": FIRST_DAY + pd.to_timedelta(86_400 * number + 28_800 + np.sort(seconds), "s"),
                "quantity": random.choice([-1, 2, 3], count, p=[0.03, 0.57, 0.4]),
            }
        )

    return lambda *numbers: pd.concat(map(of_day, numbers), ignore_index=True)


@pytest.fixture(scope="session")
def begun(orders, common_folder):
    """A folder with `exports`, and `runs/current` pointing at a first run of the default preset."""
    with FileLock(common_folder / "shop.lock"):
        if not (shop := common_folder / "shop").joinpath("runs/current").exists():
            (shop / "exports").mkdir(parents=True, exist_ok=True)
            orders(*range(HISTORY)).to_csv(shop / "exports/history.csv", index=False)
            ncf.train(shop / "exports", shop / "runs/first", factors=8, epochs=0, devices=1, quiet=True)
            (shop / "runs/current").symlink_to("first")
    return shop


@pytest.fixture(scope="session")
def updated(begun, orders, common_folder):
    """The same after the update of day 49."""
    with FileLock(common_folder / "updated.lock"):
        shop = common_folder / "updated"
        if not shop.exists():
            shutil.copytree(begun, shop, symlinks=True)
            orders(HISTORY).to_csv(shop / "exports/49.csv", index=False)
        ncf.update(shop / "runs/current", shop / "exports", devices=1, quiet=True)
    return shop


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """`enter(shop)` goes into a copy of that folder."""
    return lambda shop: monkeypatch.chdir(shutil.copytree(shop, tmp_path / "shop", symlinks=True))
