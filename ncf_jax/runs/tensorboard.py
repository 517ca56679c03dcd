"""The lines of `metrics.jsonl` again, as TensorBoard reads them."""

import time
from collections.abc import Iterable
from pathlib import Path

from ncf_jax import files
from ncf_jax.runs.progress import Epoch

EVENTS = "events.out.tfevents.ncf"


def append(folder: Path, epochs: Iterable[Epoch]) -> None:
    """Through tensorboardX's encoding alone: its writer would start threads and hide a failure to write."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.record_writer import masked_crc32c

    def checked(content: bytes) -> bytes:
        return content + masked_crc32c(content).to_bytes(4, "little")

    with files.writing(folder):
        folder.mkdir(exist_ok=True)
        with (folder / EVENTS).open("ab") as file:
            for epoch in epochs:
                kind = "" if epoch["phase"] == "sgd" else f"{epoch['phase']}/"
                phase = kind + ("refit" if epoch.get("refit") else "train")
                scalars = {
                    f"{kind}validation/{name}": value for name, value in epoch.get("validation", {}).items()
                }
                scalars[f"{phase}/loss"] = epoch["loss"]
                scalars[f"{phase}/samples_per_second"] = epoch["samples"] / epoch["train_seconds"]
                values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
                event = Event(wall_time=time.time(), step=epoch["epoch"], summary=Summary(value=values))
                record = event.SerializeToString()
                file.write(checked(len(record).to_bytes(8, "little")) + checked(record))
