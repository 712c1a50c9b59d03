import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlmjax.kernels.grouped_matmul import dense_grouped_matmul, tiled_matmul
from tests.helpers import assert_trees_close


@pytest.mark.parametrize("sizes", [[5, 0, 9, 1, 8], [0, 0, 23, 0, 0], [4, 4, 4, 4, 7]])
@pytest.mark.parametrize(
    "kernel", [functools.partial(tiled_matmul, tile=4), jax.lax.ragged_dot], ids=["tiled", "ragged"]
)
def test_equals_the_dense_reference_in_value_and_gradient(sizes, kernel):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(23, 6)).astype(np.float32), rng.normal(size=(5, 6, 3)).astype(np.float32)

    def outcome(matmul):
        return jax.jit(jax.value_and_grad(lambda *arrays: jnp.sin(matmul(*arrays, jnp.array(sizes))).sum(), (0, 1)))(
            *arrays
        )

    assert_trees_close(outcome(kernel), outcome(dense_grouped_matmul), 1e-4)
