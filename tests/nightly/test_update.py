import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ncf_jax as ncf
from ncf_jax import files
from ncf_jax.data import merging
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.nightly.chain import Chain
from ncf_jax.nightly.erasure import Erased
from ncf_jax.runs.folder import Run

ONE = {"devices": 1, "quiet": True}
LINK, SECOND = Path("runs/current"), "current-2024-02-19"
MANUAL = (Path(__file__).parents[2] / "docs/nightly.md").read_text()
FORMATS = Path(__file__).parents[1] / "formats"


def runs():
    return sorted(path.name for path in Path("runs").glob("[!.]*") if not path.is_symlink())


def test_an_update_is_a_new_run_on_the_whole_log_from_the_old_factors(begun, updated, orders):
    assert (updated / LINK).readlink() == Path(SECOND)
    assert files.checksums(updated / "runs/first") == files.checksums(begun / "runs/first")
    model, run = ncf.load(updated / LINK, devices=1), Run.open(updated / LINK)
    assert model.split.fingerprint() == ncf.split(orders(*range(50))).fingerprint()
    assert (model.config["factors"], model.config["epochs"], model.config["rerank"]) == (8, 0, True)
    assert "least-squares/" in run.lineage.sources["solved"]["model"]
    assert run.plan.phase("least-squares").options["is_warm"]
    assert files.checksums(run.path / "reranker") != files.checksums(begun / "runs/first/reranker")


def test_the_record_has_the_first_run_and_the_day(updated, command):
    first, day = json.loads(command("status", updated / LINK, "--json")[1])["days"]
    assert (first["run"], day["run"], day["date"]) == ("first", SECOND, "2024-02-19")
    assert min(first["foresight"], day["foresight"]) > 0.8
    assert day["ndcg"] == pytest.approx(
        ncf.load(updated / LINK, devices=1).evaluate(keep_seen=True)["ndcg@10"], abs=1e-6
    )
    assert "2024-02-19" in command("status", updated / LINK)[1]


def test_copies_other_formats_and_empty_days_are_nothing_new(updated, enter, orders):
    enter(updated)
    shutil.copy("exports/49.csv", "exports/49 (1).csv")
    assert not ncf.update(LINK, "exports", **ONE).is_new
    orders(55).to_csv("exports/sunday.csv", index=False)
    with pytest.warns(ncf.NcfWarning, match="is empty"):
        assert not ncf.update(LINK, "exports", **ONE).is_new
    assert not ncf.update(LINK, orders(47, 49), **ONE).is_new
    for name in ("again.csv", "again (1).csv"):  # two new files with one content
        orders(47, 49).to_csv(f"exports/{name}", index=False)
    assert not ncf.update(LINK, "exports", **ONE).is_new
    assert runs() == [SECOND, "first"]


def test_a_refused_day_can_be_replaced_or_forced_and_a_killed_update_goes_on(
    updated, enter, orders, command, monkeypatch
):
    enter(updated)
    orders(50).assign(item="article-new").to_csv("exports/50.csv", index=False)
    status, out, _ = command("update", LINK, "exports", "--devices", 1)
    assert (status, "--force" in out, LINK.readlink()) == (1, True, Path(SECOND))

    orders(50).to_csv("exports/50.csv", index=False)
    pd.concat([orders(52)] * 8).to_csv("exports/52.csv", index=False)
    arguments = "update", LINK, "--force", "exports", "--devices", 1

    def kill(*_):
        raise KeyboardInterrupt

    for place in ("Run.save_split", "Run.log", "Chain.add", "Chain.point_at"):
        with monkeypatch.context() as patch:
            patch.setattr(globals()[place.split(".")[0]], place.split(".")[1], kill)
            assert command(*arguments)[0] == 130
        assert LINK.readlink() == Path(SECOND)
        if place == "Run.log":
            monkeypatch.setattr(merging, "merged", None)  # from here on, the unfinished run has the data
    assert command(*arguments)[0] == 0
    assert runs() == [SECOND, "current-2024-02-22", "first"]
    assert [path.name for path in Path("runs").glob(".*/*")] == ["lock"]
    record = ncf.status(LINK)
    assert record["date"][1:] == ["2024-02-19", "2024-02-20", "2024-02-22"]
    assert re.match("Forced: 2024-02-22 has .* No row is dated 2024-02-21", record["remarks"][-1])


def test_a_second_update_at_once_and_what_is_no_link_are_refused(updated, enter):
    enter(updated)
    with Chain.open(LINK), pytest.raises(ncf.StorageError, match="Another process is updating"):
        ncf.update(LINK.absolute(), "exports", **ONE)
    with pytest.raises(ncf.StorageError, match="ln -s first .*runs/current"):
        ncf.update("runs/first", "exports", **ONE)
    with pytest.raises(ncf.StorageError, match="does not exist. Begin with"):
        ncf.update("runs/typo", "exports", **ONE)
    with Chain.open(LINK) as chain, pytest.raises(ncf.StorageError, match="was changed during the update"):
        subprocess.run(["ln", "-sfn", "first", LINK], check=True) and chain.point_at(Path("runs") / SECOND)


def test_keep_deletes_only_older_runs_of_the_chain_that_have_no_other_use(updated, enter):
    enter(updated)
    shutil.copytree("runs/first", "runs/a-copy")
    shutil.copytree(f"runs/{SECOND}", "runs/current-2024-02-18")
    everything = runs()
    assert ncf.update(LINK, keep=2, **ONE).deleted == []
    Path("runs/stable").symlink_to("first")
    assert ncf.update(LINK, keep=1, **ONE).deleted == []
    assert ncf.update("runs/stable", keep=1, **ONE).deleted == []
    Path("runs/stable").unlink()
    Path("runs/first/notes.txt").touch()
    with pytest.warns(ncf.NcfWarning, match="holds notes.txt"):
        ncf.update(LINK, keep=1, **ONE)
    assert runs() == everything
    Path("runs/first/notes.txt").unlink()
    assert [path.name for path in ncf.update(LINK, keep=1, **ONE).deleted] == ["first"]
    assert runs() == everything[:-1]


def test_after_a_rollback_keep_spares_the_run_to_fall_back_on(updated, enter, orders):
    enter(updated)
    subprocess.run(["ln", "-sfn", "first", LINK], check=True)
    orders(50).to_csv("exports/50.csv", index=False)
    assert [path.name for path in ncf.update(LINK, "exports", keep=2, **ONE).deleted] == [SECOND]
    assert Path("runs/first").is_dir()


def holders(folder, text):
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_the_manuals_recipes_erase_for_good(updated, enter, orders, command):
    enter(updated)
    orders(50).to_csv("exports/50.csv", index=False)
    Path("erase.txt").write_text("\ufeffcustomer-007\r\ncustomer-008\r\n")
    _, night, erasure = (
        block.splitlines() for block in re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[:3]
    )
    assert all(line in MANUAL.partition("```cron")[2] for line in night)
    status, out, _ = command(*shlex.split(erasure[0])[1:], "--devices", 1)
    assert (status, out.count("Still holds")) == (0, 2)
    assert holders("runs/first", "customer-007")
    assert not holders(LINK, "customer-007")
    assert not Run.open(LINK).lineage.sources

    shutil.copytree("runs/first", "runs/anew")
    subprocess.run(["ln", "-sfn", "anew", LINK], check=True)
    with Chain.open(LINK) as chain:
        assert not Erased.of(chain.erased(), {}).keeps("users", Vocabulary.of(["customer-007"])).any()
    shutil.rmtree("runs/anew")

    # Neither a rollback nor an export that is read again brings them back.
    subprocess.run(["ln", "-sfn", SECOND, LINK], check=True)
    orders(*range(49)).to_parquet("exports/history.parquet")
    for line in (night[0], *erasure[1:]):
        status, out, notes = command(*shlex.split(line, comments=True)[1:], "--devices", 1)
        assert status == 0, out + notes
    assert runs() == ["current-2024-02-20"]
    assert not holders("runs", "customer-007")
    rows = orders(*range(51))
    rest = rows[~rows.user.isin(["customer-007", "customer-008"])]
    assert Run.open(LINK).split().fingerprint() == ncf.split(rest).fingerprint()
    assert pd.read_parquet("lists.parquet").user.nunique() == 118


def test_erased_ids_leave_the_features_and_the_negative_events(orders, tmp_path):
    rows, link = orders(*range(6)), tmp_path / "links/current"
    rows.loc[len(rows)] = ["only-returns", "article-00", rows.time[0], -1]
    items = pd.DataFrame({"item": rows.item.unique()})
    items["brand"] = np.where(items.item.isin(["article-00", "article-01"]), "recalled", "other")
    settings = {"model": "mf", "factors": 4, "epochs": 1, "split": "none", "item_features": items}
    ncf.train(rows, tmp_path / "first", **settings, **ONE)
    link.parent.mkdir()
    link.symlink_to(tmp_path / "first")
    erased = {"erase_users": ["only-returns", "nobody"], "erase_items": ["article-00", "article-01"]}
    with pytest.warns(ncf.NcfWarning, match="lacks 1 of the 2 users to erase, such as 'nobody'"):
        outcome = ncf.update(link, item_features=items, **erased, **ONE)
    assert (link.readlink().parent, outcome.holding) == (tmp_path, [tmp_path / "first"])
    for text in ("only-returns", "article-00", "recalled"):
        assert holders(tmp_path / "first", text)
        assert not holders(link, text)
    features = ncf.load(link, devices=1).split.features["items"]
    assert {features.schema.values[row] for row in features.entries.items} == {"0:other"}
    assert not ncf.update(link, item_features=items, **erased, **ONE).is_new


def test_a_log_without_times_takes_each_file_once_also_after_an_erasure(orders, tmp_path):
    (exports := tmp_path / "exports").mkdir()
    orders(*range(6))[["user", "item"]].to_csv(exports / "history.csv", index=False)
    settings = {"preset": "fast", "factors": 8, "epochs": 0, "repeats": "count"}
    ncf.train(exports, tmp_path / "first", **settings, **ONE)
    (tmp_path / "current").symlink_to("first")
    ncf.update(tmp_path / "current", erase_users=["customer-007"], **ONE)
    orders(7)[["user", "item"]].to_csv(exports / "day.csv", index=False)
    assert [ncf.update(tmp_path / "current", exports, **ONE).is_new for _ in range(2)] == [True, False]
    split = Run.open(tmp_path / "current").split()
    assert split.joined("train", "validation", "test").values.sum() == sum(
        orders(*range(8)).user != "customer-007"
    )


@pytest.mark.parametrize("split", [{}, {"split": "random", "test_share": 0.4}, {"horizon": "next"}])
def test_any_split_starts_from_the_old_factors_and_holds_out_nothing_that_they_learnt(
    orders, tmp_path, split
):
    rows, link = (
        orders(*range(4)).drop_duplicates(["user", "item"]).drop(columns="quantity"),
        tmp_path / "current",
    )
    settings = {"preset": "fast", "factors": 8, "epochs": 0, "rerank": False}
    old = ncf.train(rows[:250], tmp_path / "first", **split, **settings, **ONE).split
    link.symlink_to("first")
    run = Run.open(ncf.update(link, rows[250:], **ONE).run)

    def pairs(split, *parts):
        found = split.joined(*parts)
        return set(zip(split.users.ids(found.users()), split.items.ids(found.items), strict=True))

    assert run.plan.phase("least-squares").options["is_warm"]
    assert not pairs(old, "train") & pairs(run.split(), "validation", "test")


def test_a_run_of_the_first_release_is_updated_with_its_settings(tmp_path):
    shutil.copytree(FORMATS / "1/run", tmp_path / "first")
    (tmp_path / "current").symlink_to("first")
    old = ncf.load(tmp_path / "first", devices=1)
    new = ncf.load(ncf.update(tmp_path / "current", erase_users=old.users[:1], **ONE).run, devices=1)
    assert list(new.users) == old.users[1:]
    assert all(new.config[name] == old.config[name] for name in ("preset", "start", "factors", "epochs"))
