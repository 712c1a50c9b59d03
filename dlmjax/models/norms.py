"""RMSNorm and LayerNorm, in float32. A norm is a module's weight `NAME`, with any bias in `NAME_bias`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from dlmjax.models.config import ModelConfig
from dlmjax.models.weights import vector


def norm_weights(config: ModelConfig, wanted: bool = True) -> tuple[nnx.Param | None, nnx.Param | None]:
    """Declares a scale and a bias."""
    if not wanted:
        return None, None
    return vector(config.width, 1.0), vector(config.width, 0.0) if config.norm_bias else None


def apply_norm(x: Array, module: nnx.Module, name: str, config: ModelConfig) -> Array:
    """Leaves `x` as it is if the module has no such norm."""
    scale, bias = getattr(module, name), getattr(module, f"{name}_bias")
    if scale is None:
        return x
    wide = x.astype(jnp.float32)
    if config.norm == "layer":
        wide -= wide.mean(axis=-1, keepdims=True)
    normed = rms_norm(wide, scale, config.norm_eps)
    return (normed if bias is None else normed + bias[...]).astype(x.dtype)


def rms_norm(x: Array, scale: nnx.Param, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (normed * scale[...]).astype(x.dtype)
