"""What defines a transformer."""

import dataclasses
from typing import Literal

from dlmjax.errors import UsageError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A transformer's shape, and how it is computed.

    `dtype`, `scan` and `remat` change neither the parameters nor, but for rounding, the result.
    """

    vocab_size: int
    mask_id: int | None
    """The token that the head gives no probability."""
    context_length: int
    """The longest canvas that decoding accepts."""
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    qk_norm: bool = False
    tie_embeddings: bool = False
    rope_theta: float = 10_000.0
    norm_eps: float = 1e-6
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of activations and matmuls. Weights are cast to it at each use."""
    scan: bool = False
    """Compile one layer and loop over it, so that compile time does not grow with depth."""
    remat: bool = False
    """Keep only each layer's input, and recompute the rest in the backward pass."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise UsageError(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}.")
        if self.head_dim % 2 or not self.head_dim:
            raise UsageError(
                f"RoPE needs heads of even size, and model.head_dim is {self.head_dim}. "
                "Set it, or change model.width or model.heads."
            )
