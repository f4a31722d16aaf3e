"""The device, its random generators, and the one thread on which a process does PyTorch work."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch

from .errors import InputError
from .settings import Machine

CPU = torch.device("cpu")
# The generators belong to the whole process, in which a sweep has several runs at once.
GENERATORS = threading.RLock()


def choose_device(machine: Machine) -> torch.device:
    available = ["cpu"]
    if machine.device != "cpu":
        if torch.backends.mps.is_available():
            available += ["mps"]
        if torch.cuda.is_available():
            available += [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["cuda"]
    name = available[-1] if machine.device == "auto" else machine.device
    if name not in available:
        raise InputError(f"device is {name!r}, but PyTorch here has only {', '.join(available)}.")
    # Same seed, same bits: cuDNN would otherwise pick algorithms that add in a varying order.
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    return torch.device(name)


def seed_device(device: torch.device, seed: int) -> None:
    """torch.manual_seed also prepares every absent accelerator, and records a stack for each."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Whatever the block draws from PyTorch, NumPy or `random` follows from `seed`."""
    with GENERATORS, torch.random.fork_rng(devices=[]):
        python, numpy = random.getstate(), np.random.get_state()
        seed_device(device, seed)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def worker_thread(machine: Machine) -> ThreadPoolExecutor:
    """Keeps arithmetic off the event loop. OpenMP's thread count is set per calling thread."""
    return ThreadPoolExecutor(1, "fedloom-work", torch.set_num_threads, (machine.threads,))
