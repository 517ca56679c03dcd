"""Searches for good settings with Optuna, on validation alone, and prints the command that trains the winner.

    python experiments/tune.py DATA --out STUDY [--trials 30] [--set model=mf epochs=8 user_col=customer]

The same command again goes on with the study. Trials that fall behind the median are stopped early.
"""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState
from support.common import make_parser

import ncf_jax as ncf

SPACE: dict[str, optuna.distributions.BaseDistribution] = {
    "factors": optuna.distributions.CategoricalDistribution([16, 32, 64, 128]),
    "negatives": optuna.distributions.CategoricalDistribution([2, 4, 8]),
    "learning_rate": optuna.distributions.FloatDistribution(1e-3, 5e-2, log=True),
    "l2": optuna.distributions.FloatDistribution(1e-4, 3e-2, log=True),
}


FIRST_STAGE = {"refit": False, "rerank": False, "catch_up": False}  # which is all that validation judges


def parse(setting: str) -> tuple[str, Any]:
    """`name=value`, where the value is JSON if it can be, as in `layers=[64,32]`."""
    name, _, text = setting.partition("=")
    try:
        return name.replace("-", "_"), json.loads(text)
    except ValueError:
        return name.replace("-", "_"), text


def command_for(data: str, out: Path, settings: dict[str, Any]) -> str:
    words = ["ncf", "train", data, "--out", str(out)]
    for name, value in settings.items():
        words.append("-k" if name == "k" else f"--{'no-' * (value is False)}{name.replace('_', '-')}")
        if not isinstance(value, bool):
            words += map(str, value if isinstance(value, list) else [value])
    return shlex.join(words)


def run_trial(study: optuna.Study, data: str, fixed: dict[str, Any]) -> None:
    trial = study.ask({name: each for name, each in SPACE.items() if name not in fixed})
    scores = []

    def report(epoch: dict[str, Any]) -> None:
        if "validation" not in epoch:
            raise ncf.ConfigError("Tuning needs validation data. Choose a split that has some.")
        scores.append(next(value for name, value in epoch["validation"].items() if name.startswith("ndcg@")))
        trial.report(scores[-1], len(scores))
        if trial.should_prune():
            raise optuna.TrialPruned

    try:
        ncf.train(data, None, on_epoch=report, quiet=True, **dict(fixed, **trial.params) | FIRST_STAGE)
        state = study.tell(trial, max(scores)).state
    except (optuna.TrialPruned, ncf.TrainingError):
        state = study.tell(trial, state=TrialState.PRUNED).state
    print(f"trial {trial.number}: {max(scores, default=0):.4f} {state.name} {trial.params}", file=sys.stderr)


def tune(data: str, out: Path, trials: int, fixed: dict[str, Any]) -> str:
    out.mkdir(parents=True, exist_ok=True)
    storage = JournalStorage(JournalFileBackend(str(out / "study.log")))
    pruner = optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=4)
    study = optuna.create_study(
        storage=storage, study_name="ncf", direction="maximize", pruner=pruner, load_if_exists=True
    )
    if study.best_trials and study.user_attrs["subject"] != [data, fixed]:
        raise ncf.ConfigError(f"{out} is a study of {study.user_attrs['subject']}. Choose another --out.")
    study.set_user_attr("subject", [data, fixed])
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials))
    for _ in range(trials - len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]))):
        run_trial(study, data, fixed)
    if not study.best_trials:
        raise ncf.TrainingError("No trial has finished. Ask for more --trials.")
    return command_for(data, out / "winner", fixed | study.best_params)


def main() -> None:
    parser = make_parser(__doc__, ml_1m=False)
    parser.add_argument("data", metavar="DATA", help="a store opens fastest")
    parser.add_argument("--out", type=Path, required=True, metavar="STUDY", help="a folder for the study")
    parser.add_argument("--trials", type=int, default=30, help="in all")
    parser.add_argument(
        "--set", type=parse, nargs="+", default=[], metavar="NAME=VALUE", help="fixed settings"
    )
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        print(tune(arguments.data, arguments.out, arguments.trials, dict(arguments.set)))
    except ncf.NcfError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
