import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import ncf_jax as ncf
from ncf_jax.cli import parser
from ncf_jax.cli.main import describe_collective_failure, main
from ncf_jax.config.derived import resolve
from ncf_jax.config.presets import Size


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
    assert [line.split()[0] for line in table.splitlines()[2:7]] == [
        "model",
        "95%",
        "to",
        "first",
        "popularity",
    ]
    assert [line[:9] for line in progress.splitlines() if "  val " in line] == ["least squ"] + [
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
        (f"train --out run --factors {10**30}", "--factors is too large"),
        (f"train --out run --layers 16 {10**30}", "--layers is too large"),
        (f"train --out run -k {10**30}", "-k is too large"),
        ("train --out run --data-memory 1e308", "--data-memory is too large"),
        pytest.param(f"train --out run --l2 {10**400}", "--l2 must be a number", id="beyond a float"),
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


def test_large_settings_that_can_work_are_accepted():
    given = {"k": 10**9, "split_seed": 2**63 - 1, "patience": sys.maxsize, "min_value": -1e99}
    assert given.items() <= resolve(given).flat().items()


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="this system has no /dev/full")
@pytest.mark.parametrize("arguments", [["--version"], ["recommend"], ["recommend", "--json"]])
def test_a_full_disk_behind_stdout_gives_one_message(trained, monkeypatch, capsys, arguments):
    if "recommend" in arguments:
        arguments = [*arguments, str(trained()), "--users", "u1", "--devices", "1", "--quiet"]
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", full)
        assert main(arguments) == 2
    errors = capsys.readouterr().err
    assert errors.count("\n") == 1, errors
    assert "No space left on device" in errors


def test_text_that_stdout_cannot_encode_gives_one_message(tmp_path, monkeypatch, capsys):
    (tmp_path / "log.csv").write_text("用户,商品\na,b\n", encoding="utf-8")
    with (tmp_path / "out").open("w", encoding="ascii") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        assert main(["inspect", str(tmp_path / "log.csv")]) == 2
    assert "cannot be written in ascii" in capsys.readouterr().err


def test_sigterm_leaves_no_unfinished_files(orders, tmp_path):
    # The signal comes when the store is written and the reader's workspace is still there.
    script = (
        "import signal; from ncf_jax import files; from ncf_jax.cli.main import main\n"
        "files.flush = lambda *_, **__: signal.raise_signal(signal.SIGTERM)\n"
        "main()"
    )
    command = [sys.executable, "-c", script, "prepare", orders, "--out", tmp_path / "store"]
    assert subprocess.call(command, env=os.environ | {"TMPDIR": str(tmp_path)}) == -signal.SIGTERM
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "preallocate"), [("evaluate", "false"), ("profile", None)])
def test_only_training_reserves_a_gpus_memory(command, monkeypatch, name, preallocate):
    from ncf_jax.cli import commands

    def report(**flags):
        return commands.Result({"preallocate": os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE")}, "")

    monkeypatch.setattr(commands, name, report)
    monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": ""})
    monkeypatch.delitem(sys.modules, "jax")  # as when the command starts
    assert json.loads(command(name, "somewhere", "--json")[1]) == {"preallocate": preallocate}


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("Gloo all-reduce failed: Connection closed by peer [127.0.0.1]:4711", "Lost another process"),
        ("NCCL operation failed: remote process exited or there was a network error", "Lost another process"),
        ("NCCL operation failed: unhandled cuda error.\nCuda failure 2 'out of memory'", "out of memory"),
        ("NCCL operation failed: invalid usage. Duplicate GPU detected", "NCCL_DEBUG=INFO"),
    ],
)
def test_a_fault_of_nccl_is_told_from_a_lost_process(error, words):
    message = describe_collective_failure(error)
    assert words in message
    assert ("Lost" in message) == ("Lost" in words)


def test_help_and_import_do_not_start_jax_or_change_the_environment():
    script = (
        "import contextlib, os, sys; before = dict(os.environ)\n"
        "from ncf_jax.cli.main import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help-all'])\n"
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
    paper = resolve({"preset": "paper", "factors": 16}).flat()
    assert [paper[name] for name in ("factors", "layers", "batch_size", "learning_rate", "tables")] == [
        16,
        (64, 32, 16, 8),
        256,
        0.001,
        "dense",
    ]
    larger = resolve({"preset": "paper", "batch_size": 1024}).train
    assert (larger.learning_rate, larger.warmup > 0) == (0.002, True)
    chosen = resolve({"preset": "paper", "batch_size": 1024, "learning_rate": 0.5}).train
    assert (chosen.learning_rate, chosen.warmup) == (0.5, 0)


def test_the_default_batch_grows_with_the_run_unless_a_rate_was_chosen_for_it():
    def batch(pairs, own=(), **given):
        return resolve({"start": "random"} | given, size=Size(1000, 1000, pairs), own=own).train.batch_size

    assert [batch(pairs) for pairs in (10**3, 10**5, 4 * 10**5, 10**6, 10**8)] == [
        8192,
        8192,
        16384,
        65536,
        65536,
    ]
    assert (
        batch(10**6, epochs=2) == batch(10**6, learning_rate=0.01) == batch(10**6, own=["optimizer"]) == 8192
    )


def test_a_named_checkpoint_serves_where_the_last_is_damaged(command, trained, tmp_path):
    run = shutil.copytree(trained(split="random", validation_share=0), tmp_path / "run")
    *_, earlier, last = sorted((run / "checkpoints").glob("step-*"))
    (last / "checkpoint.json").write_text("")
    name = f"checkpoints/{earlier.name}"
    for verb in ("recommend", "similar", "evaluate", "export"):
        assert command(verb, run)[0] == 2
        assert command(verb, run, "--checkpoint", name, "--json")[0] == 0
    output = command("recommend", run, "--checkpoint", name, "--json", "--users", "u1", "--devices", 1)[1]
    assert json.loads(output)["recommendations"] == list(
        ncf.load(run, checkpoint=name, devices=1).recommend("u1")
    )


def test_a_repeated_flag_adds_its_names():
    flags = parser.build().parse_args(
        ["recommend", "run", "--where", "a=1", "b=2", "--users", "x", "--where", "c=3", "--users", "y"]
    )
    assert (flags.where, flags.users) == (["a=1", "b=2", "c=3"], ["x", "y"])


def test_the_help_of_train_has_a_dozen_flags_and_names_the_way_to_all(command, capsys):
    shown = {}
    for name in ("--help", "--help-all"):
        with pytest.raises(SystemExit, match="0"):
            command("train", name)
        shown[name] = {
            line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  --")
        }
    assert len(shown["--help"] - {"--help-all"}) == 12
    assert {"--help-all", "--out"} < shown["--help"] < shown["--help-all"]
    assert {"--batch-size", "--reranker"} < shown["--help-all"]
