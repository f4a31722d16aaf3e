"""Schedules, which decide who trains in a round and whether the round has enough updates."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common import seeds
from ...common.advice import against_attack, smaller_steps
from ...common.device import seeded
from ...common.errors import FedloomError, InputError
from ...common.federation import QueryReplies
from ...common.job import GlobalState
from ...common.messages import TrainResponse
from ...common.settings import DATASET_NAMES, Experiment
from ...common.strategies.fedavg import ClientInfo
from ...common.text import pluralize
from .client_manager import ClientManager
from .sampling import apply_dropout, sample

MAX_ATTEMPTS = 3  # At one round, counting only those in which an update was refused or late.
DIVERGENCE_FAULTS = {"exploded", "oversized"}

Select = Callable[[int, Sequence[ClientInfo]], Sequence[ClientInfo | int]]


class TooFewUpdates(FedloomError):
    """A round was attempted several times, and never got enough valid updates."""

    has_diverged = False  # Whether updates were refused for being too large or not finite.


@dataclass(frozen=True)
class Cohort:
    """The clients that are asked to train in one attempt at a round."""

    shards: list[int]
    sampled: int  # How many were chosen, before `client_dropout` removed some.


class Schedule:
    """Chooses each round's clients at random, and retries a round until `min_clients` answer."""

    def __init__(self, experiment: Experiment, client_manager: ClientManager) -> None:
        self.experiment = experiment
        self.client_manager = client_manager

    async def wait(self, state: GlobalState) -> list[int]:
        """Wait until the next round can start, and return the ready shards."""
        return await self.client_manager.wait_for_clients()

    async def choose(self, state: GlobalState, attempts: Sequence[QueryReplies]) -> Cohort:
        """Choose the clients to ask, given the outcomes of this round's earlier attempts."""
        return self.sample_among(await self.wait(state), state.round + 1, attempts)

    def sample_among(
        self, ready: Sequence[int], number: int, attempts: Sequence[QueryReplies]
    ) -> Cohort:
        """Sample a round's clients, preferring those that have not failed in an earlier attempt."""
        sampled = sample(ready, number, self.experiment, avoid=failed_shards(attempts))
        return Cohort(apply_dropout(sampled, number, self.experiment), len(sampled))

    def is_complete(self, state: GlobalState, attempts: Sequence[QueryReplies]) -> bool:
        """Return whether the latest attempt at a round got enough valid client updates.

        Raises TooFewUpdates if too many attempts have failed.
        """
        number = state.round + 1
        needed = self.experiment.min_clients
        answered = len(attempts[-1].accepted)
        if answered >= needed:
            return True
        shortfall = f"got {answered} of the {needed} valid updates it needs"
        if sum(bool(failed_shards([attempt])) for attempt in attempts) == MAX_ATTEMPTS:
            refusals = [attempt.last_refusal for attempt in attempts if attempt.last_refusal]
            cause = f" The last update refused was {refusals[-1]}." if refusals else ""
            error = TooFewUpdates(
                f"Round {number} failed {MAX_ATTEMPTS} times. The last attempt {shortfall}.{cause} "
                f"{self.advice(state, attempts)}"
            )
            error.has_diverged = any(attempt.faults & DIVERGENCE_FAULTS for attempt in attempts)
            raise error
        self.client_manager.events.emit(
            "retry",
            f"Round {number} {shortfall}. Trying again.",
            round=number,
            answered=answered,
            needed=needed,
            missing=attempts[-1].missing,
        )
        return False

    def advice(self, state: GlobalState, attempts: Sequence[QueryReplies] = ()) -> str:
        """Return advice that fits the faults in the failed attempts at a round."""
        experiment = self.experiment
        faults = {fault for attempt in attempts for fault in attempt.faults}
        reasons = {reason for attempt in attempts for reason in attempt.missing.values()}
        sentences = []
        if "late" in reasons:
            sentences.append(
                "Some clients were late. Raise --round-timeout or --stall-timeout, and resume."
            )
        if faults & DIVERGENCE_FAULTS:
            if experiment.attack.attack != "none":
                cause, change = "The attack has probably ruined the model.", against_attack
            else:
                cause, change = "Training has probably diverged.", smaller_steps
            sentences += [cause, change(experiment)]
        # The built-in data sets have classes, which never need large weights.
        if "oversized" in faults and experiment.data.dataset not in DATASET_NAMES:
            sentences.append("If the targets are large numbers, raise --max-weight and resume.")
        return " ".join(filter(None, sentences)) or "Correct the cause, and resume the run."

    def share(self, number: int, samples: int, population: int) -> float:
        """Return the fraction of all training samples that a round's participants hold."""
        return samples / population

    def next_state(
        self, state: GlobalState, responses: Mapping[int, TrainResponse]
    ) -> dict[str, Any]:
        """Return what client selection remembers for later rounds, given a round's responses."""
        return state.schedule


def failed_shards(attempts: Sequence[QueryReplies]) -> set[int]:
    """Return the shards whose updates were refused or late in these attempts at a round.

    Such shards are likely to fail again. The shard of a client that disconnected is not included,
    because a new client on that shard is no more likely to fail than any other.
    """
    return {
        shard for attempt in attempts for shard, why in attempt.missing.items() if why != "left"
    }


class SelectionSchedule(Schedule):
    """Chooses each round's clients with a function of their data sizes and last losses."""

    def __init__(
        self,
        experiment: Experiment,
        client_manager: ClientManager,
        select: Select,
        samples: Callable[[int], int],
    ) -> None:
        super().__init__(experiment, client_manager)
        self._select = select
        self._samples = samples

    async def choose(self, state: GlobalState, attempts: Sequence[QueryReplies]) -> Cohort:
        """Pass the ready clients and their histories to the selection function."""
        ready = await self.wait(state)
        number = state.round + 1
        not_failed = sorted(set(ready) - failed_shards(attempts))
        if len(not_failed) >= self.experiment.min_clients:
            ready = not_failed
        sampled = set(sample(ready, number, self.experiment))
        history = state.schedule.get("known", {})
        clients = [
            ClientInfo(shard, self._samples(shard), shard in sampled, *history.get(str(shard), ()))
            for shard in ready
        ]
        chosen = await self.client_manager.compute(lambda: self._call_select(number, clients))
        return Cohort(apply_dropout(chosen, number, self.experiment), len(chosen))

    def next_state(
        self, state: GlobalState, responses: Mapping[int, TrainResponse]
    ) -> dict[str, Any]:
        """Record for each client how often it has trained, its last round and its last loss."""
        history = dict(state.schedule.get("known", {}))
        for shard, response in sorted(responses.items()):
            times_trained = history.get(str(shard), [0])[0] + 1
            history[str(shard)] = [times_trained, state.round + 1, response.loss]
        return state.schedule | {"known": history}

    def _call_select(self, number: int, clients: list[ClientInfo]) -> list[int]:
        with seeded(seeds.derive(self.experiment.schedule.seed, "select", number)):
            selection = self._select(number, clients)
            try:
                chosen = set(map(_client_number, selection))
            except TypeError:
                raise InputError(
                    "select should return some of its clients, or their numbers, and no mask."
                ) from None
        if unknown := chosen - {info.client for info in clients}:
            raise InputError(f"select has chosen client {min(unknown)}, which it was not given.")
        if len(chosen) < (needed := self.experiment.min_clients):
            raise InputError(
                f"select has chosen only {pluralize(len(chosen), 'client')} in round {number}, and "
                f"min_clients is {needed}. Choose more, or lower --min-clients."
            )
        return sorted(chosen)


def _client_number(chosen: Any) -> int:
    if isinstance(chosen, bool) or "bool" in str(getattr(chosen, "dtype", "")):
        raise TypeError("a boolean would be mistaken for client 0 or 1")
    return operator.index(getattr(chosen, "client", chosen))


@dataclass(frozen=True)
class PowerOfChoice:
    """Client selection that prefers the clients whose last training loss was highest.

    To select m clients, draw 2m candidates with probabilities in proportion to their samples, and
    take the m with the highest loss. A client with no known loss comes first. This is rpow-d of
    Cho, Wang and Joshi, 2020, "Client Selection in Federated Learning: Convergence Analysis and
    Power-of-Choice Selection Strategies".
    """

    seed: int

    def __call__(self, number: int, clients: Sequence[ClientInfo]) -> list[ClientInfo]:
        def priority(info: ClientInfo) -> float:
            # Taking the smallest of these exponential variables samples in proportion to size.
            uniform = (seeds.derive(self.seed, "candidates", number, info.client) + 1) / 2**63
            return -math.log(uniform) / max(info.samples, 1)

        def negative_loss(info: ClientInfo) -> float:
            return -math.inf if info.loss is None else -info.loss

        wanted = sum(info.sampled for info in clients)
        candidates = sorted(clients, key=priority)[: 2 * wanted]
        return sorted(candidates, key=negative_loss)[:wanted]
