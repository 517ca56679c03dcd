"""Everything that a step changes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from ncf_jax.errors import ConfigError
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.models.towers import DENSE, TABLE
from ncf_jax.parallel.devices import Devices
from ncf_jax.parallel.placement import Placement
from ncf_jax.parallel.sharded import KINDS
from ncf_jax.training.optimizers import require_fit


@struct.dataclass
class TrainState:
    """Weights, optimizer state and step count, placed on the devices. A step consumes the one it is given.

    With `dense` and `sparse` tables, `net.apply({"params": state.params}, users, items)` scores pairs. With
    `sharded` ones a table is `[devices, rows / devices, width]`, and row `r` is `[r % devices, r // devices]`.
    """

    step: Array
    params: Params
    opt_state: optax.OptState
    seed: Array
    slots: dict[str, Array]  # scratch space for merging repeated ids; never saved
    optimizer: optax.GradientTransformation = struct.field(pytree_node=False)
    placement: Placement = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        net: NeuMF,
        optimizer: optax.GradientTransformation,
        seed: int = 0,
        *,
        tables: str = "dense",
        devices: int | None = None,
    ) -> "TrainState":
        """A fresh state, which depends on `seed` and not on the kind of table or the number of devices."""
        if tables not in KINDS:
            raise ConfigError(f"tables must be one of {', '.join(KINDS)}, not {tables!r}.")
        with jax.core.eval_context():  # the probe needs numbers, even where only shapes are asked for
            require_fit(optimizer, KINDS[tables], net)
        placement = Placement(Devices.take(devices), KINDS[tables])
        return cls.of(first_params(placement, net, seed), placement, net, optimizer, seed)

    @classmethod
    def of(
        cls,
        params: Params,
        placement: Placement,
        net: NeuMF,
        optimizer: optax.GradientTransformation,
        seed: int,
        step: int = 0,
    ) -> "TrainState":
        # Not public: a state with these weights and a fresh optimizer.
        def scratch(params: Params) -> tuple[optax.OptState, dict[str, Array]]:
            sizes = {name: len(params[name]) * placement.tables.touched_only or 1 for name in net.tables()}
            return optimizer.init(params), {name: jnp.zeros(size, jnp.int32) for name, size in sizes.items()}

        axes = axes_of(jax.eval_shape(scratch, net.outline()), placement)
        opt_state, slots = placement.devices.pmap(scratch, (axes_of(params, placement),), axes)(params)
        count, key = placement.devices.put((jnp.int32(step), jnp.uint32(seed)))
        return cls(count, params, opt_state, key, slots, optimizer, placement)

    def axes(self) -> Any:
        # Not public: the `in_axes` of this state in `pmap`.
        return axes_of(self, self.placement)


def first_params(placement: Placement, net: NeuMF, seed: int) -> Params:
    """Random weights on the devices, which do not depend on the kind of table or the number of devices."""
    make = placement.devices.pmap(
        lambda seed: net.init_params(jax.random.key(seed), placement.tables.held),
        (None,),
        axes_of(net.outline(), placement),
    )
    params: Params = make(placement.devices.put(jnp.uint32(seed)))
    return params


def axes_of(tree: Any, placement: Placement) -> Any:
    """The `in_axes` in `pmap` of weights, or of a state that holds some."""
    if (axis := placement.tables.axis) is None:
        return None
    return jax.tree.map_with_path(lambda path, leaf: axis if table_of(path, leaf) else None, tree)


def table_of(path: tuple[Any, ...], leaf: Any) -> str | None:
    """The table whose rows a leaf of the state runs along, if any: optax's state mirrors the parameters."""
    keys = [key for entry in path if isinstance(key := getattr(entry, "key", None), str)]
    if set(DENSE) & set(keys) or not leaf.ndim:
        return None
    return next((key for key in reversed(keys) if key.endswith(TABLE)), None)


def map_rows(function: Callable[..., Array], tree: Any, *others: Any) -> Any:
    """Calls `function(table, leaf, *other_leaves)` where a leaf has a table's rows; elsewhere the last tree wins."""

    def apply(path: tuple[Any, ...], *leaves: Array) -> Array:
        table = table_of(path, leaves[0])
        return function(table, *leaves) if table else leaves[-1]

    return jax.tree.map_with_path(apply, tree, *others)
