"""Keeps NumPy's and SciPy's linear algebra on one thread while a regression uses it.

The matrices are small, so further threads would mostly wait for each other, and the order of a sum
would depend on the machine's number of cores.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_limit = ExitStack()
_users = 0  # The limit holds for the whole process, so only the last user lifts it.


@contextmanager
def single_threaded() -> Iterator[None]:
    """Limit BLAS to one thread within the block."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@cache
def _controller() -> Any:
    """Find the loaded BLAS libraries. SciPy has one of its own."""
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
