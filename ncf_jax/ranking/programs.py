"""The compiled programs of a model, which models of the same shape share."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

import jax

from ncf_jax.models.fast_paths import FastPaths
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import OWN_TABLES
from ncf_jax.parallel.placement import Placement
from ncf_jax.ranking import fold_in
from ncf_jax.ranking.live import LivePrograms
from ncf_jax.ranking.ranker import DEVICES, Ranker
from ncf_jax.ranking.towers import TowerProgram

T = TypeVar("T")
MOST_KEPT = 4


class once(Generic[T]):
    """A `cached_property` that is computed under `DEVICES`. The lock of Python 3.11's own could deadlock with that."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, _: Any = None) -> T:
        with DEVICES:
            if (name := self._compute.__name__) not in vars(owner):
                vars(owner)[name] = self._compute(owner)
        value: T = vars(owner)[name]
        return value


class Programs:
    """Each is compiled at its first call."""

    def __init__(self, net: NeuMF, placement: Placement) -> None:
        self._net, self._placement = net, placement
        self.fast_paths = FastPaths.of(net)
        self.ranker = Ranker.of(net, placement, self.fast_paths)
        self.features = {side: TowerProgram(net.tower(side), placement) for side in OWN_TABLES}
        self.histories = TowerProgram(net.tower("users").precomputed(), placement)
        self.live = LivePrograms(net, self.ranker)
        self.fold_in = jax.jit(partial(fold_in.fit, net), static_argnums=(0, 1, 2))
        is_built_in = net.scorer is None or net.is_product()
        self.cosines = Ranker.of_cosines(
            (net.factors or None) if is_built_in else None, net.num_items, placement
        )
        self.live_cosines = LivePrograms(net, self.cosines)

    @staticmethod
    def of(net: NeuMF, placement: Placement) -> "Programs":
        """A model with an unhashable field, such as a list, shares them with no other."""
        try:
            key: Hashable = hash(net), net
        except TypeError:
            key = id(net)  # which stays unique, since the programs hold the model
        if not (kept := _kept(key, placement)):
            kept.append(Programs(net, placement))
        return kept[0]


@lru_cache(MOST_KEPT)
def _kept(key: Hashable, placement: Placement) -> list[Programs]:
    return []
