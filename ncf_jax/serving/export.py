"""Ids, vectors and the scorer, in forms that need nothing of ncf_jax."""

import json
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from ncf_jax import files
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.serving.model import Model

MANIFEST = "export.json"
FILES = ("user_ids.npy", "user_vectors.npy", "item_ids.npy", "item_vectors.npy", "scorer.jaxexport", MANIFEST)
_BYTES_AT_ONCE = 1 << 25


def export(model: Model, folder: Path, checkpoint: str | None, *, overwrite: bool) -> dict[str, object]:
    if jax.process_count() > 1:
        raise ConfigError("Export from a single process.")
    with files.writing(folder):
        taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if taken and (not folder.is_dir() or any(path.name not in FILES for path in folder.iterdir())):
            raise StorageError(f"{folder} exists and is not an export. Choose another --out.")
        if taken and not overwrite:
            raise StorageError(f"{folder} is an export already. Add --overwrite to replace it.")

    dot = model.dot_product
    with files.replacing(folder) as partial:
        partial.mkdir()
        widths = [_write_side(model, partial, "user"), _write_side(model, partial, "item")]
        (partial / "scorer.jaxexport").write_bytes(_scorer(model, *widths))
        manifest = {
            "format": 1,
            "checkpoint": checkpoint,
            "users": len(model.split.users),
            "items": len(model.split.items),
            "inner_product": dot is not None,
            "bias": dot.bias if dot else None,
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest


def _write_side(model: Model, folder: Path, side: str) -> int:
    """Gives the width of the vectors."""
    vocabulary, dot = getattr(model.split, f"{side}s"), model.dot_product

    def vectors(rows: np.ndarray) -> np.ndarray:
        stored = model.user_vectors(rows) if side == "user" else model.item_vectors(rows)
        return (dot.vectors(stored) if dot and side == "user" else stored).astype("<f4")

    text = f"<U{np.diff(vocabulary.offsets).max()}"
    _write_rows(
        folder / f"{side}_ids.npy", len(vocabulary), lambda rows: np.array(vocabulary.ids(rows), text)
    )
    return _write_rows(folder / f"{side}_vectors.npy", len(vocabulary), vectors)[1]


def _write_rows(path: Path, count: int, block_of: Callable[[np.ndarray], np.ndarray]) -> tuple[int, ...]:
    """A .npy file, a block at a time. Gives its shape."""
    example = block_of(np.arange(1))
    shape, size = (count, *example.shape[1:]), max(_BYTES_AT_ONCE // example.nbytes, 1)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": example.dtype.str, "fortran_order": False, "shape": shape}
        )
        for first in range(0, count, size):
            file.write(block_of(np.arange(first, min(first + size, count))).tobytes())
    return shape


def _scorer(model: Model, user_width: int, item_width: int) -> bytes:
    """StableHLO from `[n, user_width]` and `[m, item_width]`, as exported, to the logits `[n, m]`."""
    dot, scorer = model.dot_product, model.scorer()

    def score(users: jax.Array, items: jax.Array) -> jax.Array:
        return users @ items.T + dot.bias if dot else scorer(users, items)

    sizes = zip(jax.export.symbolic_shape("n, m"), (user_width, item_width), strict=True)
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in sizes]
    return bytes(jax.export.export(jax.jit(score), platforms=["cpu", "cuda", "tpu"])(*shapes).serialize())
