"""Ids, vectors, the scorer and any user encoder, in formats that need nothing of ncf_jax."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ncf_jax import files
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.models.network import ENCODER, USERS
from ncf_jax.serving import live
from ncf_jax.serving.model import Model
from ncf_jax.serving.query import warn_of_untrained

MANIFEST, SCORER = "export.json", "scorer.jaxexport"
SIDES = ("user", "item")
ENCODER_PROGRAM, ENCODER_WEIGHTS = "encoder.jaxexport", "encoder_weights.npz"
FILES = {MANIFEST, SCORER, ENCODER_PROGRAM, ENCODER_WEIGHTS} | {
    f"{side}_{name}" for side in SIDES for name in ("ids.npy", "ids.json", "vectors.npy")
}

# Format 1 keeps ids in .npy files, which pad each to the longest. Format 2 keeps them in JSON, and is
# written only where one id is both longer than this and far longer than the mean.
LONG_ID_BYTES, LONG_ID_TIMES_MEAN = 256, 4
_BYTES_AT_ONCE = 1 << 25


def export(model: Model, folder: Path, origin: Mapping[str, Any], *, overwrite: bool) -> dict[str, Any]:
    """Gives the manifest, in which `origin` says where the model came from."""
    if jax.process_count() > 1:
        raise ConfigError("Export from a single process.")
    with files.writing(folder):
        taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        if taken and (not folder.is_dir() or any(path.name not in FILES for path in folder.iterdir())):
            raise StorageError(f"{folder} exists and is not an export. Choose another --out.")
        if taken and not overwrite:
            raise StorageError(f"{folder} is an export already. Add --overwrite to replace it.")

    dot, split = model.dot_product, model.split
    warn_of_untrained(model, np.arange(len(split.users)))
    as_json = any(map(_has_long_id, (split.users, split.items)))

    def user_vectors(rows: np.ndarray) -> np.ndarray:
        return dot.vectors(model.user_vectors(rows)) if dot else model.user_vectors(rows)

    with files.replacing(folder) as partial:
        partial.mkdir()
        user_width = _write_side(partial, "user", split.users, user_vectors, as_json)
        item_width = _write_side(partial, "item", split.items, model.item_vectors, as_json)
        (partial / SCORER).write_bytes(_scorer(model, user_width, item_width))
        manifest = {
            "format": 2 if as_json else 1,
            **origin,
            "users": len(split.users),
            "items": len(split.items),
            "inner_product": dot is not None,
            "bias": dot.bias if dot else None,
        }
        if model.net.user_encoder is not None:
            _write_encoder(model, partial)
            manifest["max_history"] = model.net.max_history
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest


def _has_long_id(vocabulary: Vocabulary) -> bool:
    lengths = np.diff(vocabulary.offsets)
    return bool(lengths.max() > max(LONG_ID_BYTES, LONG_ID_TIMES_MEAN * lengths.mean()))


def _write_side(
    folder: Path, side: str, ids: Vocabulary, vectors_of: Callable[[np.ndarray], np.ndarray], as_json: bool
) -> int:
    """Gives the width of the vectors."""
    if as_json:
        with (folder / f"{side}_ids.json").open("w", encoding="ascii") as file:
            json.dump(list(ids), file)
    else:
        text = f"<U{np.diff(ids.offsets).max()}"
        _write_rows(folder / f"{side}_ids.npy", len(ids), lambda rows: np.array(ids.ids(rows), text))
    path = folder / f"{side}_vectors.npy"
    return _write_rows(path, len(ids), lambda rows: vectors_of(rows).astype("<f4"))[1]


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

    # A GPU or TPU would otherwise round the products' inputs, and rank differently.
    @jax.default_matmul_precision("highest")
    def score(users: jax.Array, items: jax.Array) -> jax.Array:
        return users @ items.T + dot.bias if dot else scorer(users, items)

    sizes = zip(jax.export.symbolic_shape("n, m"), (user_width, item_width), strict=True)
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in sizes]
    return _serialized(score, *shapes)


def _write_encoder(model: Model, folder: Path) -> None:
    """StableHLO from the weights, a user's item rows `[max_history]` and their own row, to a vector as exported."""
    net, dot, held = model.net, model.dot_product, model.encoder_weights()
    counts = {name: rows for name, (rows, _) in net.shapes().items()} | {USERS: net.num_users}
    nothing = np.full(net.max_history, -1), np.array(-1)
    tables = {
        name: model.placement.read(held[name], np.arange(counts[name]))
        for name in live.lookups(net, *nothing)
    }
    encoder = jax.device_get(held[ENCODER])
    # The scorer's part in an inner product is affine, so it can be read off the unit vectors.
    units = np.eye(net.widths()[0] + 1, net.widths()[0], -1, np.float32)
    origin, *axes = dot.vectors(units) if dot else units

    @jax.default_matmul_precision("highest")
    def encode(tables: dict[str, jax.Array], items: jax.Array, user: jax.Array) -> jax.Array:
        history = live.history_of(items, user)
        rows = {name: live.take(tables[name], ids) for name, ids in live.lookups(net, items, user).items()}
        return origin + live.encoded(net, encoder, rows, history) @ (np.array(axes) - origin)

    np.savez(folder / ENCODER_WEIGHTS, **tables)  # type: ignore[arg-type]
    (folder / ENCODER_PROGRAM).write_bytes(
        _serialized(encode, tables, np.zeros(net.max_history, np.int32), np.zeros((), np.int32))
    )


def _serialized(function: Callable[..., jax.Array], *arguments: Any) -> bytes:
    return bytes(
        jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(*arguments).serialize()
    )
