"""Chooses the device that PyTorch runs on, and controls its precision, seeds and threads."""

import asyncio
import random
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from . import host
from .errors import InputError
from .settings import MachineSettings

T = TypeVar("T")

CPU = torch.device("cpu")
# Guards the global random generators. A sweep has several runs in one process, which share them.
RNG_LOCK = threading.RLock()


def choose_device(machine: MachineSettings) -> torch.device:
    """Return the device that this process should use, and make cuDNN deterministic.

    This may initialize CUDA, after which a forked child process cannot use a GPU.
    """
    candidates = usable_devices(machine)
    device = candidates[(host.local_rank or 0) % len(candidates)]
    if device.type == "cuda" and host.local_rank is not None:
        torch.cuda.set_device(device)  # Otherwise a bare "cuda" in a user's model means GPU 0.
    # By default cuDNN picks algorithms that add in a varying order, so results would not repeat.
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    return device


def usable_devices(machine: MachineSettings) -> list[torch.device]:
    """Return the devices that the `device` setting allows. Each process uses one of them."""
    name = machine.device
    if name == "cpu":
        return [CPU]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    available = ["cpu"]
    if torch.backends.mps.is_available():
        available.append("mps")
    if gpus:
        available += ["cuda", *(f"cuda:{index}" for index in gpus)]
    if name not in ("auto", *available):
        raise InputError(f"device is {name!r}, but PyTorch here has only {', '.join(available)}.")
    if name == "mps":  # "auto" never picks MPS, which lacks float64 and has had silent bugs.
        return [torch.device("mps")]

    requested = [index for index in gpus if name in ("auto", "cuda", f"cuda:{index}")]
    if supported := list(filter(_has_kernels_for, requested)):
        # Any worker may train any client, so a mix of GPU models would make runs differ.
        gpu_model = torch.cuda.get_device_name(supported[0])
        return [
            torch.device("cuda", index)
            for index in supported
            if torch.cuda.get_device_name(index) == gpu_model
        ]
    if name == "auto":
        return [CPU]
    major, minor = torch.cuda.get_device_capability(requested[0])
    raise InputError(
        f"device is {name!r}, but this build of PyTorch does not support the "
        f"{torch.cuda.get_device_name(requested[0])} (sm_{major}{minor}): it is for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install another from pytorch.org, or use "
        "--device cpu."
    )


def _has_kernels_for(gpu: int) -> bool:
    """Return whether this build of PyTorch has kernels that run on the GPU with this index.

    CUDA reports a GPU as available even if every operation on it would fail. Machine code (sm_86)
    runs within its generation, from its own version up. Intermediate code (compute_86) runs on
    anything newer. The suffix "a" limits either to that version, and "f" to that generation.
    """
    builds = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # This is the case for AMD GPUs, which PyTorch does not check either.
        return True
    capability = torch.cuda.get_device_capability(gpu)
    for code_type, major, minor, suffix in builds:
        built_for = int(major), int(minor)
        is_compatible = built_for[0] == capability[0] or (code_type == "compute" and not suffix)
        if built_for == capability or (built_for < capability and is_compatible and suffix != "a"):
            return True
    return False


def allows_channels_last(device: torch.device) -> bool:
    """Return whether the channels-last memory format is safe to use on a device.

    On MPS it has silently given wrong gradients (pytorch/pytorch#175189).
    """
    return device.type != "mps"


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """Move a model to a device, after checking its dtypes and setting a safe memory format."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        check_dtype(f"The model's {name}", tensor, device)
    if not allows_channels_last(device):
        model.to(memory_format=torch.contiguous_format)
    return model.to(device)


def check_dtype(description: str, tensor: Tensor, device: torch.device) -> None:
    """Raise InputError if the device lacks the tensor's dtype. `description` names the tensor."""
    if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
        raise InputError(
            f"{description} is {tensor.dtype}, which mps does not have. Convert it to single "
            "precision, or use --device cpu."
        )


def autocast_for(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Return a bfloat16 autocast context if `precision` is "bf16", and a no-op context if not."""
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device has instructions for bfloat16, without which that type is slow."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(capabilities[name] for name in capabilities if "bf16" in name)


def precision_warnings(precision: str, device: torch.device) -> list[str]:
    """Return a warning if bf16 is requested on a device that has no bfloat16 instructions."""
    if precision != "bf16" or has_bfloat16(device):
        return []
    return [
        f"Warning: this machine's {device.type} has no bfloat16 instructions, so bf16 is slower "
        "here than --precision fp32."
    ]


def seed_everything(device: torch.device, seed: int) -> None:
    """Seed the global random generators of PyTorch, NumPy and Python's `random` module."""
    if device.type == "cpu":
        # torch.manual_seed is slower: it queues a call, with a stack trace, for each accelerator.
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the CPU random generators of PyTorch, NumPy and Python when the block ends."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global random generators for one `with` block, and restore them afterwards.

    The block holds a lock, so that seeded blocks in two threads cannot disturb each other.
    """
    with RNG_LOCK, preserve_rng_state():
        seed_everything(device, seed)
        yield


def worker_thread(machine: MachineSettings) -> ThreadPoolExecutor:
    """Return an executor with one thread, which keeps PyTorch work off the event loop."""
    # OpenMP's thread count belongs to the calling thread, so it must be set inside the executor.
    return ThreadPoolExecutor(
        max_workers=1,
        thread_name_prefix="fedloom-work",
        initializer=torch.set_num_threads,
        initargs=(machine.threads,),
    )


async def run_on(worker: Executor | None, work: Callable[[], T]) -> T:
    """Run slow work on a worker thread, or on asyncio's own, without blocking the event loop."""
    return await asyncio.get_running_loop().run_in_executor(worker, work)
