"""Notes that reach the checkpoint before the thing that they describe is done.

A round that is lost in a crash is simply run again, but what it has disclosed stays disclosed.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any


class Journal:
    def __init__(self, notes: Mapping[str, Any], save: Callable[[], Awaitable[None]]) -> None:
        self.notes, self._save = dict(notes), save

    async def write(self, **notes: Any) -> None:
        self.notes = self.notes | notes
        await self._save()
