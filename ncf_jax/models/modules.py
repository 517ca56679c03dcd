"""Calling a scorer or an encoder that may be the user's own, and saying what is wrong with one."""

import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ncf_jax.errors import ConfigError

Params = dict[str, Any]
LOSSES = "losses"


def initial(module: nn.Module, role: str, key: Array, shape: tuple[int, ...], *arguments: Any) -> Params:
    """The weights of a module whose output for `arguments` must have this shape."""
    output, variables = module.clone().init_with_output(key, *arguments, **_mode(module, train=False))
    if others := sorted(set(variables) - {"params", LOSSES}):
        raise ConfigError(
            f"The {role} keeps mutable state ({', '.join(others)}), which would depend on how a batch is divided "
            'among devices. Use layers without state, such as LayerNorm in place of BatchNorm, and sow only "losses".'
        )
    if not isinstance(output, jax.Array):
        raise ConfigError(
            f"The {role} must return one array, and this one returned a {type(output).__name__}. "
            'To add a loss of its own, call self.sow("losses", "name", value) in it.'
        )
    if output.shape != shape:
        given = jax.tree.map(jnp.shape, arguments)
        raise ConfigError(
            f"For inputs of the shapes {given}, the {role} must give {shape}, not {output.shape}."
        )
    # A weakly typed weight would change its type in the first step, which would then be compiled again.
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), dict(variables.get("params", {}))
    )


def call(module: nn.Module, params: Params, key: Array | None, *arguments: Any) -> tuple[Any, Array]:
    """The module's output, and the sum of the means of the losses that it sowed. A `key` means training."""
    rngs, mode = None if key is None else {"dropout": key}, _mode(module, train=key is not None)
    output, sown = module.clone().apply({"params": params}, *arguments, rngs=rngs, mutable=[LOSSES], **mode)
    return output, jnp.float32(sum(jnp.mean(loss) for loss in jax.tree.leaves(sown)))


def declared(module: nn.Module | None, name: str, default: Any) -> Any:
    """An optional attribute of a module. Behind Flax's NNX bridge it is one of the class."""
    return getattr(getattr(module, "nnx_class", module), name, default)


def name_of(module: nn.Module) -> str:
    return getattr(module, "nnx_class", type(module)).__name__


def cast(tree: Any, precision: str) -> Any:
    """With all floating-point numbers in that precision."""
    return jax.tree.map(
        lambda leaf: leaf.astype(precision) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
    )


def probe_values(shape: tuple[int, ...], phase: int) -> np.ndarray:
    """Varied numbers that no library's release can change."""
    numbers = np.arange(1, np.prod(shape, dtype=int) + 1)
    return np.sin(numbers**1.5 + phase).astype(np.float32).reshape(shape)


def _mode(module: nn.Module, train: bool) -> dict[str, Any]:
    method = getattr(module, "nnx_class", type(module)).__call__
    return {"train": train} if "train" in inspect.signature(method).parameters else {}
