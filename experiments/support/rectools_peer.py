"""Trains RecTools' SASRec for about so many seconds, and writes its top-10 lists after each epoch.

    python rectools_peer.py FOLDER SECONDS

It runs in an environment of its own, without ncf_jax. The clock starts with the process, and stands still while the
lists are made.
"""

import time

STARTED = time.perf_counter()

# ruff: noqa: E402
import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pytorch_lightning import Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

# Softmax over the whole catalogue is what makes SASRec strong. Small batches learn most in a CPU's few epochs.
SETTINGS = {"n_factors": 64, "n_blocks": 2, "n_heads": 1, "dropout_rate": 0.1, "session_max_len": 100}
TRAINING = {"loss": "softmax", "batch_size": 32, "lr": 0.003}


def dataset(*paths: Path) -> Any:
    parts = [pd.DataFrame(dict(np.load(path))) for path in paths]
    events = pd.concat(parts).rename(columns={"users": Columns.User, "items": Columns.Item})
    events[Columns.Datetime], events[Columns.Weight] = pd.to_datetime(events.pop("times"), unit="us"), 1.0
    return Dataset.construct(events)


def quiet_trainer() -> Any:
    return Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)


def main(folder: Path, seconds: float) -> None:
    seed_everything(0)
    train = dataset(folder / "train.npz")
    model = SASRecModel(**SETTINGS, **TRAINING, get_trainer_func=quiet_trainer)
    before = time.perf_counter()
    histories = {"validation": train, "test": dataset(folder / "train.npz", folder / "validation.npz")}
    paused = time.perf_counter() - before
    for epochs in itertools.count(1):
        model.fit_partial(train, min_epochs=1, max_epochs=1)
        elapsed = time.perf_counter() - STARTED - paused
        lists = {
            name: model.recommend(train.user_id_map.external_ids, history, k=10, filter_viewed=True)
            for name, history in histories.items()
        }
        columns = {
            name: each[[Columns.User, Columns.Item, Columns.Rank]].to_numpy(int)
            for name, each in lists.items()
        }
        np.savez(folder / f"lists-{epochs:04d}.npz", epochs=epochs, seconds=elapsed, **columns)
        paused = time.perf_counter() - STARTED - elapsed
        if elapsed > seconds:
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
