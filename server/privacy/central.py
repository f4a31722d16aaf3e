"""Central differential privacy (McMahan et al., 2018): its schedule and its aggregator.

    w <- w + (sum_k clip(delta_k, S) + N(0, (z S)^2)) / (q N)

Each of the N clients is sampled on its own, with probability q. Nothing else may depend on who
answered: every client weighs the same, the divisor is fixed, and there is no quorum and no retry.
"""

from collections.abc import Sequence

from torch import Tensor

from ...common.federation import VECTOR, Replies
from ...common.job import GlobalState
from ...common.privacy import noise
from ...common.updates.checks import SCALE
from ..aggregation.aggregator import Plan, Update
from ..aggregation.mean import ExactMean
from ..coordination.sampling import participation
from ..coordination.schedule import Cohort, Schedule


class Poisson(Schedule):
    async def choose(self, state: GlobalState, attempts: Sequence[Replies]) -> Cohort:
        number, experiment = state.round + 1, self.experiment
        source = noise.entropy(experiment.privacy, experiment.schedule.seed, "sample", number)
        chance = participation(number, experiment) * (1 - experiment.schedule.client_dropout)
        chosen = noise.uniform(experiment.data.clients, source) < chance
        return Cohort(chosen.nonzero().view(-1).tolist(), int(chosen.sum()))

    def is_complete(self, state: GlobalState, attempts: Sequence[Replies]) -> bool:
        return True

    def share(self, number: int, samples: int, population: int) -> float:
        return participation(number, self.experiment)


class NoisedMean(ExactMean):
    def __init__(self, noise_multiplier: float, plan: Plan) -> None:
        super().__init__(plan)
        self.noise_multiplier, self.clip = noise_multiplier, plan.experiment.privacy.dp_clip
        self.expected = participation(plan.round, plan.experiment) * plan.experiment.data.clients

    def add(self, update: Update) -> None:
        # The server clips, so the bound holds whatever a client sends. Cutting towards zero,
        # unlike rounding, cannot make the update any longer.
        clipped = noise.clip(update.delta, self.clip)
        self.total.totals[VECTOR].add_(clipped.mul_(SCALE).long())

    def result(self) -> Tensor:
        experiment, number = self.plan.experiment, self.plan.round
        source = noise.entropy(experiment.privacy, experiment.schedule.seed, "noise", number)
        vector = self.total.totals[VECTOR]
        total = noise.gaussian(len(vector), self.noise_multiplier * self.clip, source)
        return total.add_(vector.double() / SCALE).div_(self.expected)
