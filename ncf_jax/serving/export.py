"""Ids, vectors, the scorer and any user encoder, in formats that need nothing of ncf_jax."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ncf_jax import files
from ncf_jax.data import arrays
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError, StorageError
from ncf_jax.models.encoders import History
from ncf_jax.models.towers import ENCODER, Inputs
from ncf_jax.ranking import live, towers
from ncf_jax.ranking.lists import Rows
from ncf_jax.ranking.model import Model
from ncf_jax.ranking.reranking import SecondStage
from ncf_jax.ranking.retrieval import estimates
from ncf_jax.ranking.users import Users
from ncf_jax.shapes import PADDING

MANIFEST, SCORER = "export.json", "scorer.jaxexport"
SIDES = ("user", "item")
ENCODER_PROGRAM, ENCODER_WEIGHTS = "encoder.jaxexport", "encoder_weights.npz"
USER_SEARCH, ITEM_SEARCH = "user_search_vectors.npy", "item_search_vectors.npy"
RERANKER, COUNTS = "reranker.jaxexport", "item_counts.npz"
FILES = {MANIFEST, SCORER, ENCODER_PROGRAM, ENCODER_WEIGHTS, USER_SEARCH, ITEM_SEARCH, RERANKER, COUNTS} | {
    f"{side}_{name}" for side in SIDES for name in ("ids.npy", "ids.json", "vectors.npy")
}

FORMAT = 3
# A .npy file pads each id to the longest. So ids go into JSON if one is longer than this, and far above the mean.
LONG_ID_BYTES, LONG_ID_TIMES_MEAN = 256, 4
_BYTES_AT_ONCE = 1 << 25


def export(model: Model, folder: Path, origin: Mapping[str, Any], *, overwrite: bool) -> dict[str, Any]:
    """Leaves out untrained users and items. Gives the manifest, in which `origin` says where the model came from."""
    if jax.process_count() > 1:
        raise ConfigError("Export from a single process.")
    with files.writing(folder):
        if folder.exists() and (not folder.is_dir() or {path.name for path in folder.iterdir()} - FILES):
            raise StorageError(f"{folder} exists and is not an export. Choose another --out.")
        if not overwrite and any(folder.glob("*")):
            raise StorageError(f"{folder} is an export already. Add --overwrite to replace it.")

    split, is_inner_product = model.split, model.programs.fast_paths.is_inner_product
    users = np.flatnonzero(model.trained_users(np.arange(len(split.users))))
    items = np.flatnonzero(model.trained_items)
    id_format = "json" if any(map(_has_long_id, (split.users, split.items))) else "npy"

    def user_vectors(rows: Rows) -> np.ndarray:
        return np.asarray(_queries(model, model.user_vectors(Users(split, rows)))[0], "<f4")

    def item_vectors(rows: Rows) -> np.ndarray:
        return np.asarray(model.vectors.of_items(rows), "<f4")

    with files.replacing(folder) as partial:
        partial.mkdir()
        _write_ids(partial / f"user_ids.{id_format}", split.users, users)
        _write_ids(partial / f"item_ids.{id_format}", split.items, items)
        _, user_width = _write_rows(partial / "user_vectors.npy", users, user_vectors)
        _, item_width = _write_rows(partial / "item_vectors.npy", items, item_vectors)
        (partial / SCORER).write_bytes(_scorer(model, user_width, item_width))
        manifest = {
            "format": FORMAT,
            "ids": id_format,
            **origin,
            "users": len(users),
            "items": len(items),
            "untrained": {"users": len(split.users) - len(users), "items": len(split.items) - len(items)},
            "inner_product": is_inner_product,
            "bias": _bias(model) if is_inner_product else None,
        }
        if (factors := model.programs.fast_paths.factors) and model.net.factors and not is_inner_product:
            manifest["search_vectors"] = True
            queries, keys = (estimates(side, model.network, model.vectors.sample[0]) for side in factors)
            _write_rows(partial / USER_SEARCH, users, lambda rows: queries(user_vectors(rows)))
            _write_rows(partial / ITEM_SEARCH, items, lambda rows: keys(item_vectors(rows)))
        if model.net.user_encoder is not None:
            _write_encoder(model, partial, users, items)
            manifest["max_history"] = model.net.max_history
        if stage := model.second_stage:
            manifest["reranker"] = _write_reranker(stage, partial, items)
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return manifest


def _queries(model: Model, users: Any) -> tuple[Any, Any]:
    """User vectors as they are exported, and the bias: where a score is an inner product, those that make it one."""
    paths = model.programs.fast_paths
    if paths.inner_product:
        return paths.inner_product(jax.device_get(model.network), users)
    return users, 0.0


def _bias(model: Model) -> float:
    return float(_queries(model, np.zeros((1, model.net.widths()[0]), np.float32))[1])


def _has_long_id(vocabulary: Vocabulary) -> bool:
    lengths = np.diff(vocabulary.offsets)
    return bool(lengths.max() > max(LONG_ID_BYTES, LONG_ID_TIMES_MEAN * lengths.mean()))


def _write_ids(path: Path, ids: Vocabulary, kept: Rows) -> None:
    if path.suffix == ".json":
        with path.open("w", encoding="ascii") as file:
            json.dump(ids.ids(kept), file)
    else:
        text = f"<U{np.diff(ids.offsets).max()}"
        _write_rows(path, kept, lambda rows: np.array(ids.ids(rows), text))


def _write_rows(path: Path, rows: Rows, block_of: Callable[[Rows], np.ndarray]) -> tuple[int, ...]:
    """A .npy file, a block at a time. Gives its shape."""
    example = block_of(rows[:1])
    shape, size = (len(rows), *example.shape[1:]), max(_BYTES_AT_ONCE // example.nbytes, 1)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": example.dtype.str, "fortran_order": False, "shape": shape}
        )
        for first in range(0, len(rows), size):
            file.write(block_of(rows[first : first + size]).tobytes())
    return shape


def _scorer(model: Model, user_width: int, item_width: int) -> bytes:
    """StableHLO from `[n, user_width]` and `[m, item_width]`, as exported, to the logits `[n, m]`."""
    network, bias = jax.device_get(model.network), _bias(model)

    # A GPU or TPU would otherwise round the products' inputs, and rank differently.
    @jax.default_matmul_precision("highest")
    def score(users: jax.Array, items: jax.Array) -> jax.Array:
        if model.programs.fast_paths.is_inner_product:
            return users @ items.T + bias
        return model.net.score(network, users, items)

    sizes = zip(jax.export.symbolic_shape("n, m"), (user_width, item_width), strict=True)
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in sizes]
    return _serialized(score, *shapes)


def _write_encoder(model: Model, folder: Path, user_rows: Rows, item_rows: Rows) -> None:
    """StableHLO from the weights, a user's item rows `[max_history]` and their own row, to a vector as exported."""
    net, tower = model.net, model.net.tower("users").precomputed()
    encoder = jax.device_get(model.params[ENCODER])
    example = np.zeros(net.max_history, np.int32), np.int32(0)

    def inputs_of(items: jax.Array, user: jax.Array) -> Inputs:
        """`items` ends in -1 as padding, and a `user` of -1 is a new one."""
        users = jnp.full(items.shape, jnp.where(user >= 0, user, PADDING))
        positions = jnp.where(items >= 0, jnp.arange(len(items)), 0)
        return Inputs(
            users,
            histories=History(users[None], jnp.where(items >= 0, items, PADDING)[None], positions[None]),
        )

    def encode(tables: dict[str, jax.Array], items: jax.Array, user: jax.Array) -> jax.Array:
        # The tables keep the run's rows, which an encoder of the user's own may rely on.
        items = jnp.where(items >= 0, tables["item_rows"][items], -1)
        inputs = inputs_of(items, jnp.where(user >= 0, tables["user_rows"][user], -1))
        rows = {name: live.take(tables[name], ids) for name, ids in towers.lookups(tower, inputs).items()}
        last = towers.vectors_of(tower, rows | {ENCODER: encoder}, inputs)[
            jnp.maximum((items >= 0).sum() - 1, 0)
        ]
        return _queries(model, last[None])[0][0]

    sizes = net.tables() | tower.tables()
    tables = {
        name: model.placement.read(model.vectors.tables[name], np.arange(sizes[name].rows))
        for name in towers.lookups(tower, inputs_of(*example))  # type: ignore[arg-type]
    }
    tables |= {"user_rows": user_rows.astype(np.int32), "item_rows": item_rows.astype(np.int32)}
    np.savez(folder / ENCODER_WEIGHTS, **tables)  # type: ignore[arg-type]
    (folder / ENCODER_PROGRAM).write_bytes(_serialized(encode, tables, *example))


def _write_reranker(stage: SecondStage, folder: Path, items: Rows) -> dict[str, Any]:
    """StableHLO from the inputs `[n, inputs]` to the scores, and the counts of the items. Gives what names them."""
    reranker, counts = stage.reranker, stage.counts(PARTS)
    shape = (*jax.export.symbolic_shape("n"), len(reranker.names))
    (folder / RERANKER).write_bytes(_serialized(reranker.function, jax.ShapeDtypeStruct(shape, np.float32)))
    named = dict(zip(counts.names, counts.columns[items].T, strict=True))
    for name, array in counts.arrays.items():
        if name.endswith(".offsets"):  # each item's other items
            others = arrays.pairs_in(counts.arrays, name := name.removesuffix(".offsets")).of_users(items)
            others = others.where(np.isin(others.items, items))
            named |= arrays.flatten(
                **{name: replace(others, items=items.searchsorted(others.items).astype("i"))}
            )
        elif "." not in name:
            named[name] = array[items]
    np.savez(folder / COUNTS, **named)
    return {"inputs": list(reranker.names), **counts.clock._asdict()}


def _serialized(function: Callable[..., jax.Array], *arguments: Any) -> bytes:
    return bytes(
        jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(*arguments).serialize()
    )
