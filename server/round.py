"""One round: sample clients, send the global model, average what comes back, take a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from torch import Tensor

from ..common.errors import FedloomError, Refused
from ..common.settings import Experiment
from ..common.strategies.fedavg import Average, FedAvg, Vectors
from ..common.updates.checks import Bounds, checked_delta
from ..common.updates.codecs import compression
from ..common.updates.layout import Layout, attach_extras
from ..common.updates.weights import Weights, checksum, decode, encode
from ..proto import federation_pb2 as pb
from .aggregation.mean import WeightedSum
from .coordination.coordinator import Exchange
from .coordination.driver import Driver, Question
from .coordination.sampling import sample, survivors
from .evaluation.hints import Drift
from .evaluation.scores import Row
from .privacy.budget import Budget
from .storage.journal import Journal

TRIES = 3


@dataclass(frozen=True)
class GlobalState:
    """All that one round hands to the next."""

    round: int
    weights: Weights
    strategy: Vectors = field(default_factory=dict)
    counted: dict[int, str] = field(default_factory=dict)  # each shard's last exchange that counted


@dataclass(frozen=True)
class Rules:
    """What stays the same in every round."""

    experiment: Experiment
    strategy: FedAvg
    layout: Layout
    samples: Sequence[int]  # by shard
    max_weight: float
    budget: Budget
    journal: Journal

    def weight(self, shard: int) -> int:
        """Under differential privacy all weigh the same: a count, too, tells of the data."""
        return self.samples[shard] if self.experiment.privacy.dp == "none" else 1


class Broadcast(TypedDict):
    payload: bytes
    first_payload: bytes


def broadcast(layout: Layout, weights: Weights, extras: Vectors) -> Broadcast:
    """The global model as it is sent. Frozen parameters go to each client only once."""
    tensors = attach_extras(weights, extras)
    whole = encode(tensors) if layout.frozen else b""
    return {"payload": encode(layout.moving(tensors)), "first_payload": whole}


def decoded(payload: bytes) -> Weights:
    try:
        return decode(payload)
    except ValueError as error:
        raise Refused(str(error)) from error


class Updates:
    """One try at a round: the request that goes out, and the sum of what comes back."""

    def __init__(self, rules: Rules, state: GlobalState, shards: list[int]) -> None:
        self.rules, self.state, self.shards = rules, state, shards
        self.sum = WeightedSum(rules.layout.size, sum(map(rules.weight, shards)))
        self.drift = Drift(rules.layout.parameters)
        self.losses: list[float] = []
        self.most_bytes = rules.layout.max_bytes
        self.bounds = Bounds(rules.max_weight, self.sum.max_change)
        if rules.experiment.compression.compress != "none":
            self.most_bytes += compression.OVERHEAD
        if deviation := rules.budget.noise_multiplier * rules.experiment.privacy.dp_clip:
            # Noise piles up in the weights through no client's fault, so judge only the change.
            self.bounds = Bounds(
                math.inf, min(rules.max_weight + 9 * deviation, self.bounds.change)
            )

    async def collect(self, driver: Driver) -> Exchange:
        number = self.state.round + 1
        if self.rules.experiment.privacy.dp == "local":  # An upload is a release, counted or not.
            await self.rules.budget.spend(number, self.shards)
        return await driver.exchange(number, self.shards, await driver.compute(self.question))

    def question(self) -> Question:
        rules, state = self.rules, self.state
        train = pb.TrainRequest(
            round=state.round + 1,
            lr=rules.experiment.lr_in(state.round + 1),
            model_sha256=checksum(state.weights),
            noise_multiplier=rules.budget.noise_multiplier,
        )
        return Question(
            request=lambda shard: self.request(shard, train),
            objection=self.objection,
            accept=self.accept,
            **broadcast(rules.layout, state.weights, rules.strategy.broadcast(state.strategy)),
        )

    def request(self, shard: int, train: pb.TrainRequest) -> pb.Request:
        return pb.Request(train=train, last_counted=self.state.counted.get(shard))

    def objection(self, shard: int, reply: pb.Reply) -> str | None:
        if reply.train.samples != (samples := self.rules.weight(shard)):
            return f"it claims {reply.train.samples:,} samples, and its shard has {samples:,}"
        if not 0 < reply.size <= self.most_bytes:
            return f"it has {reply.size:,} bytes, and the model has at most {self.most_bytes:,}"
        return None

    def accept(self, shard: int, reply: pb.Reply, payload: bytes) -> None:
        old, layout = self.state.weights, self.rules.layout
        new = compression.expand(decoded(payload), old, layout, self.rules.experiment.compression)
        self.add(checked_delta(new, old, layout, self.bounds), reply.train)

    def add(self, delta: Tensor, response: pb.TrainResponse) -> None:
        if not abs(response.loss) < 1e100:
            raise Refused("its loss is not finite")
        self.sum.add(delta, response.samples)
        self.drift.add(delta[: self.rules.layout.parameters])
        self.losses.append(response.samples * response.loss)

    def mean(self) -> tuple[Tensor, float]:
        """The mean update, and the share of the federation that is behind it."""
        everyone = sum(map(self.rules.weight, range(len(self.rules.samples))))
        return self.sum.mean(), self.sum.samples / everyone

    def step(self) -> tuple[Weights, Vectors]:
        layout, (mean, share) = self.rules.layout, self.mean()
        # Only parameters go through the strategy. Buffers, such as BatchNorm's statistics, are
        # not gradients: momentum could make a variance negative.
        delta = mean[: layout.parameters]
        average = Average(delta, layout.extras(mean), share)
        step, state = self.rules.strategy.step(self.state.strategy, average)
        state = {name: vector.clone() for name, vector in state.items()}  # One may be `delta`.
        delta.copy_(step)
        return layout.add(self.state.weights, mean), state

    def figures(self) -> Row:
        """Those that the server can know."""
        privacy, samples = self.rules.experiment.privacy, self.sum.samples
        row: Row = {} if privacy.secure_aggregation else {"client_drift": self.drift.value()}
        if privacy.dp == "none":
            row |= {"train_loss": math.fsum(self.losses) / samples, "samples": samples}
        return row


async def run_round(
    driver: Driver, rules: Rules, state: GlobalState, kind: type[Updates] = Updates
) -> tuple[GlobalState, Row]:
    """The next state, and the round's figures. A try with too few updates changes nothing."""
    number, needed = state.round + 1, rules.experiment.min_clients
    failed: set[int] = set()
    lost_tries = 0
    while True:
        sampled = sample(await driver.quorum(), number, rules.experiment, avoid=failed)
        updates = kind(rules, state, survivors(sampled, number, rules.experiment))
        exchange = await updates.collect(driver)
        if len(exchange.answered) >= needed:
            break
        # A death is nobody's fault, but training that was refused or late may well be so again.
        if faulty := {shard for shard, miss in exchange.missing.items() if miss != "left"}:
            failed |= faulty
            lost_tries += 1
        got = f"Round {number} got {len(exchange.answered)} of the {needed} valid updates it needs"
        if lost_tries == TRIES:
            raise FedloomError(
                f"{got}, and has lost {TRIES} tries to the refusals logged above. If weights "
                "exploded, lower --lr; if clients were late, raise the timeout. The run can resume."
            )
        driver.events.say("retry", f"{got}. Trying again.", round=number, missing=exchange.missing)

    weights, strategy_state = await driver.compute(updates.step)
    counted = state.counted | dict.fromkeys(exchange.answered, exchange.id)
    return GlobalState(number, weights, strategy_state, counted), {
        **await driver.compute(updates.figures),
        "participants": len(exchange.answered),
        "dropped": len(sampled) - len(exchange.answered),
        "shards": sorted(exchange.answered),  # for the round's event, and not a column
    }
