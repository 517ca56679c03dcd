"""The manual's examples and links, the notebook and the experiments that have a small size."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pandas
import pytest

import ncf_jax as ncf
from ncf_jax.cli import parser

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "\nncf " in page.read_text()]


def blocks(language, page="README.md"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def experiment(script, *arguments):
    command = [sys.executable, ROOT / "experiments" / script, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def write_orders(log):
    events = log.entries
    columns = {"user": log.users.ids(events.users()), "item": log.items.ids(events.items)}
    pandas.DataFrame(columns | {"time": events.times // 10**6}).to_csv("orders.csv", index=False)


@pytest.fixture
def orders(tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    write_orders(log)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The files that the recipes name."""
    monkeypatch.chdir(tmp_path)
    write_orders(log := ncf.demo(200, 120, 4000, repeats=0.5))
    Path("in-stock.txt").write_text("\n".join(list(log.items)[::2]))
    Path("clicks.csv").write_text("user,item\nvisitor,i3\nvisitor,i9\n")
    Path("products.csv").write_text("item,brand\n" + "".join(f"i{n},b{n % 10}\n" for n in range(120)))
    Path("arrivals.csv").write_text("item,brand\nkettle,b1\nmug,b2\n")
    Path("arrivals.txt").write_text("kettle\nmug\n")


@pytest.mark.filterwarnings("ignore:The lists have collapsed", "ignore:The model is")
def test_the_readme_and_the_recipes(shop, command, monkeypatch):
    names = {}
    for name in ("train", "load"):  # so that all the examples share their compiled programs
        monkeypatch.setattr(ncf, name, partial(getattr(ncf, name), devices=1))
    for page in ("README.md", "docs/recipes.md"):
        for line in re.findall("^ncf (.*)", "".join(blocks("sh", page)), re.MULTILINE):
            devices = [] if line.startswith("inspect") else ["--devices", 1]
            status, _, error = command(*shlex.split(line, comments=True), *devices)
            assert status == 0, error
        exec("\n".join(blocks("python", page)), names)
    assert names["state"].step == 1

    def pairs(frame):
        return set(zip(frame["user"], frame["item"], strict=True))

    had, first = pairs(pandas.read_csv("orders.csv")), pandas.read_csv("candidates.csv")
    assert first["user"].value_counts().tolist() == [10] * 200
    daily = pandas.read_parquet("candidates.parquet")
    assert set(daily["item"]) == set(Path("in-stock.txt").read_text().split())
    assert not (pairs(first) | pairs(daily)) & had

    again = pandas.read_csv("again.csv")
    assert pairs(again.query("reason == 'bought before'")) == pairs(again) & had != set()

    visitors = pandas.read_csv("visitors.csv")
    assert set(visitors["source"]) == {"history"}
    assert visitors["item"].tolist() == names["lists"]["item"]

    assert pairs(pandas.read_csv("new.csv")) == {(user, new) for user, _ in had for new in ("kettle", "mug")}
    assert all(row in Path("table.md").read_text() for row in ("runs/a", "runs/mf", "popularity"))


@pytest.mark.parametrize(
    "page",
    [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "experiments/README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!http)(.+?)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall("^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_commands_have_flags_that_exist(page):
    for block in blocks("(?:sh|console)", page):
        for line in re.findall(r"^(?:\$ |srun )?ncf (.*)", block.replace("\\\n", " "), re.MULTILINE):
            parser.build().parse_args(shlex.split(line.removesuffix("[flags]"), comments=True))


def test_the_reference_is_what_the_docstrings_say(capsys):
    runpy.run_path(str(ROOT / "docs/make_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/reference.md").read_text(), "run docs/make_reference.py"


@pytest.mark.experiments
def test_the_tutorial(tmp_path):
    code = "\n".join([*blocks("python", "docs/extending.md"), "print(ncf.load('runs/kept'))"])
    assert "a state at step" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)


@pytest.mark.experiments
def test_the_notebook():
    cells = json.loads((ROOT / "experiments/quickstart.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    code.append(
        "assert len(losses) == state.step == 4 * len(loader)\n"
        "for each in (model.evaluate(), mine.evaluate(), attentive.evaluate(), by_hand.evaluate()):\n"
        "    print(each['ndcg@10'] > 2 * each.popularity['ndcg@10'], each._repr_html_()[:7])"
    )
    environment = os.environ | {"MPLBACKEND": "agg", "XLA_FLAGS": ""}
    output = subprocess.check_output([sys.executable, "-c", "\n".join(code)], env=environment, text=True)
    assert output == "True <table>\n" * 4


def test_a_frame_is_read_in_a_notebook_without_ipywidgets():
    # What DuckDB takes for Jupyter: no script, and an IPython whose config names a kernel.
    code = """if True:
        import sys, types, pandas, ncf_jax as ncf
        sys.modules["ipywidgets"] = None
        sys.modules["IPython"] = ipython = types.ModuleType("IPython")
        ipython.get_ipython = lambda: types.SimpleNamespace(config={"IPKernelApp": {}})
        print(list(ncf.read(pandas.DataFrame({"user": ["a", "b"], "item": ["x", "y"]})).users))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['a', 'b']\n"


@pytest.mark.experiments
def test_both_rings_train_what_pmean_does_and_send_what_theory_says():
    rows = [
        line.split(" | ")
        for line in experiment("allreduce.py", "--devices", 3, "--steps", 2).splitlines()[2:5]
    ]
    assert [row[1] for row in rows] == ["pmean", "naive_ring", "ring"]
    assert [float(row[2]) for row in rows] == pytest.approx([float(row[3]) for row in rows], rel=0.01)


@pytest.mark.experiments
def test_tuning_resumes_and_ends_with_a_command_that_works(orders, command):
    flags = [
        "orders.csv",
        "--out",
        "a study",
        "--set",
        "model=mf",
        "factors=8",
        "negatives=2",
        "epochs=2",
        "devices=1",
    ]
    experiment("tune.py", *flags, "--trials", 1)
    winner = experiment("tune.py", *flags, "--trials", 2)
    assert Path("a study/study.log").read_text().count('"datetime_complete"') == 2
    assert command(*shlex.split(winner)[1:])[0] == 0
    assert ncf.load("a study/winner", devices=1).config["factors"] == 8


@pytest.mark.experiments
def test_the_gpu_check_runs_small_on_a_cpu():
    cases = "least squares", "dense, bfloat16", "re-ranker"
    output = experiment("gpu.py", "--small", *["--no-peers"] * (not find_spec("torch")), "--cases", *cases)
    assert output.count("| yes |") == len(cases)
    assert re.search(r"\| ncf_jax, least squares \|[ |]* [\d,]+ \|", output)
    assert re.search(r"\| ncf_jax, bfloat16.* \| [\d,]+ \|", output)
    assert ("| PyTorch" in output) == bool(find_spec("torch"))


@pytest.mark.experiments
def test_the_gpu_check_fails_when_its_peer_crashes(tmp_path, monkeypatch, capfd):
    (tmp_path / "torch.py").write_text("raise SystemExit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(subprocess.CalledProcessError):
        experiment("gpu.py", "--small", "--cases", "least squares")
    assert "PyTorch, bfloat16, fused Adam crashed" in capfd.readouterr().err


@pytest.mark.experiments
@pytest.mark.skipif(
    not (find_spec("implicit") and find_spec("irspack")), reason="needs the extra experiments"
)
def test_least_squares_is_timed_beside_peers_that_are_tuned_once(orders):
    flags = "--scale", 0, "--only", "quality", "--rounds", 1, "--iterations", 4, "--tuning-iterations", 2
    arguments = "benchmark.py", "orders.csv", "--least-squares", *flags

    def best_figures():
        rows = (line.split(" | ") for line in experiment(*arguments).splitlines() if "| factors" in line)
        return {row[0].strip("| "): float(row[2]) for row in rows}

    def cached():
        return {path: path.stat().st_mtime_ns for path in Path("runs").glob("*/*/peers-*/*.json")}

    figures, fits = best_figures(), cached()
    assert figures.keys() == {"ncf_jax", "implicit", "irspack"}
    assert min(figures.values()) > 0.7 * max(figures.values())
    assert len(fits) >= 10
    assert (best_figures(), cached()) == (figures, fits)
    assert Path("runs/least-squares/least-squares.png").exists()


@pytest.mark.experiments
def test_a_small_night_lists_for_everyone_and_is_not_timed_twice(tmp_path):
    arguments = "night.py", "--scale", 0.0005, "--out", tmp_path
    table, out = experiment(*arguments), tmp_path / "scale-0.0005"
    users = set()
    for events, lists in (("log.csv", "lists.parquet"), ("day.csv", "next-lists.parquet")):
        users |= set(pandas.read_csv(out / events)["user"])
        assert pandas.read_parquet(out / lists)["user"].value_counts().to_dict() == dict.fromkeys(users, 100)

    day = pandas.read_csv(out / "day.csv")
    found = day.merge(pandas.read_parquet(out / "lists.parquet"))
    assert f"| {(found['rank'] <= 10).sum() / len(day):.4f} | {len(found) / len(day):.4f} |" in table
    assert experiment(*arguments) == table


@pytest.mark.experiments
def test_the_benchmark_times_the_other_trees_code(orders, tmp_path):
    (tmp_path / "other/ncf_jax").mkdir(parents=True)
    (tmp_path / "other/ncf_jax/__init__.py").touch()
    profile = json.dumps({"samples_per_second": 1000, "tables": "dense"})
    (tmp_path / "other/ncf_jax/__main__.py").write_text(f"print({profile!r})")
    output = experiment(
        "benchmark.py", "orders.csv", "--only", "batch-4096", "--rounds", 1, "--against", "other"
    )
    ours, theirs = (line.split(" | ") for line in output.splitlines() if line.startswith("| batch-4096"))
    assert theirs[1:4] == ["the other tree", "dense Adam", "1,000"]
    assert float(ours[5]) == pytest.approx(int(ours[3].replace(",", "")) / 1000, abs=0.01)
