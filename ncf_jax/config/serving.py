"""Settings of the lists that are recommended."""

from dataclasses import dataclass

from ncf_jax.config.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ListConfig(Settings):
    """Lists"""

    k: int = setting(10, "items for each user", least=1)
    keep_seen: bool = setting(False, "do not leave out what a user has had")
    retrieve: int = setting(300, "candidates for each user from --retrieve-with", least=1)
