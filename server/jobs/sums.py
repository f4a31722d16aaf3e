"""Summing a vector, such as a gradient, over all sites, and waiting for any missing site."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...common.errors import FedloomError, MissingClientsError
from ...common.federation import Federation, Query, QueryReplies, UnrecoverableSum, VectorSum
from ...common.fits.method import Summing, T, Total, advance
from ...common.messages import Reply
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE
from ...common.statistics import Statistic
from ...common.text import format_duration, format_list, pluralize
from ...common.updates.checks import VECTOR, read_vector
from ...common.updates.weights import Weights
from ..coordination.coordinator import WaitReason
from ..coordination.schedule import failed_shards
from .training import TrainingContext

MAX_FAILURES = 5  # A site that dies does not count as a failure, since it may come back.


@dataclass(frozen=True)
class AllSites:
    """Sends requests that every site of a run must answer, as fitting a regression requires."""

    context: TrainingContext
    federation: Federation

    @property
    def shards(self) -> list[int]:
        """Return the numbers that identify the sites to ask.

        A simulated site with fewer than five rows is left out, as a real one would be.
        """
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
        """Run an algorithm that needs sums over the sites' data, and return its result.

        `steps` is a generator. Whenever it yields a `Statistic`, such as a gradient, the sites of
        `shards` compute that on their own rows, and the generator receives their sum. `number` is
        the current round.
        """
        compute = self.context.client_manager.compute
        outcome = await compute(partial(advance, steps, None))
        while isinstance(outcome, Statistic):
            total = await self.sum(outcome, shards, number)
            outcome = await compute(partial(advance, steps, total))
        return outcome

    async def sum(self, statistic: Statistic, shards: Sequence[int], number: int = 0) -> Total:
        """Have the sites of `shards` compute `statistic` on their rows, and return the sum.

        If a site drops out, all are asked again.
        """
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
        """Have the sites of `shards` compute `statistic`, and return each site's own vector.

        The statistic must be one that sites may send separately, as its attribute `by_site` says.
        """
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
        """Send one site a request that needs no tensors in reply, and retry until it answers."""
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
                text_without_names=f"{pluralize(len(absent), 'site')} to be ready, {why}",
            )

        if unmet := await client_manager.wait_while(reason):
            raise MissingClientsError(
                f"Waited {format_duration(coordinator.limits.wait_timeout)} (wait_timeout) for "
                f"{unmet.text}. Start the missing clients, and run the same command to resume."
            )

    def _note_missing(self, failures: list[str], replies: QueryReplies, number: int) -> None:
        """Tell the user that some sites did not answer a request, which will be sent again.

        A late or refused reply counts toward the limit on failures. A disconnected site does not.
        """
        if failed_shards([replies]):
            self._note_failure(failures, replies.last_refusal or "a site was late")
        text = f"Shard {format_list(sorted(replies.missing))} has not answered. Asking again."
        events = self.context.client_manager.events
        events.emit("retry", text, round=number, missing=replies.missing)

    @staticmethod
    def _note_failure(failures: list[str], cause: str) -> None:
        """Add the cause of a failed request to `failures`, and give up after too many.

        Raises FedloomError once there are MAX_FAILURES of them.
        """
        failures.append(cause)
        if len(failures) == MAX_FAILURES:
            raise FedloomError(
                f"A sum needs every site, and has failed {MAX_FAILURES} times, at last because of "
                f"this: {cause}. Put that right, and run the same command to resume."
            )


@dataclass
class _VectorsByShard(VectorSum):
    """Collects the vector that each client uploads separately, instead of summing them."""

    vectors: dict[int, Total] = field(default_factory=dict)

    def add(self, shard: int, reply: Reply, upload: Weights) -> None:
        """Store one client's uploaded vector, without its last element.

        That element is always 1. It serves to count the clients when vectors are summed.
        """
        self.vectors[shard] = read_vector(upload, self.length)[:-1].numpy().copy()
