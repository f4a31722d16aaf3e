"""One round: choose clients, send them the global model, average their updates, take a step.

Read `run_round` first. An *exchange* is one request to each of some clients, and their replies.
The *driver* carries it, over gRPC or to a simulation's workers. A client is known by the number of
its *shard*, its part of the data. `client/workload.py` and `client/trainer.py` are its half.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ..common import seeds
from ..common.device import seeded
from ..common.settings import Experiment
from ..common.strategies.fedavg import Average, FedAvg
from ..common.updates.checks import Bounds, checked_step, checked_vectors
from ..common.updates.codecs.codec import Codec
from ..common.updates.frozen import Frozen
from ..common.updates.layout import Layout
from ..proto import federation_pb2 as pb
from .aggregation.aggregator import Aggregator, Plan
from .coordination.broadcast import Broadcast
from .coordination.coordinator import Exchange
from .coordination.driver import Driver, Question
from .coordination.schedule import Schedule
from .intake import Intake
from .state import Counted, GlobalState, Row

Collect = Callable[[Driver, "Attempt"], Awaitable[Exchange]]


@dataclass(frozen=True)
class Parts:
    """What every round of a run is made of. `setup.py` chooses them from the settings."""

    experiment: Experiment
    layout: Layout  # where each tensor lies when an update is one flat vector
    frozen: Frozen  # the parameters that never change, and so are in no update
    schedule: Schedule  # who trains, and when the round closes
    codec: Codec  # from an upload's bytes to that vector
    aggregator: Callable[[Plan], Aggregator]  # from the updates to their mean
    strategy: FedAvg  # from the mean to a step
    collect: Collect  # `collect` below, perhaps with further exchanges around it
    shard_weight: Callable[[int], int]  # in the mean: as a rule, the shard's number of samples
    bounds: Bounds  # an update with larger values is refused
    request: pb.TrainRequest = field(default_factory=pb.TrainRequest)  # what every request says


async def run_round(driver: Driver, parts: Parts, state: GlobalState) -> tuple[GlobalState, Row]:
    """The next state, and the round's figures.

    If too few clients answer, the attempt is thrown away and another is made. The schedule raises
    TooFewUpdates when it gives up. `driver.compute` only moves slow work to another thread.
    """
    tries: list[Exchange] = []
    while True:
        draw = await parts.schedule.draw(state, tries)
        attempt = Attempt(parts, state, draw.shards)
        exchange = await parts.collect(driver, attempt)
        tries.append(exchange)
        if parts.schedule.closes(state, tries):
            break
    next_state, figures = await driver.compute(attempt.step)

    answered = sorted(exchange.answered)
    figures |= {"participants": len(answered), "dropped": draw.sampled - len(answered)}
    return next_state, figures | {"shards": answered}  # for the round's event, and not a column


async def collect(driver: Driver, attempt: "Attempt") -> Exchange:
    """Ask each of the attempt's clients to train, and give each update to its aggregator."""
    broadcast = await driver.compute(attempt.broadcast)
    question = Question(
        attempt.request, attempt.objection, attempt.accept, broadcast, intake=attempt
    )
    return await driver.exchange(attempt.round, attempt.shards, question)


class Attempt(Intake):
    """One try at a round. Its methods stand in the order in which they are called, and before
    `step` the updates pass through those of `intake.py`."""

    def __init__(self, parts: Parts, state: GlobalState, shards: list[int]) -> None:
        self.parts, self.state, self.shards, self.round = parts, state, shards, state.round + 1
        samples = sum(map(parts.shard_weight, shards))
        self.plan = Plan(parts.experiment, parts.layout, self.round, dict(state.strategy))
        bounds, aggregator = parts.bounds.for_sum_of(samples), parts.aggregator(self.plan)
        super().__init__(parts.codec, state.weights, parts.shard_weight, bounds, aggregator)
        self.additions: dict[int, pb.TrainRequest] = {}  # what one shard is told besides

    def broadcast(self) -> Broadcast:
        """What is to go with each request: the global model, and what the strategy adds."""
        parts, state = self.parts, self.state
        with seeded(self._seed("broadcast")):
            extras = checked_vectors(parts.strategy.broadcast(state.strategy), "broadcast")
        return Broadcast(parts.layout, parts.frozen, state.weights, extras)

    def request(self, shard: int) -> pb.Request:
        """What this client is asked to do."""
        train = pb.TrainRequest(round=self.round, lr=self.parts.experiment.lr_in(self.round))
        train.MergeFrom(self.parts.request)
        train.MergeFrom(self.additions.get(shard, pb.TrainRequest()))
        return self.state.request(shard, train=train)

    def step(self) -> tuple[GlobalState, Row]:
        """w <- w + strategy.step(mean update), and the figures of the updates."""
        parts, layout = self.parts, self.parts.layout
        mean, figures = self.aggregator.result(), self.aggregator.figures()
        del self.aggregator  # Its sums take as much memory as three models.
        population = sum(map(parts.shard_weight, range(parts.experiment.data.clients)))
        samples = sum(map(parts.shard_weight, self.accepted))
        share = parts.schedule.share(self.round, samples, population)
        # Only parameters go through the strategy. Buffers, such as BatchNorm's statistics, take
        # the mean as it is: they are not gradients, and momentum could make a variance negative.
        parameters = slice(layout.parameter_count)
        average = Average(mean[parameters], layout.extras(mean), share, self.round, population)
        with seeded(self._seed("step")):
            step, strategy_state = checked_step(parts.strategy.step(self.plan.state, average))
        mean[parameters].copy_(step)
        weights = layout.add(self.state.weights, mean)
        notes = parts.schedule.notes(self.state, self.accepted)
        return GlobalState(self.round, weights, strategy_state, self._counted(), notes), figures

    def _counted(self) -> dict[int, Counted]:
        """For each client that keeps state, its last update that went into the model. It drops
        whatever state it has made since. Under plain FedAvg there is none."""
        earlier = {s: last for s, last in self.state.counted.items() if s not in self.accepted}
        keeping = (
            (s, reply) for s, reply in self.accepted.items() if not reply.train.keeps_nothing
        )
        return earlier | {shard: Counted(reply.exchange, self.round) for shard, reply in keeping}

    def _seed(self, purpose: str) -> int:
        return seeds.derive(self.parts.experiment.schedule.seed, purpose, self.round)
