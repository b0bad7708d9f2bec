"""When glibc hands a CPU run's freed memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """By default it hands activations back at once, and every micro-batch faults them in again."""
    if _GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        _GLIBC.mallopt(mmap_threshold, 32 << 20)
        _GLIBC.mallopt(trim_threshold, 2**31 - 1)


def release_freed_memory() -> None:
    """Scoring leaves holes that are too small for sampling's tensors, and they would add to its peak."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
