"""A shop whose baskets hold three items of one recipe, and the customer's favourite extra."""

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import ncf_jax as ncf


@pytest.fixture(scope="session")
def orders():
    """Customers below 50 stop coming after half of the 120 days. `u60` returns all of `r0-0` in the end."""
    random, rows = np.random.default_rng(0), []
    for order in range(2600):
        user = random.integers(200) if order < 1300 else random.integers(50, 200)
        recipe = random.integers(30) if random.random() < 0.5 else user % 30
        items = [f"r{recipe}-{n}" for n in random.choice(4, 3, replace=False)] + [f"extra{user % 20}"]
        rows += [(f"u{user}", item, 1_700_000_000 + 4000 * order, 1) for item in items]
    rows.append(("u60", "r0-0", rows[-1][2], -100))
    return pd.DataFrame(rows, columns=["user", "item", "time", "quantity"])


@pytest.fixture(scope="session")
def quickly():
    return {"epochs": 0, "factors": 16, "devices": 1, "quiet": True}


@pytest.fixture(scope="session")
def run(orders, quickly, common_folder):
    with FileLock(common_folder / "carts.lock"):
        if not (done := common_folder / "carts.done").exists():
            ncf.train(orders, common_folder / "carts", **quickly)
            done.touch()
    return common_folder / "carts"


@pytest.fixture(scope="session")
def shop(run):
    return ncf.load(run, devices=1)
