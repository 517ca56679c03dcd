import shutil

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


def test_the_old_checkpoint_is_verified_once(trained, log, monkeypatch):
    old, verified, verify = trained(), [], files.verify

    def record(folder, sums):
        verified.extend(folder / name for name in sums)
        verify(folder, sums)

    monkeypatch.setattr(files, "verify", record)
    ncf.train(log, init_from=old, refit=True, **FROZEN)
    of_old = [path for path in verified if path.is_relative_to(old)]
    assert len(of_old) == len(set(of_old))
    assert {path.relative_to(old).parts[0] for path in of_old} == {"data", "checkpoints"}


def test_pairs_that_the_old_run_learnt_are_not_held_out(trained, tomorrow, tmp_path):
    new = ncf.train(tomorrow, tmp_path, init_from=trained(split="none"), split="last", **FROZEN)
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


def test_filters_and_protocol_are_inherited_and_dropped_users_are_reported(small, tomorrow, tmp_path):
    rated = tomorrow.assign(rating=np.arange(len(tomorrow)) % 5 + 1)
    old = ncf.train(rated, tmp_path, min_value=3, k=5, split="random", **small | {"epochs": 1})
    with pytest.warns(ncf.NcfWarning, match="whole log"):
        new = ncf.train(rated[:2000], init_from=tmp_path, **FROZEN)
    assert [new.config[name] for name in ("min_value", "k", "split")] == [3, 5, "random"]

    disliked = rated[(rated.user == "u5") & (rated.rating < 3)]
    assert len(disliked) > 0 == len(set(disliked.item) & set(old.recommend("u5", 200)["item"]))
    with pytest.warns(ncf.NcfWarning, match="Popular items go to 1 user"):
        lists = old.recommend(k=200, history=pd.concat([disliked, disliked.assign(user="new")]))
    assert not set(disliked.item) & set(lists["item"])


def test_a_refit_refuses_a_source_that_has_changed(trained, log, tmp_path):
    old = shutil.copytree(trained(), tmp_path / "old")
    ncf.train(log, tmp_path / "new", init_from=old, **FROZEN)
    ncf.train(out=old, refit="all", devices=1, quiet=True)
    with pytest.raises(ncf.StorageError, match="has changed"):
        ncf.train(out=tmp_path / "new", refit=True, devices=1, quiet=True)
