"""Features, from the batches to the lists for cold items and users."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax.parallel.tables import PADDING
from ncf_jax.training import feature_slots as drawing

GROUPS, WARM, COLD, USERS = 4, 40, 8, 60
MF = {
    "preset": "fast",
    "catch_up": False,
    "model": "mf",
    "factors": 8,
    "loss": "softmax",
    "batch_size": 500,
    "learning_rate": 0.05,
}
MF |= {"epochs": 6, "devices": 1, "quiet": True, "k": 2}


def described(noun, numbers):
    """Id `n` belongs to the group `n % GROUPS`, which a tag gives away. The other features say nothing."""
    numbers = np.array(numbers)
    tags = [f"g{n % GROUPS}" + f"|t{n % 3}" * (n % 5 > 0) for n in numbers.tolist()]
    return pd.DataFrame({noun: numbers, "tags": tags, "size": numbers % 7 / 2})


ITEMS, PEOPLE = described("item", range(WARM + COLD)), described("user", range(USERS + 2))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Each user has most items of their own group. Half of the cold items are in validation, and half in test."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    pairs = pd.DataFrame(
        [(user, item) for user in range(USERS) for item in range(user % GROUPS, WARM + COLD, GROUPS)],
        columns=["user", "item"],
    )
    held_out = random.random(len(pairs)) < 0.2
    pairs[(pairs.item < WARM) & ~held_out].to_csv(folder / "train.csv", index=False)
    pairs[pairs.item.between(WARM, WARM + 3)].to_csv(folder / "valid.csv", index=False)
    pairs[(pairs.item >= WARM + 4) | ((pairs.item < WARM) & held_out)].to_csv(
        folder / "test.csv", index=False
    )
    return folder


@pytest.fixture(scope="module")
def run(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    ncf.train(shop, folder, item_features=ITEMS, user_features=PEOPLE, items="cold", **MF)
    return folder


@pytest.fixture(scope="module")
def model(run):
    return ncf.load(run, devices=1)


def test_vectors_are_the_row_plus_the_pooled_values_plus_the_projected_numbers(model, stored, tmp_path):
    model.save(tmp_path / "run")
    weights, features = stored(tmp_path / "run"), model.split.features["items"]
    expected = weights["params/item_table"] * (np.arange(WARM + COLD) < WARM)[:, None]
    expected += features.numbers @ weights["params/features.items"]
    rows = weights["params/item_feature_table"][features.entries.items]
    np.add.at(expected, features.entries.users(), features.entries.values[:, None] * rows)
    model.export(tmp_path / "export")
    np.testing.assert_allclose(np.load(tmp_path / "export/item_vectors.npy"), expected, atol=1e-6)


def test_cold_and_warm_items_are_evaluated_apart(model):
    cold, warm = model.evaluate(1), model.evaluate(1, items="warm")
    assert cold["hr@1"] == 1 == cold["coverage@1"] > cold.popularity["hr@1"]
    assert "the 4 cold items" in cold.protocol["ranked_against"]
    assert "the 44 warm items" in warm.protocol["ranked_against"]
    assert warm.protocol["users"] < cold.protocol["users"] == USERS
    assert model.history[-1]["validation"]["hr@2"] == 1
    with pytest.raises(ncf.ConfigError, match="differ in items"):
        ncf.compare([cold, warm])


@pytest.mark.parametrize("candidates", ["all", 10])
def test_only_cold_items_compete_with_cold_ones(model, candidates):
    def lower_first(users):
        return -np.tile(np.arange(WARM + COLD), (len(users), 1))

    found = ncf.evaluate(lower_first, model.split, 4, candidates, items="cold")
    assert found["mrr@4"] == pytest.approx((1 + 1 / 2 + 1 / 3 + 1 / 4) / 4)


def test_new_items_and_users_are_listed_without_training(model, run, command, tmp_path):
    # These ids sort before the known ones, so that every row moves.
    new = described("item", range(40, 44)).assign(item=list("+-*/"))
    larger = model.with_features(new, described("user", [2]).assign(user="!"))
    assert len(model.items) + 4 == len(larger.items)
    np.testing.assert_allclose(larger.score(1, new.item), model.score(1, range(40, 44)), atol=1e-6)
    np.testing.assert_allclose(larger.score(1, range(48)), model.score(1, range(48)), atol=1e-6)
    assert larger.recommend(["!", USERS + 1], 1, allow=new.item)["item"] == ["*", "-"]
    changed = model.with_features(described("item", [41]).assign(item=47))
    assert changed.score(1, 47) == pytest.approx(model.score(1, 41), abs=1e-6)

    new.to_csv(tmp_path / "new.csv", index=False)
    flags = "--users", 3, "-k", 48, "--item-features", tmp_path / "new.csv", "--devices", 1
    assert '\n"3","/",' in command("recommend", run, *flags)[1].replace("\r", "")


def test_a_history_says_more_than_features(model):
    history = [(USERS, item) for item in range(1, WARM, GROUPS)]
    found = model.recommend([USERS, USERS + 1], 1, history=history, allow=range(WARM, WARM + GROUPS))
    assert (found["source"], found["item"]) == (["history", "model"], [str(WARM + 1)] * 2)


@pytest.mark.parametrize("dropout", [0, 0.25])
def test_slots_hold_short_lists_whole_and_sample_long_ones_without_bias(dropout):
    counts, weights = np.array([0, 3, 10]), np.linspace(0.1, 1, 13, dtype=np.float32)
    arrays = drawing.FeatureArrays(counts > 0, np.cumsum([0, *counts]), np.arange(13), weights, None)
    ids, keys = (
        jnp.tile(jnp.array([0, 1, 2, PADDING]), (4000, 1)),
        jnp.arange(4000, dtype=jnp.uint32)[:, None],
    )
    has_row, values, drawn, _ = jax.device_get(
        jax.jit(drawing.draw, static_argnums=(3, 4))(arrays, ids, keys, 4, dropout)
    )
    assert (values[:, :2] == [[PADDING] * 4, [0, 1, 2, PADDING]]).all()
    assert (values[:, 3] == PADDING).all()
    real = values != PADDING
    assert not drawn[~real].any()
    np.testing.assert_allclose(np.bincount(values[real], drawn[real]) / 4000, weights, rtol=0.06)
    np.testing.assert_allclose(has_row.mean(0)[:3], [1, 1 - dropout, 1 - dropout], atol=0.03)


def test_cold_items_are_never_negatives(model):
    loader = ncf.Loader(model.split, 500, 4, shared_negatives=50, popularity_power=0, devices=1)
    batches = list(loader.epoch(0))
    drawn = np.concatenate([np.ravel(part) for each in batches for part in (each.items, each.shared)])
    assert set(drawn.tolist()) - {PADDING} == set(range(WARM))
    assert all(np.isfinite(each.log_q).all() for each in batches)


@pytest.mark.slow
def test_any_devices_and_tables_train_the_same_history_encoder_with_features(model):
    split, scores = model.split, []
    shapes = {"features": split.feature_shapes(), "max_history": 4, "temperature": 0.5}
    net = ncf.NeuMF(len(split.users), len(split.items), 4, (), user_encoder=ncf.PoolEncoder(), **shapes)
    for devices, tables in [(1, "dense"), (3, "sharded")]:
        state = ncf.TrainState.create(net, optax.sgd(0.01), tables=tables, devices=devices)
        step = ncf.make_train_step(net, loss="softmax")
        for batch in ncf.Loader(split, 200, 1, max_history=4, feature_slots=1, devices=devices).epoch(0):
            state, _ = step(state, batch)
        larger = ncf.Recommender.from_state(net, state, split).with_features(ITEMS[:1].assign(item="+"))
        scores.append(larger.score([0, 1, USERS], ["+", WARM, 0]))
    np.testing.assert_allclose(*scores, atol=1e-4)
    assert np.abs(scores[0]).min() > 1e-3


def test_a_run_keeps_its_features(shop, run, model, tmp_path):
    shutil.copytree(run, copy := tmp_path / "copy")
    model.save(tmp_path / "saved")
    assert ncf.load(tmp_path / "saved", devices=1).score(0, 47) == model.score(0, 47)
    assert len(ncf.train(out=copy, epochs=7, devices=1, quiet=True).history) == 7
    for other, message in [
        (ITEMS.assign(size=ITEMS["size"].where(ITEMS.item != 5, 9)), "differ for 1 item, such as '5'"),
        (ITEMS.replace("g0", "g1"), "differ for 3 items"),
        (ITEMS.replace("g0", "new"), "values of 'tags' differ, as in 'new'"),
        (described("item", range(50)), "lacks 2 items, such as '48'"),
    ]:
        with pytest.raises(ncf.DataError, match=message):
            ncf.train(out=copy, item_features=other, devices=1, quiet=True)

    (copy / "data/features.items.numbers.npy").write_bytes(b"")
    with pytest.raises(ncf.StorageError, match="same feature files"):
        ncf.train(shop, copy, devices=1, quiet=True)
    with pytest.warns(ncf.NcfWarning, match="Writing it again"):
        ncf.train(shop, copy, item_features=ITEMS[::-1], user_features=PEOPLE, devices=1, quiet=True)


def test_a_warm_start_keeps_each_value_by_name_and_inherits_the_other_side(shop, run, model):
    # A new value sorts first, and is given only to the cold items that are not looked at below.
    items = ITEMS.assign(tags=ITEMS.tags.where(~ITEMS.item.between(40, 43), ITEMS.tags + "|a"))
    settings = {"init_from": run, "learning_rate": 1e-9, "devices": 1, "quiet": True}
    later = ncf.train(shop, item_features=items, **settings)
    assert len(later.split.features["items"].schema.values) == 8
    pairs = [0, 1, USERS, USERS + 1], [3, 45, 46, 47]
    np.testing.assert_allclose(later.score(*pairs), model.score(*pairs), atol=1e-4)


def test_an_append_adds_to_and_updates_the_features_and_resumes(run, model, tmp_path):
    day = {"user": ["newcomer"] * 2, "item": ["arrival", "1"]}
    items = ITEMS[5:7].assign(item=["arrival", "0"])
    people = PEOPLE[1:2].assign(user="newcomer")
    settings = {"item_features": items, "user_features": people, "epochs": 1, "devices": 1, "quiet": True}
    new = ncf.train(day, tmp_path, init_from=run, append=True, **settings)
    for side, expected in model.with_features(items, people).split.features.items():
        assert new.split.features[side].fingerprint() == expected.fingerprint()
    assert len(ncf.train(day, tmp_path, **settings | {"epochs": 2}).history) > len(new.history)
    with pytest.raises(ncf.DataError, match="other --item-features"):
        ncf.train(day, tmp_path, **settings | {"item_features": items.assign(item=["0", "arrival"])})


def test_what_needs_features_says_so(trained, log):
    with pytest.raises(ncf.ConfigError, match="trained with --item-features"):
        ncf.load(trained(), devices=1).recommend(item_features=ITEMS)
    with pytest.raises(ncf.ConfigError, match="started without --item-features"):
        ncf.train(out=trained(), item_features=ITEMS, quiet=True)
    with pytest.raises(ncf.DataError, match="No test item is cold"):
        ncf.evaluate(np.zeros, ncf.split(log), items="cold")
