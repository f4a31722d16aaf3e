"""Buffered rounds: FedBuff (Nguyen et al., 2022, "Federated Learning with Buffered Asynchronous
Aggregation").

Some clients are always training, and when one is done, another starts from the newest model. A
round ends with K updates. An update's *staleness* s_k is the number of rounds that ended meanwhile:

    w <- w + sum_k (n_k / n) delta_k / sqrt(1 + s_k)

A client whose update waits in the buffer is not asked again until that has counted, so its own
state never depends on an update that may yet be lost.

Real clients' updates count as they arrive, and a crash costs those that are under way. A simulation
says how long each client takes, and updates count in the order of that clock. Its checkpoint has
who is under way and from which model, so it repeats bit for bit.
"""

import asyncio
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..common.text import count
from ..common.updates.layout import detach_extras
from .aggregation.aggregator import Aggregator, Update
from .coordination.broadcast import Broadcast
from .coordination.coordinator import Exchange, Wait
from .coordination.driver import Driver, Question
from .coordination.sampling import first_by_lot, sample
from .coordination.schedule import failed_in
from .round import Attempt, Parts
from .state import GlobalState, Row


class _Single(Aggregator):
    """Holds one update until a round takes it."""

    update: Update

    def add(self, update: Update) -> None:
        self.update = update


@dataclass
class _Flight:
    """One client's work, from its request until its update is in a buffer."""

    attempt: Attempt
    broadcast: Broadcast
    due: float  # on the simulated clock
    exchange: Exchange | None = None  # once it is over


class Buffered:
    """Takes the place of `run_round`. `duration` is a shard's on the simulated clock."""

    def __init__(self, duration: Callable[[int], float] | None = None) -> None:
        self._duration, self._now = duration, 0.0
        self._flights: dict[int, _Flight] = {}  # by shard
        self._has_begun = False

    async def __call__(
        self, driver: Driver, parts: Parts, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        attempt = Attempt(parts, state, list(range(parts.experiment.data.clients)))
        broadcast = await driver.compute(attempt.broadcast)
        if self._duration and not self._has_begun:
            self._resume(driver, attempt)
        self._has_begun, size = True, parts.experiment.schedule.buffer or 1
        staleness: list[int] = []
        tries: list[Exchange] = []
        failures: list[Exchange] = []
        dropped = 0

        while len(attempt.accepted) < size:
            for shard in self._next_to_train(driver, attempt, failed_in(failures)):
                due = self._now + (self._duration(shard) if self._duration else 0)
                self._launch(driver, attempt, state, broadcast, shard, due)
            if not self._flights:  # Nobody is left to ask, so the round may close with fewer.
                tries.append(_as_one(attempt, failures))
                if parts.schedule.closes(state, tries):
                    break
                failures = []
                await parts.schedule.wait(state)
                continue
            flight = await self._next_to_land(driver, attempt, size)
            assert flight.exchange
            if flight.exchange.answered:
                staleness.append(state.round - flight.attempt.state.round)
                await driver.compute(lambda done=flight.attempt: _take(done, attempt))  # type: ignore[misc]
            else:
                failures.append(flight.exchange)
                dropped += 1

        (next_state, figures), shards = await driver.compute(attempt.step), sorted(attempt.accepted)
        figures |= {"participants": len(shards), "dropped": dropped, "shards": shards}
        return self._with_flights(next_state), figures | {"staleness": statistics.fmean(staleness)}

    def _next_to_train(self, driver: Driver, attempt: Attempt, failed: set[int]) -> list[int]:
        """As many as it takes for a usual round's number to be training."""
        experiment, ready = attempt.parts.experiment, sorted(driver.coordinator.ready)
        room = len(sample(ready, attempt.round, experiment)) - len(self._flights)
        free = {*ready} - self._flights.keys() - attempt.accepted.keys() - failed
        return first_by_lot(list(free), max(room, 0), attempt.round, experiment)

    def _launch(
        self,
        driver: Driver,
        current: Attempt,
        start: GlobalState,
        broadcast: Broadcast,
        shard: int,
        due: float,
    ) -> None:
        own = Attempt(replace(current.parts, aggregator=_Single), start, [shard])
        own.bounds = current.bounds
        flight = self._flights[shard] = _Flight(own, broadcast, due)
        question = Question(own.request, own.objection, own.accept, broadcast)

        async def fly() -> None:
            flight.exchange = await driver.exchange(own.round, [shard], question)
            if not self._duration:
                flight.due = asyncio.get_running_loop().time()

        driver.spawn(fly())

    async def _next_to_land(self, driver: Driver, attempt: Attempt, size: int) -> _Flight:
        def first() -> int | None:
            known = (s for s, each in self._flights.items() if self._duration or each.exchange)
            shard = min(known, key=lambda s: (self._flights[s].due, s), default=None)
            return shard if shard is not None and self._flights[shard].exchange else None

        lacking = count(size - len(attempt.accepted), "more update")
        text = f"{lacking} to end round {attempt.round}, with {len(self._flights):,} under way"
        wait = Wait("replies", text, {"shards": sorted(self._flights)})
        await driver.hold(lambda: wait if first() is None else None, timed=False)
        shard = first()
        assert shard is not None
        self._now = self._flights[shard].due
        return self._flights.pop(shard)

    def _with_flights(self, state: GlobalState) -> GlobalState:
        if not self._duration:
            return state
        flights = sorted(self._flights.items())
        underway = [[shard, each.attempt.state.round, each.due] for shard, each in flights]
        earlier = {each.attempt.state.round: each.broadcast.moving() for _, each in flights}
        notes = state.schedule | {"clock": self._now, "underway": underway}
        return replace(state, schedule=notes, earlier=earlier)

    def _resume(self, driver: Driver, attempt: Attempt) -> None:
        state, parts = attempt.state, attempt.parts
        self._now = state.schedule.get("clock", 0.0)
        for shard, number, due in state.schedule.get("underway", ()) if state.earlier else ():
            moving, extras = detach_extras(state.earlier[number])
            start = replace(state, round=number, weights=state.weights | moving)
            broadcast = Broadcast(parts.layout, parts.frozen, start.weights, extras)
            self._launch(driver, attempt, start, broadcast, shard, due)


def _take(done: Attempt, attempt: Attempt) -> None:
    """Add a client's update to this round's, whichever model it began from."""
    assert isinstance(done.aggregator, _Single)
    update, layout = done.aggregator.update, attempt.parts.layout
    delta = update.delta
    if layout.size > (buffers := layout.parameter_count):
        # A buffer is a statistic and no step: added to a newer variance, its change could make
        # that negative. So it becomes the way from the present model's to the client's.
        delta[buffers:] += layout.delta(done.state.weights, attempt.state.weights)[buffers:]
    delta /= math.sqrt(1 + attempt.round - done.round)
    attempt.aggregator.add(replace(update, values=delta))
    attempt.accepted |= done.accepted


def _as_one(attempt: Attempt, failures: list[Exchange]) -> Exchange:
    """The round so far, as a schedule judges a try."""
    missing = {shard: miss for each in failures for shard, miss in each.missing.items()}
    refusal = next((each.refusal for each in reversed(failures) if each.refusal), "")
    answered = sorted(attempt.accepted)
    return Exchange("", attempt.round, 0, answered=answered, missing=missing, refusal=refusal)
