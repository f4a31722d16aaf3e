"""Settings of this machine: its folders, its device and its processes."""

import sys
from typing import Annotated, Literal

import platformdirs
from pydantic import Field

from .group import Group, UserPath

STATE_DIR = platformdirs.user_state_path("fedloom", appauthor=False)


class Storage(Group):
    """Data on this machine"""

    data_dir: UserPath | None = None
    """A folder with a copy of the data set, or to download it to. Unset: `cache_dir`."""
    cache_dir: UserPath = platformdirs.user_cache_path("fedloom", appauthor=False)
    """Where downloads and decoded images are kept. It is safe to delete."""


class Machine(Storage):
    """This machine"""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes CUDA if PyTorch supports the GPU, and else the CPU."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """PyTorch threads in each process. Another number gives slightly different weights."""


class Keeping(Group):
    """State on this machine"""

    state_dir: UserPath = STATE_DIR
    """Where a server keeps its certificate and token, and a client its state between rounds."""


class Launch(Group):
    """Local processes"""

    start_method: Literal["fork", "spawn"] | None = None
    """Unset: fork on Linux, which shares one import of PyTorch, and spawn elsewhere."""

    @property
    def method(self) -> str:
        return self.start_method or ("fork" if sys.platform == "linux" else "spawn")


class Workers(Launch):
    """Workers"""

    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many clients train at once. Unset: cores divided by `threads`, and at most 2 a GPU."""
    ray_address: str | None = None
    """A running Ray cluster: HOST:PORT from one of its nodes, or ray://HOST:PORT from anywhere."""
