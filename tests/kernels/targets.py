"""Traces and lowers for devices that this machine does not have."""

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType


def compiling_for(platform, **sizes):
    sizes = {"data": 1, "fsdp": 1, "expert": 1, "tensor": 1} | sizes
    device = AbstractDevice({"gpu": "NVIDIA H100 80GB HBM3", "tpu": "TPU v5"}[platform], None, platform)
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * 4, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def lower_for_cuda(function, *arrays, **sizes):
    with compiling_for("gpu", **sizes):
        return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",)).as_text()
