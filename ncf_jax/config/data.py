"""Settings for reading logs and features, and for splitting."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ncf_jax.config.settings import Settings, setting
from ncf_jax.errors import ConfigError

K_CORE = ("min_per_user", "min_per_item")  # which make sense only for a whole log
MEANING = ("min_value", "events", "repeats", "repeat_time")
ROLE_COLUMNS = ("user_col", "item_col", "time_col", "value_col", "event_col", "basket_col")
COLUMNS = (*ROLE_COLUMNS, "time_format", "time_region")
KINDS = ("category", "tags", "text", "number", "date", "vector", "id")  # of a column of features
# The argument that names the features of each side. Like the data, it may be a frame, and is no setting.
SOURCES = {"items": "item_features", "users": "user_features"}


@dataclass(frozen=True, kw_only=True)
class ReadConfig(Settings):
    """Reading"""

    user_col: str | int | None = setting(
        None, "column of user ids: its name, or its number from 1", least=1, metavar="COL"
    )
    item_col: str | int | None = setting(None, "column of item ids", least=1, metavar="COL")
    time_col: str | int | None = setting(None, "column of times, or none", least=1, metavar="COL")
    value_col: str | int | None = setting(
        None, "column of ratings, counts or labels, or none", least=1, metavar="COL"
    )
    event_col: str | int | None = setting(None, "column of event types, or none", least=1, metavar="COL")
    basket_col: str | int | None = setting(
        None,
        "column of orders or baskets; without it, a user's rows with one time are one",
        least=1,
        metavar="COL",
    )
    events: tuple[str, ...] | None = setting(
        None, "keep only these event types, with these weights, as in view=1 cart=3 buy=5", metavar="TYPE=X"
    )
    repeats: Literal["max", "count", "sum"] = setting(
        "max", "the value of a pair with several rows: their highest value, their number, or their sum"
    )
    repeat_time: Literal["first", "last"] = setting("first", "which of those rows gives the pair its time")
    min_value: float | None = setting(None, "leave out rows with a lower value")
    min_per_user: int = setting(1, "leave out users with fewer items (k-core)", least=1, metavar="N")
    min_per_item: int = setting(1, "leave out items with fewer users (k-core)", least=1, metavar="N")
    time_format: str | None = setting(
        None,
        "day-first, month-first, year-first, seconds, milliseconds, microseconds, nanoseconds, ticks, or a "
        "strptime pattern",
        metavar="FORMAT",
    )
    time_region: str | None = setting(
        None,
        "the regions whose abbreviations of zones the times use, such as Asia/Shanghai for CST",
        metavar="NAMES",
    )
    layout: Literal["auto", "header", "no-header", "lists"] = setting(
        "auto", "whether the first row names the columns; lists: a user and then their items on each line"
    )
    separator: str | None = setting(None, "what stands between the fields, or tab or space", metavar="TEXT")
    decimal: Literal["auto", "point", "comma"] = setting(
        "auto", "the decimal mark of the values, and of features that leave it open"
    )
    encoding: str | None = setting(None, "the encoding of a text file, such as cp1251", metavar="NAME")
    sheet: str | None = setting(None, "the sheet of a workbook, by name", metavar="NAME")

    def __post_init__(self) -> None:
        if isinstance(given := vars(self)["events"], Mapping):
            object.__setattr__(self, "events", [f"{name}={weight}" for name, weight in given.items()])
        super().__post_init__()
        self.event_weights()

    def event_weights(self) -> dict[str, float]:
        """By type, in lower case. A type that is named without a weight has 1."""
        weights: dict[str, float] = {}
        for entry in self.events or ():
            name, _, text = entry.rpartition("=") if "=" in entry else (entry, "", "1")
            try:
                name, weight = name.strip().lower(), float(text)
            except ValueError:
                weight = 0
            if not name or name in weights or "=" in name or not 1e-9 <= weight <= 1e9:
                raise ConfigError(
                    f"--events cannot take {entry!r}. Name each type once, with a weight above 0 and spaces "
                    "between them, as in --events view=1 buy=5. Types that are not named are left out."
                )
            weights[name] = weight
        return weights

    def for_further_rows(self) -> dict[str, Any]:
        """The defaults for reading more rows of the same log, in whatever file format."""
        return {name: getattr(self, name) for name in (*MEANING, *COLUMNS)}

    def further(self, given: Mapping[str, Any]) -> "ReadConfig":
        """For a later log or a history: the `given` settings, and these where the source has use for them."""
        defaults = self.for_further_rows()
        inherited = tuple(name for name in defaults if name not in given)
        return _FurtherRows.pick({**defaults, **given, "inherited": inherited})

    def is_inherited(self, name: str) -> bool:
        """Whether a setting comes from a run, so that a source which it does not fit is read without it."""
        return name in getattr(self, "inherited", ())

    def implied(self) -> dict[str, str]:
        """The defaults of training that make these values count."""
        if self.repeats != "max":
            return {"value_weights": "log"}
        return {"value_weights": "linear"} if set(self.event_weights().values()) - {1} else {}


@dataclass(frozen=True, kw_only=True)
class _FurtherRows(ReadConfig):
    inherited: tuple[str, ...] = setting((), "the settings that the user did not give")


@dataclass(frozen=True, kw_only=True)
class SplitConfig(Settings):
    """Splitting"""

    horizon: str | None = setting(
        None,
        "what the lists are for: the next 7d, 24h or 2w, or each user's next event or basket. It is held out by "
        "time, and repeats count",
        metavar="{7d,next}",
    )
    target: tuple[str, ...] | None = setting(
        None, "predict only these event types, and take the others as inputs", metavar="TYPE"
    )
    split: Literal["auto", "last", "time", "random", "none"] = setting("auto", "what is held out")
    test_share: float = setting(0.1, "share held out for testing by a time or random split", least=0, below=1)
    validation_share: float = setting(
        0.1, "the same for validation; 0 holds out none, also in a last-item split", least=0, below=1
    )
    split_seed: int = setting(0, "seed of a random split, and of ties in time", least=0, below=2**63)

    def __post_init__(self) -> None:
        if isinstance(given := vars(self)["target"], str) and given != "none":
            object.__setattr__(self, "target", [given])
        super().__post_init__()
        if self.horizon not in (None, "next"):
            microseconds(self.horizon)
        if self.horizon and self.split not in ("auto", "none"):
            raise ConfigError(
                f"--horizon says what is held out, in place of --split {self.split}. Leave one out."
            )
        if self.test_share + self.validation_share >= 1:
            raise ConfigError(
                "--test-share and --validation-share leave nothing to train on. Keep their sum below 1."
            )


@dataclass(frozen=True, kw_only=True)
class FeatureConfig(Settings):
    """Reading features"""

    feature_cols: tuple[str, ...] | None = setting(
        None,
        "use only these columns, by name or number; each may have a kind, as in --feature-kinds",
        metavar="NAME",
    )
    feature_kinds: tuple[str, ...] | None = setting(
        None,
        "read these columns as category, tags, text, number, date, vector or id, and keep the others",
        metavar="NAME:KIND",
    )
    min_feature_count: int = setting(
        2, "pool the values of a column that fewer ids have", least=1, metavar="N"
    )

    def __post_init__(self) -> None:
        if isinstance(given := vars(self)["feature_kinds"], Mapping):
            object.__setattr__(self, "feature_kinds", [f"{name}:{kind}" for name, kind in given.items()])
        super().__post_init__()
        for entry in self.feature_kinds or ():
            if not entry.endswith(tuple(f":{kind}" for kind in KINDS)):
                raise ConfigError(
                    f"--feature-kinds takes NAME:KIND, not {entry!r}. The kinds are {', '.join(KINDS)}."
                )


def microseconds(duration: Any) -> int:
    """Of a duration such as 7d."""
    found = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?(min|h|d|w)", duration.lower())
    if not found or not float(found[1]):
        raise ConfigError(
            f"--horizon must be next or a duration such as 30min, 24h, 7d or 2w, not {duration!r}."
        )
    return round(float(found[1]) * {"min": 60, "h": 3600, "d": 86400, "w": 604800}[found[2]] * 1e6)


def take_sources(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the feature files or frames from `settings`, and gives them by side."""
    given = {side: settings.pop(name, None) for side, name in SOURCES.items()}
    return {side: source for side, source in given.items() if source is not None}
