"""The aggregator of a strategy that overrides `aggregate`. Buffers and extras take their mean."""

from torch import Tensor

from ...common import seeds
from ...common.device import seeded
from ...common.errors import InputError
from ...common.strategies.fedavg import ClientUpdate, FedAvg
from ...common.updates.checks import checked_vectors
from .aggregator import Plan
from .held import Watched


class Hooked(Watched):
    def __init__(self, strategy: FedAvg, plan: Plan) -> None:
        super().__init__(plan)
        self._strategy = strategy

    def result(self) -> Tensor:
        plan, size = self.plan, self.plan.layout.parameter_count
        updates = [  # Copies, which the hook may change.
            ClientUpdate(
                u.shard, u.samples, u.loss, u.delta[:size].clone(), plan.layout.extras(u.delta)
            )
            for u in sorted(self.updates, key=lambda update: update.shard)
        ]
        with seeded(seeds.derive(plan.experiment.schedule.seed, "aggregate", plan.round)):
            delta = self._strategy.aggregate(dict(plan.state), updates)
        if type(delta) is tuple and len(delta) == 2:
            delta, state = delta[0], checked_vectors(delta[1], "aggregate")
            plan.state.clear()
            plan.state.update(state)
        if not (isinstance(delta, Tensor) and delta.shape == (size,)):
            got = f"an object of type {type(delta).__name__}"
            got = f"a tensor of shape {list(delta.shape)}" if isinstance(delta, Tensor) else got
            raise InputError(
                f"The strategy's aggregate returns {got}, and should return a vector of {size:,} "
                "values, as each update's delta is."
            )
        result = super().result()
        result[:size] = delta.detach()
        return result
