"""Settings of the lists that are recommended, and of the gate before them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ncf_jax.config.settings import Settings, setting
from ncf_jax.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ListConfig(Settings):
    """Lists"""

    k: int = setting(10, "items for each user", least=1)
    approximate: float | None = setting(
        None,
        "search an index, and keep this share of the exact lists",
        above=0,
        below=1,
        metavar="SHARE",
        alone=0.9,
    )
    keep_seen: bool = setting(False, "do not leave out what a user has had")
    retrieve: int = setting(300, "candidates for each user from --retrieve-with", least=1)
    cap: tuple[str, ...] | None = setting(
        None, "at most N items of a list share a value of this item feature", metavar="FEATURE=N"
    )
    explain: bool = setting(False, "add why each item is listed")
    refit_users: bool = setting(False, "with ids alone: fit known users' vectors anew, with their --history")

    def __post_init__(self) -> None:
        if isinstance(given := vars(self)["cap"], Mapping):
            object.__setattr__(self, "cap", [f"{name}={most}" for name, most in given.items()])
        super().__post_init__()
        self.caps()

    def caps(self) -> dict[str, int]:
        caps: dict[str, int] = {}
        for entry in self.cap or ():
            name, _, most = entry.rpartition("=")
            if not name or name in caps or not re.fullmatch(r"[1-9][0-9]{0,17}", most):
                raise ConfigError(
                    f"--cap cannot take {entry!r}. Name each feature once, with a whole number of 1 or more, as "
                    "in --cap brand=2."
                )
            caps[name] = int(most)
        return caps


@dataclass(frozen=True, kw_only=True)
class ProtocolConfig(Settings):
    """What is ranked"""

    keep_seen: bool = setting(False, "rank and count repeats too")
    successive: int | None = setting(
        None, "rank each held-out event from the N or more before it, also for new users", least=1, alone=1
    )


@dataclass(frozen=True, kw_only=True)
class GateConfig(Settings):
    """Gate"""

    max_drop: float | None = setting(
        None, "exit with 1 if a run's NDCG is below the first's by more than this share", least=0, below=1
    )
    beat_baselines: bool = setting(False, "exit with 1 if the last run is clearly below the best baseline")
