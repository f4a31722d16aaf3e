"""Statistics that each client computes on its own data, and that the server only sums.

A statistic is a subclass of `Statistic` in a module of this folder. A request names that module,
so a client runs only code that is installed with it.
"""

import json
import pkgutil
from dataclasses import dataclass, fields, replace
from importlib import import_module
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ..client_data import ClientData
from ..data.shard import Shard
from ..errors import BadReplyError
from ..federation import ModelBroadcast, Query, vector_query
from ..messages import GlobalModel, StatisticRequest
from ..settings import Experiment
from ..updates.layout import UpdateLayout
from ..updates.weights import FrozenTensors

MODULES = frozenset(module.name for module in pkgutil.iter_modules(__path__))


@dataclass(frozen=True)
class Statistic:
    """A vector of integers that is computed from a client's data.

    Its fields are JSON values or NumPy arrays. A client must not modify the arrays.
    """

    # Whether the server gets each site's own vector. It is then masked only under
    # `secure_aggregation`, whereas the sums of an exact fit are masked by default.
    by_site: ClassVar[bool] = False
    # Whether it is a part of a description or a survival curve, and masked even if the fit is not.
    is_summary: ClassVar[bool] = False

    def length(self) -> int:
        """Return the length of the integer vector that each client computes for this statistic."""
        raise NotImplementedError

    def min_rows(self) -> int:
        """Return how many rows a site needs to send this statistic without secure aggregation."""
        return 0

    def check(self, experiment: Experiment) -> None:
        """Raise BadReplyError if the run's settings forbid a client to send this statistic."""

    def compute(self, data: Shard) -> Tensor:
        """Compute this statistic, as an int64 vector, on one client's training data."""
        raise NotImplementedError

    def compute_at(self, client: ClientData) -> Tensor:
        """Compute this statistic for one client. Override it to read more than training data."""
        return self.compute(client.shard)

    def query(self, min_replies: int) -> Query:
        """Build the query that asks clients for this statistic."""
        name = f"{type(self).__module__.rpartition('.')[2]}.{type(self).__name__}"
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {
            f".{field}": torch.tensor(values.pop(field))
            for field, value in list(values.items())
            if isinstance(value, np.ndarray)
        }
        request = StatisticRequest(name, json.dumps(values))
        query = vector_query("sum", request, self.length(), min_replies)
        if not arrays:
            return query
        return replace(query, broadcast=ModelBroadcast(UpdateLayout(), FrozenTensors(), {}, arrays))


def find_statistic(request: StatisticRequest, arrays: GlobalModel | None = None) -> Statistic:
    """Return the statistic that a request names. Raises BadReplyError if it is not installed."""
    module, _, name = request.name.partition(".")
    kind = None
    if module in MODULES:
        kind = getattr(import_module(f".{module}", __name__), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Statistic)):
        raise BadReplyError("it does not have the requested statistic")
    tensors = arrays.tensors if arrays else {}  # They may also hold a global model.
    names = (field.name for field in fields(kind))
    values = {name: tensors[f".{name}"].numpy() for name in names if f".{name}" in tensors}
    return kind(**json.loads(request.arguments), **values)
