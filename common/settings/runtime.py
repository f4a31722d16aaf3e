"""Settings of where and how a command runs: the machine, the network, the limits and the output.

None of these belongs to the experiment. They are never sent, and may change when a run resumes.
"""

import sys
from typing import Annotated, Literal

import platformdirs
from pydantic import Field

from .data import TaskFile
from .group import Count, NameList, NameOrPath, Seconds, SettingsGroup, UserPath
from .model import ModelName

DEFAULT_STATE_DIR = platformdirs.user_state_path("fedloom", appauthor=False)

Port = Annotated[int, Field(ge=0, le=65535)]


# This machine


class CacheSettings(SettingsGroup):
    """Settings that say where data sets are found, downloaded and cached on this machine."""

    title = "Data on this machine"

    data_dir: UserPath | None = None
    """A folder with a copy of the data set, or to download it to. Unset: `cache_dir`."""
    cache_dir: UserPath = platformdirs.user_cache_path("fedloom", appauthor=False)
    """The folder for downloads and decoded images. It is safe to delete."""


class MachineSettings(CacheSettings):
    """Settings of this machine's device, threads and data folders."""

    title = "This machine"

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes CUDA if PyTorch supports the GPU, and else the CPU."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of PyTorch threads in each process. Another number gives slightly different
    weights."""


class StateDirSettings(SettingsGroup):
    """The setting that names the folder in which a server or a client keeps its state."""

    title = "State on this machine"

    state_dir: UserPath = DEFAULT_STATE_DIR
    """The folder in which a server keeps its certificate and token, and a client its state between
    rounds."""


class StartMethodSettings(SettingsGroup):
    """The setting that says how local child processes are started."""

    title = "Local processes"

    start_method: Literal["fork", "spawn"] | None = None
    """How child processes are started. Unset: fork on Linux, so that they share one import of
    PyTorch, and spawn elsewhere."""

    @property
    def method(self) -> str:
        """Return how child processes are started: `start_method`, or the platform's default."""
        return self.start_method or ("fork" if sys.platform == "linux" else "spawn")


class WorkerSettings(StartMethodSettings):
    """Settings of the worker processes that train a simulation's virtual clients."""

    title = "Workers"

    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many clients train at once. Unset: the cores divided by `threads`, and at most 2 for
    each GPU."""
    engine: Literal["auto", "sequential", "batched"] = "auto"
    """How a worker trains its clients. sequential takes one after another, and gives the same bits
    as real clients. batched trains many as one stacked model, and agrees with that to rounding.
    auto takes batched for a small model and 32 or more clients in a round. A run keeps its engine
    when it resumes."""
    ray_address: str | None = None
    """A running Ray cluster: HOST:PORT from one of its nodes, or ray://HOST:PORT from anywhere."""


# The server


class AdvertiseSettings(StateDirSettings):
    """Settings of the address that a server puts in the invites with which clients join it."""

    title = "The server's address"

    port: Port = 50051
    """The port to listen on. 0 takes a free one, as `run` does unless this is set."""
    advertise: str | None = None
    """The HOST or HOST:PORT in the invite. Unset: each LAN address of this machine."""


class ListenSettings(AdvertiseSettings):
    """Settings of where a server listens, and of whom it admits."""

    title = "Listening"

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. If it is not loopback, as with 0.0.0.0, clients need an invite."""
    new_invite: bool = False
    """Replace this machine's certificate and token, so that earlier invites stop working."""
    named_only: bool = False
    """Admit only clients with an invite of their own, from `fedloom invite add`."""
    share_data: bool = False
    """If a client has no copy of the built-in data set, send it its shard."""
    linger: Annotated[float, Field(ge=0, le=1e9)] = 3
    """How many seconds the server keeps running after the end, to tell late clients that the run
    is finished. `run` does not wait."""


class AccessSettings(SettingsGroup):
    """Settings of authentication that both a server and its clients take."""

    title = "Access"

    invite_file: UserPath | None = None
    """A server writes its invite to this file instead of printing it. A client reads the file each
    time that it connects."""
    insecure: bool = False
    """Connect across machines with no encryption and no token. Both sides must set this."""


class UpdateLimits(SettingsGroup):
    """Limits on the values in an update, and on the memory that updates take on the server."""

    title = "Limits on updates"

    max_weight: Annotated[float, Field(gt=0)] = 1e4
    """Refuse an update in which a trainable weight has a greater magnitude than this. Unless you
    set it, it is raised to 100 times the largest target value that the server knows of."""
    update_memory: Annotated[float, Field(gt=0)] = 4
    """How many gigabytes the server may use to hold updates, for methods that need each update
    separately."""


class ServerLimits(UpdateLimits):
    """The server's timeouts, together with its limits on updates."""

    title = "Timeouts and limits"

    join_timeout: Seconds = 30
    """Start without the missing clients after this many seconds in which no client has joined or
    made progress in loading its data. With `wait_for_all`, this applies only during the run."""
    wait_for_all: bool = False
    """Start only when every shard has a ready client. Once training is under way, `min_clients` are
    enough. It is on by default when the clients bring their own data."""
    stall_timeout: Seconds = 300
    """Drop a client that has been given work and makes no progress for this many seconds."""
    round_timeout: Seconds | None = None
    """Close a round after this many seconds, without the clients still at work. Unset: never."""
    wait_timeout: Seconds = 600
    """Stop after this many seconds with too few clients and no progress. The run can be resumed."""


class OutputSettings(SettingsGroup):
    """Settings of the run folder and of what is written to it."""

    title = "Results"

    out: UserPath | None = None
    """The run folder. Unset: a folder under runs/ that is named after the experiment."""
    keep_every: Count | None = None
    """Save the global model in models/ once in this many rounds. The best is always saved."""
    round_pause: Annotated[float, Field(ge=0, le=86_400)] = 0
    """Seconds to wait after each round, so that quick rounds can be watched."""
    report: bool = True
    """Write the plots and report.html at the end."""
    tensorboard: bool = False
    """Also log the metrics to tensorboard/ in the run folder. Needs the tensorboard extra."""


class DashboardSettings(SettingsGroup):
    """Settings of the web page that shows a run while it trains."""

    title = "Dashboard"

    dashboard: bool = True
    """Serve a live, read-only page about the run."""
    dashboard_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The page's address. With 0.0.0.0, anyone on the network can see it."""
    dashboard_port: Port = 8642
    """The page's port. If it is in use, the next free one is taken."""


# A client


class ServerAddressSettings(SettingsGroup):
    """The setting that tells a client which server to connect to."""

    title = "Server"

    # An invite contains a token, so repr=False keeps it out of error messages.
    invite: str | None = Field(default=None, repr=False)
    """The server's HOST:PORT, or the invite that it printed. Unset: 127.0.0.1:50051."""


class ConnectionSettings(StateDirSettings):
    """Settings of a client's name, and of how long it keeps trying to reach its server."""

    title = "Client"

    name: str | None = None
    """This client's name on the server. Unset: the host name with a random suffix."""
    stay: bool = False
    """When the run ends, wait without limit for the server's next run."""
    reconnect_timeout: Seconds = 600
    """Give up after this many seconds without reaching the server."""


class ClientFiles(SettingsGroup):
    """Settings that name a client's private data, and its local copies of the run's code."""

    title = "Your own files, on a client"

    local_data: UserPath | None = None
    """The data to train on: a table, a folder with a subfolder of images for each class, or a path
    for the task's `data` function. The data never leaves this machine."""
    columns: NameList | None = None
    """The names of the table's columns, in order, if it has no header. Unset: the server's."""
    task: TaskFile | None = None
    """This machine's copy of the Python file that the server got as its `task`, such as task.py."""
    model: ModelName | None = None
    """This machine's copy of the server's custom model, as in my_net.py:build."""
    strategy: str | None = None
    """This machine's copy of the server's custom strategy, as in method.py:Mine."""
    pretrained: NameOrPath | None = None
    """This machine's copy of the server's pretrained model, which then need not be sent."""
    dataset: NameOrPath | None = None
    """This machine's copy of the folder or table that the server splits."""
