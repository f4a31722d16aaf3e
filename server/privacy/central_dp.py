"""The client sampling and aggregators of central differential privacy (McMahan et al., 2018).

    w <- w + (sum_k clip(delta_k, S) + N(0, (z S)^2)) / (q N)

Each of the N clients is sampled independently, with the probability q. Nothing else may depend on
who answered: every client has the same weight, the divisor is fixed, and there is no quorum and no
retry.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.federation import QueryReplies
from ...common.job import GlobalState, Row
from ...common.privacy import noise
from ...common.settings import Experiment
from ...common.settings.privacy import CLIP_RANGE
from ...common.updates.checks import SCALE, VECTOR
from ..aggregation.aggregator import DecodedUpdate, RoundInfo
from ..aggregation.mean import ExactMean
from ..coordination.sampling import participation
from ..coordination.schedule import Cohort, Schedule
from ..storage.checkpoint import WriteAheadNotes

# The learning rates of adaptive clipping, which start high and are halved as the search settles.
INITIAL_CLIP_LR = 3.2
SETTLED_CLIP_LR = 1.0
FINAL_CLIP_LR = 0.2


class PoissonSchedule(Schedule):
    """Samples each client independently, and ends a round with however many updates arrive."""

    async def choose(self, state: GlobalState, attempts: Sequence[QueryReplies]) -> Cohort:
        """Sample a round's clients from all shards, whether or not they are connected."""
        experiment = self.experiment
        number = state.round + 1
        probability = participation(number, experiment) * (1 - experiment.schedule.client_dropout)
        source = _random_source(experiment, "sample", number)
        is_chosen = noise.uniform(experiment.data.clients, source) < probability
        return Cohort(is_chosen.nonzero().view(-1).tolist(), int(is_chosen.sum()))

    def is_complete(self, state: GlobalState, attempts: Sequence[QueryReplies]) -> bool:
        """Accept a round with any number of updates, since a retry would depend on who answered."""
        return True

    def share(self, number: int, samples: int, population: int) -> float:
        """Return the probability with which each client is sampled in a round.

        It stands in for the fraction that really took part, which central DP keeps secret.
        """
        return participation(number, self.experiment)


class NoisyMean(ExactMean):
    """Clips each update, adds noise to the sum, and divides by the expected number of clients."""

    def __init__(self, noise_multiplier: float, plan: RoundInfo) -> None:
        super().__init__(plan)
        experiment = plan.experiment
        self.noise_multiplier = noise_multiplier
        self.clip = experiment.privacy.dp_clip
        self.expected_clients = participation(plan.round, experiment) * experiment.data.clients

    def add(self, update: DecodedUpdate) -> None:
        """Clip an update and add it. The server clips, so the bound holds for any client."""
        clipped = noise.clip(update.delta, self.clip)
        # Truncating toward zero, unlike rounding, cannot increase the norm.
        self.total.totals[VECTOR].add_(clipped.mul_(SCALE).long())

    def result(self) -> Tensor:
        """Return the noisy mean of the clipped updates."""
        source = _random_source(self.plan.experiment, "noise", self.plan.round)
        vector = self.total.totals[VECTOR]
        total = noise.gaussian(len(vector), self.noise_multiplier * self.clip, source)
        return total.add_(vector.double() / SCALE).div_(self.expected_clients)


class AdaptiveClipState(NamedTuple):
    """The current norm to which DP clips updates, and the values needed to adjust it each round.

    Checkpoints store the fields by position, so their order must not change.
    """

    clip: float
    lr: float = INITIAL_CLIP_LR
    error: float = 0  # The last share of updates that were not clipped, minus the target quantile.

    def step(self, error: float) -> "AdaptiveClipState":
        """Return the state for the next round, with the clipping norm moved toward its target.

        `error` is the share of updates that were not clipped, minus the share that is wanted. A
        positive error lowers the norm, and a negative one raises it. The learning rate is halved
        whenever the error changes sign, down to FINAL_CLIP_LR.
        """
        has_crossed = error * self.error < 0
        lr = max(self.lr / 2, FINAL_CLIP_LR) if has_crossed else self.lr
        clip = self.clip * math.exp(-lr * error)
        return AdaptiveClipState(min(max(clip, CLIP_RANGE[0]), CLIP_RANGE[1]), lr, error)


class AdaptiveClipMean(NoisyMean):
    """A differentially private mean of updates that tunes its own clipping norm.

    Each update delta_k is clipped to the norm S. After each round, S is adjusted so that a target
    share of the updates (`quantile`) needs no clipping. The method is from Andrew, Thakkar, McMahan
    and Ramaswamy, 2021, "Differentially Private Learning with Adaptive Clipping". Let q N be the
    expected number of clients, and b a noisy estimate of the share that was not clipped:

        b = 1/2 + (sum_k (1[|delta_k| <= S] - 1/2) + N(0, s^2)) / (q N)
        S <- S exp(-lr (b - quantile))

    Counting the unclipped updates, with noise of standard deviation s, uses some privacy too. To
    pay for it, the sum of the updates gets a little more noise than the run's noise multiplier z:

        z_sum = (z^-2 - (2 s)^-2)^(-1/2)

    The count and the sum together then cost the same epsilon as one sum with the multiplier z.

    At the paper's learning rate of 0.2, S needs 46 rounds to change by a factor of 100. The noise
    grows with S, so an S that is far too high ruins the model in the first round. Here the rate
    therefore starts high, and is halved whenever b crosses the target. Until the rate has settled,
    a round that finds S too high leaves the model unchanged. Both rules depend only on b, so they
    cost no further privacy.
    """

    is_additive = False

    def __init__(self, noise_multiplier: float, journal: WriteAheadNotes, plan: RoundInfo) -> None:
        super().__init__(noise_multiplier, plan)
        self._journal = journal
        self._state = AdaptiveClipState(*journal.notes.get("clip_search", [self.clip]))
        self.clip = self._state.clip
        self._centered_count = 0.0
        # This is the paper's s, or in a small round as much as keeps z_sum within 1.16 z.
        self._count_std = max(self.expected_clients / 20, noise_multiplier)
        self.noise_multiplier = (noise_multiplier**-2 - (2 * self._count_std) ** -2) ** -0.5

    def add(self, update: DecodedUpdate) -> None:
        """Clip an update and add it, and count whether it was within the clipping norm."""
        super().add(update)
        is_unclipped = torch.linalg.vector_norm(update.delta) <= self.clip
        self._centered_count += 0.5 if is_unclipped else -0.5

    def result(self) -> Tensor:
        """Return the noisy mean, and note the clipping norm for the next round."""
        experiment = self.plan.experiment
        source = _random_source(experiment, "count", self.plan.round)
        count = self._centered_count + noise.gaussian(1, self._count_std, source).item()
        unclipped_share = min(max(0.5 + count / self.expected_clients, 0), 1)
        state = self._state.step(unclipped_share - (experiment.privacy.dp_clip_quantile or 0))
        self._journal.notes["clip_search"] = state  # It is stored with this round's model.
        mean = super().result()
        is_too_high = state.lr > SETTLED_CLIP_LR and state.error > 0
        return mean.zero_() if is_too_high else mean

    def metrics(self) -> Row:
        """Return the clipping norm that this round has used."""
        return {"dp_clip": self.clip}


def _random_source(experiment: Experiment, purpose: str, number: int) -> noise.RandomBytes:
    return noise.random_source(experiment.privacy, experiment.schedule.seed, purpose, number)
