"""Who trains in a round, and when the round closes. `sampling.py` has the draws themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.errors import FedloomError
from ...common.settings import Experiment
from ...proto import federation_pb2 as pb
from ..state import GlobalState
from .coordinator import Exchange
from .driver import Driver
from .sampling import sample, survivors

TRIES = 3


class TooFewUpdates(FedloomError):
    """A round has been tried often enough, and its clients keep failing."""


@dataclass(frozen=True)
class Draw:
    shards: list[int]  # to ask
    sampled: int  # how many were chosen, before `client_dropout` took some


class Schedule:
    """The usual one: sample among the ready clients, and try again until a quorum has answered."""

    def __init__(self, experiment: Experiment, driver: Driver) -> None:
        self.experiment, self.driver = experiment, driver

    async def wait(self, state: GlobalState) -> list[int]:
        """Wait until the next round can start, and return the ready shards."""
        return await self.driver.quorum()

    async def draw(self, state: GlobalState, tries: Sequence[Exchange]) -> Draw:
        """Who is asked next. `tries` are this round's earlier ones."""
        return self.draw_among(await self.wait(state), state.round + 1, tries)

    def draw_among(self, ready: Sequence[int], number: int, tries: Sequence[Exchange]) -> Draw:
        sampled = sample(ready, number, self.experiment, avoid=failed_in(tries))
        return Draw(survivors(sampled, number, self.experiment), len(sampled))

    def closes(self, state: GlobalState, tries: Sequence[Exchange]) -> bool:
        """Whether the last try makes the round. Raises TooFewUpdates if no further one would."""
        number, needed, last = state.round + 1, self.experiment.min_clients, tries[-1]
        if len(last.answered) >= needed:
            return True
        got = f"Round {number} got {len(last.answered)} of the {needed} valid updates it needs"
        if sum(bool(_at_fault(exchange)) for exchange in tries) == TRIES:
            refusal = next((each.refusal for each in reversed(tries) if each.refusal), "")
            latest = f" The last update refused was {refusal}." if refusal else ""
            raise TooFewUpdates(f"{got}, and has lost {TRIES} tries.{latest} {self.cure(state)}")
        facts = {"answered": len(last.answered), "needed": needed, "missing": last.missing}
        self.driver.events.say("retry", f"{got}. Trying again.", round=number, **facts)
        return False

    def cure(self, state: GlobalState) -> str:
        """What to tell a user whose round cannot close."""
        if self.experiment.attack.attack != "none":
            return "The attack has probably ruined the model. Try a robust --aggregator."
        return (
            "If clients were late, raise the timeout; if weights must be that large, as for "
            "prices, raise --max-weight. The run can resume with either. If they exploded, start "
            "a new run with a lower --lr."
        )

    def share(self, number: int, samples: int, population: int) -> float:
        """How much of the federation is behind this round's result."""
        return samples / population

    def notes(self, state: GlobalState, counted: Mapping[int, pb.Reply]) -> dict[str, Any]:
        """What it remembers after a round with these replies, as the next state's `schedule`."""
        return state.schedule


def failed_in(tries: Sequence[Exchange]) -> set[int]:
    return {shard for exchange in tries for shard in _at_fault(exchange)}


def _at_fault(exchange: Exchange) -> list[int]:
    """A death is nobody's fault, but training that was refused or late may well be so again."""
    return [shard for shard, miss in exchange.missing.items() if miss != "left"]
