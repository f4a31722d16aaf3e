"""What a run may show and store. Every row, event, wait, checkpoint and status passes through."""

from ..proto import federation_pb2 as pb
from .coordination.coordinator import Wait
from .coordination.events import Event
from .state import Row
from .storage.checkpoint import Checkpoint


class Disclosure:
    """Everything. `privacy/disclosure.py` has those that withhold."""

    def row(self, row: Row) -> Row:
        return row

    def event(self, event: Event) -> Event | None:
        return event

    def wait(self, wait: Wait) -> Wait:
        return wait

    def counts(self, counts: dict[str, list[int]]) -> dict[str, list[int]]:
        """Of samples, by class and then by shard."""
        return counts

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint

    def snapshot(self, snapshot: pb.Snapshot) -> pb.Snapshot:
        return snapshot
