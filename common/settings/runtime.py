"""Settings of where and how a command runs: the machine, the network, the limits and the output.

None of these belongs to the experiment. They are never sent, and may change when a run resumes.
"""

import sys
from typing import Annotated, Literal

import platformdirs
from pydantic import Field

from .data import TaskFile
from .group import (
    Count,
    FilePath,
    FolderPath,
    Host,
    NameList,
    NameOrPath,
    Placeholder,
    Seconds,
    Section,
    SettingsGroup,
    UserPath,
)
from .model import ModelName

DEFAULT_STATE_DIR = platformdirs.user_state_path("fedloom", appauthor=False)

Port = Annotated[int, Field(ge=0, le=65535), Placeholder("PORT")]
Pause = Annotated[float, Field(ge=0), Placeholder("SECONDS")]


# This machine


class CacheSettings(SettingsGroup):
    """Settings that say where data sets are found, downloaded and cached on this machine."""

    section = Section.MACHINE

    data_dir: FolderPath | None = None
    """Folder that holds the built-in data set. A data set that is not there is downloaded to it. By
    default `cache_dir` is used."""
    cache_dir: FolderPath = platformdirs.user_cache_path("fedloom", appauthor=False)
    """Folder for downloads and decoded images. By default it is in your user profile. It is safe to
    delete."""


class MachineSettings(CacheSettings):
    """Settings of this machine's device, threads and data folders."""

    section = Section.MACHINE

    device: str = "auto"
    """cpu, cuda, cuda:N, mps or auto. `auto` uses CUDA if PyTorch supports this machine's GPU, and
    otherwise the CPU."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """PyTorch threads per process. A different number gives slightly different weights."""


class StateDirSettings(SettingsGroup):
    """The setting that names the folder in which a server or a client keeps its state."""

    section = Section.NETWORK

    state_dir: FolderPath = DEFAULT_STATE_DIR
    """Folder for certificates, invites and client state. A server keeps its TLS certificate and
    access token here, and a client keeps what it needs between rounds. By default it is in your
    user profile."""


class StartMethodSettings(SettingsGroup):
    """The setting that says how local child processes are started."""

    section = Section.MACHINE

    start_method: Literal["fork", "spawn"] | None = None
    """How to start child processes. By default it is fork on Linux, where the processes then share
    one import of PyTorch, and spawn on other systems."""

    @property
    def method(self) -> str:
        """Return how child processes are started: `start_method`, or the platform's default."""
        return self.start_method or ("fork" if sys.platform == "linux" else "spawn")


class WorkerSettings(StartMethodSettings):
    """Settings of the worker processes that train a simulation's virtual clients."""

    section = Section.MACHINE

    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Number of worker processes that train in parallel. By default it is the number of cores
    divided by `threads`, and at most 2 for each GPU."""
    engine: Literal["auto", "sequential", "batched"] = "auto"
    """How a worker trains its clients. `sequential` trains one after another, and gives exactly the
    same result as real clients. `batched` trains many at once as one stacked model, and agrees with
    `sequential` up to rounding errors. `auto` uses `batched` for a small model with 32 or more
    clients in a round. A resumed run keeps its engine."""
    ray_address: Annotated[str, Placeholder("ADDRESS")] | None = None
    """Address of a running Ray cluster on which to run the workers. Give HOST:PORT on one of its
    nodes, or ray://HOST:PORT on any other machine."""


# The server


class AdvertiseSettings(StateDirSettings):
    """Settings of the address that a server puts in the invites with which clients join it."""

    section = Section.NETWORK

    port: Port = 50051
    """The server's port. 0 chooses a free port, which is what `fedloom run` does unless you set
    this."""
    advertise: Host | None = None
    """Server address to put in invites. Give HOST or HOST:PORT. By default there is an invite for
    each LAN address of this machine."""


class ListenSettings(AdvertiseSettings):
    """Settings of where a server listens, and of whom it admits."""

    section = Section.NETWORK

    host: Annotated[Host, Field(min_length=1)] = "127.0.0.1"
    """0.0.0.0 admits other machines. This is the address on which the server listens. With any
    address but a loopback one, clients need an invite."""
    new_invite: bool = False
    """Create a new certificate and access token. All earlier invites stop working."""
    named_only: bool = False
    """Admit only sites from `fedloom invite add`. The shared invite is then refused."""
    share_data: bool = False
    """Send a client its shard of a built-in data set if it has no copy."""
    linger: Annotated[Pause, Field(le=1e9)] = 3
    """How long the server stays up after the run, to tell late clients that it has finished.
    `fedloom run` does not wait."""


class AccessSettings(SettingsGroup):
    """Settings of authentication that both a server and its clients take."""

    section = Section.NETWORK

    invite_file: FilePath | None = None
    """File that holds the invite. A server writes its invite to this file instead of printing it. A
    client reads the file each time it connects."""
    insecure: bool = False
    """Connect without encryption or authentication. Both the server and its clients must set
    this."""


class UpdateLimits(SettingsGroup):
    """Limits on the values in an update, and on the memory that updates take on the server."""

    section = Section.LIMITS

    max_weight: Annotated[float, Field(gt=0)] = 1e4
    """Largest absolute value that a trainable weight may have. An update that exceeds it is
    refused. If you do not set it, it is raised to 100 times the largest target value that the
    server knows of."""
    update_memory: Annotated[float, Field(gt=0), Placeholder("GB")] = 4
    """Memory that the server may use to hold updates, in gigabytes. It matters only for methods
    that need each update separately, such as robust aggregators."""


class ServerLimits(UpdateLimits):
    """The server's timeouts, together with its limits on updates."""

    section = Section.LIMITS

    join_timeout: Seconds = 30
    """How long to wait for missing clients. The server starts without them after this long in which
    no client has joined or made progress in loading its data. With `wait_for_all`, this applies
    only after training has begun."""
    wait_for_all: bool = False
    """Start only when all clients are ready. Once training has begun, `min_clients` clients are
    enough. If the clients bring their own data, the default is on."""
    stall_timeout: Seconds = 300
    """Drop a client that has work to do and makes no progress for this long."""
    round_timeout: Seconds | None = None
    """End a round after this long, without the clients that are still working. By default there is
    no limit."""
    wait_timeout: Seconds = 600
    """Stop the run after this long with too few clients and no progress. It can be resumed."""


class OutputSettings(SettingsGroup):
    """Settings of the run folder and of what is written to it."""

    section = Section.OUTPUT

    out: FolderPath | None = None
    """Folder for the results. By default it is a folder under runs/ that is named after the
    settings."""
    keep_every: Count | None = None
    """Save the global model in models/ once in this many rounds. The best model is always saved."""
    round_pause: Annotated[Pause, Field(le=86_400)] = 0
    """Pause after each round, so that you can watch a fast run."""
    report: bool = True
    """Write the plots and report.html at the end."""
    tensorboard: bool = False
    """Also log the metrics for TensorBoard, in tensorboard/ in the run folder. It needs the package
    extra named tensorboard."""


class DashboardSettings(SettingsGroup):
    """Settings of the web page that shows a run while it trains."""

    section = Section.OUTPUT

    dashboard: bool = True
    """Serve the dashboard, a read-only web page that shows the run as it trains."""
    dashboard_host: Annotated[Host, Field(min_length=1)] = "127.0.0.1"
    """Address on which the dashboard listens. With 0.0.0.0, anyone on the network can see it."""
    dashboard_port: Port = 8642
    """Port of the dashboard. If it is in use, the next free port is taken."""


# A client


class ServerAddressSettings(SettingsGroup):
    """The setting that tells a client which server to connect to."""

    section = Section.CLIENT

    # An invite contains a token, so repr=False keeps it out of error messages.
    invite: str | None = Field(default=None, repr=False)
    """The invite that the server printed, or its HOST:PORT. By default it is 127.0.0.1:50051, a
    server on this machine."""


class ConnectionSettings(StateDirSettings):
    """Settings of a client's name, and of how long it keeps trying to reach its server."""

    section = Section.CLIENT

    name: str | None = None
    """Name under which the server shows this client. By default it is the host name with a random
    suffix."""
    stay: bool = False
    """When the run ends, wait for the server's next run. There is no time limit."""
    reconnect_timeout: Seconds = 600
    """Give up after this long without reaching the server."""


class ClientFiles(SettingsGroup):
    """Settings that name a client's private data, and its local copies of the run's code."""

    section = Section.CLIENT

    local_data: UserPath | None = None
    """Your own data, which never leaves this machine. It is a table, a folder with a subfolder of
    images for each class, or a path for the task's `data` function."""
    columns: NameList | None = None
    """Column names, in order, if your table has no header. By default the server's names are
    used."""
    task: TaskFile | None = None
    """Your copy of the server's task file."""
    model: ModelName | None = None
    """Your copy of the server's own model code. Name the function that builds the model, such as
    my_net.py:build."""
    strategy: str | None = None
    """Your copy of the server's own strategy. Name its class, such as method.py:Mine."""
    pretrained: NameOrPath | None = None
    """Your copy of the server's pretrained model. The server then does not have to send it."""
    dataset: NameOrPath | None = None
    """Your copy of the folder or table that the server splits."""
