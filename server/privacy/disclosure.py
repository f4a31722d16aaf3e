"""What a run shows and stores under central differential privacy: the one place that decides.

The guarantee covers the global models, and so whatever is computed from them. It does not cover who
took part, nor losses, counts and traffic, nor durations, which betray how many took part. What may
pass is listed, so that whatever is added later stays behind the curtain until it is listed too.
"""

from dataclasses import replace

from ...proto import federation_pb2 as pb
from ..coordination.events import Event
from ..evaluation.scores import Row
from ..storage.checkpoint import Checkpoint

COLUMNS = (
    *("round", "model_sha256", "largest_weight", "epsilon", "noise_multiplier"),
    *("lr", "local_epochs", "fraction", "alpha", "seed", "partition_hash"),
)
EVENTS = (
    *("start", "resume", "waiting", "round", "budget", "finish"),
    *("hint", "warning", "error", "dashboard"),
)
FACTS = ("round", "symptom")
SNAPSHOT = ("run", "round", "rounds", "shards", "finished", "test_accuracy", "epsilon")


class Curtain:
    """Unless it is `drawn`, everything passes."""

    def __init__(self, drawn: bool) -> None:
        self.drawn = drawn

    def row(self, row: Row) -> Row:
        if not self.drawn:
            return row
        return {n: value for n, value in row.items() if n in COLUMNS or n.startswith("test_")}

    def event(self, event: Event) -> Event | None:
        if not self.drawn:
            return event
        facts = {name: value for name, value in event.facts.items() if name in FACTS}
        return replace(event, facts=facts, time=0) if event.kind in EVENTS else None

    def reason(self, waiting_for: str) -> str:
        if not (self.drawn and waiting_for):
            return waiting_for
        return "clients to connect" if waiting_for.startswith("clients") else "the round to end"

    def counts(self, counts: dict[str, list[int]]) -> dict[str, list[int]]:
        return {} if self.drawn else {name: row.copy() for name, row in counts.items()}

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        if not self.drawn:
            return checkpoint
        return replace(checkpoint, state=replace(checkpoint.state, counted={}), leases={})

    def snapshot(self, snapshot: pb.Snapshot) -> pb.Snapshot:
        if not self.drawn:
            return snapshot
        shown = {field.name: v for field, v in snapshot.ListFields() if field.name in SNAPSHOT}
        return pb.Snapshot(**shown, waiting_for=self.reason(snapshot.waiting_for), withheld=True)
