"""Statistics that each client computes on its own data, and that the server only sums.

A statistic is a subclass of `Statistic` in a module of this folder. A request names that module,
so a client runs only code that is installed with it.
"""

import dataclasses
import json
import pkgutil
from dataclasses import dataclass

from torch import Tensor

from ..data.shard import Shard
from ..errors import BadReplyError
from ..federation import Query, vector_query
from ..find_class import find_part
from ..messages import StatisticRequest
from ..tasks.data import ClientData


@dataclass(frozen=True)
class Statistic:
    """A vector of integers that is computed from a client's data. Its fields are JSON values."""

    def length(self) -> int:
        """Return the length of the integer vector that each client computes for this statistic."""
        raise NotImplementedError

    def compute(self, data: Shard) -> Tensor:
        """Compute this statistic, as an int64 vector, on one client's training data."""
        raise NotImplementedError

    def compute_at(self, client: ClientData) -> Tensor:
        """Compute this statistic for one client. Override it to read more than training data."""
        return self.compute(client.shard)

    def query(self, min_replies: int) -> Query:
        """Build the query that asks clients for this statistic."""
        name = type(self).__module__.rpartition(".")[2]
        request = StatisticRequest(name, json.dumps(dataclasses.asdict(self)))
        return vector_query("sum", request, self.length(), min_replies)


def find_statistic(request: StatisticRequest) -> Statistic:
    """Return the statistic that a request names. Raises BadReplyError if it is not installed."""
    if request.name not in {module.name for module in pkgutil.iter_modules(__path__)}:
        raise BadReplyError("it does not have the requested statistic")
    return find_part(__name__, request.name, Statistic)(**json.loads(request.arguments))
