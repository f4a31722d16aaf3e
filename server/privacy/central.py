"""A round under central differential privacy (McMahan et al., 2018).

    w <- w + (sum_k clip(delta_k, S) + N(0, (z S)^2)) / (q N)

Each of the N clients is sampled on its own, with probability q. Nothing else may depend on who
answered: every client weighs the same, the divisor is fixed, and there is no quorum and no retry.
"""

from torch import Tensor

from ...common.privacy import noise
from ...common.updates.checks import SCALE
from ...proto import federation_pb2 as pb
from ..coordination.driver import Driver
from ..coordination.sampling import participation
from ..evaluation.scores import Row
from ..round import GlobalState, Rules, Updates


async def central_round(
    driver: Driver, rules: Rules, state: GlobalState
) -> tuple[GlobalState, Row]:
    number, experiment = state.round + 1, rules.experiment
    source = noise.entropy(experiment.privacy, experiment.schedule.seed, "sample", number)
    chance = participation(number, experiment) * (1 - experiment.schedule.client_dropout)
    shards = (noise.uniform(experiment.data.clients, source) < chance).nonzero().view(-1).tolist()

    updates = ClippedUpdates(rules, state, shards)
    await updates.collect(driver)
    await rules.budget.spend(number, shards)
    return GlobalState(number, *await driver.compute(updates.step)), {}


class ClippedUpdates(Updates):
    def add(self, delta: Tensor, response: pb.TrainResponse) -> None:
        # The server clips, so the bound holds whatever a client sends. Cutting towards zero,
        # unlike rounding, cannot make the update any longer.
        clipped = noise.clip(delta, self.rules.experiment.privacy.dp_clip)
        self.sum.total.add_(clipped.mul_(SCALE).long())

    def mean(self) -> tuple[Tensor, float]:
        experiment, number = self.rules.experiment, self.state.round + 1
        privacy, rate = experiment.privacy, participation(number, experiment)
        source = noise.entropy(privacy, experiment.schedule.seed, "noise", number)
        deviation = self.rules.budget.noise_multiplier * privacy.dp_clip
        total = noise.gaussian(self.rules.layout.size, deviation, source)
        return total.add_(self.sum.total.double() / SCALE).div_(
            rate * experiment.data.clients
        ), rate
