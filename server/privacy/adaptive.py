"""A clip that follows a quantile of the updates' norms (Andrew, Thakkar, McMahan and Ramaswamy,
2021, "Differentially Private Learning with Adaptive Clipping").

    b = 1/2 + (sum_k (1[|delta_k| <= S] - 1/2) + N(0, s^2)) / (q N)     the share that is unclipped
    S <- S exp(-pace (b - quantile))

The count and the sum are one Gaussian release with the run's multiplier z, if the sum's own is

    z_sum = (z^-2 - (2 s)^-2)^(-1/2)

So epsilon is that of z, and the count is paid for by a little more noise on the sum.

At the paper's pace of 0.2, a clip that is 100 times off needs 46 rounds, and the noise of one that
is too high ruins the model in the first. So the pace starts high, and halves whenever the clip has
crossed the quantile. Until it has settled, a round that finds the clip too high leaves the model as
it is. Both depend only on b, which is private already.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...common.job import Row
from ...common.privacy import noise
from ...common.settings.privacy import CLIP_RANGE
from ..aggregation.aggregator import Plan, Update
from ..storage.journal import Journal
from .central import NoisedMean

FIRST_PACE, SETTLED, LAST_PACE = 3.2, 1.0, 0.2


class Search(NamedTuple):
    clip: float
    pace: float = FIRST_PACE
    excess: float = 0  # the last b, less the quantile

    def after(self, excess: float) -> "Search":
        pace = max(self.pace / 2, LAST_PACE) if excess * self.excess < 0 else self.pace
        clip = self.clip * math.exp(-pace * excess)
        return Search(min(max(clip, CLIP_RANGE[0]), CLIP_RANGE[1]), pace, excess)


class AdaptiveMean(NoisedMean):
    is_additive = False

    def __init__(self, noise_multiplier: float, journal: Journal, plan: Plan) -> None:
        super().__init__(noise_multiplier, plan)
        stored: Any = journal.notes.get("clip_search", [self.clip])
        self._journal, self._search, self._count = journal, Search(*stored), 0.0
        self.clip = self._search.clip
        # The paper's s, or in a small round as much as keeps z_sum within 1.16 z.
        self._deviation = max(self.expected / 20, noise_multiplier)
        self.noise_multiplier = (noise_multiplier**-2 - (2 * self._deviation) ** -2) ** -0.5

    def add(self, update: Update) -> None:
        super().add(update)
        self._count += 0.5 if torch.linalg.vector_norm(update.delta) <= self.clip else -0.5

    def result(self) -> Tensor:
        experiment, number = self.plan.experiment, self.plan.round
        source = noise.entropy(experiment.privacy, experiment.schedule.seed, "count", number)
        count = self._count + noise.gaussian(1, self._deviation, source).item()
        unclipped = min(max(0.5 + count / self.expected, 0), 1)
        search = self._search.after(unclipped - (experiment.privacy.dp_clip_quantile or 0))
        self._journal.notes["clip_search"] = search  # It is stored with this round's model.
        mean = super().result()
        return mean.zero_() if search.pace > SETTLED and search.excess > 0 else mean

    def metrics(self) -> Row:
        return {"dp_clip": self.clip}
