"""A dropless mixture of experts with LLaDA2's router. E counts experts, and K those chosen for a token."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from dlmjax.kernels.grouped_matmul import grouped_matmul
from dlmjax.models.config import ExpertConfig
from dlmjax.models.weights import matrix, vector
from dlmjax.parallel.sharding import partition


class Routing(NamedTuple):
    """What a router did with the tokens that are not padding. Both fields add up over rows."""

    load: Float[Array, "*layers E"]
    """The tokens that each expert took."""
    imbalance: Float[Array, "*layers"]
    """Each row's Σ (E · share of choices) · (mean share of score), which is 1 for an even row (arXiv:2412.19437)."""


class Experts(nnx.Module):
    def __init__(self, config: ExpertConfig, width: int, down_std: float, rngs: nnx.Rngs) -> None:
        self.config = config
        self.router = matrix(rngs, width=width, choices=config.count)
        self.router_bias = vector(config.count, 0.0)
        self.gate = matrix(rngs, experts=config.count, width=width, mlp=config.width)
        self.up = matrix(rngs, experts=config.count, width=width, mlp=config.width)
        self.down = matrix(rngs, down_std, experts=config.count, mlp=config.width, width=width)

    def __call__(self, x: Float[Array, "B L D"], valid: Bool[Array, "B L"]) -> tuple[Float[Array, "B L D"], Routing]:
        scores = jax.nn.sigmoid(jnp.matmul(x.astype(jnp.float32), self.router[...], precision="highest"))
        chosen, weights = route(scores, self.router_bias[...], self.config)

        rows, mlp = partition(x.shape, ["rows"]), partition([self.config.width], ["mlp"])[0]
        mix = functools.partial(_mix, mlp or ())
        if jax.sharding.get_abstract_mesh().size > 1:
            # Each device sorts its own tokens. Experts that are stored apart are gathered for it.
            inward, outward = PartitionSpec(None, None, mlp), PartitionSpec(None, mlp)
            specs = rows, rows, rows, inward, inward, outward
            mix = jax.shard_map(mix, in_specs=specs, out_specs=rows, check_vma=False)  # type: ignore[assignment]
        matrices = (weight[...].astype(x.dtype) for weight in (self.gate, self.up, self.down))
        return mix(x, chosen, weights, *matrices), _summarize(scores, chosen, valid)


def route(
    scores: Float[Array, "B L E"], bias: Float[Array, "E"], config: ExpertConfig
) -> tuple[Int[Array, "B L K"], Float[Array, "B L K"]]:
    """Chooses by biased score within the best groups, and weighs by the scores alone."""
    ranking = jax.lax.stop_gradient(scores + bias)
    if config.top_groups < config.groups:
        groups = ranking.reshape(*ranking.shape[:-1], config.groups, -1)
        strength = jax.lax.top_k(groups, min(2, groups.shape[-1]))[0].sum(axis=-1)
        kept = jax.nn.one_hot(jax.lax.top_k(strength, config.top_groups)[1], config.groups, dtype=bool).any(axis=-2)
        ranking = jnp.where(kept[..., None], groups, -jnp.inf).reshape(ranking.shape)
    chosen = jax.lax.top_k(ranking, config.top_k)[1]
    weights = jnp.take_along_axis(scores, chosen, axis=-1)
    if config.normalize and config.top_k > 1:  # A lone expert's weight would be constant, and teach the router nothing.
        weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
    return chosen, config.scale * weights


def balanced_bias(bias: Float[Array, "layers E"], load: Float[Array, "layers E"], rate: float) -> Array:
    """Nudges each expert's bias toward an even load (arXiv:2408.15664)."""
    return bias + rate * jnp.sign(load.mean(axis=-1, keepdims=True) - load)


def _mix(
    mlp_axes: tuple[str, ...], x: Array, chosen: Array, weights: Array, gate: Array, up: Array, down: Array
) -> Array:
    """Sorts the tokens' copies by expert, runs each expert on its run of them, and adds them back up."""
    tokens = x.reshape(-1, x.shape[-1])
    order = jnp.argsort(chosen.ravel())
    owners, sizes = order // chosen.shape[-1], jnp.bincount(chosen.ravel(), length=len(gate))
    copies = tokens[owners]
    inner = jax.nn.silu(grouped_matmul(copies, gate, sizes)) * grouped_matmul(copies, up, sizes)
    outputs = grouped_matmul((inner * weights.ravel()[order, None]).astype(x.dtype), down, sizes)
    mixed = jax.ops.segment_sum(outputs.astype(jnp.float32), owners, len(tokens))
    return jax.lax.psum(mixed, mlp_axes).astype(x.dtype).reshape(x.shape)


def _summarize(scores: Float[Array, "B L E"], chosen: Int[Array, "B L K"], valid: Bool[Array, "B L"]) -> Routing:
    count, tokens = scores.shape[-1], jnp.maximum(valid.sum(axis=1, keepdims=True), 1)
    load = jnp.sum(jax.nn.one_hot(chosen, count) * valid[..., None, None], axis=(1, 2))
    shares = jnp.sum(scores / (scores.sum(axis=-1, keepdims=True) + 1e-20) * valid[..., None], axis=1) / tokens
    return Routing(load.sum(axis=0), jnp.sum(count * load / (chosen.shape[-1] * tokens) * shares))
