"""Choosing a round's clients by what the server knows of them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf, log
from typing import Any

from ...common import seeds
from ...common.device import seeded
from ...common.errors import InputError
from ...common.settings import Experiment
from ...common.strategies.fedavg import ClientInfo
from ...common.text import count
from ...proto import federation_pb2 as pb
from ..state import GlobalState
from .coordinator import Exchange
from .driver import Driver
from .sampling import sample, survivors
from .schedule import Draw, Schedule, failed_in

Select = Callable[[int, Sequence[ClientInfo]], Sequence[ClientInfo | int]]


class Selective(Schedule):
    """It remembers each client's last round and loss, and leaves the choice to `select`."""

    def __init__(
        self, experiment: Experiment, driver: Driver, select: Select, samples: Callable[[int], int]
    ) -> None:
        super().__init__(experiment, driver)
        self._select, self._samples = select, samples

    async def draw(self, state: GlobalState, tries: Sequence[Exchange]) -> Draw:
        ready, number, experiment = await self.wait(state), state.round + 1, self.experiment
        if len(sound := sorted({*ready} - failed_in(tries))) >= experiment.min_clients:
            ready = sound
        usual, known = set(sample(ready, number, experiment)), state.schedule.get("known", {})
        clients = [
            ClientInfo(s, self._samples(s), s in usual, *known.get(str(s), ())) for s in ready
        ]
        chosen = await self.driver.compute(lambda: self._choose(number, clients))
        return Draw(survivors(chosen, number, experiment), len(chosen))

    def notes(self, state: GlobalState, counted: Mapping[int, pb.Reply]) -> dict[str, Any]:
        known = dict(state.schedule.get("known", {}))
        for shard, reply in sorted(counted.items()):
            loss = reply.train.loss if reply.train.HasField("loss") else None
            known[str(shard)] = [known.get(str(shard), [0])[0] + 1, state.round + 1, loss]
        return state.schedule | {"known": known}

    def _choose(self, number: int, clients: list[ClientInfo]) -> list[int]:
        with seeded(seeds.derive(self.experiment.schedule.seed, "select", number)):
            answer = self._select(number, clients)
            try:
                chosen = set(map(_number, answer))
            except TypeError:
                raise InputError(
                    "select should return some of its clients, or their numbers, and no mask."
                ) from None
        if strangers := chosen - {each.client for each in clients}:
            raise InputError(f"select has chosen client {min(strangers)}, which it was not given.")
        if len(chosen) < (needed := self.experiment.min_clients):
            raise InputError(
                f"select has chosen only {count(len(chosen), 'client')} in round {number}, and "
                f"min_clients is {needed}. Choose more, or lower --min-clients."
            )
        return sorted(chosen)


def _number(chosen: Any) -> int:
    if isinstance(chosen, bool) or "bool" in str(getattr(chosen, "dtype", "")):
        raise TypeError("it would pass for client 0 or 1")
    return operator.index(getattr(chosen, "client", chosen))


@dataclass(frozen=True)
class PowerOfChoice:
    """rpow-d (Cho, Wang and Joshi, 2020, "Client Selection in Federated Learning: Convergence
    Analysis and Power-of-Choice Selection Strategies").

    For m places, draw 2m candidates with chances in proportion to their samples, and take those
    whose last loss was highest. One that has told none comes first.
    """

    seed: int

    def __call__(self, number: int, clients: Sequence[ClientInfo]) -> list[ClientInfo]:
        def lot(each: ClientInfo) -> float:  # The least of these are such a draw.
            uniform = (seeds.derive(self.seed, "candidates", number, each.client) + 1) / 2**63
            return -log(uniform) / max(each.samples, 1)

        places = sum(each.sampled for each in clients)
        candidates = sorted(clients, key=lot)[: 2 * places]
        return sorted(candidates, key=lambda c: -inf if c.loss is None else -c.loss)[:places]
