"""Has the C allocator ask for huge pages, where Linux grants them only on request."""

import os
import platform
import sys
from pathlib import Path

_KERNEL_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def restart_with_huge_pages() -> None:
    """Replaces this process with the same command line. Call it before any slow import.

    XLA's CPU backend maps a step's scratch memory anew at every call, and pays a fault for each page of it.
    glibc reads the setting only at start-up. Any GLIBC_TUNABLES of the user's, even an empty one, is kept.
    """
    if "GLIBC_TUNABLES" in os.environ or platform.libc_ver()[0] != "glibc":
        return
    if os.access(_KERNEL_SETTING, os.R_OK) and "[madvise]" in _KERNEL_SETTING.read_text():
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
