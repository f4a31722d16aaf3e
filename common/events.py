"""The events of a run, which the terminal, the dashboard and events.jsonl all receive."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from .docker_compose import flags_to_variables


@dataclass(frozen=True)
class Event:
    """Something that happened in a run, as a sentence for people and as fields for programs."""

    kind: str
    text: str
    fields: dict[str, Any] = field(default_factory=dict)
    time: float = field(default_factory=time.time, compare=False)  # 0 if privacy hides it.

    @property
    def details(self) -> list[str]:
        """The lines that a terminal prints below the text: those of a table or a traceback."""
        return [*self.fields.get("lines", ()), *self.fields.get("traceback", "").splitlines()]


class EventBus:
    """A stream that passes each event of a run to its listeners."""

    def __init__(self, redact: Callable[[Event], Event | None] = lambda event: event) -> None:
        """Create an event stream that passes each event through `redact` first.

        `redact` removes the fields that privacy must hide, or returns None to drop the event.
        """
        self._redact = redact
        self.listeners: list[Callable[[Event], None]] = []

    def publish(self, event: Event) -> None:
        """Redact an event, and pass it to every listener."""
        if shown := self._redact(event):
            shown = replace(shown, text=flags_to_variables(shown.text))
            for listener in self.listeners:
                listener(shown)

    def emit(self, kind: str, text: str, **fields: Any) -> None:
        """Create an event and publish it."""
        self.publish(Event(kind, text, fields))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Drop the events that are published inside this block."""
        listeners = self.listeners
        self.listeners = []
        try:
            yield
        finally:
            self.listeners = listeners
