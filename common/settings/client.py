"""Settings of a client: its stay, and its own files."""

from .data import DatasetName, TaskFile
from .group import Group, Seconds, UserPath
from .machine import Keeping
from .model import ModelName
from .table import Names


class Stay(Keeping):
    """Client"""

    name: str | None = None
    """What the server calls this client. Unset: the host name and a random ending."""
    stay: bool = False
    """When the run ends, wait without limit for the server's next run."""
    reconnect_timeout: Seconds = 600
    """Give up after this many seconds without reaching the server."""


class Belongings(Group):
    """Your own files, on a client"""

    local_data: UserPath | None = None
    """A table or a folder of images by class to train on, or a path for the task's `data`. The
    data never leaves this machine."""
    columns: Names | None = None
    """The names of the table's columns, in order, if it has no header. Unset: the server's."""
    task: TaskFile | None = None
    """This machine's copy of the server's task, as in task.py."""
    model: ModelName | None = None
    """This machine's copy of the server's own model, as in my_net.py:build."""
    strategy: str | None = None
    """This machine's copy of the server's own strategy, as in method.py:Mine."""
    pretrained: DatasetName | None = None
    """This machine's copy of the server's pretrained model, which then need not be sent."""
    dataset: DatasetName | None = None
    """This machine's copy of the folder or table that the server splits."""
