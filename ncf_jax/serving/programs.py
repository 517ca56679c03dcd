"""Lets models of the same shape share their compiled programs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.placement import Placement

T = TypeVar("T")
MOST_KEPT = 8


def shared(make: Callable[[NeuMF, Placement], T], net: NeuMF, placement: Placement) -> T:
    """`make(net, placement)`, or what that gave before for an equal model."""
    return _made(make, _Key(net), placement)


class _Key:
    """A model as a cache's key. One with an unhashable field, such as a list, equals only itself."""

    def __init__(self, net: NeuMF) -> None:
        self.net = net
        try:
            hash(net)
            self._value: Any = net
        except TypeError:
            self._value = id(net)

    def __hash__(self) -> int:
        return hash(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._value == other._value


@lru_cache(MOST_KEPT)
def _made(make: Callable[[NeuMF, Placement], Any], key: _Key, placement: Placement) -> Any:
    return make(key.net, placement)
