"""The sites of which nothing is in the model, and why. A run must not end without saying so."""

from collections.abc import Iterable, Sequence

from .events import Event


class Absentees:
    """It learns only from events, and so knows nothing that a run may not show."""

    def __init__(self, shards: int, own_data: bool, stored: Iterable[Event]) -> None:
        """With `own_data`, a shard that was never asked is missed too. `stored` is the log."""
        self._shards, self._own_data = shards, own_data
        self._counted: set[int] = set()
        self._rounds: set[int] = set()  # those whose participants are known
        self._names: dict[int, str] = {}
        self._refusals: dict[int, str] = {}  # the last, by shard
        self._turned_away: dict[str, str] = {}  # by name, as another client may take its shard
        for event in stored:
            self.hear(event)

    def hear(self, event: Event) -> None:
        facts, shard = event.facts, event.facts.get("shard")
        if event.kind == "round" and "shards" in facts:
            self._counted.update(facts["shards"])
            self._rounds.add(facts["round"])
        elif event.kind == "join" and shard is not None:
            self._names[shard] = facts["client"]
            self._turned_away.pop(facts["client"], None)
        elif event.kind == "refusal" and shard is not None and facts.get("of") != "score":
            self._refusals[shard] = facts.get("cause", "")
        elif event.kind == "leave" and facts.get("miss") == "refused" and shard is not None:
            self._turned_away[facts["client"]] = facts["cause"]
            self._names.pop(shard, None)

    def refusal_of(self, shard: int | None) -> str:
        """The last, if none of this shard's updates has counted."""
        return "" if shard is None or shard in self._counted else self._refusals.get(shard, "")

    def after(self, rounds: int) -> dict[str, str]:
        """Each one's cause, by its name."""
        missing = [shard for shard in range(self._shards) if shard not in self._counted]
        # A kill may have cost the log a round, in which anyone may have counted.
        is_sure = self._own_data and self._rounds.issuperset(range(1, rounds + 1))
        found = dict(self._turned_away) if missing else {}
        for shard in missing:
            if cause := self._refusals.get(shard):
                found[self.name(shard)] = cause
            elif is_sure and shard in self._names:
                found[self.name(shard)] = "it was never sampled, or never answered"
        return found

    def counted(self) -> set[int]:
        return set(self._counted)

    def name(self, shard: int) -> str:
        return f"{self._names[shard]} (shard {shard})" if shard in self._names else f"shard {shard}"


def trial_failed(cause: str) -> str:
    return f"it has failed its trial: {cause.rstrip('.')}"


def describe(absent: dict[str, str], most: int = 5) -> str:
    shown: Sequence[str] = [f"{name}: {cause}" for name, cause in absent.items()][:most]
    more = f"; and {len(absent) - most:,} more" if len(absent) > most else ""
    return f"Never counted: {'; '.join(shown)}{more}." if absent else ""
