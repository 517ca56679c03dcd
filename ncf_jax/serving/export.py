"""Ids, vectors and the scorer, in forms that need nothing of ncf_jax."""

import json
from pathlib import Path

import jax
import numpy as np

from ncf_jax import files
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.models.network import ITEMS, USERS
from ncf_jax.serving.trained import Trained

MANIFEST = "export.json"
FILES = ("user_ids.npy", "user_vectors.npy", "item_ids.npy", "item_vectors.npy", "scorer.jaxexport", MANIFEST)
_ROWS_AT_ONCE = 1 << 18


def export(model: Trained, folder: Path, *, overwrite: bool) -> dict[str, object]:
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
        widths = []
        for side, table, vocabulary in (
            ("user", USERS, model.split.users),
            ("item", ITEMS, model.split.items),
        ):
            np.save(partial / f"{side}_ids.npy", np.array(list(vocabulary)))
            with (partial / f"{side}_vectors.npy").open("wb") as file:
                for first in range(0, len(vocabulary), _ROWS_AT_ONCE):
                    rows = np.arange(first, min(first + _ROWS_AT_ONCE, len(vocabulary)))
                    vectors = model.placement.read(model.params[table], rows)
                    vectors = dot.vectors(vectors) if dot and table == USERS else vectors
                    if not first:
                        widths.append(vectors.shape[1])
                        header = {
                            "descr": "<f4",
                            "fortran_order": False,
                            "shape": (len(vocabulary), widths[-1]),
                        }
                        np.lib.format.write_array_header_1_0(file, header)
                    file.write(np.ascontiguousarray(vectors, "<f4").data)
        (partial / "scorer.jaxexport").write_bytes(_scorer(model, *widths))
        manifest = {
            "format": 1,
            "checkpoint": model.choice.reason,
            "users": len(model.split.users),
            "items": len(model.split.items),
            "inner_product": dot is not None,
            "bias": dot.bias if dot else None,
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest


def _scorer(model: Trained, user_width: int, item_width: int) -> bytes:
    """StableHLO from `[n, user_width]` and `[m, item_width]`, as exported, to the logits `[n, m]`."""
    dot, network = model.dot_product, jax.device_get(model.params["network"])

    def score(users: jax.Array, items: jax.Array) -> jax.Array:
        return users @ items.T + dot.bias if dot else model.net.score(network, users, items)

    sizes = zip(jax.export.symbolic_shape("n, m"), (user_width, item_width), strict=True)
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in sizes]
    return bytes(jax.export.export(jax.jit(score), platforms=["cpu", "cuda", "tpu"])(*shapes).serialize())
