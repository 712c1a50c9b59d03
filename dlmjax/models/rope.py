"""Half-split rotary position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dlmjax.models.config import ModelConfig

Rotation = tuple[Float[Array, "B 1 L R"], Float[Array, "B 1 L R"]]


def rope_rotation(positions: Int[Array, "B L"], config: ModelConfig) -> Rotation:
    frequencies = config.rope_theta ** (-np.arange(0, config.rotary_dim, 2) / config.rotary_dim)
    if scaling := config.rope_scaling:
        # Llama 3: waves that turn often in the original context stay, rare ones slow down, and the rest blend.
        turns = scaling.original_context * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low_turns) / (scaling.high_turns - scaling.low_turns), 0, 1)
        frequencies *= kept + (1 - kept) / scaling.factor
    angles = positions[:, None, :, None] * jnp.asarray(frequencies, jnp.float32)
    # Without the barrier XLA recomputes these inside every head of every layer.
    return jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))


def rotate(x: Float[Array, "B H L E"], rotation: Rotation) -> Float[Array, "B H L E"]:
    """Turns feature i with feature i + R, for i below R. Any features from 2R on stay as they are."""
    cos, sin = rotation
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)
