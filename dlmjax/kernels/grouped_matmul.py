"""Multiplies each run of rows by its own matrix. The cost follows the rows, however many matrices there are."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_CPU_TILE = 128


def grouped_matmul(rows: Float[Array, "N I"], matrices: Float[Array, "G I O"], sizes: Int[Array, "G"]) -> Array:
    """The first sizes[0] rows meet matrices[0], the next sizes[1] meet matrices[1], and so on."""
    if jax.default_backend() != "cpu":
        return jax.lax.ragged_dot(rows, matrices, sizes)
    # On a CPU, ragged_dot multiplies every row by every matrix.
    return tiled_matmul(rows, matrices, sizes, min(_CPU_TILE, max(1, 2 * len(rows) // len(sizes))))


def dense_grouped_matmul(rows: Float[Array, "N I"], matrices: Float[Array, "G I O"], sizes: Int[Array, "G"]) -> Array:
    """The plain reference, which gives every row a copy of its matrix."""
    return jnp.einsum("ni,nio->no", rows, jnp.repeat(matrices, sizes, axis=0, total_repeat_length=len(rows)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def tiled_matmul(rows: Array, matrices: Array, sizes: Array, tile: int) -> Array:
    """Walks over each group in tiles. Where a tile runs past its group, the next group overwrites that part."""
    count, groups, starts, _ = _tiles(sizes, len(rows), tile)
    padded = _pad(rows, tile)

    def visit(index: Array, out: Array) -> Array:
        product = jax.lax.dynamic_slice_in_dim(padded, starts[index], tile) @ matrices[groups[index]]
        return jax.lax.dynamic_update_slice_in_dim(out, product, starts[index], axis=0)

    return jax.lax.fori_loop(0, count, visit, jnp.zeros((len(padded), matrices.shape[2]), rows.dtype))[: len(rows)]


def _forward(rows: Array, matrices: Array, sizes: Array, tile: int) -> tuple[Array, tuple[Array, Array, Array]]:
    return tiled_matmul(rows, matrices, sizes, tile), (rows, matrices, sizes)


def _backward(tile: int, saved: tuple[Array, Array, Array], cotangent: Array) -> tuple[Array, Array, None]:
    rows, matrices, sizes = saved
    count, groups, starts, lengths = _tiles(sizes, len(rows), tile)
    padded, cotangent = _pad(rows, tile), _pad(cotangent, tile)

    def visit(index: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        (row_grads, matrix_grads), group, start = grads, groups[index], starts[index]
        own_rows, own_cotangent = (jax.lax.dynamic_slice_in_dim(array, start, tile) for array in (padded, cotangent))
        own_rows = jnp.where(jnp.arange(tile) < lengths[index], own_rows.T, 0)
        matrix_grad = matrix_grads[group] + jnp.dot(own_rows, own_cotangent, preferred_element_type=jnp.float32)
        return (
            jax.lax.dynamic_update_slice_in_dim(row_grads, own_cotangent @ matrices[group].T, start, axis=0),
            jax.lax.dynamic_update_index_in_dim(matrix_grads, matrix_grad, group, axis=0),
        )

    row_grads, matrix_grads = jax.lax.fori_loop(0, count, visit, (jnp.zeros_like(padded), jnp.zeros(matrices.shape)))
    return row_grads[: len(rows)], matrix_grads.astype(matrices.dtype), None


tiled_matmul.defvjp(_forward, _backward)


def _tiles(sizes: Array, rows: int, tile: int) -> tuple[Array, Array, Array, Array]:
    """Returns the number of tiles and, for each, its group, its first row, and the group's rows from there on."""
    per_group = -(-sizes // tile)
    index = jnp.arange(rows // tile + len(sizes))
    groups = jnp.repeat(jnp.arange(len(sizes)), per_group, total_repeat_length=len(index))
    skipped = (index - (jnp.cumsum(per_group) - per_group)[groups]) * tile
    return per_group.sum(), groups, (jnp.cumsum(sizes) - sizes)[groups] + skipped, sizes[groups] - skipped


def _pad(rows: Array, tile: int) -> Array:
    return jnp.pad(rows, ((0, tile), (0, 0)))
