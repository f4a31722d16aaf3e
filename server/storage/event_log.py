"""events.jsonl: each event as a line of JSON, with its facts beside its message."""

import io
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from ...common.files import when_unlocked
from ..coordination.events import Event
from .run_folder import RunFolder


class EventLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / "events.jsonl"
        self._lines: list[str] = []
        self._scribe = ThreadPoolExecutor(1)

    def close(self) -> None:
        self._scribe.shutdown()
        self._flush(patience=2)  # No later event will bring another try.

    def record(self, event: Event) -> None:
        """Another thread writes it, so this can be called on the event loop."""
        when = datetime.fromtimestamp(event.time, UTC).isoformat(timespec="milliseconds")
        line = {"time": when if event.time else None, "event": event.kind, "message": event.text}
        self._lines.append(json.dumps(line | event.facts) + "\n")
        self._scribe.submit(self._flush)

    def stored(self, *, whole: bool = False) -> Iterator[Event]:
        """All, or the last few thousand, without any line that a crash has cut short."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(0 if whole else max(0, file.seek(0, io.SEEK_END) - (1 << 20)))
            for line in file:
                with suppress(ValueError, KeyError, AttributeError):
                    facts = json.loads(line)
                    stamp = facts.pop("time")
                    when = datetime.fromisoformat(stamp).timestamp() if stamp else 0
                    yield Event(facts.pop("event"), facts.pop("message"), facts, when)

    def _flush(self, patience: float = 0) -> None:
        if not ((lines := self._lines[:]) and self._folder.is_ours()):
            return
        try:
            with when_unlocked(lambda: self._path.open("ab+", buffering=0), patience) as file:
                # A crash or a full disk may have left half a line.
                file.seek(max(0, file.tell() - 1))
                gap = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(gap + "".join(lines).encode())
        except OSError:
            return  # They stay queued. It is the checkpoint that reports a full disk.
        del self._lines[: len(lines)]
