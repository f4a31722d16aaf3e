"""Settings of how a server listens, and of how a client finds it."""

from typing import Annotated

from pydantic import Field

from .group import Group, UserPath
from .machine import Keeping


class Inviting(Keeping):
    """The server's address"""

    port: Annotated[int, Field(ge=0, le=65535)] = 50051
    """The port to listen on. 0 takes a free one, as `run` does unless this is set."""
    advertise: str | None = None
    """The HOST or HOST:PORT in the invite. Unset: each LAN address of this machine."""


class Listen(Inviting):
    """Listening"""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Beyond loopback, such as 0.0.0.0, clients need an invite."""
    new_invite: bool = False
    """Replace this machine's certificate and token, so that earlier invites stop working."""
    named_only: bool = False
    """Admit only clients with an invite of their own, from `fedloom invite add`."""
    share_data: bool = False
    """Send a client that has no copy of the data set its shard."""
    linger: Annotated[float, Field(ge=0, le=1e9)] = 3
    """Seconds for which a finished server stays, to tell late clients. `run` does not stay."""


class Access(Group):
    """Access"""

    invite_file: UserPath | None = None
    """A server writes its invite here instead of printing it. A client reads it at each dial."""
    insecure: bool = False
    """Go beyond loopback with no encryption and no token. Both sides must say so."""


class Target(Group):
    """Server"""

    invite: str | None = Field(default=None, repr=False)
    """The server's HOST:PORT, or the invite that it printed. Unset: 127.0.0.1:50051."""
