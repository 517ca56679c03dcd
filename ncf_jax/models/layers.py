"""Layers that scorers and encoders share."""

from collections.abc import Sequence

from jax import Array, lax
from jax.custom_batching import custom_vmap


def affine(rows: Array, kernel: Array, bias: Array) -> Array:
    """`rows @ kernel + bias`, with a rule of its own under `vmap`. Outside `vmap`, such a rule has no gradient."""
    is_batched = any(getattr(array, "batch_dim", None) is not None for array in (rows, kernel, bias))
    return (_affine if is_batched else _affine.fun)(rows, kernel, bias)


@custom_vmap
def _affine(rows: Array, kernel: Array, bias: Array) -> Array:
    return rows @ kernel + bias[None]


@_affine.def_vmap
def _batched(_: int, batched: Sequence[bool], rows: Array, kernel: Array, bias: Array) -> tuple[Array, bool]:
    """One flat product. Given `[users, n, width]`, XLA would transpose all activations for the kernel's gradient."""
    rows = rows if batched[0] else rows[None]
    if batched[1]:  # several models at once, as under `vmap(net.init)`
        products = rows @ kernel
    else:
        flat = rows.reshape(-1, len(kernel))
        # On a GPU, XLA 0.10 fuses the reshape into the product and then finds no tiling for it.
        flat = lax.platform_dependent(flat, cpu=lambda flat: flat, default=lax.optimization_barrier)
        products = (flat @ kernel).reshape(*rows.shape[:2], kernel.shape[1])
    return products + bias.reshape(-1, 1, kernel.shape[-1]), True


def normalise(vectors: Array, length: float = 1.0) -> Array:
    """Scales each vector to this length."""
    return vectors * (length * lax.rsqrt((vectors**2).sum(-1, keepdims=True) + 1e-12))
