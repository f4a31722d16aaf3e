"""Settings of how long a server waits, and of what it refuses."""

from typing import Annotated

from pydantic import Field

from .group import Group, Seconds


class Checks(Group):
    """Refusing updates"""

    max_weight: Annotated[float, Field(gt=0)] = 1e4
    """Refuse an update that has a trainable weight of greater magnitude. Unless set, it rises to
    100 times the largest target that the server knows of."""
    update_memory: Annotated[float, Field(gt=0)] = 4
    """The gigabytes that single updates may take on the server, where a method needs them."""


class Limits(Checks):
    """Waiting and refusing"""

    join_timeout: Seconds = 30
    """Start without the missing clients after this many seconds in which none joined or loaded."""
    wait_for_all: bool = False
    """Start only when every shard has a ready client."""
    stall_timeout: Seconds = 300
    """Drop a client that owes work and makes no progress for this many seconds."""
    round_timeout: Seconds | None = None
    """Close a round after this many seconds, without the clients still at work. Unset: never."""
    wait_timeout: Seconds = 600
    """Stop, resumably, after this many seconds with too few clients and no progress."""
