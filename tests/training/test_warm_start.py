import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.runs.folder import Run

FROZEN = {"learning_rate": 1e-20, "epochs": 1, "devices": 1, "quiet": True}


@pytest.fixture(scope="module")
def tomorrow(log):
    """One user and one item are gone, and new ids sort both before and after the old ones."""
    users, items = log.users.ids(log.pairs.users()), log.items.ids(log.pairs.items)
    today = pd.DataFrame({"user": users, "item": items, "time": log.pairs.times // 10**6})
    new = [
        (user, item, 1_800_000_000 + n)
        for user in ("a", "u3", "newcomer")
        for n, item in enumerate(["b", "novelty", "c"])
    ]
    return pd.concat(
        [today[(today.user != "u0") & (today.item != "i0")], pd.DataFrame(new, columns=today.columns)]
    )


@pytest.mark.parametrize("tables", ["dense", "sharded"])
def test_known_rows_are_kept_by_id_and_the_old_run_is_untouched(trained, tomorrow, tmp_path, tables):
    before, old = files.checksums(trained()), ncf.load(trained(), devices=1)
    new = ncf.train(tomorrow, tmp_path, init_from=trained(), **FROZEN | {"tables": tables, "devices": 3})
    users, items = [f"u{n}" for n in range(1, 120)], [f"i{n}" for n in range(1, 120)]
    np.testing.assert_allclose(new.score(users, items), old.score(users, items), atol=1e-6)
    assert new.recommend("newcomer", 3).columns == ["user", "item", "rank", "score"]
    assert new.config["factors"] == 8
    assert files.checksums(trained()) == before


def test_pairs_that_the_old_run_learnt_are_not_held_out(trained, tomorrow, tmp_path):
    new = ncf.train(tomorrow, tmp_path, init_from=trained(split="none"), **FROZEN)
    result, split = new.evaluate(), Run.open(tmp_path).split()
    assert result.per_user()["user"] == ["a", "u3", "newcomer"]
    assert "learnt earlier" in result.protocol["split"]
    assert len(split.train) + len(split.validation) + len(split.test) == len(tomorrow)


def test_pretrained_runs_are_fused_half_and_half(trained, log):
    gmf, mlp = trained(model="gmf"), trained(model="mlp")
    fused = ncf.train(log, pretrained_gmf=gmf, pretrained_mlp=mlp, **FROZEN)
    pairs = list(log.users)[:100], list(log.items)[:100]
    halves = [ncf.load(run, devices=1).score(*pairs) for run in (gmf, mlp)]
    np.testing.assert_allclose(fused.score(*pairs), np.mean(halves, axis=0), atol=1e-5)


def test_starts_that_cannot_work_are_refused(trained, log):
    with pytest.raises(ncf.ConfigError, match="--factors 8"):
        ncf.train(log, init_from=trained(), factors=16)
    with pytest.raises(ncf.ConfigError, match="from itself"):
        ncf.train(log, trained(), init_from=trained(), overwrite=True)
    with pytest.raises(ncf.ConfigError, match="--model gmf"):
        ncf.train(log, pretrained_gmf=trained(), pretrained_mlp=trained(model="mlp"))
    with pytest.raises(ncf.DataError, match="none of this data's items"):
        ncf.train(np.array([[1, 2], [1, 3], [2, 2]]), init_from=trained(), split="none", **FROZEN)
