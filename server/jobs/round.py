"""One round: choose clients, send them the global model, average their updates and take a step.

Read `run_round` first. A client is identified by the number of its *shard*, its part of the data.
The client's side of a round is in `client/handler.py` and `client/trainer.py`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ...common import seeds
from ...common.device import seeded
from ...common.errors import BadReplyError, InputError
from ...common.federation import Federation, ModelBroadcast, PartialSum, Query, QueryReplies
from ...common.job import GlobalState, LastAcceptedUpdate, Row
from ...common.messages import Reply, TrainRequest, TrainResponse
from ...common.settings import Experiment
from ...common.strategies.fedavg import Average, FedAvg
from ...common.tasks.metrics import returned_metrics
from ...common.updates.checks import UpdateBounds, checked_step, checked_vectors
from ...common.updates.codecs.codec import Codec
from ...common.updates.layout import UpdateLayout, attach_extras
from ...common.updates.weights import FrozenTensors, Weights
from ..aggregation.aggregator import Aggregator, DecodedUpdate, RoundInfo
from ..coordination.schedule import Schedule


@dataclass(frozen=True)
class RoundComponents:
    """The objects that every round uses, such as the client sampler, aggregator and strategy.

    `setup.py` chooses them from the settings.
    """

    experiment: Experiment
    layout: UpdateLayout  # Where each tensor lies when an update is one flat vector.
    frozen: FrozenTensors  # The parameters that never change, and so are in no update.
    schedule: Schedule  # Decides who trains, and whether there are enough updates.
    codec: Codec  # Decodes an upload to that vector.
    aggregator: Callable[[RoundInfo], Aggregator]  # Combines the updates, as a rule to their mean.
    strategy: FedAvg  # Turns the mean into a step.
    shard_weight: Callable[[int], int]  # A shard's weight in the mean: usually its sample count.
    bounds: UpdateBounds  # An update with larger values is refused.
    # Runs slow work on another thread, so that the server keeps serving its clients.
    compute: Callable[[Callable[[], Any]], Awaitable[Any]]


async def run_round(
    federation: Federation, components: RoundComponents, state: GlobalState
) -> tuple[GlobalState, Row]:
    """Run the round after `state`, and return the new state and the round's metrics.

    If too few clients answer, the attempt is discarded and another is made. The schedule raises
    TooFewUpdates when it gives up.
    """
    outcomes: list[QueryReplies] = []
    while True:
        cohort = await components.schedule.choose(state, outcomes)
        attempt = RoundAttempt(components, state, cohort.shards)
        query = attempt.query(await components.compute(attempt.broadcast))
        if attempt.aggregator.is_additive:
            replies = (await federation.sum(query, cohort.shards)).replies
        else:
            replies = await federation.each(query, cohort.shards)
        outcomes.append(replies)
        if components.schedule.is_complete(state, outcomes):
            break
    next_state, metrics = await components.compute(lambda: attempt.step(replies))

    shards = sorted(replies.accepted)
    metrics |= {"participants": len(shards), "dropped": cohort.sampled - len(shards)}
    return next_state, metrics | {"shards": shards}


@dataclass(frozen=True)
class UpdateAccumulator:
    """Decodes and checks each client's upload, and passes the update to the aggregator."""

    codec: Codec
    old: Weights  # The global model that the clients trained from.
    bounds: UpdateBounds
    aggregator: Aggregator

    @property
    def total(self) -> PartialSum:
        return self.aggregator.total

    @property
    def max_upload_bytes(self) -> int:
        return self.codec.max_upload_bytes

    def add(self, shard: int, reply: Reply, upload: Weights) -> None:
        """Add one client's update to the aggregator, or raise BadReplyError."""
        response = reply.result
        assert isinstance(response, TrainResponse)
        delta = self.codec.decode(upload, self.old, self.bounds)
        if not abs(response.loss or 0) < 1e100:
            raise BadReplyError("its loss is not finite", "exploded")
        self.aggregator.add(
            DecodedUpdate(shard, response.samples, response.loss, delta, response.metrics)
        )


class RoundAttempt:
    """One attempt at a round. Its methods are listed in the order in which they are called."""

    def __init__(self, components: RoundComponents, state: GlobalState, shards: list[int]) -> None:
        self.components = components
        self.state = state
        self.round = state.round + 1
        self.plan = RoundInfo(
            components.experiment, components.layout, self.round, dict(state.strategy)
        )
        self.aggregator = components.aggregator(self.plan)
        self.bounds = components.bounds.for_sum_of(sum(map(components.shard_weight, shards)))

    def broadcast(self) -> ModelBroadcast:
        """Return the global model to send, with any vectors that the strategy adds to it."""
        components = self.components
        with seeded(self._seed("broadcast")):
            vectors = components.strategy.broadcast(self.state.strategy)
        extras = attach_extras({}, checked_vectors(vectors, "broadcast"))
        return ModelBroadcast(components.layout, components.frozen, self.state.weights, extras)

    def query(self, broadcast: ModelBroadcast) -> Query:
        """Build the request that asks clients to train and feeds updates to the aggregator."""
        components = self.components
        experiment = components.experiment
        work = TrainRequest(round=self.round, lr=experiment.lr_in_round(self.round))
        return Query(
            noun="update",
            round=self.round,
            request=lambda shard: self.state.request(shard, work),
            result_type=TrainResponse,
            check=self._check_samples,
            broadcast=broadcast,
            accumulator=UpdateAccumulator(
                components.codec, self.state.weights, self.bounds, self.aggregator
            ),
            min_replies=experiment.min_clients,
        )

    def step(self, replies: QueryReplies) -> tuple[GlobalState, Row]:
        """Compute w <- w + strategy.step(mean update), and return it with the updates' metrics."""
        components = self.components
        layout = components.layout
        mean = self.aggregator.result()
        metrics = self.aggregator.metrics()
        self.aggregator.total.totals.clear()  # These sums take as much memory as three models.

        population = sum(map(components.shard_weight, range(components.experiment.data.clients)))
        samples = sum(map(components.shard_weight, replies.accepted))
        share = components.schedule.share(self.round, samples, population)
        # Only parameters go through the strategy. Buffers, such as BatchNorm's statistics, take
        # the mean as it is: they are not gradients, and momentum could make a variance negative.
        parameters = slice(layout.parameter_count)
        average = Average(mean[parameters], layout.extras(mean), share, self.round, population)
        with seeded(self._seed("step")):
            step, strategy_state = checked_step(components.strategy.step(self.plan.state, average))
        mean[parameters].copy_(step)
        if components.strategy.overrides("round_metrics"):
            metrics |= self._strategy_metrics(strategy_state, client_metrics=metrics)

        next_state = GlobalState(
            round=self.round,
            weights=layout.add(self.state.weights, mean),
            strategy=strategy_state,
            counted=self._counted(replies),
            schedule=components.schedule.next_state(self.state, replies.results(TrainResponse)),
        )
        return next_state, metrics

    def _strategy_metrics(self, state: Weights, client_metrics: Row) -> Row:
        """Call the strategy's `round_metrics`, and return its values by column of metrics.csv.

        Raises InputError if a name is "loss", or its column is already in `client_metrics`.
        """
        with seeded(self._seed("round_metrics")):
            result = self.components.strategy.round_metrics(state)
        columns = {}
        for name, value in returned_metrics(result, "round_metrics").items():
            if name == "loss" or f"train_{name}" in client_metrics:
                raise InputError(
                    f"The strategy's round_metrics returns {name}, which is the name of one of the "
                    "clients' training metrics. Choose another name."
                )
            columns[f"train_{name}"] = value
        return columns

    def _check_samples(self, shard: int, reply: Reply) -> str | None:
        assert isinstance(reply.result, TrainResponse)
        expected = self.components.shard_weight(shard)
        if reply.result.samples != expected:
            return f"it claims {reply.result.samples:,} samples, and its shard has {expected:,}"
        return None

    def _counted(self, replies: QueryReplies) -> dict[int, LastAcceptedUpdate]:
        """Return a record of each client's last accepted update, brought up to date with `replies`.

        The record is by shard, and covers only clients that keep state between rounds. A client
        cannot be sure that its update was used, so it saves several versions of its state. The
        server's next request names the last accepted update, which tells the client which version
        to load.
        """
        counted = dict(self.state.counted)
        for shard, response in replies.results(TrainResponse).items():
            if response.is_stateless:
                counted.pop(shard, None)
            else:
                counted[shard] = LastAcceptedUpdate(replies.accepted[shard].exchange, self.round)
        return counted

    def _seed(self, purpose: str) -> int:
        return seeds.derive(self.components.experiment.schedule.seed, purpose, self.round)
