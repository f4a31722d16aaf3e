"""The server's account of record dp: how much noise each site needs, and what it has spent.

A site's epsilon follows from its size and from how often it was asked to train, whether or not its
update came. `client/privacy/records.py` adds the noise.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from ...common.federation import Federation, Query
from ...common.job import Row
from ...common.privacy import accounting
from ...common.privacy.mechanisms import RECORD
from ...common.privacy.records import Steps, epsilon_of
from ...common.privacy.statement import Spent
from ...common.settings import Experiment
from ...common.tasks.origin import origin_of
from ...common.text import pluralize
from ..jobs.training import Budget
from ..storage.journal import Journal
from .budget import ChargedFederation, Exhausted, with_noise

MOST_LISTED = 100


class Site(NamedTuple):
    shard: int
    records: int
    noise_multiplier: float
    name: str


class RecordBudget(Budget):
    mechanism = RECORD

    def __init__(
        self,
        experiment: Experiment,
        journal: Journal,
        name: Callable[[int], str],
        records: Callable[[int], int],
    ) -> None:
        """`name` gives that of the site which holds a shard."""
        accounting.library()
        self._experiment, self._privacy, self._journal = experiment, experiment.privacy, journal
        self._name, self._account = name, origin_of(experiment).account
        self._records = records
        self.limited = bool(self._privacy.dp_epsilon)
        # The noise stays calibrated for the first length, so added rounds find the budget spent.
        self._planned: int = journal.notes.get("planned_rounds", experiment.schedule.rounds)
        self._asked: Counter[str] = Counter(journal.notes.get("releases"))  # by account
        stored = map(Site._make, journal.notes.get("sites", ()))
        self._sites = {(site.shard, site.records): site for site in stored}
        self._noise = {site.records: site.noise_multiplier for site in self._sites.values()}
        self._epsilons = self._reckon()

    def columns(self) -> Row:
        least = {"noise_multiplier": min(self._noise.values())} if self._noise else {}
        return {"epsilon": max(self._epsilons.values(), default=0.0)} | least

    def spending(self) -> list[Spent]:
        lines, delta = [], self._privacy.dp_delta
        listed = sorted(self._epsilons)
        for site in listed[:MOST_LISTED]:
            who = f"{site.name}, with {pluralize(site.records, 'record')}"
            who += f", charged for {pluralize(self._asked[self._account(site.shard)], 'round')}"
            who += f" at a noise multiplier of {site.noise_multiplier:.4g} or more"
            lines.append(Spent(who, self._epsilons[site], delta))
        if rest := listed[MOST_LISTED:]:
            who = f"Each of {pluralize(len(rest), 'other site')}"
            lines.append(Spent(who, max(self._epsilons[site] for site in rest), delta))
        return lines

    async def afford(self, number: int) -> None:
        if self.limited and max(self._asked.values(), default=0) >= self._planned:
            raise Exhausted(f"one more round would take epsilon past {self._privacy.dp_epsilon:g}")

    def wrap(self, federation: Federation) -> Federation:
        return ChargedFederation(federation, self._charge)

    @asynccontextmanager
    async def _charge(self, query: Query, shards: Sequence[int]) -> AsyncIterator[Query]:
        """Give each site its noise level, and charge it before it is asked."""
        await self.afford(query.round)
        sizes = {shard: self._records(shard) for shard in shards}
        held = [(shard, sizes[shard], self._name(shard)) for shard in shards]
        for shard, records, name in held:
            if records not in self._noise:
                self._noise[records] = await asyncio.to_thread(self._noise_for, records)
            self._sites[shard, records] = Site(shard, records, self._noise[records], name)
        self._asked = self._asked + Counter(set(map(self._account, shards)))
        self._epsilons = await asyncio.to_thread(self._reckon)
        await self._journal.write(
            planned_rounds=self._planned, releases=self._asked, sites=list(self._sites.values())
        )
        yield query.with_requests(
            lambda shard, request: with_noise(request, self._noise[sizes[shard]], sizes[shard])
        )

    def _noise_for(self, records: int) -> float:
        """For a site that is in every round."""
        privacy, steps = self._privacy, Steps.of(records, self._experiment.training)
        return privacy.dp_noise_multiplier or accounting.calibrate(
            lambda noise: epsilon_of(steps, self._planned, noise, privacy.dp_delta),
            privacy.dp_epsilon or 0,
        )

    def _reckon(self) -> dict[Site, float]:
        return {
            site: epsilon_of(
                Steps.of(site.records, self._experiment.training),
                self._asked[self._account(site.shard)],
                site.noise_multiplier,
                self._privacy.dp_delta,
            )
            for site in self._sites.values()
        }
