"""Arranges devices into the mesh that every compiled function runs on."""

import math
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from dlmjax.errors import UsageError


def make_mesh(
    data: int = -1, fsdp: int = 1, tensor: int = 1, expert: int = 1, devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """Builds a mesh. One size may be -1, which takes the remaining devices.

    Args:
      data: splits rows, and copies weights.
      fsdp: splits rows, weights and optimizer state.
      tensor: splits heads, the MLP and the vocabulary.
      expert: splits rows, and the stored experts with their optimizer state.
      devices: all of them by default. With no -1, a smaller mesh takes the first ones.
    """
    devices = list(jax.devices() if devices is None else devices)
    # Tensor parallelism talks most, so it comes last, where devices are neighbours.
    sizes = {"data": data, "fsdp": fsdp, "expert": expert, "tensor": tensor}
    asked = ", ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
    open_axes = [axis for axis, size in sizes.items() if size == -1]
    if len(open_axes) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
        raise UsageError(f"Mesh sizes must be positive, and at most one may be -1; got {asked}.")
    fixed = math.prod(size for size in sizes.values() if size != -1)
    if fixed > len(devices) or (open_axes and len(devices) % fixed):
        raise UsageError(
            f"The mesh ({asked}) does not fit the {len(devices)} device(s) here. Choose sizes whose product "
            f"divides {len(devices)}, or simulate devices on a CPU with JAX_NUM_CPU_DEVICES={fixed}."
        )
    for axis in open_axes:
        sizes[axis] = len(devices) // fixed
    used = devices[: math.prod(sizes.values())]
    grid = mesh_utils.create_device_mesh(tuple(sizes.values()), used, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes))
