"""The server's half of central, local and record-level differential privacy (DP).

Each class chooses the noise, counts the *releases* (noisy results that use up privacy budget), and
stops the run when its epsilon is spent. A release is recorded on disk before it happens, so a crash
can waste budget but never hide its use. `common/privacy/mechanisms.py` defines what each
mechanism's releases are.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ...common.data.holdout import refuse_position_under_record_dp
from ...common.federation import Federation, PartialSum, Query, QueryReplies
from ...common.job import Row
from ...common.messages import Request, TrainRequest, TrainResponse
from ...common.privacy.accountant import (
    Accountant,
    DPSGDSteps,
    Releases,
    import_dp_library,
    with_replacement,
)
from ...common.privacy.mechanisms import CentralDP, LocalDP, RecordDP, privacy_of
from ...common.settings import PRIVATE, Experiment
from ...common.statement.sections import EpsilonSpent
from ...common.text import pluralize
from ...common.updates.checks import UpdateBounds
from ..aggregation.aggregator import Aggregator, RoundInfo
from ..coordination.client_manager import ClientManager
from ..coordination.sampling import participation
from ..jobs.round import RoundComponents
from ..jobs.training import RoundBudget, StopTraining
from ..storage.checkpoint import WriteAheadNotes
from .central_dp import AdaptiveClipMean, NoisyMean, PoissonSchedule

MAX_LISTED_SITES = 100  # The privacy statement has one line for all further sites together.


class PrivacyBudgetExhausted(StopTraining):
    """One more round would take epsilon past `dp_epsilon`."""

    event = "budget"
    ending = "at the privacy budget"

    def __init__(self, limit: float) -> None:
        super().__init__(f"one more round would take epsilon past {limit:g}")


@dataclass(frozen=True)
class BudgetedFederation:
    """A wrapper around the clients that charges the privacy budget whenever they train."""

    inner: Federation
    charge: Callable[[Query, Sequence[int]], AbstractAsyncContextManager[Query]]

    async def wait_for_clients(self) -> list[int]:
        """Wait until enough clients are ready, and return their shards."""
        return await self.inner.wait_for_clients()

    async def sum(self, query: Query, shards: Sequence[int]) -> PartialSum:
        """Return the sum of the clients' uploads, and charge the privacy budget if they train."""
        if query.result_type is not TrainResponse:
            return await self.inner.sum(query, shards)
        async with self.charge(query, shards) as charged:
            return await self.inner.sum(charged, shards)

    async def each(self, query: Query, shards: Sequence[int]) -> QueryReplies:
        """Return each client's reply, and charge the privacy budget if the clients train."""
        if query.result_type is not TrainResponse:
            return await self.inner.each(query, shards)
        async with self.charge(query, shards) as charged:
            return await self.inner.each(charged, shards)


class DPServer(RoundBudget, ABC):
    """The base class for differential privacy (DP) on the server, which tracks the epsilon spent.

    Epsilon depends on how many rounds have used the data, so the class counts rounds. It keeps one
    count for each client, or under central DP one for each rate at which clients are sampled. The
    key of such a count is called an *account*.
    """

    def __init__(self, experiment: Experiment, journal: WriteAheadNotes) -> None:
        import_dp_library()  # A missing extra is reported before any client starts.
        self._experiment = experiment
        self._settings = experiment.privacy
        self._journal = journal
        self._accountant = Accountant(self._settings.dp_delta)
        self._rounds: Counter[str] = Counter(journal.notes.get("releases"))  # By account.
        self.limited = bool(self._settings.dp_epsilon)

    def configure(
        self, components: RoundComponents, client_manager: ClientManager
    ) -> RoundComponents:
        """Return a round's components, replacing those, such as the aggregator, that DP changes."""
        return components

    def wrap(self, federation: Federation) -> Federation:
        """Wrap the clients so that every request to train is charged to the privacy budget."""
        return BudgetedFederation(federation, self._charge)

    @abstractmethod
    def spending(self) -> list[EpsilonSpent]:
        """Return the epsilons that have been spent, for the privacy statement."""

    @abstractmethod
    def _charge(self, query: Query, shards: Sequence[int]) -> AbstractAsyncContextManager[Query]:
        """Charge the privacy budget for the training request that is sent inside the block.

        Yields the request, with its noise level set.
        """

    def _accounts(self, number: int, shards: Iterable[int]) -> list[str]:
        """Return which counters of privacy use go up if `shards` train in round `number`.

        Each counter, called an account, counts rounds. By default there is one for each client.
        """
        return list(dict.fromkeys(map(self._client_account, shards)))

    def _client_account(self, shard: int) -> str:
        """Return the key of the counter (the *account*) of the rounds that a shard has trained in.

        The key is normally the shard's number. If sites bring their own data, a site may get
        another number each time that it joins. All sites then share one counter, which goes up in
        every round.
        """
        return "any" if self._experiment.data.dataset == PRIVATE else str(shard)


class ClientLevelDPServer(DPServer):
    """The base class of central and local differential privacy, which protect a whole client.

    The run has one noise multiplier and one epsilon (privacy spent), which hold for all clients.
    """

    def __init__(self, experiment: Experiment, journal: WriteAheadNotes) -> None:
        super().__init__(experiment, journal)
        settings = self._settings
        # The noise stays as it was first calibrated, so added rounds find the budget spent.
        self.noise_multiplier: float = (
            journal.notes.get("noise_multiplier") or settings.dp_noise_multiplier or 0.0
        )
        if settings.dp_epsilon and not self.noise_multiplier:
            plan = partial(self._releases, self._planned_rounds())
            self.noise_multiplier = self._accountant.calibrate(plan, settings.dp_epsilon)
        self._epsilon = self._epsilon_after(self._rounds)

    def configure(
        self, components: RoundComponents, client_manager: ClientManager
    ) -> RoundComponents:
        """Adapt a round to DP: weight all clients equally, and allow for noise in size checks."""
        std = self.noise_multiplier * self._settings.dp_clip
        return replace(
            components,
            shard_weight=lambda shard: 1,  # A sample count also reveals something about the data.
            # Noise piles up in the weights through no client's fault, so limit only the change.
            bounds=UpdateBounds(math.inf, components.bounds.weight + 9 * std),
        )

    async def check_round(self, number: int) -> None:
        """Raise PrivacyBudgetExhausted if round `number` could take any client past the budget."""
        await self._preview(number, range(self._experiment.data.clients))

    def columns(self) -> Row:
        """Return the epsilon that has been spent, and the noise multiplier."""
        return {"epsilon": self._epsilon, "noise_multiplier": self.noise_multiplier}

    def spending(self) -> list[EpsilonSpent]:
        """Return the privacy budget (epsilon) spent so far, which is the same for every site."""
        return [EpsilonSpent("Each site", self._epsilon, self._settings.dp_delta)]

    @abstractmethod
    def _releases(self, rounds: Counter[str], noise_multiplier: float) -> Releases:
        """Describe the noisy results that these training rounds reveal, for computing epsilon.

        `rounds` has the number of rounds for each client, or under central DP for each sampling
        rate. The result is passed to the `Accountant`, which computes the privacy spent (epsilon).
        """

    def _epsilon_after(self, rounds: Counter[str]) -> float:
        return self._accountant.epsilon(self._releases(rounds, self.noise_multiplier))

    def _with_noise(self, query: Query) -> Query:
        return query.with_requests(lambda _, request: _set_noise(request, self.noise_multiplier))

    async def _spend(self, number: int, shards: Iterable[int]) -> None:
        self._rounds, self._epsilon = await self._preview(number, shards)
        await self._journal.write(noise_multiplier=self.noise_multiplier, releases=self._rounds)

    async def _preview(self, number: int, shards: Iterable[int]) -> tuple[Counter[str], float]:
        """Compute the privacy cost of training `shards` in round `number`, without recording it.

        Returns the new counts of rounds that have used privacy budget, and the new total epsilon.
        Raises PrivacyBudgetExhausted if that epsilon is above the setting `dp_epsilon`.
        """
        rounds = self._rounds + Counter(self._accounts(number, shards))
        epsilon = await asyncio.to_thread(self._epsilon_after, rounds)
        limit = self._settings.dp_epsilon
        if limit and epsilon > limit:
            raise PrivacyBudgetExhausted(limit)
        return rounds, epsilon

    def _planned_rounds(self) -> Counter[str]:
        """Count the planned rounds that the privacy budget must last for.

        Under central DP, the result has the number of rounds at each client sampling rate. Under
        local DP, it has one count: all rounds, since the same client may be chosen every time.
        """
        schedule = self._experiment.schedule
        phase_ends = [after for after, _ in schedule.fraction_changes] + [schedule.rounds]
        planned = Counter[str]()
        done = 0
        for phase_end in phase_ends:
            last = min(phase_end, schedule.rounds)
            [account] = self._accounts(last, [0])
            planned[account] += last - done
            done = last
        return +planned  # The plus drops the accounts with no rounds.


class CentralDPServer(ClientLevelDPServer):
    """The server's half of central DP. It samples clients in secret, clips, and adds the noise."""

    def configure(
        self, components: RoundComponents, client_manager: ClientManager
    ) -> RoundComponents:
        """Replace client sampling with Poisson sampling, and the mean with a clipped, noisy one."""
        mean: Callable[[RoundInfo], Aggregator] = partial(NoisyMean, self.noise_multiplier)
        if self._settings.dp_clip_quantile:
            mean = partial(AdaptiveClipMean, self.noise_multiplier, self._journal)
        schedule = PoissonSchedule(self._experiment, client_manager)
        return replace(
            super().configure(components, client_manager), schedule=schedule, aggregator=mean
        )

    @asynccontextmanager
    async def _charge(self, query: Query, shards: Sequence[int]) -> AsyncIterator[Query]:
        """Charge the privacy budget after the clients answer, before the new model is revealed."""
        yield self._with_noise(query)
        await self._spend(query.round, shards)

    def _accounts(self, number: int, shards: Iterable[int]) -> list[str]:
        return [str(participation(number, self._experiment))]

    def _releases(self, rounds: Counter[str], noise_multiplier: float) -> Releases:
        rounds_by_rate = {float(rate): count for rate, count in rounds.items()}
        return CentralDP.releases(rounds_by_rate, noise_multiplier)


class LocalDPServer(ClientLevelDPServer):
    """The server's half of local DP. It tells clients how much noise to add, and counts uploads."""

    @asynccontextmanager
    async def _charge(self, query: Query, shards: Sequence[int]) -> AsyncIterator[Query]:
        """Charge the privacy budget before clients train, since each noisy upload spends some."""
        await self._spend(query.round, shards)
        yield self._with_noise(query)

    def _releases(self, rounds: Counter[str], noise_multiplier: float) -> Releases:
        return LocalDP.releases(max(rounds.values(), default=0), noise_multiplier)


class SiteNoise(NamedTuple):
    """A site's number of records, and how much noise it adds under record-level DP.

    Checkpoints store the fields by position, so their order must not change.
    """

    shard: int
    records: int
    noise_multiplier: float
    name: str


class SiteEpsilon(NamedTuple):
    """The privacy (epsilon) that a site has spent under record-level differential privacy.

    Epsilon bounds how much the results can differ between two nearly equal data sets. For
    `add_or_remove`, one data set has one more record than the other. For `replace`, they have the
    same size and differ in one record.
    """

    add_or_remove: float
    replace: float


class RecordDPServer(DPServer):
    """The server's half of record-level DP. It calibrates the noise for each site's size.

    A site's epsilon follows from its size and from how often it was asked to train, whether or not
    its update arrived. The site adds the noise itself, in `client/privacy/dp_sgd.py`.

    Args:
        experiment: The run's settings.
        journal: Where spending is recorded.
        site_name: Returns the name of the site that holds a shard.
        num_records: Returns the number of records in a shard.
    """

    def __init__(
        self,
        experiment: Experiment,
        journal: WriteAheadNotes,
        site_name: Callable[[int], str],
        num_records: Callable[[int], int],
    ) -> None:
        super().__init__(experiment, journal)
        self._site_name = site_name
        self._num_records = num_records
        # The noise stays calibrated for the first length, so added rounds find the budget spent.
        self._planned_rounds: int = journal.notes.get("planned_rounds", experiment.schedule.rounds)
        stored = map(SiteNoise._make, journal.notes.get("sites", ()))
        self._sites = {(site.shard, site.records): site for site in stored}
        self._noise_by_size = {site.records: site.noise_multiplier for site in self._sites.values()}
        self._epsilons = self._compute_epsilons()

    async def check_round(self, number: int) -> None:
        """Raise PrivacyBudgetExhausted if any site has already trained in all planned rounds.

        Each site's noise was chosen so that `dp_epsilon` lasts for exactly that many rounds. This
        method also refuses a holdout that is chosen by the records' positions, which DP does not
        cover.
        """
        limit = self._settings.dp_epsilon
        if limit and max(self._rounds.values(), default=0) >= self._planned_rounds:
            raise PrivacyBudgetExhausted(limit)
        refuse_position_under_record_dp(self._experiment)

    def columns(self) -> Row:
        """Return the privacy columns for a round's metrics: the worst case over all sites.

        They are the most privacy spent by any site (`epsilon`), and the least noise that any site
        adds (`noise_multiplier`).
        """
        epsilons = (each.add_or_remove for each in self._epsilons.values())
        columns = {"epsilon": max(epsilons, default=0.0)}
        if self._noise_by_size:
            columns["noise_multiplier"] = min(self._noise_by_size.values())
        return columns

    def spending(self) -> list[EpsilonSpent]:
        """Return the epsilon of each site that has been asked to train."""
        unit = privacy_of(self._experiment).unit
        sites = sorted(self._epsilons)
        lines = []
        for site in sites[:MAX_LISTED_SITES]:
            rounds = self._rounds[self._client_account(site.shard)]
            subject = (
                f"{site.name}, with {pluralize(site.records, unit)}, charged for "
                f"{pluralize(rounds, 'round')} at a noise multiplier of "
                f"{site.noise_multiplier:.4g} or more"
            )
            lines.append(self._largest_spending(subject, [site]))
        if others := sites[MAX_LISTED_SITES:]:
            subject = f"Each of {pluralize(len(others), 'other site')}"
            lines.append(self._largest_spending(subject, others))
        return lines

    def _largest_spending(self, subject: str, sites: Sequence[SiteNoise]) -> EpsilonSpent:
        """Return the largest epsilon that any of these sites has spent, to show to the user."""
        return EpsilonSpent(
            subject,
            epsilon=max(self._epsilons[site].add_or_remove for site in sites),
            delta=self._settings.dp_delta,
            replacement_epsilon=max(self._epsilons[site].replace for site in sites),
            unit=privacy_of(self._experiment).unit,
        )

    @asynccontextmanager
    async def _charge(self, query: Query, shards: Sequence[int]) -> AsyncIterator[Query]:
        """Give each site its DP-SGD noise level, and charge its privacy budget before it trains."""
        await self.check_round(query.round)
        # A site may leave during a calibration, so all sizes and names are read first.
        sizes = {shard: self._num_records(shard) for shard in shards}
        names = {shard: self._site_name(shard) for shard in shards}
        noise_by_size = self._noise_by_size
        for shard, size in sizes.items():
            if size not in noise_by_size:
                noise_by_size[size] = await asyncio.to_thread(self._calibrate, size)
            self._sites[shard, size] = SiteNoise(shard, size, noise_by_size[size], names[shard])

        self._rounds = self._rounds + Counter(self._accounts(query.round, shards))
        self._epsilons = await asyncio.to_thread(self._compute_epsilons)
        await self._journal.write(
            planned_rounds=self._planned_rounds,
            releases=self._rounds,
            sites=list(self._sites.values()),
        )
        yield query.with_requests(
            lambda shard, request: _set_noise(request, noise_by_size[sizes[shard]], sizes[shard])
        )

    def _calibrate(self, num_records: int) -> float:
        """Return the DP-SGD noise multiplier for a site that has `num_records` records.

        If the user has set a multiplier, it is used. Otherwise the noise is chosen so that the site
        stays within `dp_epsilon`, even if it trains in every planned round.
        """
        settings = self._settings
        if settings.dp_noise_multiplier:
            return settings.dp_noise_multiplier
        steps = DPSGDSteps.for_round(num_records, self._experiment.training)
        plan = partial(RecordDP.releases, steps, self._planned_rounds)
        return self._accountant.calibrate(plan, settings.dp_epsilon or 0)

    def _compute_epsilons(self) -> dict[SiteNoise, SiteEpsilon]:
        epsilons = {}
        for site in self._sites.values():
            steps = DPSGDSteps.for_round(site.records, self._experiment.training)
            rounds = self._rounds[self._client_account(site.shard)]
            releases = RecordDP.releases(steps, rounds, site.noise_multiplier)
            epsilons[site] = SiteEpsilon(
                add_or_remove=self._accountant.epsilon(releases),
                replace=self._accountant.epsilon(with_replacement(releases)),
            )
        return epsilons


def _set_noise(request: Request, noise_multiplier: float, records: int = 0) -> Request:
    """Return a training request that also names the noise that the client must add."""
    assert isinstance(request.work, TrainRequest)
    work = replace(request.work, noise_multiplier=noise_multiplier, records=records)
    return replace(request, work=work)
