import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.config.training import TrainConfig
from ncf_jax.data import merging, pairs
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.tables import PADDING
from ncf_jax.training.batching import Batching
from ncf_jax.training.loader import DeviceLoader
from ncf_jax.training.replay import CONTEXT, Replay
from ncf_jax.training.windows import Windows

ONE = {"devices": 1, "quiet": True}


def frame_of(data):
    users, items = data.users.ids(data.pairs.users()), data.items.ids(data.pairs.items)
    return pd.DataFrame({"user": users, "item": items, "time": data.pairs.times // 10**6})


def pairs_of(split, part):
    return set(zip(split.users.ids(part.users()), split.items.ids(part.items), strict=True))


@pytest.fixture(scope="module")
def day(log):
    """New ids that sort before and after the old ones, a known user, and a repeat of a known pair."""
    rows = [(user, item) for user in ("a", "u3", "newcomer") for item in ("b", "novelty", "c", "i7", "i8")]
    rows.append(tuple(frame_of(log).iloc[0, :2]))
    return pd.DataFrame(rows, columns=["user", "item"]).assign(time=1_800_000_000 + np.arange(len(rows)))


@pytest.fixture(scope="module")
def appended(trained, day, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("appended"), files.checksums(trained())
    ncf.train(day, out, init_from=trained(), append=True, epochs=3, **ONE)
    assert files.checksums(trained()) == before
    return out


def test_a_union_of_vocabularies_is_that_of_their_ids():
    first, second = ["b", "10", "zz", "é", "long one"], ["a", "b", "9", "11", "three", "longer one"]
    union = Vocabulary.of(first).union(Vocabulary.of(second))
    assert list(union) == list(Vocabulary.of(first + second))
    assert union.ids(union.rows(Vocabulary.of(second))) == list(Vocabulary.of(second))
    assert Vocabulary.of(first).rows(Vocabulary.of(["a", "zz", "zzz"])).tolist() == [-1, 2, -1]


@pytest.mark.parametrize("read", [{}, {"repeats": "sum", "repeat_time": "last"}, {"repeats": "count"}])
def test_merging_gives_what_reading_both_logs_does(read, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    columns = {"user": 40, "item": 30, "rating": 5, "time": 10**6}
    rows = pd.DataFrame({name: random.integers(1, most, 600) for name, most in columns.items()})
    rows.loc[500:, ["user", "item"]] *= 3
    rows["time"] += 1_700_000_000
    old, day, both = ncf.split(rows[:500], **read), ncf.read(rows[500:], **read), ncf.read(rows, **read)
    monkeypatch.setattr(pairs, "PAIRS_PER_RANGE", 50)
    assert merging.merged(old, day, tmp_path / "merged").fingerprint() == both.fingerprint()


def test_a_ready_split_keeps_its_held_out_pairs_unless_the_day_repeats_them(tmp_path):
    (tmp_path / "train.csv").write_text("user,item\nb,x\nb,y\nc,x\n")
    (tmp_path / "test.csv").write_text("user,item\nb,z\nc,z\n")
    old = ncf.split(tmp_path, validation_share=0)
    whole = merging.merged(old, ncf.read([("a", "w"), ("c", "z")]), tmp_path / "merged")
    split = ncf.split(whole, validation_share=0)
    assert pairs_of(split, split.test) == {("b", "z")}
    assert len(split.train) == 5


def test_the_split_is_that_of_the_whole_log_and_an_epoch_follows_the_day(appended, trained, log, day):
    new, old = ncf.load(appended, devices=1), ncf.load(trained(), devices=1).split
    whole = ncf.train(pd.concat([frame_of(log), day]), init_from=trained(), epochs=1, **ONE)
    split = new.split
    assert split.fingerprint() == whole.split.fingerprint()
    everything = pairs_of(split, split.joined("train", "validation", "test"))
    assert pairs_of(split, split.new) == everything - pairs_of(old, old.train)
    assert new.history[0]["samples"] < whole.history[0]["samples"] / 10
    assert new.recommend("newcomer", 3).columns == ["user", "item", "rank", "score"]


@pytest.mark.parametrize("kind", [{}, {"group": 4}, {"sequences": True}])
def test_every_epoch_has_all_new_pairs_and_other_old_ones(kind):
    split = ncf.split(ncf.demo(100, 200, 4000), split="none")
    train = split.train
    new = np.flatnonzero(train.times > np.quantile(train.times, 0.995))
    replay = Replay(
        train, new, 400, 0, kind.get("group", 1), split.chronology if "sequences" in kind else None
    )
    samples = [set(replay.sample(epoch).tolist()) for epoch in range(8)]
    always = set(new.tolist())
    for pair in new if "sequences" in kind else ():
        history = sorted(train.indices(train.users()[[pair]]), key=lambda each: train.times[each])
        always |= set(history[: history.index(pair)][-CONTEXT:])
    assert set.intersection(*samples) == always
    assert all(len(always) + 150 < len(each) <= replay.size for each in samples)


@pytest.mark.parametrize("fits", [True, False])
def test_batches_hold_the_sample_with_the_weights_and_negatives_of_the_whole(log, fits):
    train, config = log.pairs, TrainConfig(batch_size=500, recency=5.0)
    replay = Replay(train, np.arange(0, 4000, 100), 300, 0)
    batching = Batching.replaying(replay.size, len(train), config, 10**6 if fits else 2000, 0)
    windows = Windows(train, 120, config, batching, replay=replay)
    loader = DeviceLoader(windows, batching.steps_per_epoch, Devices.take(1))
    batch, _ = loader.batches(batching.steps_per_epoch)
    loader.close()
    real = np.asarray(batch.users) != PADDING
    users, items, weights = (np.asarray(each)[real] for each in (batch.users, batch.items, batch.weights))
    sample = train.at(replay.sample(1))
    assert Counter(zip(users, items[:, 0], strict=True)) == Counter(
        zip(sample.users(), sample.items, strict=True)
    )
    assert (train if fits else sample).contains(users[:, None], items[:, 1:]).sum() == 0
    mine = train.of_users(users[:1])
    assert weights[0] == pytest.approx(
        1 / (1 + (mine.times > mine.times[mine.items == items[0, 0]]).sum() / 5)
    )


def test_a_stopped_append_resumes_to_the_same_weights_without_the_old_run(
    appended, trained, day, stored, tmp_path
):
    def stop(epoch):
        raise KeyboardInterrupt

    old = shutil.copytree(trained(), tmp_path / "old")
    with pytest.raises(KeyboardInterrupt):
        ncf.train(day, tmp_path / "new", init_from=old, append=True, epochs=3, on_epoch=stop, **ONE)
    shutil.rmtree(old)
    ncf.train(day, tmp_path / "new", init_from=old, append=True, epochs=3, **ONE)
    np.testing.assert_equal(stored(tmp_path / "new"), stored(appended))


def test_damaged_data_is_merged_again(appended, day, tmp_path):
    run = shutil.copytree(appended, tmp_path / "run")
    (run / "data/new.items.npy").write_bytes(b"")
    with pytest.warns(ncf.NcfWarning, match="Writing it again"):
        ncf.train(day, run, **ONE)
    assert files.checksums(run / "data") == files.checksums(appended / "data")


def test_the_same_rows_twice_and_other_mistakes_are_refused(appended, trained, log, day):
    def refused(error, match, data, **settings):
        with pytest.raises(error, match=match):
            ncf.train(data, **{"init_from": appended, "append": True} | settings, **ONE)

    refused(ncf.DataError, "has the rows of", day[::-1])
    refused(ncf.DataError, "has the rows of", log)
    refused(ncf.DataError, "nothing is new", day[:3])
    refused(ncf.DataError, "--time-col", day[["user", "item"]])
    refused(ncf.ConfigError, "needs --init-from", day, init_from=None)
    refused(ncf.ConfigError, "needs the DATA", None)
    refused(ncf.ConfigError, "new rows alone", day, min_per_item=2)
    refused(ncf.ConfigError, "--repeat-time first", day, repeat_time="last")
    refused(ncf.ConfigError, "applies to --append", day, append=False, replay=2)


def test_a_saved_model_remembers_the_logs_that_it_has_taken_in(appended, log, day, tmp_path):
    ncf.load(appended, devices=1).save(tmp_path / "saved")
    for rows in (log, day):
        with pytest.raises(ncf.DataError, match="has the rows of"):
            ncf.train(rows, init_from=tmp_path / "saved", append=True, **ONE)


def test_a_handful_of_validation_users_chooses_nothing(trained, day, command, tmp_path):
    day.to_csv(tmp_path / "day.csv", index=False)
    flags = ["--init-from", trained(refit="all"), "--append", "--out", tmp_path / "run", "--devices", 1]
    status, _, notes = command("train", tmp_path / "day.csv", *flags, "--epochs", 3)
    assert (status, "too few to choose" in notes) == (0, True)
    assert "refit on train + validation + test from epoch 3" in repr(ncf.load(tmp_path / "run", devices=1))


def test_a_new_user_and_a_new_item_are_learnt_from_the_day(trained, log):
    """Fifteen newcomers take the items of one old user, and a new item."""
    settings = {"split": "none", "epochs": 12}
    old, rows = ncf.load(trained(**settings), devices=1), frame_of(log)
    taste = [*rows[rows.user == "u5"].item[:8], "novelty"]
    day = pd.DataFrame(
        [(f"new{n}", item, 1_800_000_000) for n in range(15) for item in taste], columns=rows.columns
    )
    new = ncf.train(day, init_from=trained(**settings), append=True, epochs=12, **ONE)
    assert "novelty" in new.recommend("new0", 20, keep_seen=True)["item"]
    scores = [each.score(list(rows.user[::5]), list(rows.item[::-5])) for each in (old, new)]
    assert np.corrcoef(scores)[0, 1] > 0.9


def test_old_rows_shrink_by_what_training_will_add(trained, log, stored, tmp_path):
    """An optimizer that does nothing shows the rows that the run started with."""

    ncf.train(log, tmp_path, init_from=trained(split="none"), optimizer=optax.sgd(0.0), epochs=2, **ONE)
    before, after = (stored(each)["params/item_table"] for each in (trained(split="none"), tmp_path))
    np.testing.assert_allclose(after, before * 0.5**0.5, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
def test_a_kept_appended_run_resumes_and_knows_its_rows(tmp_path):
    kept = Path(__file__).parents[1] / "formats/appended"
    run, expected = (
        shutil.copytree(kept / "run", tmp_path / "run"),
        json.loads((kept / "expected.json").read_text()),
    )
    assert ncf.load(run, devices=1).recommend(k=3)["item"] == expected["item"]
    with pytest.raises(ncf.DataError, match="has the rows of"):
        ncf.train(kept / "day.csv", init_from=run, append=True, **ONE)
    assert ncf.train(out=run, epochs=2, **ONE).history[-1]["loss"] == pytest.approx(
        expected["next_loss"], rel=1e-4
    )


@pytest.mark.filterwarnings("ignore:The lists have collapsed")
def test_an_append_that_is_gated_by_compare(log, command, tmp_path, monkeypatch):
    """The first run is barely trained, so that the gate passes by more than the noise of so small a day."""
    monkeypatch.chdir(tmp_path)
    rows = frame_of(log).sort_values("time")
    rows[:2000].to_csv("history.csv", index=False)
    rows[2000:].to_csv("today.csv", index=False)
    for line in [
        "train history.csv --horizon 7d --split none --out old --model gmf --factors 8 --batch-size 500 --epochs 1",
        "train today.csv --init-from old --append --hold-out 0.2 --out trial --epochs 8",
        "compare old trial --data today.csv --keep-seen --max-drop 0.02 --beat-baselines",
        "train today.csv --init-from old --append --out new --epochs 8",
    ]:
        status, out, notes = command(*line.split(), "--devices", 1)
        assert status == 0, out + notes
    assert ncf.load("new", devices=1).split.fingerprint() == ncf.split(rows, split="none").fingerprint()
