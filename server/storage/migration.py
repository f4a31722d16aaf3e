"""Reading a checkpoint of an earlier format as one of today's."""

from typing import Any


def from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 was one file, with every row and every tensor in it."""
    number, settings = record["state"]["round"], record["settings"]
    # It noted every shard's last exchange, though few methods keep state, and not its round.
    stateful = settings["strategy"] in ("scaffold", "own") or settings.get("compress") == "topk"
    last = record["state"]["counted"] if stateful else {}
    return record | {
        "state": {"round": number, "counted": {shard: [last[shard], number] for shard in last}},
        "history": {"size": 0},
        "frozen": {"names": [], "sha256": ""},
        "notes": _notes(record.get("notes", {}), record["metrics"]),
    }


def _notes(notes: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """`unmasked` was a round and its survivors. It still binds unless a round has closed since."""
    notes = dict(notes)
    if unmasked := notes.pop("unmasked", None):
        number, *shards = unmasked
        if not any(row["participants"] for row in rows[number:]):
            notes["unmasked"] = {"round": number, "sums": [[[shard] for shard in shards]]}
    return notes
