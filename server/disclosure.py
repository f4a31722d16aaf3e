"""What a run may show and store. Every row, event, wait, checkpoint and status passes through."""

from ..common.events import Event
from ..common.job import Row
from ..common.messages import Snapshot
from .coordination.coordinator import Wait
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

    def snapshot(self, snapshot: Snapshot) -> Snapshot:
        return snapshot
