"""Settings for reading the features of items and users."""

from dataclasses import dataclass
from typing import Any

from ncf_jax.config.settings import Settings, setting

# The argument that names the features of each side. Like the data, it may be a frame, and is no setting.
SOURCES = {"items": "item_features", "users": "user_features"}


@dataclass(frozen=True, kw_only=True)
class FeatureConfig(Settings):
    """Reading features"""

    feature_cols: tuple[str, ...] | None = setting(
        None,
        "use only these columns, by name or number; NAME:KIND reads one as category, tags, number, date, "
        "vector or id",
        metavar="NAME",
    )
    min_feature_count: int = setting(
        2, "pool the values of a column that fewer ids have", least=1, metavar="N"
    )


def take_sources(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the feature files or frames from `settings`, and gives them by side."""
    given = {side: settings.pop(name, None) for side, name in SOURCES.items()}
    return {side: source for side, source in given.items() if source is not None}
