"""Hands the host memory that the compiler is done with back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """glibc keeps the hundreds of megabytes that a compile frees, scattered where no array can reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
