"""The one recipe behind the masked objectives: cast roles, draw t, mask, lay out, weigh."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from dlmjax.corruption import Schedule, draw_masks, draw_times
from dlmjax.errors import UsageError
from dlmjax.models.transformer import Transformer
from dlmjax.objectives.base import Objective
from dlmjax.patterns import Pattern, document_positions, prefix_layout, previous_outputs, two_streams
from dlmjax.types import Batch, Context, Layout, Terms, View

# Each stage folds its own number into the key, so switching one on leaves the others' noise alone.
_TIME_STAGE, _MASK_STAGE, _ROLE_STAGE = range(3)


class Roles(NamedTuple):
    """What each token is for."""

    segments: Int[Array, "B L"]
    """The batch's segments, less any tokens that the objective cuts off."""
    maskable: Bool[Array, "B L"]
    causal: Bool[Array, "B L"]
    """Part of its document's causal prefix."""
    predicted: Bool[Array, "B L"]
    """The next-token label of the position before it."""
    counted: Bool[Array, "B L"]
    """Counts toward the loss's denominator."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The stage that makes the recipe block diffusion. See `block`."""

    size: int
    earlier_sizes: tuple[tuple[int, int], ...] = ()
    t_per_block: bool = True

    def __post_init__(self) -> None:
        ends = [until for until, _ in self.earlier_sizes]
        if min([self.size, *(size for _, size in self.earlier_sizes)]) < 1 or ends != sorted(set(ends)):
            raise UsageError("Block sizes must be at least 1, and earlier_sizes (until step, size) pairs in order.")

    def size_at(self, step: Array | int) -> Array:
        size = jnp.asarray(self.size)
        for until, earlier in reversed(self.earlier_sizes):
            size = jnp.where(step < until, earlier, size)
        return size


def denoising(
    cast_roles: Callable[[PRNGKeyArray, Batch], Roles],
    *,
    pattern: Pattern,
    schedule: Schedule,
    t_range: tuple[float, float],
    weighted: bool,
    ar_weight: float = 1.0,
    diffusion_weight: float = 1.0,
    blocks: Blocks | None = None,
) -> Objective:
    """Builds (ar_weight · Σ next-token CE + diffusion_weight · Σ m'/m · masked CE) / counted tokens.

    With `weighted` off, m'/m is dropped and the denominator counts the scored positions.
    """
    if not 0 < t_range[0] <= t_range[1] <= 1:
        raise UsageError(f"t_range must satisfy 0 < low <= high <= 1; got {t_range}.")

    def corrupt(key: PRNGKeyArray, batch: Batch, context: Context) -> View:
        roles = cast_roles(jax.random.fold_in(key, _ROLE_STAGE), batch)
        layout = prefix_layout(roles.segments, roles.causal, blocks.size_at(context.step) if blocks else None)
        turns = _block_numbers(layout) if blocks and blocks.t_per_block else 0
        t = draw_times(jax.random.fold_in(key, _TIME_STAGE), len(batch.tokens), t_range, turns)
        is_masked = draw_masks(jax.random.fold_in(key, _MASK_STAGE), roles.maskable, schedule.rate(t))

        positions = document_positions(roles.segments)
        predicts_next = jnp.roll(roles.predicted & (positions > 0), -1, axis=1)
        weights = ar_weight * predicts_next + jnp.where(
            is_masked, diffusion_weight * (schedule.weight(t) if weighted else 1.0), 0.0
        )
        count = jnp.sum(roles.counted if weighted else is_masked | predicts_next)
        inputs = jnp.where(is_masked, context.mask_id, batch.tokens)
        if blocks:
            inputs, positions, layout = two_streams(inputs, batch.tokens, positions, layout)
        return View(
            inputs=inputs,
            positions=positions,
            layout=layout,
            targets=jnp.where(predicts_next, jnp.roll(batch.tokens, -1, axis=1), batch.tokens),
            weights=weights / jnp.maximum(count, 1),
            extras={"t": t, "is_masked": is_masked},
        )

    def loss(model: Transformer, view: View) -> Terms:
        hidden = model(view.inputs, view.positions, view.layout)
        if pattern.shift:
            hidden = previous_outputs(hidden, view.positions)
        # Of two streams, only the first is scored.
        total, nll = model.cross_entropy(hidden[:, : view.targets.shape[1]], view.targets, view.weights)
        terms = {"loss": total, "scored_tokens": jnp.count_nonzero(view.weights)}
        if pattern.has_prefix:
            terms["ar_loss"] = jnp.sum(view.weights * nll, where=~view.extras["is_masked"])
            terms["diffusion_loss"] = jnp.sum(view.weights * nll, where=view.extras["is_masked"])
        return terms

    return Objective(corrupt, loss, pattern=pattern)


def _block_numbers(layout: Layout) -> Int[Array, "B L"]:
    """Numbers the blocks along each row, across its documents."""
    return jnp.cumsum(
        sum(field != jnp.roll(field, 1, axis=1) for field in (layout.segments, layout.blocks)) > 0, axis=1
    )
