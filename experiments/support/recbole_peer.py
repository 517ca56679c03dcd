"""RecBole's NeuMF through RecBole's own loader and trainer. Its JSON argument describes what to time.

Without `scores` it prints samples a second. With it, it trains for `seconds`, and after each epoch writes all
users' scores of all items into that folder and prints the seconds since before RecBole was imported, that
writing left out.
"""

import itertools
import json
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

STEPS_TO_TIME = 1000


def write_log(pairs: str) -> None:
    Path("log").mkdir()
    with np.load(pairs) as data:
        rows = np.c_[data["users"], data["items"]]
    np.savetxt("log/log.inter", rows, "%d", "\t", header="user_id:token\titem_id:token", comments="")


def build(settings: dict[str, Any]) -> tuple[Any, Any, Any]:
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.general_recommender import NeuMF
    from recbole.trainer import Trainer
    from recbole.utils import init_seed

    settings |= {
        "data_path": ".",
        "use_gpu": False,
        "train_neg_sample_args": {"distribution": "uniform", "sample_num": 4},
        "eval_args": {"split": {"RS": [1, 0, 0]}, "order": "RO", "group_by": None, "mode": "full"},
    }
    config = Config("NeuMF", "log", config_dict=settings)
    init_seed(config["seed"], config["reproducibility"])
    dataset = create_dataset(config)
    loader = data_preparation(config, dataset)[0]
    return Trainer(config, NeuMF(config, loader._dataset)), loader, dataset


def all_scores(model: Any, dataset: Any, shape: tuple[int, int]) -> np.ndarray:
    import torch

    users, items = (
        dataset.id2token(field, np.arange(1, dataset.num(field))).astype(int)
        for field in ("user_id", "item_id")
    )
    scores, every = np.full(shape, -np.inf, np.float32), torch.arange(1, len(items) + 1)
    model.eval()
    with torch.inference_mode():
        for row, user in enumerate(users, 1):
            scores[user, items] = model(torch.full_like(every, row), every).numpy()
    return scores


def measure(pairs: str, settings: dict[str, Any], scores: str | None = None, seconds: float = 0) -> None:
    write_log(pairs)
    started = time.perf_counter()
    trainer, loader, dataset = build(settings)
    if scores is None:
        batches = iter(loader)
        trainer._train_epoch(itertools.islice(batches, 50), 0)
        started = time.perf_counter()
        trainer._train_epoch(itertools.islice(batches, STEPS_TO_TIME), 0)
        print(STEPS_TO_TIME * loader.step * 5 / (time.perf_counter() - started))
        return
    left_out = 0.0
    for epoch in itertools.count(1):
        trainer._train_epoch(loader, epoch)
        paused = time.perf_counter()
        np.save(
            Path(scores, f"{epoch}.npy"), all_scores(trainer.model, dataset, tuple(np.load(pairs)["shape"]))
        )
        print(elapsed := paused - started - left_out, flush=True)
        left_out += time.perf_counter() - paused
        if elapsed > seconds:
            return


if __name__ == "__main__":
    request = json.loads(sys.argv.pop())
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        measure(**request)
