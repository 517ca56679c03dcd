import csv
import io
import json
import subprocess
import sys

import pytest

import ncf_jax as ncf
from ncf_jax.config.run import Config


@pytest.fixture(scope="module")
def orders(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "orders.csv"
    rows = zip(
        log.users.ids(log.pairs.users()),
        log.items.ids(log.pairs.items),
        log.pairs.times // 10**6,
        strict=True,
    )
    path.write_text("customer,product,time\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    return path


def test_from_a_file_to_recommendations_without_the_file(command, orders, tmp_path):
    store, run = tmp_path / "store", tmp_path / "run"
    assert json.loads(command("inspect", orders, "--json")[1])["interactions"] == 4000
    assert command("prepare", orders, "--out", store)[0] == 0
    flags = ["--factors", 8, "--layers", 16, 8, 4, "--batch-size", 500, "--epochs", 4, "--devices", 1]
    status, table, progress = command("train", store, "--out", run, *flags)
    assert status == 0
    assert [line.split()[0] for line in table.splitlines()[2:6]] == ["model", "95%", "to", "popularity"]
    assert [line[:9] for line in progress.splitlines() if "samples/s" in line] == [
        f"epoch {n}/4" for n in (1, 2, 3, 4)
    ]
    store.rename(tmp_path / "gone")

    result = json.loads(command("evaluate", run, "--json", "-k", 5, "--candidates", 20, "--devices", 1)[1])
    assert result["metrics"] == ncf.load(run, devices=1).evaluate(5, 20).metrics
    assert (result["protocol"]["candidates"], result["protocol"]["users"]) == (20, 200)

    (tmp_path / "block.txt").write_text("i1\ni2\n")
    (tmp_path / "items.csv").write_text("item_id,title\n" + "".join(f"i{n},Film {n}\n" for n in range(120)))
    flags = [
        "--users",
        "u1",
        "u2",
        "-k",
        3,
        "--block",
        tmp_path / "block.txt",
        "--titles",
        tmp_path / "items.csv",
        "--devices",
        1,
    ]
    rows = list(csv.DictReader(io.StringIO(command("recommend", run, *flags)[1])))
    assert [row["item"] for row in rows] == ncf.load(run, devices=1).recommend(
        ["u1", "u2"], 3, block=["i1", "i2"]
    )["item"]
    assert [row["title"] for row in rows] == [f"Film {row['item'][1:]}" for row in rows]
    assert len(json.loads(command("recommend", run, *flags, "--json")[1])["recommendations"]) == 6
    assert json.loads(command("export", run, "--json")[1])["items"] == 120


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train missing.csv --out run", "missing.csv"),
        ("train --out run --epochs many", "--epochs must be a whole number"),
        ("train --out run --learning-rate nan", "--learning-rate must be a number"),
        ("train --out run --model deep", "one of neumf, gmf, mlp, mf"),
        ("train --out run --layers 63 8", "must be even"),
        ("train --out run --batch-size 4", "at least 5"),
        ("train --out run --optimizer sgd", "needs a --learning-rate"),
        ("train --out run --devices 9", "more than the 8 here"),
        ("train --out run --candidates given", "no given candidates"),
        ("train --out run --value-weights log", "--value-col"),
        ("train --out run --processes 2", "--coordinator"),
        ("train --out run --epoch 2", "--epoch"),
        ("train sparse.csv --out run", "too sparse to split"),
        ("train", "--out"),
        ("evaluate run", "does not exist"),
        ("recommend .", "not a run"),
        ("", "COMMAND"),
    ],
)
def test_a_mistake_gives_one_message_and_exit_2(command, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sparse.csv").write_text("user,item\na,x\nb,y\n")
    status, output, errors = command(*arguments.split(), *["--quiet"] * bool(arguments))
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("error: ")
    assert words in errors
    assert not (tmp_path / "run").exists()


def test_warnings_are_lines_on_stderr(command, trained):
    status, output, errors = command("recommend", trained(), "--users", "who", "--json", "--devices", 1)
    assert (status, errors[:9]) == (0, "warning: ")
    assert json.loads(output)["recommendations"][0]["source"] == "popular"


def test_help_and_import_do_not_start_jax_or_change_the_environment():
    script = (
        "import contextlib, os, sys; before = dict(os.environ)\n"
        "from ncf_jax.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "print({'jax', 'numpy', 'duckdb'} & set(sys.modules), before == os.environ)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--batch-size" in output
    assert output.endswith("set() True\n")


def test_every_public_name_exists():
    assert all(getattr(ncf, name) for name in ncf.__all__)
    with pytest.raises(ncf.ConfigError, match="Did you mean 'epochs'"):
        ncf.train(epoch=3)


def test_a_preset_only_sets_defaults_and_the_rate_follows_the_batch():
    paper = Config.resolve({"preset": "paper", "factors": 16}).flat()
    assert [paper[name] for name in ("factors", "layers", "batch_size", "learning_rate", "tables")] == [
        16,
        (64, 32, 16, 8),
        256,
        0.001,
        "dense",
    ]
    larger = Config.resolve({"preset": "paper", "batch_size": 1024}).train
    assert (larger.learning_rate, larger.warmup > 0) == (0.002, True)
    chosen = Config.resolve({"preset": "paper", "batch_size": 1024, "learning_rate": 0.5}).train
    assert (chosen.learning_rate, chosen.warmup) == (0.5, 0)
