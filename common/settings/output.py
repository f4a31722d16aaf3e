"""Settings of what a run stores and shows."""

from typing import Annotated

from pydantic import Field

from .group import Count, Group, UserPath


class Output(Group):
    """Results"""

    out: UserPath | None = None
    """The run folder. Unset: a folder under runs/ that is named after the experiment."""
    keep_every: Count | None = None
    """Keep the global model of every this many rounds, in models/. The best is always kept."""
    round_pause: Annotated[float, Field(ge=0, le=86_400)] = 0
    """Seconds to wait after each round, so that quick rounds can be watched."""
    report: bool = True
    """Draw the pictures and report.html at the end."""
    tensorboard: bool = False
    """Also log the metrics to tensorboard/ in the run folder. Needs the tensorboard extra."""


class Board(Group):
    """Dashboard"""

    dashboard: bool = True
    """Serve a live, read-only page about the run."""
    dashboard_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The page's address. With 0.0.0.0, anyone on the network can see it."""
    dashboard_port: Annotated[int, Field(ge=0, le=65535)] = 8642
    """The page's port. If it is in use, the next free one is taken."""
