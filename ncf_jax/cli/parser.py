"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any

from ncf_jax.cli.flags import Parser
from ncf_jax.config.data import FeatureConfig, ReadConfig, SplitConfig
from ncf_jax.config.machine import DeviceConfig, ResourceConfig
from ncf_jax.config.nightly import UpdateConfig
from ncf_jax.config.serving import OWN_MODULES, GateConfig, ListConfig, ProtocolConfig, ServerConfig
from ncf_jax.config.settings import flag
from ncf_jax.config.training import EvaluationConfig, ModelConfig, TrainConfig
from ncf_jax.version import __version__

DATA = "a file, a glob, a folder of parts or with a ready split, a store, or a MovieLens name such as ml-1m"
RUN = "a folder that `ncf train` wrote"
TRAINING = (ModelConfig, TrainConfig, EvaluationConfig, ReadConfig, SplitConfig, DeviceConfig, ResourceConfig)
MOST_USED = (
    "--out --overwrite --preset --user-col --item-col --time-col --min-value --item-features --horizon --target "
    "--epochs --devices"
)


class _Cutoffs(argparse.Action):
    """The numbers of `-k 5 10 RUN RUN`. argparse would take the runs that follow for more of them."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        runs, count = getattr(namespace, "runs", []), 1
        while count < len(values) and (
            runs or (_is_whole(values[count]) and not Path(values[count]).is_dir())
        ):
            count += 1
        namespace.k = [int(value) if _is_whole(value) else value for value in values[:count]]
        namespace.runs = runs + values[count:]


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def build() -> Parser:
    parser = Parser(prog="ncf", description="Neural Collaborative Filtering in JAX.")
    parser.add_argument("--version", action="version", version=f"ncf_jax {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, usage: str, purpose: str, json: str = "json", **options: Any) -> Parser:
        usage = f"ncf {name} {usage} [options]"
        sub: Parser = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", usage=usage, **options
        )
        sub.add_argument("--json", dest=json, action="store_true", help="print the result as one JSON object")
        sub.add_argument("--quiet", action="store_true", help="show no progress")
        return sub

    inspect = command("inspect", "DATA", "say what is read from the data, and how")
    inspect.add_argument("data", metavar="DATA", help=DATA)
    inspect.add_settings(ReadConfig)
    _add_features(inspect)

    prepare = command("prepare", "DATA --out STORE", "parse the data once, into a store that opens at once")
    prepare.add_argument("data", metavar="DATA", help=DATA)
    prepare.add_argument("--out", metavar="STORE", required=True, help="the folder to write")
    prepare.add_argument("--overwrite", action="store_true", help="replace a store that is there")
    prepare.add_settings(ReadConfig)

    train = command("train", "[DATA] --out RUN", "train a model; the same command again resumes")
    train.add_argument(
        "data", metavar="DATA", nargs="?", help=f"{DATA} (default: the run's own, or a demo set)"
    )
    train.add_argument("--out", metavar="RUN", required=True, help="the run folder")
    train.add_argument("--overwrite", action="store_true", help="start anew where the folder holds a run")
    _add_features(train)
    train.add_settings(*TRAINING)
    _add_own_modules(train, "reranker")
    train.shorten_help(*MOST_USED.split())

    update = command("update", "LINK [DATA...]", "add new rows to a link's run, check, and move the link")
    update.add_argument("link", metavar="LINK", help="a symbolic link to a run")
    exports = update.add_argument(
        "data", metavar="DATA", nargs="+", help="files, globs or folders of exports"
    )
    exports.required = False  # with "*", they could not follow a flag
    for side in ("user", "item"):
        update.add_argument(
            f"--erase-{side}s", metavar="FILE", type=Path, help="remove these ids, one a line"
        )
        update.add_argument(f"--{side}-features", metavar="FILE", help=f"add or change those of some {side}s")
    _add_own_modules(update, *OWN_MODULES)
    for name in ("--optimizer", "--loss"):
        update.add_argument(name, metavar="MODULE:NAME", help="your own, if the run was trained with it")
    update.add_settings(UpdateConfig, ReadConfig, ResourceConfig)
    update.add_settings(DeviceConfig, only=("devices",))

    status = command("status", "LINK", "show the record that updates have kept of each day")
    status.add_argument("link", metavar="LINK", help="the link, or any run of its chain")

    evaluate = command("evaluate", "RUN", "rank the held-out items, beside the baselines")
    _add_model(evaluate)
    _add_protocol(evaluate)

    recommend = command("recommend", "RUN", "list the best items for users", json="stream_json")
    _add_model(recommend)
    whom = recommend.add_mutually_exclusive_group()
    whom.add_argument(
        "--users", metavar="ID", nargs="+", action="extend", help="only these users (default: all)"
    )
    whom.add_argument("--users-file", metavar="FILE", help="the same from a file, one id a line")
    recommend.add_argument(
        "--history", metavar="DATA", help="interactions of the users to recommend for, new ones too"
    )
    recommend.add_argument(
        "--carts", metavar="DATA", help="complete these carts: a log such as cart,item, perhaps with users"
    )
    for side in ("item", "user"):
        recommend.add_argument(
            f"--{side}-features", metavar="FILE", help=f"add new {side}s by their features, with no training"
        )
    recommend.add_argument("--exclude", metavar="PAIRS", help="never list these items for these users")
    recommend.add_argument(
        "--pin",
        metavar="ID",
        nargs="+",
        action="extend",
        help="put these items first, where the rules let them be listed",
    )
    recommend.add_argument(
        "--retrieve-with", metavar="RUN", help="rank only what this GMF or MF run retrieves"
    )
    _add_item_files(recommend)
    _add_output(recommend)
    recommend.add_settings(ListConfig, DeviceConfig, ReadConfig)

    similar = command("similar", "RUN", "list the nearest other items for items", json="stream_json")
    _add_model(similar)
    similar.add_argument("-k", metavar="N", type=int, help="similar items for each (default: 10)")
    similar.add_argument(
        "--items", metavar="ID", nargs="+", action="extend", help="only for these items (default: all)"
    )
    similar.add_argument("--skip-unknown", action="store_true", help="pass over items that the model lacks")
    similar.add_argument("--encoding", metavar="NAME", help="the encoding of the files, such as cp1251")
    similar.add_argument("--exclude", metavar="ID", nargs="+", action="extend", help="leave out these items")
    similar.add_argument("--item-features", metavar="FILE", help="the catalogue for --where and new items")
    _add_item_files(similar)
    _add_output(similar)
    similar.add_settings(ListConfig, only=("approximate", "where"))
    similar.add_settings(DeviceConfig)

    audience = command(
        "audience",
        "RUN --items ID...",
        "list the users who are most likely to take items",
        json="stream_json",
    )
    _add_model(audience)
    audience.add_argument(
        "--items", metavar="ID", nargs="+", action="extend", required=True, help="each gets a list"
    )
    audience.add_argument("-k", metavar="N", type=int, help="users for each item (default: 1000)")
    audience.add_argument("--keep-seen", action="store_true", help="also list those who have had the item")
    audience.add_argument("--skip-unknown", action="store_true", help="pass over items that the model lacks")
    _add_output(audience)
    audience.add_settings(DeviceConfig)

    serve = command("serve", "RUN", "answer requests over HTTP, and switch to a new model without a restart")
    serve.add_argument("run", metavar="RUN", help=f"{RUN}, or a symbolic link to one")
    serve.add_argument(
        "--item-features", metavar="FILE", help="the catalogue for rules, boosts and new items"
    )
    _add_item_files(serve)
    serve.add_argument("--encoding", metavar="NAME", help="the encoding of these files")
    _add_own_modules(serve, *OWN_MODULES)
    serve.add_settings(ListConfig, only=("approximate",))
    serve.add_settings(ServerConfig)

    compare = command(
        "compare",
        "RUN...",
        "put runs and baselines in one table, with paired tests",
        conflict_handler="resolve",
    )
    runs = compare.add_argument(
        "runs", metavar="RUN", nargs="+", action="extend", help="the others are tested against the first"
    )
    runs.required = False  # they may arrive through -k
    compare.add_argument(
        "--no-group-seeds",
        dest="group_seeds",
        action="store_false",
        help="give a row to each run, also to those that differ only in the seed",
    )
    compare.add_argument("--out", metavar="FILE", help="write the table: .md, .csv or .tex")
    compare.add_argument("--plot", metavar="FILE", help="draw the learning curves: .png, .svg or .pdf")
    compare.add_argument("--overwrite", action="store_true", help="replace those files if they exist")
    _add_escaping(compare)
    _add_own_modules(compare, *OWN_MODULES, action="append")
    compare.add_settings(GateConfig)
    _add_protocol(compare)
    # Replaces the -k that takes one number.
    compare.add_argument(
        "-k", metavar="N", nargs="+", action=_Cutoffs, help="lengths of the lists; the test uses the first"
    )

    profile = command("profile", "[DATA]", "measure where an epoch goes, and say what to change")
    profile.add_argument("data", metavar="DATA", nargs="?", help=f"{DATA} (default: a demo set)")
    profile.add_argument("--trace", metavar="FOLDER", help="write a trace for XProf or Perfetto")
    _add_features(profile)
    profile.add_settings(*TRAINING)

    export = command("export", "RUN", "write ids, vectors and the scorer for NumPy, Faiss and jax.export")
    _add_model(export)
    export.add_argument("--out", metavar="FOLDER", help="the folder to write (default: RUN/export)")
    export.add_argument("--overwrite", action="store_true", help="replace an export that is there")
    return parser


def _add_features(command: Parser) -> None:
    for side in ("item", "user"):
        command.add_argument(
            f"--{side}-features",
            metavar="FILE",
            help=f"a row for each {side}: categories, tags, numbers, vectors",
        )
    command.add_settings(FeatureConfig)


def _add_item_files(command: Parser) -> None:
    command.add_argument("--allow", metavar="FILE", help="list only these items, one id a line")
    command.add_argument("--block", metavar="FILE", help="never list these items")
    command.add_argument("--titles", metavar="FILE", help="add titles from an item file such as movies.csv")


def _add_output(command: Parser) -> None:
    command.add_argument("--out", metavar="FILE", help="a .csv, .jsonl or .parquet file (default: stdout)")
    command.add_argument("--overwrite", action="store_true", help="replace a file that holds more than lists")
    command.add_argument(
        "--spreadsheet-safe", action="store_true", help="also escape -a and @b, and mark the CSV as UTF-8"
    )
    _add_escaping(command)


def _add_escaping(command: Parser) -> None:
    command.add_argument(
        "--no-escape-formulas",
        dest="escape_formulas",
        action="store_false",
        help="write every CSV cell exactly, with no ' before one that a spreadsheet would compute",
    )


def _add_model(command: Parser) -> None:
    command.add_argument("run", metavar="RUN", help=RUN)
    command.add_argument(
        "--checkpoint", metavar="NAME", help="use this one of the run, such as checkpoints/step-0000000120"
    )
    _add_own_modules(command, *OWN_MODULES)


def _add_own_modules(command: Parser, *names: str, **options: Any) -> None:
    for name in names:
        purpose = f"your own {OWN_MODULES[name]}, to be imported"
        command.add_argument(flag(name), metavar="MODULE:NAME", help=purpose, **options)


def _add_protocol(command: Parser) -> None:
    command.add_argument("--data", metavar="LATER", help="a later log, in place of the held-out items")
    command.add_argument("--on", choices=["test", "validation"], help="which held-out items (default: test)")
    command.add_argument("--quick", action="store_true", help="cap users and candidates, as validation does")
    command.add_settings(ProtocolConfig, EvaluationConfig, DeviceConfig, ReadConfig, defaults=False)
