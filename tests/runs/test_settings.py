"""Where each setting of a run comes from."""

import json

import numpy as np
import pytest

import ncf_jax as ncf
from ncf_jax.cli import parser
from ncf_jax.config.derived import resolve
from ncf_jax.config.presets import PRESETS, Size

ONE = {"preset": "fast", "catch_up": False, "devices": 1, "quiet": True, "epochs": 1}


def stored_config(run):
    return json.loads((run / "config.json").read_text())


def day(number):
    return {"user": ["u1", "u2"], "item": [f"new{number}", "i3"], "time": [1_800_000_000 + number] * 2}


def test_each_setting_has_its_origin():
    config = resolve({"preset": "paper", "batch_size": 1024}, {"factors": 4})
    names = ("batch_size", "factors", "epochs", "seed", "learning_rate")
    assert [config.origins[name] for name in names] == ["given", "inherited", "preset", "preset", "derived"]
    assert config.origins.keys() == config.flat().keys()
    assert "--batch-size 8192" in resolve({"learning_rate": 0.01}).derived().values()
    assert "--user-encoder pool" in resolve({"preset": "best", "items": "cold"}).derived().values()


def test_large_tables_take_rowwise_adagrad_and_a_very_large_log_fewer_epochs():
    def derived(size, inherited=(), **given):
        train = resolve({"start": "random"} | given, dict(inherited), size).train
        return train.optimizer, train.epochs

    yelp, million, night = (
        Size(31_668, 38_048, 1_561_406),
        Size(10**6, 10**6, 10**7),
        Size(10**7, 10**6, 10**8),
    )
    assert [derived(size) for size in (yelp, million, night)] == [
        ("adam", 16),
        ("rowwise-adagrad", 16),
        ("rowwise-adagrad", 8),
    ]
    assert derived(night, learning_rate=0.01, epochs=9) == ("adam", 9)
    assert derived(night, preset="paper") == ("adam", 20)
    assert derived(night, {"optimizer": "adam", "epochs": 4}, init_from="yesterday") == ("adam", 4)


@pytest.mark.slow
def test_rowwise_adagrad_learns_at_its_default_rate_and_an_append_goes_on_from_its_sums(
    trained, stored, tmp_path
):
    old = trained(optimizer="rowwise-adagrad")
    ours, adams = (ncf.load(run, devices=1).history[-1]["validation"]["ndcg@10"] for run in (old, trained()))
    assert ours > 0.9 * adams
    ncf.train(day(1), tmp_path, init_from=old, append=True, **ONE | {"devices": 2, "tables": "sharded"})
    before, after = (
        stored(run)["optimizer/0.inner_states.tables.inner_state.user_table"] for run in (old, tmp_path)
    )
    assert before.shape == after.shape == (200,)
    assert after.sum() > before.sum() / 2  # the best epoch's need not be the last one's


def test_train_prints_what_it_derived_unsets_a_presets_value_and_stores_the_origins(log, command, tmp_path):
    ncf.prepare(log, tmp_path / "store")
    flags = "--preset next --user-encoder id --temperature none --factors 4 --batch-size 1024 --devices 1"
    run = tmp_path / "run"
    status, _, notes = command("train", tmp_path / "store", "--out", run, *flags.split(), "--epochs", 1)
    stored = stored_config(run)
    assert (status, stored["settings"]["temperature"], stored["origins"]["temperature"]) == (0, None, "given")
    assert "Derived: --learning-rate 0.04, " in notes
    assert ncf.load(run, devices=1)._run.config.origins == stored["origins"]


def test_none_stays_the_name_of_a_column():
    read = resolve({"time_col": "none", "events": ["none"]}, {"events": ["buy"]}).read
    assert (read.time_col, read.events) == ("none", None)


@pytest.mark.parametrize(
    ("settings", "appended"),
    [({"learning_rate": 0.003}, 0.003), ({"learning_rate": 0.01, "temperature": 0.1}, 0.003)],
)
def test_a_chain_of_appends_hands_down_its_rate_and_stores_the_one_in_use(
    trained, log, tmp_path, settings, appended
):
    old = trained(**settings, split="none", model="mf")
    for number in (1, 2):
        model = ncf.train(day(number), tmp_path / str(number), init_from=old, append=True, **ONE)
        old, stored = tmp_path / str(number), stored_config(tmp_path / str(number))
        share = model.history[0]["samples"] / 5 / len(model.split.train)
        assert model.config["learning_rate"] == appended
        assert stored["plan"]["phases"][1]["options"]["learning_rate"] == pytest.approx(
            appended * np.sqrt(share)
        )
    assert ncf.train(log, init_from=old, **ONE).config["learning_rate"] == settings["learning_rate"]


def test_compare_lists_the_settings_in_which_its_rows_differ(trained, command):
    runs = [str(trained()), str(trained(model="gmf"))]
    differences = json.loads(command("compare", *runs, "--json", "--devices", 1)[1])["differences"]
    assert differences == {"model": dict(zip(runs, ("neumf", "gmf"), strict=True))}
    assert f"--model: neumf in {runs[0]}; gmf in {runs[1]}" in repr(ncf.compare(runs, devices=1))


def test_the_help_says_what_the_presets_are_for(capsys):
    with pytest.raises(SystemExit):
        parser.build().parse_args(["train", "--help"])
    text = capsys.readouterr().out
    assert all(f"{name}:" in text for name in PRESETS)
