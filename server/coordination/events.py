"""The one stream of events that the terminal, the dashboard and events.jsonl all read."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ...common.compose import reworded


@dataclass(frozen=True)
class Event:
    """Something that has happened. A reader that wants a value takes it from `facts`."""

    kind: str
    text: str  # one line for people
    facts: dict[str, Any] = field(default_factory=dict)  # the same for programs
    time: float = field(default_factory=time.time, compare=False)  # 0 if it is withheld


class Events:
    def __init__(self, screen: Callable[[Event], Event | None] = lambda event: event) -> None:
        """`screen` turns an event into what may be told of it."""
        self._screen = screen
        self.listeners: list[Callable[[Event], None]] = []

    def publish(self, event: Event) -> None:
        if shown := self._screen(event):
            shown = replace(shown, text=reworded(shown.text))
            for listener in self.listeners:
                listener(shown)

    @contextmanager
    def muted(self) -> Iterator[None]:
        listeners, self.listeners = self.listeners, []
        try:
            yield
        finally:
            self.listeners = listeners

    def say(self, kind: str, text: str, **facts: Any) -> None:
        self.publish(Event(kind, text, facts))
