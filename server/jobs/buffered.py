"""Training in buffered rounds, which do not wait for slow clients.

This is FedBuff (Nguyen et al., 2022, "Federated Learning with Buffered Asynchronous Aggregation").
Some clients are always training, and when one is done, another starts from the newest model. A
round ends with K updates. An update's *staleness* s_k is the number of rounds that ended meanwhile:

    w <- w + sum_k (n_k / n) delta_k / sqrt(1 + s_k)

A client whose update waits in the buffer is not asked again until that round has ended, so its own
state never depends on an update that may yet be lost.

Real clients' updates count as they arrive, and a crash costs those that are in progress. In a
simulation, updates count in the order of a simulated clock. Its checkpoint records which clients
are training and from which model, so a resumed run repeats bit for bit.
"""

import asyncio
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...common.federation import Federation, ModelBroadcast, QueryReplies
from ...common.job import GlobalState, Row
from ...common.text import pluralize
from ...common.updates.layout import attach_extras, detach_extras
from ..aggregation.aggregator import Aggregator, DecodedUpdate
from ..coordination.coordinator import WaitReason
from ..coordination.sampling import first_by_priority, sample
from ..coordination.schedule import failed_shards
from .round import RoundAttempt
from .training import TrainingContext, TrainingJob


class _SingleUpdate(Aggregator):
    """Holds one client's update until a round takes it."""

    update: DecodedUpdate

    def add(self, update: DecodedUpdate) -> None:
        self.update = update


@dataclass
class _PendingUpdate:
    """A client update that asynchronous training has asked for, and has not yet collected."""

    attempt: RoundAttempt
    broadcast: ModelBroadcast
    finish_time: float  # On the simulated clock, or else when the reply really came.
    replies: QueryReplies | None = None  # None while the client is still training.


class BufferedTrainingJob(TrainingJob):
    """Trains asynchronously, and updates the global model whenever enough updates have arrived."""

    def __init__(
        self, context: TrainingContext, duration: Callable[[int], float] | None = None
    ) -> None:
        """Set up asynchronous training, in which a round does not wait for slow clients.

        In a simulation, `duration` gives the simulated time that each shard takes to train.
        """
        super().__init__(context)
        self._duration = duration
        self._now = 0.0
        self._pending: dict[int, _PendingUpdate] = {}  # By shard.
        self._has_begun = False

    async def train_round(
        self, federation: Federation, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        """Collect updates until the buffer is full, and apply them to the global model."""
        components = self.context.components
        attempt = RoundAttempt(components, state, list(range(self.experiment.data.clients)))
        broadcast = await components.compute(attempt.broadcast)
        if self._duration and not self._has_begun:
            self._restart_pending(federation, attempt)
        self._has_begun = True

        size = self.experiment.schedule.buffer or 1
        buffer = QueryReplies()
        earlier_attempts: list[QueryReplies] = []
        staleness: list[int] = []
        dropped = 0
        while len(buffer.accepted) < size:
            for shard in self._next_to_train(attempt.round, buffer):
                finish_time = self._now + (self._duration(shard) if self._duration else 0)
                self._start(federation, attempt, state, broadcast, shard, finish_time)
            if not self._pending:  # Nobody is left to ask, so the round may end with fewer.
                earlier_attempts.append(buffer)
                if components.schedule.is_complete(state, earlier_attempts):
                    break
                buffer = QueryReplies(accepted=dict(buffer.accepted))
                await components.schedule.wait(state)
                continue
            done = await self._next_finished(attempt.round, size - len(buffer.accepted))
            assert done.replies
            if done.replies.accepted:
                staleness.append(state.round - done.attempt.state.round)
                await components.compute(partial(_add_stale_update, done.attempt, attempt))
            else:
                dropped += 1
            buffer.accepted |= done.replies.accepted
            buffer.add_failures(done.replies)

        next_state, metrics = await components.compute(partial(attempt.step, buffer))
        metrics |= {
            "participants": len(buffer.accepted),
            "dropped": dropped,
            "shards": sorted(buffer.accepted),
            "staleness": statistics.fmean(staleness),
        }
        if self.experiment.schedule.speed_spread is not None:
            metrics["clock"] = self._now
        return self._record_pending(next_state), metrics

    def _next_to_train(self, number: int, buffer: QueryReplies) -> list[int]:
        """Choose idle clients to start training, to keep a fixed number of clients busy.

        That number is as many as a synchronous round would sample.
        """
        ready = sorted(self.context.client_manager.coordinator.ready)
        vacancies = len(sample(ready, number, self.experiment)) - len(self._pending)
        idle = set(ready) - self._pending.keys() - buffer.accepted.keys() - failed_shards([buffer])
        return first_by_priority(list(idle), max(vacancies, 0), number, self.experiment)

    def _start(
        self,
        federation: Federation,
        current: RoundAttempt,
        start: GlobalState,
        broadcast: ModelBroadcast,
        shard: int,
        finish_time: float,
    ) -> None:
        """Ask one client to train from the global model `start`, without waiting for its reply."""
        components = replace(current.components, aggregator=_SingleUpdate)
        attempt = RoundAttempt(components, start, [shard])
        attempt.bounds = current.bounds
        pending = self._pending[shard] = _PendingUpdate(attempt, broadcast, finish_time)

        async def ask() -> None:
            pending.replies = await federation.each(attempt.query(broadcast), [shard])
            if not self._duration:
                pending.finish_time = asyncio.get_running_loop().time()

        self.context.client_manager.spawn(ask())

    async def _next_finished(self, number: int, needed: int) -> _PendingUpdate:
        """Wait for the client that finishes training first, and stop tracking it as in progress."""

        def first() -> int | None:
            # On a simulated clock the order is known beforehand, and later replies must wait.
            known = [
                (pending.finish_time, shard)
                for shard, pending in self._pending.items()
                if self._duration or pending.replies
            ]
            shard = min(known)[1] if known else None
            return shard if shard is not None and self._pending[shard].replies else None

        lacking = pluralize(needed, "more update")
        text = f"{lacking} to end round {number}, with {len(self._pending):,} under way"
        wait = WaitReason("replies", text, {"shards": sorted(self._pending)})
        await self.context.client_manager.wait_while(
            lambda: wait if first() is None else None, timed=False
        )
        shard = first()
        assert shard is not None
        self._now = self._pending[shard].finish_time
        return self._pending.pop(shard)

    def _record_pending(self, state: GlobalState) -> GlobalState:
        """Add the simulated time, and the clients that are still training, to the state to save."""
        if not self._duration:
            return state
        underway = []
        earlier = {}
        for shard, pending in sorted(self._pending.items()):
            number = pending.attempt.state.round
            underway.append([shard, number, pending.finish_time])
            earlier[number] = pending.broadcast.non_frozen()
        schedule = state.schedule | {"clock": self._now, "underway": underway}
        return replace(state, schedule=schedule, earlier=earlier)

    def _restart_pending(self, federation: Federation, attempt: RoundAttempt) -> None:
        """Start again the simulated clients that were training when the checkpoint was stored."""
        state = attempt.state
        components = attempt.components
        self._now = state.schedule.get("clock", 0.0)
        underway = state.schedule.get("underway", ()) if state.earlier else ()
        for shard, number, finish_time in underway:
            weights, vectors = detach_extras(state.earlier[number])
            start = replace(state, round=number, weights=state.weights | weights)
            extras = attach_extras({}, vectors)
            broadcast = ModelBroadcast(components.layout, components.frozen, start.weights, extras)
            self._start(federation, attempt, start, broadcast, shard, finish_time)


def _add_stale_update(source: RoundAttempt, current: RoundAttempt) -> None:
    """Add an update that may have been trained from an older model to the current round."""
    assert isinstance(source.aggregator, _SingleUpdate)
    update = source.aggregator.update
    layout = current.components.layout
    delta = update.delta
    if layout.size > (first_buffer := layout.parameter_count):
        # A buffer is a statistic and not a step: added to a newer variance, its change could make
        # that negative. So it becomes the difference from the current model to the client's.
        model_change = layout.delta(source.state.weights, current.state.weights)
        delta[first_buffer:] += model_change[first_buffer:]
    delta /= math.sqrt(1 + current.round - source.round)
    current.aggregator.add(replace(update, values=delta))
