"""Settings of how the server combines a round's updates."""

from typing import Literal

from .group import Group


class AggregationSettings(Group):
    """Aggregation"""

    aggregator: Literal["mean"] = "mean"
    """How a round's updates become one. mean weighs each by its samples."""
