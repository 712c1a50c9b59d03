"""Attention patterns, and the arithmetic of documents packed into rows."""

import dataclasses
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from dlmjax.errors import UsageError, suggestion
from dlmjax.types import Layout

Attention = Literal["bidirectional", "causal", "pcd", "block_causal"]


@dataclasses.dataclass(frozen=True)
class Pattern:
    """How a model attends and where it predicts. A checkpoint records it, and decoding follows it.

    Attributes:
      attention: `pcd` is a causal prefix followed by a continuation that sees all of itself.
      shift: position i is read from output i - 1. Causal models are always read so.
      block_size: the blocks of `block_causal` attention, or the continuation window that a `pcd` model
        was trained with.
    """

    attention: Attention = "bidirectional"
    shift: bool = False
    block_size: int | None = None

    def __post_init__(self) -> None:
        if self.attention not in get_args(Attention):
            choices = suggestion(str(self.attention), get_args(Attention))
            raise UsageError(f"Unknown attention pattern {self.attention!r}. {choices}")
        if self.attention == "block_causal" and not self.block_size:
            raise UsageError("block_causal attention needs a block_size.")

    @property
    def reads_previous_output(self) -> bool:
        return self.shift or self.attention == "causal"

    def layout(self, segments: Int[Array, "B L"], is_prefix: Bool[Array, "B L"]) -> Layout:
        """Lays documents out in this pattern. Only `pcd` reads `is_prefix`."""
        if self.attention == "pcd":
            return prefix_layout(segments, is_prefix)
        positions = document_positions(segments)
        if self.attention == "causal":
            blocks = positions
        elif self.attention == "block_causal" and self.block_size:
            blocks = positions // self.block_size
        else:
            blocks = jnp.zeros_like(positions)
        return Layout(segments, blocks, jnp.zeros(segments.shape, bool))


def prefix_layout(segments: Int[Array, "B L"], is_causal: Bool[Array, "B L"]) -> Layout:
    """Gives position i of a document whose first p tokens are causal the block min(i, p).

    >>> prefix_layout(jnp.array([[1, 1, 1, 1, 2, 2]]), jnp.array([[1, 1, 0, 0, 0, 0]], bool)).blocks.tolist()
    [[0, 1, 2, 2, 0, 0]]
    """
    return Layout(segments, count_before(is_causal, segments), jnp.zeros(segments.shape, bool))


def document_starts(segments: Int[Array, "B L"]) -> Int[Array, "B L"]:
    """Returns, for each token, the column at which its document starts."""
    opens = segments != jnp.roll(segments, 1, axis=1)
    return jax.lax.cummax(jnp.where(opens, jnp.arange(segments.shape[1]), 0), axis=1)


def document_positions(segments: Int[Array, "B L"]) -> Int[Array, "B L"]:
    """Counts positions from 0 in each document.

    >>> document_positions(jnp.array([[1, 1, 1, 2, 2, 0]])).tolist()
    [[0, 1, 2, 0, 1, 0]]
    """
    return jnp.arange(segments.shape[1]) - document_starts(segments)


def count_before(flags: Bool[Array, "B L"], segments: Int[Array, "B L"]) -> Int[Array, "B L"]:
    """Counts, for each token, the flagged tokens that precede it in its own document."""
    before = jnp.cumsum(flags, axis=1) - flags
    return before - jnp.take_along_axis(before, document_starts(segments), axis=1)


def previous_outputs(hidden: Array, positions: Int[Array, "B L"]) -> Array:
    """Gives each position the output before it. A document's first position keeps its own."""
    return jnp.where(positions[..., None] == 0, hidden, jnp.roll(hidden, 1, axis=1))
