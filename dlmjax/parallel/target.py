"""Says which kind of device the code being traced will run on. That need not be a device of this machine."""

from typing import Literal

import jax
from jax.sharding import AbstractMesh, Mesh

Platform = Literal["cpu", "tpu", "gpu"]


def target_platform(mesh: Mesh | AbstractMesh | None = None) -> Platform:
    """Follows the mesh, by default the one set with `jax.set_mesh`, and with none JAX's default backend."""
    device = (jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh).abstract_device
    platform = jax.default_backend() if device is None else device.platform
    return "tpu" if platform == "tpu" else "gpu" if platform in ("gpu", "cuda", "rocm") else "cpu"
