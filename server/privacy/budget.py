"""The run's privacy budget: how much noise it calls for, and how much of it is spent."""

import asyncio
from collections import Counter
from collections.abc import Iterable

from ...common.privacy import accounting
from ...common.settings import PRIVATE, Experiment
from ..coordination.sampling import participation
from ..storage.journal import Journal


class Exhausted(Exception):
    """One more release would pass `dp_epsilon`."""


class Budget:
    """Releases are counted by account: each sampling rate under central DP, each shard under local.

    Without `dp`, nothing is counted.
    """

    def __init__(self, experiment: Experiment, journal: Journal) -> None:
        self._experiment, self._privacy, self._journal = experiment, experiment.privacy, journal
        self._releases: Counter[str] = Counter(journal.notes.get("releases"))
        self._quoted = Counter[str](), 0.0
        # The noise stays as it was first calibrated, so added rounds find the budget spent.
        self.noise_multiplier: float = (
            journal.notes.get("noise_multiplier") or self._privacy.dp_noise_multiplier or 0.0
        )
        if self._privacy.dp_epsilon and not self.noise_multiplier:
            plan = self._plan()
            self.noise_multiplier = accounting.calibrate(
                lambda noise: self._epsilon(plan, noise), self._privacy.dp_epsilon
            )
        self.epsilon = self._epsilon(self._releases, self.noise_multiplier)

    async def afford(self, number: int, shards: Iterable[int]) -> tuple[Counter[str], float]:
        """The releases and epsilon after one more round. Raises Exhausted if that is too much."""
        releases = self._releases + Counter(self._accounts(number, shards))
        if releases != self._quoted[0]:
            epsilon = await asyncio.to_thread(self._epsilon, releases, self.noise_multiplier)
            self._quoted = releases, epsilon
        if self._privacy.dp_epsilon and self._quoted[1] > self._privacy.dp_epsilon:
            raise Exhausted
        return self._quoted

    async def spend(self, number: int, shards: Iterable[int]) -> None:
        """Call this before the release, so that a crash can waste budget but never hide it."""
        self._releases, self.epsilon = await self.afford(number, shards)
        await self._journal.write(noise_multiplier=self.noise_multiplier, releases=self._releases)

    def _accounts(self, number: int, shards: Iterable[int]) -> list[str]:
        if self._privacy.dp == "central":
            return [str(participation(number, self._experiment))]
        if self._privacy.dp == "none":
            return []
        # A client with its own data may come back as another shard, so all share one account.
        return ["any"] if self._experiment.data.dataset == PRIVATE else list(map(str, shards))

    def _plan(self) -> Counter[str]:
        """All the planned rounds. Under local DP, some client may be sampled in each of them."""
        schedule, plan, done = self._experiment.schedule, Counter[str](), 0
        for last in [*(after for after, _ in schedule.fraction_changes), schedule.rounds]:
            last = min(last, schedule.rounds)
            plan[self._accounts(last, [0])[0]] += last - done
            done = last
        return +plan

    def _epsilon(self, releases: Counter[str], noise_multiplier: float) -> float:
        delta = self._privacy.dp_delta
        if self._privacy.dp == "central":
            rounds = {float(rate): number for rate, number in releases.items()}
            return accounting.central_epsilon(rounds, noise_multiplier, delta)
        if self._privacy.dp == "none":
            return 0.0
        accounting.library()  # A missing extra is reported before any client starts.
        busiest = max(releases.values(), default=0)
        return accounting.gaussian_epsilon(busiest * accounting.local_cost(noise_multiplier), delta)
