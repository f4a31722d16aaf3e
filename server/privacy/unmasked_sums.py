"""The rule for which sums secure aggregation may reveal, and client sampling that follows it.

Training from one global model can repeat exactly, so two sums that differ by one client would
reveal that client's update. From one model, the server therefore unmasks only sums over the same
clients again, or over entirely different clients. A new round number makes no difference.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...common.errors import MissingClientsError
from ...common.federation import QueryReplies
from ...common.job import GlobalState
from ...common.settings import Experiment
from ...common.text import format_duration, format_list
from ...common.updates.layout import UpdateLayout
from ...common.updates.weights import checksum
from ..coordination.client_manager import ClientManager
from ..coordination.coordinator import ConnectedClient, WaitReason
from ..coordination.schedule import Cohort, Schedule
from ..storage.checkpoint import WriteAheadNotes


class Contributor(NamedTuple):
    """The identity of a client whose upload went into a sum under secure aggregation.

    Checkpoints store the fields by position, so their order must not change.
    """

    shard: int
    site: str = ""  # Identifies private data, which a shard's number alone does not.
    name: str = ""

    def has_same_data(self, other: "Contributor") -> bool:
        """Return whether this client and `other` hold the same training data.

        Their site IDs are compared if both have one, and otherwise their shard numbers.
        """
        return self.site == other.site if self.site and other.site else self.shard == other.shard

    def is_in(self, present: Mapping[int, "Contributor"]) -> bool:
        """Return whether this client is in `present`, which has the connected clients by shard.

        The client that now has its shard number must also hold the same data.
        """
        return self.shard in present and self.has_same_data(present[self.shard])

    def __str__(self) -> str:
        return f"shard {self.shard} ({self.name})" if self.name else f"shard {self.shard}"


def as_contributors(clients: Mapping[int, ConnectedClient]) -> dict[int, Contributor]:
    """Convert connected clients to `Contributor` records, by shard.

    A record identifies a client and its data. Secure aggregation keeps these records to remember
    which clients were in each sum that it has revealed.
    """
    return {shard: Contributor(shard, each.site, each.name) for shard, each in clients.items()}


class UnmaskedSums:
    """The saved record of which sums secure aggregation has revealed for the current model."""

    def __init__(self, journal: WriteAheadNotes, layout: UpdateLayout, state: GlobalState) -> None:
        self._journal = journal
        self._layout = layout
        self._hashed_round = state.round
        self._checksum = checksum(layout.trainable(state.weights))

    def contributors(self, state: GlobalState) -> list[list[Contributor]]:
        """Return a list of clients for each sum that secure aggregation has revealed.

        Only sums of updates to the global model in `state` are included, the latest first.
        """
        note = self._journal.notes.get("unmasked", {})
        sums = note["sums"] if note.get("model") == self.model_checksum(state) else []
        return [[Contributor(*values) for values in stored] for stored in sums]

    def model_checksum(self, state: GlobalState) -> str:
        """Return a checksum of the global model's trainable parameters, to recognize it later.

        Buffers are left out. Two models that differ only in their BatchNorm statistics lead to the
        same updates, so they count as the same model.
        """
        if self._hashed_round != state.round:
            self._checksum = checksum(self._layout.trainable(state.weights))
            self._hashed_round = state.round
        return self._checksum

    def was_interrupted(self, state: GlobalState) -> bool:
        """Return whether the last sum that secure aggregation revealed is from an unfinished round.

        That happens if the server crashed after it learned the sum, but before it saved the round.
        """
        return bool(self._journal.notes["unmasked"]["round"] == state.round + 1)

    async def record_if_allowed(
        self, state: GlobalState, survivors: Mapping[int, Contributor]
    ) -> bool:
        """Return whether secure aggregation may reveal the sum of the `survivors`' updates.

        It may not if the difference from an earlier sum could expose a client. An allowed sum is
        recorded.
        """
        different_sums = [
            earlier
            for earlier in self.contributors(state)
            if len(earlier) != len(survivors) or _absent(earlier, survivors)
        ]
        if len(_in_no_sum(survivors.values(), different_sums)) < len(survivors):
            return False
        note = {
            "model": self.model_checksum(state),
            "round": state.round + 1,
            "sums": [list(survivors.values()), *different_sums],
        }
        await self._journal.write(unmasked=note)
        return True


class SameOrDisjointSchedule(Schedule):
    """Chooses each round's clients so that comparing two sums cannot reveal one client's update.

    Secure aggregation shows the server only a sum of updates. But if a round is repeated from the
    same global model, two sums that differ by one client would reveal that client's update. So once
    a sum is revealed, a repeat uses either exactly the same clients, or only clients that were in
    no such sum. Until then, clients are sampled as usual.
    """

    def __init__(
        self, experiment: Experiment, client_manager: ClientManager, sums: UnmaskedSums
    ) -> None:
        super().__init__(experiment, client_manager)
        self._sums = sums

    async def wait(self, state: GlobalState) -> list[int]:
        """Wait until a round can start under secure aggregation, and return the ready shards.

        If a sum of updates to the current model was already revealed, the round needs either all
        the clients of that sum, or enough clients that were in no such sum. Raises FedloomError
        after `wait_timeout`.
        """
        # Hashing the model is slow, so it is done once here, off the event loop.
        await self.client_manager.compute(lambda: self._sums.model_checksum(state))
        while True:
            if unmet := await self.client_manager.wait_while(lambda: self._waiting_for(state)):
                limit = format_duration(self.client_manager.coordinator.limits.wait_timeout)
                raise MissingClientsError(
                    f"Waited {limit} (wait_timeout) for {unmet.text}. Start them, and run the "
                    "same command to resume."
                )
            ready = await super().wait(state)
            if not self._waiting_for(state):
                return ready

    async def choose(self, state: GlobalState, attempts: Sequence[QueryReplies]) -> Cohort:
        """Choose the clients for an attempt at a round under secure aggregation.

        If a sum of updates to the current model was already revealed, choose either the same
        clients or entirely different ones. Otherwise, subtracting the two sums could expose one
        client's update. Clients that failed in an earlier attempt at the round are avoided.
        """
        number = state.round + 1
        ready = await self.wait(state)
        if not self._sums.contributors(state):
            return self.sample_among(ready, number, attempts)
        same_cohorts, other_shards = self._allowed_clients(state)
        cohorts = [Cohort(shards, len(shards)) for shards in same_cohorts]
        if other_shards:
            # After a crash the same clients come first, because they give the same bits as a run
            # without the crash. Otherwise one of them may be broken, so the others come first.
            position = len(cohorts) if self._sums.was_interrupted(state) else 0
            cohorts.insert(position, self.sample_among(other_shards, number, attempts))
        missed = {shard for attempt in attempts for shard in attempt.missing}
        return min(cohorts, key=lambda cohort: bool(missed.intersection(cohort.shards)))

    def advice(self, state: GlobalState, attempts: Sequence[QueryReplies] = ()) -> str:
        """Return advice for the user about a round that keeps getting too few updates.

        If secure aggregation has already revealed a sum for this round's model, the advice names
        the clients in that sum. A retry needs either all of them or none of them.
        """
        sums = self._sums.contributors(state)
        if not sums:
            return super().advice(state, attempts)
        return (
            f"Secure aggregation needs all of {_names(sums[0])}, or only other clients. The run "
            "can resume."
        )

    def _allowed_clients(self, state: GlobalState) -> tuple[list[list[int]], list[int]]:
        """Return which ready clients may train without exposing a single client's update.

        Secure aggregation may already have revealed sums of updates to the current model. A new sum
        must have exactly the same clients as one of those, or share no client with any of them.

        The first result lists the earlier groups whose clients are all ready. The second lists the
        ready clients that were in no earlier group, and is empty if they are too few for a round.
        """
        sums = self._sums.contributors(state)
        present = as_contributors(self.client_manager.coordinator.ready)
        complete = [earlier for earlier in sums if not _absent(earlier, present)]
        same_cohorts = [[client.shard for client in earlier] for earlier in complete]
        others = sorted(client.shard for client in _in_no_sum(present.values(), sums))
        return same_cohorts, others if len(others) >= self.experiment.min_clients else []

    def _waiting_for(self, state: GlobalState) -> WaitReason | None:
        """Return which clients must come back before a round can start, if any."""
        sums = self._sums.contributors(state)
        if not sums or any(self._allowed_clients(state)):
            return None
        present = as_contributors(self.client_manager.coordinator.ready)
        absent = min((_absent(earlier, present) for earlier in sums), key=len)
        why = (
            "to return: a sum with them has been unmasked for this model, and one without them "
            "would reveal their updates"
        )
        shards = [client.shard for client in absent]
        return WaitReason(
            "clients",
            f"{_names(absent)} {why}",
            {"shards": shards},
            text_without_names=f"shard {format_list(shards)} {why}",
        )


def _absent(
    clients: Iterable[Contributor], present: Mapping[int, Contributor]
) -> list[Contributor]:
    return [client for client in clients if not client.is_in(present)]


def _in_no_sum(
    clients: Iterable[Contributor], sums: Sequence[Sequence[Contributor]]
) -> list[Contributor]:
    """Return those of `clients` whose data did not contribute to any of the `sums`.

    Each entry of `sums` lists the clients in one sum that secure aggregation has revealed.
    """
    earlier = [client for contributors in sums for client in contributors]
    return [client for client in clients if not any(map(client.has_same_data, earlier))]


def _names(clients: Iterable[Contributor]) -> str:
    return ", ".join(map(str, clients))
