"""Grouped-query attention under any `Layout`."""

from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from dlmjax.core.errors import UsageError
from dlmjax.core.types import AnyLayout
from dlmjax.parallel.target import Platform, target_platform

Kernel = Literal["dense", "mosaic", "triton"]
_NATIVE: dict[Platform, Kernel] = {"cpu": "dense", "tpu": "mosaic", "gpu": "triton"}

# Finite, so that a padding query that sees no key gives numbers and not NaN.
_HIDDEN = -1e30


def choose_kernel(asked: Kernel | Literal["auto"], platform: Platform) -> Kernel:
    """A CPU can interpret either fused kernel. That is slow, and serves only to check them."""
    if asked not in ("auto", "dense", _NATIVE[platform]) and platform != "cpu":
        raise UsageError(f"model.attention_kernel={asked} cannot run on a {platform.upper()}. Set it to auto.")
    return _NATIVE[platform] if asked == "auto" else asked


def attend(
    queries: Float[Array, "B H Q E"],
    keys: Float[Array, "B G K E"],
    values: Float[Array, "B G K E"],
    query_layout: AnyLayout,
    key_layout: AnyLayout,
    kernel: Kernel | Literal["auto"] = "auto",
) -> Float[Array, "B H Q E"]:
    """Attends with H query heads over G key heads. The result at padding is finite, and depends on the kernel."""
    rows, heads, length, _ = queries.shape
    chex.assert_is_divisible(heads, keys.shape[1])
    chex.assert_shape(list(query_layout), (rows, length))
    chex.assert_shape(list(key_layout), (rows, keys.shape[2]))
    platform = target_platform()
    kernel = choose_kernel(kernel, platform)
    if kernel == "dense":
        return checkpoint_name(dense_attend(queries, keys, values, query_layout, key_layout), "attended")
    from dlmjax.kernels.flash.attention import fused_attend  # Pallas is slow to import, and a CPU run never needs it.

    return fused_attend(queries, keys, values, query_layout, key_layout, backend=kernel, interpret=platform == "cpu")


def dense_attend(
    queries: Float[Array, "B H Q E"],
    keys: Float[Array, "B G K E"],
    values: Float[Array, "B G K E"],
    query_layout: AnyLayout,
    key_layout: AnyLayout,
) -> Float[Array, "B H Q E"]:
    """The plain reference and the CPU's path: a [Q, K] softmax in float32."""
    rows, heads, _, head_dim = queries.shape
    groups = keys.shape[1]
    # The queries that share a key head become one tall matrix, so keys are never repeated.
    stacked = (queries * head_dim**-0.5).reshape(rows, groups, -1, head_dim)
    scores = jnp.einsum("bgqe,bgke->bgqk", stacked, keys, preferred_element_type=jnp.float32)
    bias = jnp.where(query_layout.sees(key_layout), 0.0, _HIDDEN)
    scores += jnp.tile(bias, (1, heads // groups, 1))[:, None]
    # Dividing after the product, on [Q, E], spares passes over [Q, K] in both directions.
    odds = jnp.exp(scores - jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True))
    mixed = jnp.einsum("bgqk,bgke->bgqe", odds.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return (mixed / odds.sum(axis=-1, keepdims=True)).astype(values.dtype).reshape(queries.shape)
