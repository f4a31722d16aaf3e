"""Removing the details that a run's privacy settings do not let the server show or store.

A run passes all of its metrics, events and checkpoints through a `Redactor`, which asks
`Privacy.may_show` what to keep. The live status is filtered separately, in `RunView.redact`, by the
same rule.
"""

from dataclasses import replace

from ...common.events import Event
from ...common.job import Row
from ...common.privacy.mechanisms import Privacy
from ..coordination.coordinator import WaitReason
from ..storage.checkpoint import Checkpoint


class Redactor:
    """Removes from a run's metrics, events and checkpoints what its privacy settings hide."""

    def __init__(self, privacy: Privacy) -> None:
        self._privacy = privacy

    def row(self, row: Row) -> Row:
        """Return a round's metrics without the columns that the privacy settings hide."""
        privacy = self._privacy
        shown = {name: value for name, value in row.items() if privacy.may_show(name)}
        if row.get("participants") and not privacy.sends_size:
            # These clients send neither their size nor their loss, so both values are placeholders.
            shown.pop("samples", None)
            shown.pop("train_loss", None)
        return shown

    def event(self, event: Event) -> Event | None:
        """Remove the event fields that the privacy settings hide. Return None to hide it all."""
        may_show = self._privacy.may_show
        if not may_show(event.kind, "event_kind"):
            return None
        shown = {name: value for name, value in event.fields.items() if may_show(name, "event")}
        return replace(event, fields=shown, time=event.time if may_show("time", "event") else 0)

    def wait(self, wait: WaitReason) -> WaitReason:
        """Remove client names and counts from a "waiting for ..." message, if they are private."""
        if self._privacy.may_show("clients", "status"):
            return wait
        text = "clients to connect" if wait.on == "clients" else "the round to end"
        return WaitReason(wait.on, text, {}, advice=wait.advice_without_names)

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return a checkpoint without the facts about clients that the privacy settings hide."""
        may_show = self._privacy.may_show
        if not may_show("counted", "checkpoint"):
            checkpoint = replace(checkpoint, state=replace(checkpoint.state, counted={}))
        if not may_show("leases", "checkpoint"):
            checkpoint = replace(checkpoint, leases={})
        if not may_show("counts", "checkpoint"):
            checkpoint = replace(checkpoint, counts={})
        return checkpoint
