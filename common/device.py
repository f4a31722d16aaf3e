"""The device, its random generators, and the one thread on which a process does PyTorch work."""

import random
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from . import host
from .errors import InputError
from .settings import Machine

CPU = torch.device("cpu")
# The generators belong to the whole process, in which a sweep has several runs at once.
GENERATORS = threading.RLock()


def choose_device(machine: Machine) -> torch.device:
    """It may start CUDA, after which no forked child can use a GPU."""
    candidates = devices_for(machine)
    device = candidates[(host.place or 0) % len(candidates)]
    if device.type == "cuda" and host.place is not None:
        torch.cuda.set_device(device)  # Or a bare "cuda" in a user's model would mean GPU 0.
    # Same seed, same bits: cuDNN would otherwise pick algorithms that add in a varying order.
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    return device


def devices_for(machine: Machine) -> list[torch.device]:
    """Those that the setting stands for, of which each process takes one."""
    name = machine.device
    if name == "cpu":
        return [CPU]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    known = ["cpu", *["mps"] * torch.backends.mps.is_available(), *["cuda"] * bool(gpus)]
    known += [f"cuda:{index}" for index in gpus]
    if name not in ("auto", *known):
        raise InputError(f"device is {name!r}, but PyTorch here has only {', '.join(known)}.")
    if name == "mps":  # Never by itself: it lacks float64, and has had silent faults.
        return [torch.device("mps")]

    named = [index for index in gpus if name in ("auto", "cuda", f"cuda:{index}")]
    if usable := list(filter(_has_kernels_for, named)):
        # Any worker may take any turn, so GPUs of two kinds would give other bits in each run.
        kind = torch.cuda.get_device_name(usable[0])
        return [torch.device("cuda", i) for i in usable if torch.cuda.get_device_name(i) == kind]
    if name == "auto":
        return [CPU]
    major, minor = torch.cuda.get_device_capability(named[0])
    raise InputError(
        f"device is {name!r}, but this build of PyTorch does not support the "
        f"{torch.cuda.get_device_name(named[0])} (sm_{major}{minor}): it is for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install another from pytorch.org, or use "
        "--device cpu."
    )


def _has_kernels_for(gpu: int) -> bool:
    """CUDA counts a GPU as available even if each operation on it would fail.

    Machine code (sm_86) runs within its generation, from its own version up, and intermediate code
    (compute_86) on anything newer. With the suffix a, either is for that version alone, and with f
    for that generation.
    """
    builds = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # as for AMD's GPUs, which PyTorch does not check either
        return True
    ours = torch.cuda.get_device_capability(gpu)
    for form, major, minor, suffix in builds:
        built = int(major), int(minor)
        in_reach = built[0] == ours[0] or (form == "compute" and not suffix)
        if built == ours or (built < ours and in_reach and suffix != "a"):
            return True
    return False


def allows_channels_last(device: torch.device) -> bool:
    """On MPS that layout has given wrong gradients, in silence (pytorch/pytorch#175189)."""
    return device.type != "mps"


def move_model(model: nn.Module, device: torch.device) -> nn.Module:
    """`model.to(device)`, in a form that the device can work with."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        check_type(f"The model's {name}", tensor, device)
    if not allows_channels_last(device):
        model.to(memory_format=torch.contiguous_format)
    return model.to(device)


def check_type(what: str, tensor: Tensor, device: torch.device) -> None:
    """Refuse a tensor that cannot go to `device`. `what` names it."""
    if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
        raise InputError(
            f"{what} is {tensor.dtype}, which mps does not have. Convert it to single precision, "
            "or use --device cpu."
        )


def in_precision(precision: str, device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def precision_warnings(precision: str, device: torch.device) -> list[str]:
    if precision != "bf16":
        return []
    if device.type == "cuda":
        is_quick = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        is_quick = any(has[name] for name in has if "bf16" in name)
    slow = "has no bfloat16 instructions, so bf16 is slower here than --precision fp32"
    return [] if is_quick else [f"Warning: this machine's {device.type} {slow}."]


def seed_device(device: torch.device, seed: int) -> None:
    """Whatever is now drawn from PyTorch, NumPy or `random` follows from `seed`."""
    # torch.manual_seed also prepares every absent accelerator, and records a stack for each.
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


@contextmanager
def generators_kept() -> Iterator[None]:
    """Leave the process's generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """`seed_device` for this block alone, in which no other thread's block runs."""
    with GENERATORS, generators_kept():
        seed_device(device, seed)
        yield


def worker_thread(machine: Machine) -> ThreadPoolExecutor:
    """Keeps arithmetic off the event loop. OpenMP's thread count is set per calling thread."""
    return ThreadPoolExecutor(1, "fedloom-work", torch.set_num_threads, (machine.threads,))
