"""This machine's cores, its allocator, and this process's place on it."""

import ctypes
import os
import platform
import sys

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8

# In a worker or a client of `run`: its number among them, by which they share out the GPUs.
place: int | None = None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Each step of training frees its activations and asks for them again. glibc would hand them
    back to the system in between, and faulting them in again can cost a third of the step.

    This holds for the whole process, so it is only for fedloom's own.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 18 << 20)
        mallopt(M_TRIM_THRESHOLD, 128 << 20)
        mallopt(M_TOP_PAD, 64 << 20)
        mallopt(M_ARENA_MAX, 1)  # Or each thread would keep a store of its own.
