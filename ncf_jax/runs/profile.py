"""Where an epoch's time goes, and what to do about it."""

from dataclasses import asdict, dataclass
from typing import Any

from ncf_jax.frame import Frame

ADVICE = {
    "waiting for data": "Raise --data-memory, or put the run folder on a faster disk.",
    "sampling": "Draw fewer --negatives, or share them with --shared-negatives, which need no search.",
    "compute": "The devices are busy with the model, as they should be. Narrower --layers or more devices "
    "with a larger --batch-size make it faster, and on a GPU so may --precision bfloat16.",
    "exchange": "Raise --batch-size, so that the devices exchange less often, or use fewer devices. Sharded "
    "tables send half the bytes with --exchange-precision bfloat16.",
    "validation": "Validate against fewer items, as with --candidates 99.",
    "saving": "Put the run folder on a faster disk, or use --optimizer rmsprop, which has less state.",
}


@dataclass(frozen=True, repr=False)
class Profile:
    """What `ncf.profile` measured.

    Attributes:
        seconds: Each part of one epoch, scaled up from the steps that were timed.
        samples_per_second: Of training alone, as in `metrics.jsonl`.
        bytes_per_step: What each device sends in a step, read from the compiled program.
        bytes_per_device: Memory for the state, the data and the program's temporaries.
        devices: How many, and of what kind.
        tables: The kind of table.
    """

    seconds: dict[str, float]
    samples_per_second: float
    bytes_per_step: int
    bytes_per_device: int
    devices: str
    tables: str

    @property
    def bottleneck(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)

    @property
    def advice(self) -> str:
        advice = ADVICE[self.bottleneck]
        if self.bottleneck == "exchange" and self.tables != "sharded":
            advice += " With tables much larger than the batch, --tables sharded sends the least."
        if self.bottleneck == "compute" and self.tables == "sparse":
            advice += " To gain from more devices, use --tables sharded."
        if "virtual" in self.devices:
            advice += " Virtual devices gain nothing beyond one for each core."
        return advice

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"bottleneck": self.bottleneck, "advice": self.advice}

    def __repr__(self) -> str:
        seconds = list(self.seconds.values())
        shares = [f"{each / sum(seconds):4.0%}" for each in seconds]
        table = Frame({"in an epoch": list(self.seconds), "seconds": seconds, "share": shares})
        return (
            f"{table}\n\n{self.samples_per_second:,.0f} samples/s on {self.devices}, {self.tables} tables\n"
            f"Each device holds {self.bytes_per_device / 1e6:,.1f} MB, "
            f"and sends {self.bytes_per_step / 1e6:,.2f} MB a step\n"
            f"Bottleneck: {self.bottleneck}. {self.advice}"
        )
