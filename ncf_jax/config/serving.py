"""Settings of the lists that are recommended, and of the gate before them."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ncf_jax.config.settings import Settings, setting
from ncf_jax.errors import ConfigError

# The arguments that take a Flax module of the user's own, which a run needs again whenever it is loaded.
OWN_MODULES = {"model": "scorer", "user_encoder": "user encoder", "reranker": "re-ranker"}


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
    where: tuple[str, ...] | None = setting(
        None, "list only items with one of these values in each of these features", metavar="FEATURE=VALUE"
    )
    boost: tuple[str, ...] | None = setting(
        None,
        "multiply the odds of the items with this value; below 1 lowers them",
        metavar="FEATURE=VALUE:FACTOR",
    )
    novelty: float = setting(0.0, "from 0, as trained, to 1, far into the long tail", least=0)
    explain: bool = setting(False, "add why each item is listed")
    refit_users: bool = setting(False, "with ids alone: fit known users' vectors anew, with their --history")

    def __post_init__(self) -> None:
        if isinstance(given := vars(self)["cap"], Mapping):
            object.__setattr__(self, "cap", [f"{name}={most}" for name, most in given.items()])
        if isinstance(given := vars(self)["where"], Mapping):
            entries = []
            for name, values in given.items():
                is_many = isinstance(values, Iterable) and not isinstance(values, str)
                if not (values := list(values) if is_many else [values]):
                    raise ConfigError(f"where has no value for {name!r}. Give one or more, or leave it out.")
                entries += [f"{name}={value}" for value in values]
            object.__setattr__(self, "where", entries)
        if isinstance(given := vars(self)["boost"], Mapping):
            if not all(isinstance(factors, Mapping) for factors in given.values()):
                raise ConfigError('boost takes a factor for each value, as in {"brand": {"acme": 1.5}}.')
            entries = [f"{name}={value}:{factor}" for name in given for value, factor in given[name].items()]
            object.__setattr__(self, "boost", entries)
        super().__post_init__()
        if self.novelty > 1:
            raise ConfigError(f"--novelty must be at most 1, not {self.novelty}.")
        self.caps()
        self.filters()
        self.boosts()

    def boosts(self) -> dict[str, dict[str, float]]:
        boosts: dict[str, dict[str, float]] = {}
        for entry in self.boost or ():
            name, _, rest = entry.partition("=")
            value, _, number = rest.rpartition(":")
            factor = float(number) if re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", number) else 0
            if not (name and value and 0 < factor < math.inf) or value in boosts.get(name, ()):
                raise ConfigError(
                    f"--boost cannot take {entry!r}. Name each value once, with a factor above 0, as in "
                    "--boost brand=acme:1.5."
                )
            boosts.setdefault(name, {})[value] = factor
        return boosts

    def filters(self) -> dict[str, list[str]]:
        filters: dict[str, list[str]] = {}
        for entry in self.where or ():
            name, _, value = entry.partition("=")
            if not (name and value):
                raise ConfigError(
                    f"--where cannot take {entry!r}. Name a feature and a value, as in --where brand=acme."
                )
            filters.setdefault(name, []).append(value)
        return filters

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
class ServerConfig(Settings):
    """Service"""

    host: str = setting("127.0.0.1", "the address to listen on; any other needs NCF_API_KEY", metavar="HOST")
    port: int = setting(8000, "0 takes a free one", least=0, below=2**16)
    without_key: bool = setting(False, "listen on another --host although NCF_API_KEY is not set")
    allowed_host: tuple[str, ...] | None = setting(
        None, "without a key, also answer requests for these host names, such as a proxy's", metavar="HOST"
    )
    log_lists: str | None = setting(
        None, "append each list that is shown to this JSON Lines file", metavar="FILE"
    )
    max_k: int = setting(100, "the longest list that a request may ask for", least=10)
    max_pending: int = setting(64, "requests that may be in progress; further ones get 503", least=1)
    poll_seconds: float = setting(
        1.0, "how often RUN and the files are checked for a change", above=0, below=1e6
    )
    request_seconds: float = setting(20.0, "how long a client may take to send a request", above=0, below=1e6)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.allowed_host or ():
            if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|\[[\da-fA-F:.]+\]", name):
                raise ConfigError(
                    f"--allowed-host cannot take {name!r}. Give a name without a scheme or a port, such as "
                    "shop.example or *.shop.example."
                )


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
