"""Asking all sites of a run for a statistic, and waiting for any site that is missing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...common.errors import FedloomError
from ...common.federation import Federation, Query, QueryReplies, UnrecoverableSum, VectorSum
from ...common.fits.method import Summing, T, Total, advance
from ...common.messages import Reply
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE
from ...common.statistics import Statistic
from ...common.text import format_duration, format_list
from ...common.updates.checks import VECTOR, read_vector
from ...common.updates.weights import Weights
from ..coordination.coordinator import WaitReason
from ..coordination.schedule import failed_shards
from .training import TrainingContext

MAX_FAILURES = 5  # A site that dies does not count as a failure, since it may come back.


@dataclass(frozen=True)
class AllSites:
    """The sites of a run, each of which must answer every query."""

    context: TrainingContext
    federation: Federation

    @property
    def shards(self) -> list[int]:
        """Return all shards, except those of sites that the server knows to be too small."""
        data = self.context.data
        samples = self.context.sample_counts.samples
        if not data.simulates_sites(self.context.task.experiment):
            return list(range(len(samples)))
        return [shard for shard, size in enumerate(samples) if size >= MIN_ROWS_TO_SHARE]

    async def names(self) -> dict[int, str]:
        """Wait for all sites, and return the name of each by shard."""
        shards = self.shards
        await self.wait_for(shards)
        data = self.context.data
        if data.clients_report_counts:
            ready = self.context.client_manager.coordinator.ready
            return {shard: ready[shard].name for shard in shards}
        return {s: data.site_names[s] if data.site_names else f"shard {s}" for s in shards}

    async def run(self, steps: Summing[T], shards: Sequence[int], number: int = 0) -> T:
        """Run a computation in round `number`, and give it the sums over these shards."""
        compute = self.context.client_manager.compute
        outcome = await compute(partial(advance, steps, None))
        while isinstance(outcome, Statistic):
            total = await self.sum(outcome, shards, number)
            outcome = await compute(partial(advance, steps, total))
        return outcome

    async def sum(self, statistic: Statistic, shards: Sequence[int], number: int = 0) -> Total:
        """Return the sum of a statistic over these shards. After a dropout, all are asked again."""
        failures: list[str] = []
        while True:
            await self.wait_for(shards)
            query = replace(statistic.query(min_replies=len(shards)), round=number)
            try:
                total = await self.federation.sum(query, shards)
            except UnrecoverableSum as lost:
                self._note_failure(failures, str(lost))
                continue
            if len(total.replies.accepted) == len(shards):
                return total.totals[VECTOR][:-1].numpy()
            self._note_missing(failures, total.replies, number)

    async def each(self, statistic: Statistic, shards: Sequence[int]) -> dict[int, Total]:
        """Return a statistic of each of these shards. It must be one that is sent `by_site`."""
        received = _VectorsByShard(statistic.length() + 1)
        query = replace(statistic.query(min_replies=1), accumulator=received)
        failures: list[str] = []
        while missing := [shard for shard in shards if shard not in received.vectors]:
            await self.wait_for(missing)
            replies = await self.federation.each(query, missing)
            if replies.missing:
                self._note_missing(failures, replies, 0)
        return {shard: received.vectors[shard] for shard in shards}

    async def ask(self, query: Query, shard: int) -> Reply:
        """Return one site's reply to a query that has no upload."""
        failures: list[str] = []
        while True:
            await self.wait_for([shard])
            replies = await self.federation.each(query, [shard])
            if shard in replies.accepted:
                return replies.accepted[shard]
            self._note_missing(failures, replies, query.round)

    async def wait_for(self, shards: Sequence[int]) -> None:
        """Wait until these shards have a client. Raises FedloomError after `wait_timeout`."""
        client_manager = self.context.client_manager
        coordinator = client_manager.coordinator

        def reason() -> WaitReason | None:
            absent = [shard for shard in shards if shard not in coordinator.ready]
            if not absent:
                return None
            why = "since every site takes part in every step"
            labels = (
                f"shard {shard} ({name})"
                if (name := coordinator.last_names.get(shard))
                else f"shard {shard}"
                for shard in absent
            )
            return WaitReason(
                "clients",
                f"{format_list(labels)}, {why}",
                {"shards": absent},
                text_without_names=f"shard {format_list(absent)}, {why}",
            )

        if unmet := await client_manager.wait_while(reason):
            raise FedloomError(
                f"Waited {format_duration(coordinator.limits.wait_timeout)} (wait_timeout) for "
                f"{unmet.text}. Start the missing clients, and run the same command to resume."
            )

    def _note_missing(self, failures: list[str], replies: QueryReplies, number: int) -> None:
        """Announce that a query is repeated, and count it as a failure unless a site has died."""
        if failed_shards([replies]):
            self._note_failure(failures, replies.last_refusal or "a site was late")
        text = f"Shard {format_list(sorted(replies.missing))} has not answered. Asking again."
        events = self.context.client_manager.events
        events.emit("retry", text, round=number, missing=replies.missing)

    @staticmethod
    def _note_failure(failures: list[str], cause: str) -> None:
        """Add the cause of a failed query to `failures`. Raises FedloomError at the limit."""
        failures.append(cause)
        if len(failures) == MAX_FAILURES:
            raise FedloomError(
                f"A sum needs every site, and has failed {MAX_FAILURES} times, at last because of "
                f"this: {cause}. Put that right, and run the same command to resume."
            )


@dataclass
class _VectorsByShard(VectorSum):
    """An accumulator that keeps each client's vector, and adds none."""

    vectors: dict[int, Total] = field(default_factory=dict)

    def add(self, shard: int, reply: Reply, upload: Weights) -> None:
        """Keep one client's vector, without the final 1 that counts the client."""
        self.vectors[shard] = read_vector(upload, self.length)[:-1].numpy().copy()
