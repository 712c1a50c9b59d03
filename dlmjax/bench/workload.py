"""The standard model, and the yardsticks that every benchmark shares."""

import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from dlmjax.models.config import ModelConfig
from dlmjax.models.flops import forward_flops

PEAK_SIZE = 2048


def standard_model(vocab_size: int = 50_257, context_length: int = 256) -> ModelConfig:
    return ModelConfig(
        vocab_size=vocab_size,
        mask_id=vocab_size - 1,
        context_length=context_length,
        layers=4,
        width=256,
        heads=4,
        kv_heads=4,
        head_dim=64,
        mlp_width=704,
    )


def forward_flops_per_token(config: ModelConfig, length: int, scored_share: float) -> float:
    """Useful FLOPs: two a weight, with the head only where it is needed, and attention over `length`."""
    return forward_flops(config, 1, scored_share, length)


class Peak:
    """The speed of a float32 matmul. Call it in turn with the work that is measured against it."""

    def __init__(self) -> None:
        self._matrix, self._multiply = (jax.random.normal(jax.random.key(0), (PEAK_SIZE, PEAK_SIZE)), jax.jit(jnp.dot))
        self._seconds: list[float] = []

    def __call__(self) -> None:
        # Just after other work a matmul pays for page faults, and that would flatter every fraction of it.
        product = {"product": lambda: self._multiply(self._matrix, self._matrix)}
        self._seconds.append(min(time_in_turns(product, repeats=3)["product"]))

    @property
    def flops(self) -> float:
        return 2 * PEAK_SIZE**3 / statistics.median(self._seconds)


def time_in_turns(tasks: Mapping[str, Callable[[], Any]], repeats: int, warmup: int = 1) -> dict[str, list[float]]:
    """Times the tasks in rotation, so that a machine's drifting speed weighs on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(warmup + repeats):
        for name, task in tasks.items():
            start = time.perf_counter()
            jax.block_until_ready(task())
            seconds[name].append(time.perf_counter() - start)
    return {name: times[warmup:] for name, times in seconds.items()}


def peak_memory_bytes() -> int:
    """The most memory that this process has held, with Python and its libraries."""
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage starts from the parent's figure.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def machine() -> dict[str, Any]:
    return {"device": jax.devices()[0].device_kind, "cpu_cores": os.cpu_count(), "jax": jax.__version__}
