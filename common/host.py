"""The machine that this process runs on: its CPU cores, its allocator and the local rank.

This module does not import PyTorch, so a command can use it before it needs a model.
"""

import ctypes
import os
import platform
import sys

# The time for a last step after Ctrl-C or SIGTERM. `docker stop` kills a process after 10 seconds.
STOP_SECONDS = 8
# Parameters of mallopt(), from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8

# The index of this process among the simulation workers, or among the clients that `fedloom run`
# started. It decides which GPU the process uses. It is None in any other process.
local_rank: int | None = None


def cpu_count() -> int:
    """Return the number of CPU cores that this process is allowed to use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Tell glibc's allocator to keep freed memory for reuse, which makes training faster.

    Each training step frees its activations and allocates them again. By default glibc returns
    them to the system in between, and the page faults that follow can cost a third of the step.

    The setting affects the whole process, so call this only in processes that fedloom started.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 18 << 20)
        mallopt(M_TRIM_THRESHOLD, 128 << 20)
        mallopt(M_TOP_PAD, 64 << 20)
        mallopt(M_ARENA_MAX, 1)  # Otherwise each thread would keep its own pool of freed memory.
