"""Settings of how the server combines a round's updates."""

from typing import Annotated, Literal

from pydantic import Field

from .group import Group

ROBUST = ("median", "trimmed-mean", "krum", "geometric-median")


def fewest_updates(aggregator: str, hostile: int) -> int:
    """That a robust rule needs, to withstand this many hostile ones."""
    return 2 * hostile + (3 if aggregator == "krum" else 1)


class AggregationSettings(Group):
    """Aggregation"""

    aggregator: Literal["mean", "median", "trimmed-mean", "krum", "geometric-median"] = "mean"
    """How a round's updates become one. mean weighs each by its samples. The others withstand
    some hostile clients, and weigh all alike."""
    tolerate: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """How many hostile updates in a round the aggregator is to withstand. Unset: a quarter."""
    mixing: bool = False
    """Before a robust aggregator, replace each update by the mean of its nearest neighbours."""
