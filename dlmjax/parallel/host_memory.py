"""Stops the C allocator from handing a step's memory back to the kernel, only to fault it in again."""

import ctypes
import importlib.util
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Makes glibc reuse freed blocks, when JAX will compute on the CPU.

    XLA's CPU backend allocates a compiled function's scratch memory anew at every call, and glibc maps
    and unmaps a block that large each time. This changes the whole process, and must come before JAX starts
    its threads, so only the `dlmjax` command calls it. Any MALLOC_* variable turns it off.
    """
    has_accelerator = any(importlib.util.find_spec(plugin) for plugin in ("libtpu", "jax_plugins"))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_accelerator
    if (
        on_cpu
        and platform.libc_ver()[0] == "glibc"
        and not any(name.startswith("MALLOC_") for name in os.environ)
    ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Other arenas map large blocks whatever the next setting says.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
