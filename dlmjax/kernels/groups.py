"""The arithmetic of rows that lie in consecutive groups."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def tiles_of(sizes: Int[Array, "G"], rows: int, tile: int) -> tuple[Array, Array, Array, Array]:
    """Returns the number of tiles and, for each, its group, its first row, and the group's rows from there on."""
    per_group = -(-sizes // tile)
    index = jnp.arange(rows // tile + len(sizes))
    groups = jnp.repeat(jnp.arange(len(sizes)), per_group, total_repeat_length=len(index))
    skipped = (index - (jnp.cumsum(per_group) - per_group)[groups]) * tile
    return per_group.sum(), groups, (jnp.cumsum(sizes) - sizes)[groups] + skipped, sizes[groups] - skipped


def only_grouped(rows: Float[Array, "N O"], sizes: Int[Array, "G"]) -> Float[Array, "N O"]:
    """Puts zeros in the rows after the last group."""
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0)
