"""Between a state on the devices and the parts of a checkpoint, in which rows stand in logical order."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from ncf_jax.errors import StorageError
from ncf_jax.models.modules import Params
from ncf_jax.models.network import NeuMF
from ncf_jax.parallel.placement import Placement
from ncf_jax.runs.checkpoints.storage import Checkpoint, Part
from ncf_jax.training.state import table_of

PART_ROWS = 1 << 17


def part_count(net: NeuMF) -> int:
    return -(-max(rows for rows, _ in net.shapes().values()) // PART_ROWS)


def parts(state: Any, net: NeuMF, placement: Placement) -> Iterator[Part]:
    """Host copies, made one at a time. Whatever is not a table's goes into the first."""
    shapes = net.shapes()
    for first in range(0, part_count(net) * PART_ROWS, PART_ROWS):
        part: Part = {}
        for group, tree in (("params", state.params), ("optimizer", state.opt_state)):
            for name, table, leaf in _leaves(tree):
                if table and first < shapes[table][0]:
                    rows = np.arange(first, min(first + PART_ROWS, shapes[table][0]))
                    part.setdefault(group, {})[name] = placement.read(leaf, rows)
                elif not table and not first and leaf.size:
                    part.setdefault(group, {})[name] = np.array(_plain(leaf))
        yield part


def with_optimizer(state: Any, checkpoint: Checkpoint, net: NeuMF, placement: Placement) -> Any:
    """Consumes a state whose optimizer is fresh."""
    return dataclasses.replace(
        state, opt_state=_fill("optimizer", state.opt_state, checkpoint, net, placement)
    )


def load_params(checkpoint: Checkpoint, net: NeuMF, placement: Placement) -> Params:
    tables = {name: placement.zeros(*shape) for name, shape in net.shapes().items()}
    params: Params = _fill("params", net.outline() | tables, checkpoint, net, placement)
    return params


def _fill(group: str, tree: Any, checkpoint: Checkpoint, net: NeuMF, placement: Placement) -> Any:
    leaves = {name: (table, leaf) for name, table, leaf in _leaves(tree)}
    stored = set(checkpoint.contents[0].get(group, ()))
    if odd := stored ^ {name for name, (_, leaf) in leaves.items() if leaf.size}:
        raise _misfit(checkpoint, f"{group} {min(odd)}")

    for first, part in checkpoint.parts(group):
        for name, values in part.items():
            (table, leaf), values = leaves[name], np.asarray(values)
            shape, dtype = _plain(leaf).shape, _plain(leaf).dtype
            if table:
                rows = np.arange(first, min(first + checkpoint.part_rows, net.shapes()[table][0]))
                shape = (len(rows), *placement.row_shape(leaf))
            if (values.shape, values.dtype) != (shape, dtype):
                raise _misfit(checkpoint, f"{name} is {values.dtype}{values.shape}, not {dtype}{shape}")
            if table:
                leaves[name] = table, placement.write(leaf, rows, values)
            else:
                leaves[name] = table, placement.devices.put(_like(leaf, values))
    return jax.tree.unflatten(jax.tree.structure(tree), [leaf for _, leaf in leaves.values()])


def _leaves(tree: Any) -> Iterator[tuple[str, str | None, Array]]:
    """Each leaf with its stored name, and the table whose rows it runs along."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        yield leaf_name(path), table_of(path, leaf), leaf


def leaf_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def _is_key(leaf: Array) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _plain(leaf: Array) -> Array:
    """Some optimizers hold a random key, which is stored as its bits."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _like(leaf: Array, values: Any) -> Any:
    return jax.random.wrap_key_data(values, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else values


def _misfit(checkpoint: Checkpoint, detail: str) -> StorageError:
    return StorageError(
        f"{checkpoint.path} does not fit this model and optimizer ({detail}). Pass the ones that it was trained with."
    )
