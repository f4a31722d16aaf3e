"""The rows of a site's table that a statistic covers, and the base class of such statistics."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..client_data import ClientData
from ..data.catalog import Indices
from ..errors import BadReplyError
from ..tables.source import TableSource
from . import Statistic

# "seen" is the training and the validation rows together, and "all" adds the holdout.
Part = Literal["training", "validation", "seen", "all"]


@dataclass(frozen=True, eq=False)
class TableRows:
    """Some rows of one site's table.

    Attributes:
        source: The encoded table. In a simulation it also holds the other sites' rows.
        indices: The numbers of these rows in `source`. There may be none.
        shard: The number of the site's shard.
        cache: Whatever a statistic derives from these rows and wants to keep for later queries.
            It may be lost at any time, so it must never change a result.
    """

    source: TableSource
    indices: Indices
    shard: int
    cache: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def values(self) -> NDArray[Any]:
        """The standardized numbers and category indices, with a column for each of the schema's."""
        return self.source.values[self.indices]

    @cached_property
    def targets(self) -> NDArray[Any]:
        """Each row's class index, or its standardized number."""
        return self.source.targets[self.indices]


def table_rows(client: ClientData, part: Part) -> TableRows:
    """Return a subset of a client's table, such as its training or its validation rows.

    The result is cached, so each query gets the same object.

    At a site, a holdout or a validation set of fewer than five rows is treated as part of the
    training rows. Otherwise the server could learn about those few rows, by subtracting a sum
    without them from a sum with them.
    """
    if part not in client.cache:
        source = client.shard.table
        if not isinstance(source, TableSource):
            raise BadReplyError("its data is not a table")
        training = client.shard.rows
        validation = client.part("validation").rows
        holdout = client.part("holdout").rows
        if client.is_too_small(client.validation):
            training, validation = np.concatenate([training, validation]), validation[:0]
        if client.is_too_small(client.holdout):
            training, holdout = np.concatenate([training, holdout]), holdout[:0]
        pieces = {
            "training": [training],
            "validation": [validation],
            "seen": [training, validation],
            "all": [training, validation, holdout],
        }
        client.cache[part] = TableRows(source, np.sort(np.concatenate(pieces[part])), client.index)
    rows: TableRows = client.cache[part]
    return rows


@dataclass(frozen=True)
class TableStatistic(Statistic):
    """A statistic over a subset of a site's table, such as its training rows."""

    part: Part

    def compute_rows(self, rows: TableRows) -> Tensor:
        """Compute this statistic, as an int64 vector, on some rows of one site's table."""
        raise NotImplementedError

    def compute_at(self, client: ClientData) -> Tensor:
        """Compute this statistic on the requested rows of a client, such as its training rows."""
        return self.compute_rows(table_rows(client, self.part))
