"""The file events.jsonl, which holds each event of a run as one line of JSON.

A line has the event's `time`, its kind as `event`, its text as `message`, and then its fields.
"""

import io
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ...common.events import Event
from ...common.files import open_to_append, retry_while_locked

EVENTS = "events.jsonl"
TAIL_BYTES = 1 << 20  # a few thousand events
CLOSE_TIMEOUT = 2  # seconds to wait for a locked file when the log is closed


class EventLog:
    """Appends a run's events to events.jsonl on a background thread, and reads them back."""

    def __init__(self, folder: Path, may_write: Callable[[], bool], mode: int = 0o666) -> None:
        """Open the log in `folder`. Events stay queued while `may_write` returns False.

        `mode` has the permissions of a new log.
        """
        self._path = folder / EVENTS
        self._mode = mode
        self._may_write = may_write
        self._queued_lines: list[str] = []
        self._thread = ThreadPoolExecutor(1)

    def close(self) -> None:
        """Write the events that are still queued, and stop the background thread."""
        self._thread.shutdown()
        self._flush(CLOSE_TIMEOUT)

    def append(self, event: Event) -> None:
        """Queue an event for writing. This does not block, so the event loop may call it."""
        timestamp = None
        if event.time:
            timestamp = datetime.fromtimestamp(event.time, UTC).isoformat(timespec="milliseconds")
        line = {"time": timestamp, "event": event.kind, "message": event.text}
        self._queued_lines.append(json.dumps(line | event.fields) + "\n")
        self._thread.submit(self._flush)

    def read(self, *, whole: bool = False) -> Iterator[Event]:
        """Return the last few thousand events in the log, or all of them if `whole` is set."""
        return read_events(self._path.parent, whole=whole)

    def _flush(self, timeout: float = 0) -> None:
        """Append the queued lines to the file. If that fails, they stay queued for the next try."""
        lines = self._queued_lines[:]
        if not (lines and self._may_write()):
            return
        try:
            with retry_while_locked(
                lambda: open_to_append(self._path, self._mode), timeout
            ) as file:
                # A crash or a full disk may have left half a line, which must be ended first.
                file.seek(max(0, file.tell() - 1))
                newline = b"" if file.read(1) in (b"", b"\n") else b"\n"
                file.write(newline + "".join(lines).encode())
        except OSError:
            return  # A full disk is reported when the next checkpoint is saved.
        del self._queued_lines[: len(lines)]


def read_events(folder: Path, *, whole: bool = True) -> Iterator[Event]:
    """Yield the events in a run folder's log: all, or the last few thousand if `whole` is False.

    A folder without a log has no events. A line that a crash has cut short is skipped.
    """
    with suppress(OSError), (folder / EVENTS).open("rb") as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0 if whole else max(0, size - TAIL_BYTES))
        for line in file:
            with suppress(ValueError, KeyError, AttributeError, TypeError):
                fields = json.loads(line)
                timestamp = fields.pop("time", None)
                seconds = datetime.fromisoformat(timestamp).timestamp() if timestamp else 0
                yield Event(fields.pop("event"), fields.pop("message"), fields, seconds)
