"""Settings for reading and splitting data."""

from dataclasses import dataclass
from typing import Literal

from ncf_jax.config.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ReadConfig(Settings):
    """Reading"""

    user_col: str | int | None = setting(
        None, "column of user ids: its name, or its number from 1", metavar="COL"
    )
    item_col: str | int | None = setting(None, "column of item ids", metavar="COL")
    time_col: str | int | None = setting(None, "column of times, or none", metavar="COL")
    value_col: str | int | None = setting(None, "column of ratings, counts or labels, or none", metavar="COL")
    min_value: float | None = setting(None, "leave out rows with a lower value")


@dataclass(frozen=True, kw_only=True)
class SplitConfig(Settings):
    """Splitting"""

    split: Literal["auto", "last", "time", "random", "none"] = setting("auto", "what is held out")
