"""Settings of `ncf update`. A run does not store them."""

from dataclasses import dataclass

from ncf_jax.config.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class UpdateConfig(Settings):
    """Updating"""

    force: bool = setting(False, "move the link even if the gate refuses, for a day that is rightly odd")
    keep: int | None = setting(
        None, "delete all but the latest N runs of this chain; by default nothing is deleted", least=1
    )
