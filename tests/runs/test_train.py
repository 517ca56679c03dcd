"""Whole runs through the Python interface."""

import gc
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import ncf_jax as ncf
from ncf_jax.runs.folder import Run


def assert_same(first, second, atol):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=atol, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "gmf"},
        {"model": "mlp", "layers": (64, 32, 16), "epochs": 10},
        {"model": "mf", "loss": "bpr"},
        {
            "model": "mf",
            "loss": "softmax",
            "negatives": 0,
            "shared_negatives": 32,
            "popularity_power": 0.5,
            "batch_size": 100,
        },
        {"optimizer": "adagrad", "learning_rate": 0.2, "tables": "sparse"},
        {"data_memory": 1e-5},
    ],
    ids=str,
)
def test_the_planted_structure_is_learnt(trained, settings):
    result = ncf.load(trained(**{"learning_rate": 0.03} | settings), devices=1).evaluate()
    assert result["ndcg@10"] > 1.5 * result.popularity["ndcg@10"]


@pytest.mark.parametrize(
    ("tables", "devices"), [("dense", 2), ("dense", 8), ("sparse", 3), ("sharded", 2), ("sharded", 8)]
)
def test_any_number_of_devices_trains_the_same_weights_with_dropout(trained, stored, tables, devices):
    alone = trained(dropout=0.2, tables="dense" if tables == "dense" else "sparse")
    assert_same(stored(trained(dropout=0.2, tables=tables, devices=devices)), stored(alone), atol=2e-4)


def test_dropout_and_the_seed_change_the_weights(trained, stored):
    plain = stored(trained(tables="dense"))["params/user_table"]
    for settings in ({"dropout": 0.2}, {"seed": 1}):
        assert np.abs(stored(trained(tables="dense", **settings))["params/user_table"] - plain).max() > 0.01


def test_the_log_has_a_line_for_each_epoch(trained):
    lines = [json.loads(line) for line in (trained() / "metrics.jsonl").read_text().splitlines()]
    assert [(line["phase"], line["epoch"]) for line in lines] == [("sgd", n) for n in (1, 2, 3, 4)]
    assert {(line["samples"], line["devices"], line["tables"]) for line in lines} == {(3600 * 5, 1, "dense")}
    assert lines[-1]["loss"] < lines[0]["loss"] < np.log(2)
    assert lines == ncf.load(trained(), devices=1).history


def test_validation_stops_training_and_chooses_the_checkpoint(log, small, tmp_path):
    seen = []
    settings = small | {"epochs": 40, "patience": 3, "learning_rate": 0.1, "l2": 0}
    model = ncf.train(log, tmp_path, on_epoch=seen.append, **settings)
    scores = [epoch["validation"]["ndcg@10"] for epoch in seen]
    assert len(scores) == np.argmax(scores) + 1 + 3 < 40
    assert model.evaluate(on="validation")["ndcg@10"] == pytest.approx(max(scores))
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3


def test_test_data_chooses_nothing(log, small, stored, tmp_path):
    users, items = np.array(list(log.users))[log.pairs.users()], np.array(list(log.items))[log.pairs.items]
    rows = [f"{user},{item}\n" for user, item in zip(users, items, strict=True)]
    histories = []
    for name, start in (("a", 0), ("b", 10)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.csv").write_text(
            "user,item\n" + "".join(row for n, row in enumerate(rows) if n % 10)
        )
        (tmp_path / name / "test.csv").write_text("user,item\n" + "".join(rows[start::20]))
        model = ncf.train(tmp_path / name, tmp_path / f"run-{name}", **small)
        histories.append([epoch["validation"] for epoch in model.history])
    assert histories[0] == histories[1]
    assert_same(stored(tmp_path / "run-a"), stored(tmp_path / "run-b"), atol=0)


def test_without_a_split_the_model_is_the_last_checkpoint(trained):
    model = ncf.load(trained(split="none"), devices=1)
    assert "last checkpoint" in repr(model)
    with pytest.raises(ncf.DataError, match="no test data"):
        model.evaluate()


def test_a_user_who_has_seen_everything_trains_and_gets_an_empty_list(small):
    model = ncf.train(np.array([[0, 0], [0, 1], [0, 2], [1, 0]]), split="none", **small)
    assert np.isfinite(model.history[-1]["loss"])
    assert model.recommend()["user"] == ["1", "1"]


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(log, small, tmp_path):
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {80: 1e30}))
    with pytest.raises(ncf.TrainingError, match="epoch 3.*--learning-rate"):
        ncf.train(log, tmp_path, optimizer=optimizer, **small)
    model = ncf.load(tmp_path, checkpoint="checkpoints/step-0000000072", devices=1)
    assert len(model.history) == 2
    assert np.isfinite(model.score("u1", "i1"))


@pytest.mark.parametrize(
    ("settings", "flag"),
    [({"factors": 10**8, "batch_size": 5}, "--factors"), ({"shared_negatives": 10**7}, "--shared-negatives")],
)
def test_a_model_that_cannot_fit_is_refused_before_anything_is_written(log, tmp_path, settings, flag):
    with pytest.raises(ncf.TrainingError, match="GB per device.*Lower " + flag):
        ncf.train(log, tmp_path / "run", devices=1, **settings)
    assert not (tmp_path / "run").exists()


def test_auto_shards_touched_rows_over_several_devices(trained):
    run = trained(tables="auto", batch_size=50, epochs=1, devices=2)
    assert json.loads((run / "metrics.jsonl").read_text())["tables"] == "sharded"


def test_training_again_and_again_keeps_no_programs(log, small):
    def programs():
        ncf.train(log, **small | {"epochs": 1}).recommend("u1")
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert programs() >= programs()


def test_exhausted_memory_is_explained(log, small, tmp_path):
    with pytest.raises(ncf.TrainingError, match="Memory ran out"):
        ncf.train(
            log,
            tmp_path,
            on_epoch=lambda _: nn.zeros_init()(None, (2**23, 2**23)).block_until_ready(),
            **small,
        )
    assert len(ncf.load(tmp_path, checkpoint="checkpoints/step-0000000036", devices=1).history) == 1


@pytest.mark.parametrize(("refit", "samples"), [(True, 3800 * 5), ("all", 4000 * 5)])
def test_a_refit_trains_the_chosen_epochs_on_more_rows(trained, refit, samples):
    model = ncf.load(trained(refit=refit, recency=True), devices=1)
    search, again = model.history[:4], model.history[4:]
    assert len(again) == max(search, key=lambda epoch: epoch["validation"]["ndcg@10"])["epoch"]
    assert {(epoch["samples"], epoch["refit"]) for epoch in again} == {(samples, True)}
    best = max(epoch["validation"]["ndcg@10"] for epoch in search)
    assert model.evaluate(on="validation")["ndcg@10"] == pytest.approx(best)
    if refit == "all":
        with pytest.raises(ncf.DataError, match="refit"):
            model.evaluate()
    else:
        assert "refit on train + validation" in model.evaluate().protocol["checkpoint"]


class Gated(nn.Module):
    user_width: int = 6
    item_width: int = 4
    squash: bool = False
    dropout: float = 0.1

    @nn.compact
    def __call__(self, user, items, train):
        gate = nn.Dropout(self.dropout, deterministic=not train)(nn.Dense(self.item_width)(user))
        return items @ (nn.tanh(3 * gate) if self.squash else gate)


def hinge(positive, negatives):
    return nn.relu(1 + negatives - positive).mean()


@pytest.mark.parametrize("tables", ["dense", "sparse", "sharded"])
def test_own_scorer_loss_and_optimizer_train_resume_and_recommend(log, small, stored, tmp_path, tables):
    own = small | {
        "model": Gated(),
        "loss": hinge,
        "optimizer": optax.adamax(0.05),
        "tables": tables,
        "devices": 2,
    }
    ncf.train(log, tmp_path / "whole", **own)
    ncf.train(log, tmp_path / "broken", **own | {"epochs": 2})
    ncf.train(log, tmp_path / "broken", **own)
    assert_same(stored(tmp_path / "broken"), stored(tmp_path / "whole"), atol=0)
    model = ncf.load(tmp_path / "broken", model=Gated(), devices=2)
    result = model.evaluate()
    assert result["ndcg@10"] > result.popularity["ndcg@10"]
    assert len(model.recommend("u1", 5)) == 5


def test_own_code_must_be_passed_again_and_must_be_the_same(trained, log, tmp_path):
    own = {"model": Gated(), "loss": hinge, "optimizer": optax.adam(0.05), "devices": 1}
    run = shutil.copytree(trained(**own), tmp_path / "run")
    with pytest.raises(ncf.ConfigError, match=r"Gated.*pass it again"):
        ncf.load(run)
    with pytest.raises(ncf.ConfigError, match="does not behave"):
        ncf.load(run, model=Gated(squash=True))
    with pytest.raises(ncf.ConfigError, match="optimizer= does not behave"):
        ncf.train(log, run, **own | {"optimizer": optax.adam(0.01)})
    with pytest.raises(ncf.ConfigError, match="own loss"):
        ncf.train(log, run, **own | {"loss": None})


def test_resuming_checks_training_mode_where_the_run_has_a_signature_of_it(trained, log, tmp_path):
    own = {"model": Gated(), "loss": hinge, "optimizer": optax.adam(0.05), "devices": 1}
    run, other = (
        shutil.copytree(trained(**own), tmp_path / "run"),
        {"model": Gated(dropout=0.4), "quiet": True},
    )
    with pytest.raises(ncf.ConfigError, match="model= does not behave"):
        ncf.train(log, run, **own | other)
    ncf.load(run, model=other["model"], devices=1)

    older = Run.open(run)
    del older.custom["model"]["training"], older.custom["model"]["losses"]
    older.save()
    assert len(ncf.train(log, run, **own | other).history) == 4


def test_bfloat16_trains_nearly_the_same_model_and_stores_float32(trained, stored):
    exact, rough = stored(trained()), stored(trained(precision="bfloat16"))
    assert {values.dtype for values in rough.values()} == {np.dtype("float32"), np.dtype("int32")}
    assert 0 < np.abs(rough["params/item_table"] - exact["params/item_table"]).mean() < 0.01


def test_tensorboard_logs_agree_with_the_metrics_after_a_resume(trained, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    run = shutil.copytree(trained(), tmp_path / "run")
    ncf.train(out=run, epochs=5, tensorboard=True, devices=1, quiet=True)
    history = ncf.train(out=run, epochs=6, devices=1, quiet=True).history
    content, losses = next((run / "tensorboard").iterdir()).read_bytes(), []
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        losses += [value.simple_value for value in event.summary.value if value.tag == "train/loss"]
    assert losses == pytest.approx([epoch["loss"] for epoch in history])
