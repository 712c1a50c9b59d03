import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlmjax.kernels.grouped_matmul import dense_grouped_matmul, megablox_matmul, tiled_matmul
from dlmjax.kernels.grouped_triton import triton_matmul
from tests.helpers import assert_trees_close

KERNELS = {
    "tiled": functools.partial(tiled_matmul, tile=4),
    "megablox": functools.partial(megablox_matmul, interpret=True),
    "triton": functools.partial(triton_matmul, interpret=True),
}


@functools.partial(jax.jit, static_argnums=0)
def outcome(matmul, rows, matrices, sizes):
    out, pull_back = jax.vjp(lambda *arrays: matmul(*arrays, sizes), rows, matrices)
    return out, pull_back(jnp.cos(out))


def check(kernel, sizes, rows, inputs, outputs):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(rows, inputs)), rng.normal(size=(len(sizes), inputs, outputs)) / inputs**0.5
    arrays = *map(np.float32, arrays), np.int32(sizes)
    assert_trees_close(outcome(KERNELS[kernel], *arrays), outcome(dense_grouped_matmul, *arrays), 1e-4)


@pytest.mark.parametrize("sizes", [[5, 0, 9, 1, 8], [0, 0, 23, 0, 0], [4, 4, 4, 4, 7], [3, 6, 0, 2, 0], [0] * 5])
@pytest.mark.parametrize("kernel", KERNELS)
def test_equals_the_dense_reference_in_value_and_gradient(sizes, kernel):
    check(kernel, sizes, 23, 6, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "inputs", "outputs"), [("megablox", 520, 40), ("triton", 140, 150)])
def test_groups_and_matrices_may_span_several_tiles(kernel, inputs, outputs):
    check(kernel, [130, 0, 401, 7], 600, inputs, outputs)
