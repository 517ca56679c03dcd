import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf


@pytest.mark.parametrize(("devices", "temperature"), [(1, 0.11), (2, None)])
def test_a_preset_that_loses_to_popularity_takes_it_up(devices, temperature, tmp_path):
    """Nobody has a taste, so all that the model can learn beside popularity is noise."""
    random = np.random.default_rng(0)
    log = pd.DataFrame(
        {"user": random.integers(500, size=6000), "item": (3000 * random.random(6000) ** 4).astype(int)}
    )
    prices = pd.DataFrame({"item": range(3000), "price": random.random(3000), "shelf": ["a", "b"] * 1500})
    settings = {"preset": "best", "factors": 16, "shared_negatives": 64, "epochs": 2, "item_features": prices}
    model = ncf.train(log, tmp_path / "run", **settings, temperature=temperature, devices=devices, quiet=True)
    found = model.evaluate()
    assert model.config["item_bias"]
    assert model.history[1]["validation"]["ndcg@10"] < 0.95 * max(model.history[1]["baseline"].values())
    assert found["ndcg@10"] > 0.95 * found.popularity["ndcg@10"]

    model.save(tmp_path / "saved")
    model.export(tmp_path / "export")
    users, items = (np.load(tmp_path / f"export/{side}_vectors.npy") for side in ("user", "item"))
    saved = ncf.load(tmp_path / "saved", devices=1).score(model.users[0], list(model.items))
    np.testing.assert_allclose(items @ users[0], saved, atol=1e-3)
