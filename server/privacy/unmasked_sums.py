"""Which sums the server may unmask, and a schedule that keeps to that.

Training from one global model can repeat exactly, so two sums that differ by one client would
reveal that client's update. From one model, the server therefore unmasks only the same clients
again, or wholly other ones. It makes no difference whether the round has a new number.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...common.errors import FedloomError
from ...common.federation import Replies
from ...common.job import GlobalState
from ...common.settings import Experiment
from ...common.text import format_duration
from ...common.updates.layout import Layout
from ...common.updates.weights import checksum
from ..coordination.coordinator import Client, Wait
from ..coordination.driver import Driver
from ..coordination.schedule import Cohort, Schedule
from ..storage.journal import Journal


class Member(NamedTuple):
    """A client in a sum. With private data, a shard's number alone does not say whose it was."""

    shard: int
    site: str = ""
    name: str = ""

    @classmethod
    def among(cls, clients: Mapping[int, Client]) -> dict[int, "Member"]:
        return {shard: cls(shard, client.site, client.name) for shard, client in clients.items()}

    def has_data_of(self, other: "Member") -> bool:
        return self.site == other.site if self.site and other.site else self.shard == other.shard

    def is_in(self, present: Mapping[int, "Member"]) -> bool:
        """Whether it is there, and in the same place."""
        return self.shard in present and self.has_data_of(present[self.shard])

    def __str__(self) -> str:
        return f"shard {self.shard}" + (f" ({self.name})" if self.name else "")


class UnmaskedSums:
    """The sums that have been unmasked from the present global model. They are in the journal."""

    def __init__(self, journal: Journal, layout: Layout, state: GlobalState) -> None:
        self._journal, self._layout = journal, layout
        self._hashed = state.round, checksum(layout.trainable(state.weights))
        if noted := journal.notes.get("unmasked"):  # A migrated note is of the stored model.
            journal.notes["unmasked"] = {"model": self._hashed[1]} | noted

    def of(self, state: GlobalState) -> list[list[Member]]:
        """The latest first."""
        noted = self._journal.notes.get("unmasked", {})
        sums = noted["sums"] if noted.get("model") == self.model(state) else []
        return [[Member(*member) for member in members] for members in sums]

    def model(self, state: GlobalState) -> str:
        """Buffers are left out: other BatchNorm statistics would not change the training."""
        if self._hashed[0] != state.round:
            self._hashed = state.round, checksum(self._layout.trainable(state.weights))
        return self._hashed[1]

    def was_interrupted(self, state: GlobalState) -> bool:
        """Whether the latest sum is of the very round that is now to be run."""
        return bool(self._journal.notes["unmasked"]["round"] == state.round + 1)

    async def admit(self, state: GlobalState, members: Mapping[int, Member]) -> bool:
        """Whether the sum over these may be unmasked. If so, that is now on the disk."""
        sums = self.of(state)
        others = [s for s in sums if len(s) != len(members) or _absent(s, members)]
        if len(_strangers(members.values(), others)) < len(members):
            return False
        noted = {"model": self.model(state), "round": state.round + 1}
        await self._journal.write(unmasked=noted | {"sums": [list(members.values()), *others]})
        return True


class SameOrDisjoint(Schedule):
    """The usual schedule, until a sum has been unmasked and the model has stayed as it was."""

    def __init__(self, experiment: Experiment, driver: Driver, sums: UnmaskedSums) -> None:
        super().__init__(experiment, driver)
        self._sums = sums

    async def wait(self, state: GlobalState) -> list[int]:
        await self.driver.compute(lambda: self._sums.model(state))
        while True:
            if obstacle := await self.driver.wait_while(lambda: self._obstacle(state)):
                limit = format_duration(self.driver.coordinator.limits.wait_timeout)
                raise FedloomError(
                    f"Waited {limit} (wait_timeout) for {obstacle.text}. Start them, and run the "
                    "same command to resume."
                )
            ready = await super().wait(state)
            if not self._obstacle(state):
                return ready

    async def choose(self, state: GlobalState, tries: Sequence[Replies]) -> Cohort:
        ready = await self.wait(state)
        if not self._sums.of(state):
            return self.sample_among(ready, state.round + 1, tries)
        same, others = self._choices(state)
        draws = [Cohort(shards, len(shards)) for shards in same]
        if others:  # After a crash the same clients give the same bits. Else one may be broken.
            place = len(draws) if self._sums.was_interrupted(state) else 0
            draws.insert(place, self.sample_among(others, state.round + 1, tries))
        missed = {shard for exchange in tries for shard in exchange.missing}
        return min(draws, key=lambda draw: bool(missed.intersection(draw.shards)))

    def advice(self, state: GlobalState) -> str:
        if not (sums := self._sums.of(state)):
            return super().advice(state)
        return (
            f"Seadvice aggregation needs all of {_names(sums[0])}, or only other clients. The run "
            "can resume."
        )

    def _choices(self, state: GlobalState) -> tuple[list[list[int]], list[int]]:
        """The earlier sums whose clients are all ready, and the clients in none, if enough."""
        sums, present = self._sums.of(state), Member.among(self.driver.coordinator.ready)
        same = [[member.shard for member in each] for each in sums if not _absent(each, present)]
        others = sorted(member.shard for member in _strangers(present.values(), sums))
        return same, others if len(others) >= self.experiment.min_clients else []

    def _obstacle(self, state: GlobalState) -> Wait | None:
        if not (sums := self._sums.of(state)) or any(self._choices(state)):
            return None
        present = Member.among(self.driver.coordinator.ready)
        absent = min((_absent(each, present) for each in sums), key=len)
        text = (
            f"{_names(absent)} to return: a sum with them has been unmasked for this model, and "
            "one without them would give their updates away"
        )
        return Wait("clients", text, {"shards": [member.shard for member in absent]})


def _absent(members: Iterable[Member], present: Mapping[int, Member]) -> list[Member]:
    return [member for member in members if not member.is_in(present)]


def _strangers(members: Iterable[Member], sums: Sequence[Sequence[Member]]) -> list[Member]:
    """Those whose data is in none of the sums."""
    return [m for m in members if not any(m.has_data_of(old) for each in sums for old in each)]


def _names(members: Iterable[Member]) -> str:
    return ", ".join(map(str, members))
