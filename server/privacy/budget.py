"""The run's privacy budget: how much noise it calls for, and how much of it is spent.

Spending is recorded before the release, so a crash can waste budget but never hide its use.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace

from ...common.federation import Federation, PartialSum, Query, Replies
from ...common.job import Row
from ...common.messages import Request, TrainRequest, TrainResponse
from ...common.privacy import accounting
from ...common.privacy.mechanisms import CENTRAL, LOCAL
from ...common.privacy.statement import Spent
from ...common.settings import Experiment
from ...common.tasks.origin import origin_of
from ..coordination.sampling import participation
from ..jobs.training import Budget, StopTraining
from ..storage.journal import Journal


class Exhausted(StopTraining):
    event, ending = "budget", "at the privacy budget"


@dataclass(frozen=True)
class ChargedFederation:
    """A federation that charges a privacy budget for each query that asks clients to train."""

    inner: Federation
    # Charges for a training query around its block, and yields the query with its noise level.
    charge: Callable[[Query, Sequence[int]], AbstractAsyncContextManager[Query]]

    async def wait_for_clients(self) -> list[int]:
        return await self.inner.wait_for_clients()

    async def sum(self, query: Query, shards: Sequence[int]) -> PartialSum:
        if query.result_type is not TrainResponse:
            return await self.inner.sum(query, shards)
        async with self.charge(query, shards) as charged:
            return await self.inner.sum(charged, shards)

    async def each(self, query: Query, shards: Sequence[int]) -> Replies:
        if query.result_type is not TrainResponse:
            return await self.inner.each(query, shards)
        async with self.charge(query, shards) as charged:
            return await self.inner.each(charged, shards)


def with_noise(request: Request, noise_multiplier: float, records: int = 0) -> Request:
    """Return a training request that also names the noise that the client must add."""
    assert isinstance(request.work, TrainRequest)
    work = replace(request.work, noise_multiplier=noise_multiplier, records=records)
    return replace(request, work=work)


class PrivacyBudget(Budget):
    """Counts releases by account. Each kind of dp says what an account is, and what they cost."""

    def __init__(self, experiment: Experiment, journal: Journal) -> None:
        accounting.library()  # A missing extra is reported before any client starts.
        self._experiment, self._privacy, self._journal = experiment, experiment.privacy, journal
        self._releases: Counter[str] = Counter(journal.notes.get("releases"))
        self._quoted = Counter[str](), 0.0
        self.limited = bool(self._privacy.dp_epsilon)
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

    def columns(self) -> Row:
        return {"epsilon": self.epsilon, "noise_multiplier": self.noise_multiplier}

    def spending(self) -> list[Spent]:
        return [Spent("Each site", self.epsilon, self._privacy.dp_delta)]

    async def afford(self, number: int) -> None:
        await self._quote(number, range(self._experiment.data.clients))

    def wrap(self, federation: Federation) -> Federation:
        return ChargedFederation(federation, self._charge)

    def _charge(self, query: Query, shards: Sequence[int]) -> AbstractAsyncContextManager[Query]:
        raise NotImplementedError

    def _noised(self, query: Query) -> Query:
        return query.with_requests(lambda _, request: with_noise(request, self.noise_multiplier))

    def _accounts(self, number: int, shards: Iterable[int]) -> list[str]:
        raise NotImplementedError

    def _epsilon(self, releases: Counter[str], noise_multiplier: float) -> float:
        raise NotImplementedError

    async def _spend(self, number: int, shards: Iterable[int]) -> None:
        self._releases, self.epsilon = await self._quote(number, shards)
        await self._journal.write(noise_multiplier=self.noise_multiplier, releases=self._releases)

    async def _quote(self, number: int, shards: Iterable[int]) -> tuple[Counter[str], float]:
        """The releases and epsilon after one more round. Raises Exhausted if that is too much."""
        releases = self._releases + Counter(self._accounts(number, shards))
        if releases != self._quoted[0]:
            epsilon = await asyncio.to_thread(self._epsilon, releases, self.noise_multiplier)
            self._quoted = releases, epsilon
        if (limit := self._privacy.dp_epsilon) and self._quoted[1] > limit:
            raise Exhausted(f"one more round would take epsilon past {limit:g}")
        return self._quoted

    def _plan(self) -> Counter[str]:
        """All the planned rounds. Under local DP, some client may be sampled in each of them."""
        schedule, plan, done = self._experiment.schedule, Counter[str](), 0
        for last in [*(after for after, _ in schedule.fraction_changes), schedule.rounds]:
            last = min(last, schedule.rounds)
            plan[self._accounts(last, [0])[0]] += last - done
            done = last
        return +plan


class CentralBudget(PrivacyBudget):
    """Each new global model is a release. There is an account for each sampling rate."""

    mechanism = CENTRAL

    @asynccontextmanager
    async def _charge(self, query: Query, shards: Sequence[int]) -> AsyncIterator[Query]:
        yield self._noised(query)
        await self._spend(query.round, shards)

    def _accounts(self, number: int, shards: Iterable[int]) -> list[str]:
        return [str(participation(number, self._experiment))]

    def _epsilon(self, releases: Counter[str], noise_multiplier: float) -> float:
        rounds = {float(rate): number for rate, number in releases.items()}
        return accounting.central_epsilon(rounds, noise_multiplier, self._privacy.dp_delta)


class LocalBudget(PrivacyBudget):
    """Each upload is a release, whether it counts or not. There is an account for each client."""

    mechanism = LOCAL

    @asynccontextmanager
    async def _charge(self, query: Query, shards: Sequence[int]) -> AsyncIterator[Query]:
        await self._spend(query.round, shards)
        yield self._noised(query)

    def _accounts(self, number: int, shards: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(map(origin_of(self._experiment).account, shards)))

    def _epsilon(self, releases: Counter[str], noise_multiplier: float) -> float:
        cost = max(releases.values(), default=0) * accounting.local_cost(noise_multiplier)
        return accounting.gaussian_epsilon(cost, self._privacy.dp_delta)
