"""A pre-norm transformer layer. D is the width, H and G count query and key heads, and E is their size."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from dlmjax.kernels.attention import attend
from dlmjax.models.config import ModelConfig
from dlmjax.parallel.sharding import constrain
from dlmjax.types import Layout

INIT_STD = 0.02

Rotation = tuple[Float[Array, "B 1 L E/2"], Float[Array, "B 1 L E/2"]]


def matrix(rngs: nnx.Rngs, std: float = INIT_STD, **axes: int) -> nnx.Param:
    """Declares a weight's shape, sharding and initial value at once: each keyword is a logical axis."""
    return nnx.Param(std * jax.random.normal(rngs.params(), tuple(axes.values())), axes=tuple(axes))


def norm_scale(size: int) -> nnx.Param:
    return nnx.Param(jnp.ones(size), axes=(None,))


def rms_norm(x: Array, scale: nnx.Param, eps: float) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (normed * scale[...]).astype(x.dtype)


def project(x: Array, weight: nnx.Param) -> Array:
    # Flat, because the CPU backend transposes activations to differentiate a product of higher rank.
    flat = x.reshape(-1, x.shape[-1]) @ weight[...].astype(x.dtype)
    return flat.reshape(*x.shape[:-1], -1)


@jax.checkpoint  # Recomputing this product costs less than keeping it; the matmul is not repeated.
def _swiglu_down(gate: Array, up: Array, down: nnx.Param) -> Array:
    return project(jax.nn.silu(gate) * up, down)


def rope_rotation(positions: Int[Array, "B L"], config: ModelConfig) -> Rotation:
    frequencies = config.rope_theta ** (-jnp.arange(0, config.head_dim, 2) / config.head_dim)
    angles = positions[:, None, :, None] * frequencies
    # Without the barrier XLA recomputes these inside every head of every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def rotate(x: Float[Array, "B H L E"], rotation: Rotation) -> Float[Array, "B H L E"]:
    """Half-split RoPE: feature i turns with feature i + E/2."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Layer(nnx.Module):
    """Grouped-query attention, then a SwiGLU MLP. Its stages are methods, for decoding with a cache."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        width, mlp = config.width, config.mlp_width
        query_size, key_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        # Keeps the residual stream's variance at the start independent of depth.
        residual_std = INIT_STD / (2 * config.layers) ** 0.5

        self.attention_norm = norm_scale(width)
        self.query = matrix(rngs, width=width, heads=query_size)
        self.key = matrix(rngs, width=width, heads=key_size)
        self.value = matrix(rngs, width=width, heads=key_size)
        self.query_norm = norm_scale(config.head_dim) if config.qk_norm else None
        self.key_norm = norm_scale(config.head_dim) if config.qk_norm else None
        self.output = matrix(rngs, residual_std, heads=query_size, width=width)

        self.mlp_norm = norm_scale(width)
        self.gate = matrix(rngs, width=width, mlp=mlp)
        self.up = matrix(rngs, width=width, mlp=mlp)
        self.down = matrix(rngs, residual_std, mlp=mlp, width=width)

    def __call__(self, x: Float[Array, "B L D"], rotation: Rotation, layout: Layout) -> Float[Array, "B L D"]:
        normed = self.normalize(x)
        keys, values = self.keys_and_values(normed, rotation)
        return self.finish(x, attend(self.queries(normed, rotation), keys, values, layout, layout))

    def normalize(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return rms_norm(x, self.attention_norm, self.config.norm_eps)

    def queries(self, normed: Float[Array, "B L D"], rotation: Rotation) -> Float[Array, "B H L E"]:
        return rotate(self._heads(normed, self.query, self.query_norm), rotation)

    def keys_and_values(
        self, normed: Float[Array, "B L D"], rotation: Rotation
    ) -> tuple[Float[Array, "B G L E"], Float[Array, "B G L E"]]:
        return rotate(self._heads(normed, self.key, self.key_norm), rotation), self._heads(normed, self.value)

    def finish(self, x: Float[Array, "B L D"], attended: Float[Array, "B H L E"]) -> Float[Array, "B L D"]:
        """Adds attention's result and the MLP's to the residual stream."""
        merged = attended.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        x = constrain(x + project(merged, self.output), "rows")
        normed = rms_norm(x, self.mlp_norm, self.config.norm_eps)
        gate, up = (constrain(project(normed, weight), "rows", None, "mlp") for weight in (self.gate, self.up))
        return constrain(x + _swiglu_down(gate, up, self.down), "rows")

    def _heads(self, normed: Array, weight: nnx.Param, scale: nnx.Param | None = None) -> Array:
        heads = project(normed, weight).reshape(*normed.shape[:2], -1, self.config.head_dim)
        if scale is not None:
            heads = rms_norm(heads, scale, self.config.norm_eps)
        return constrain(heads.swapaxes(1, 2), "rows", "heads")
