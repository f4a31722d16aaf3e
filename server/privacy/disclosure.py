"""What a run shows and stores under differential privacy.

The central guarantee covers the global models, and so whatever is computed from them. It does not
cover who took part, nor losses, counts and traffic, nor durations, which betray how many took part.
What may pass is listed, so that whatever is added later is withheld until it is listed too.
"""

from dataclasses import replace

from ...common.events import Event
from ...common.job import Row
from ...common.messages import Snapshot
from ..coordination.coordinator import Wait
from ..disclosure import Disclosure
from ..storage.checkpoint import Checkpoint

COLUMNS = (
    *("round", "model_sha256", "largest_weight", "epsilon", "noise_multiplier", "dp_clip"),
    *("lr", "local_epochs", "fraction", "alpha", "seed", "partition_hash"),
)
EVENTS = (
    *("start", "resume", "waiting", "round", "budget", "stop", "finish"),
    *("hint", "warning", "error", "bug", "dashboard", "comparing", "comparison"),
)
FACTS = ("rounds", "finished", "on", "symptom", "about", "files", "error", "place", "url")
SNAPSHOT = (
    *("run", "round", "rounds", "shards", "finished"),
    *("waiting_for", "test_accuracy", "epsilon"),
)


class CentralDisclosure(Disclosure):
    def row(self, row: Row) -> Row:
        return {n: value for n, value in row.items() if n in COLUMNS or n.startswith("test_")}

    def event(self, event: Event) -> Event | None:
        facts = self.row(event.facts) | {n: v for n, v in event.facts.items() if n in FACTS}
        return replace(event, facts=facts, time=0) if event.kind in EVENTS else None

    def wait(self, wait: Wait) -> Wait:
        text = "clients to connect" if wait.on == "clients" else "the round to end"
        return Wait(wait.on, text, {})

    def counts(self, counts: dict[str, list[int]]) -> dict[str, list[int]]:
        return {}

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        state = replace(checkpoint.state, counted={})
        return replace(checkpoint, state=state, leases={}, counts={})

    def snapshot(self, snapshot: Snapshot) -> Snapshot:
        shown = {name: getattr(snapshot, name) for name in SNAPSHOT}
        return Snapshot(**shown, withheld=True)


class LocalDisclosure(Disclosure):
    """Clients tell neither their loss nor their size, so what stands in for those is not shown."""

    def row(self, row: Row) -> Row:
        untold = ("train_loss", "samples") if row.get("participants") else ()
        return {name: value for name, value in row.items() if name not in untold}
