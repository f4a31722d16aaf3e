"""Conversion of checkpoints that earlier versions of fedloom wrote to the current format.

Format 1 was a single file that held every row of metrics and every tensor. Format 2 is described in
`checkpoint.py`. `tests/stored/` keeps a run folder of each format.
"""

from typing import Any

from ...common.updates.layout import UpdateLayout
from ...common.updates.weights import Weights, checksum


def upgrade_fields(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the JSON fields of a checkpoint from format `version` to the current format.

    Raises ValueError if the fields are not of that format. The checkpoint's checksum does not cover
    the format number, so this is how damage to the number shows.
    """
    if version != (2 if "history" in fields else 1):
        raise ValueError("its format is wrong")
    fields = fields | {"settings": upgrade_settings(fields["settings"])}
    return _from_format_1(fields) if version == 1 else fields


def upgrade_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Add `defaults_version` to the settings of an old checkpoint, which did not record it.

    That number says which release's default values the run uses.
    """
    return {"defaults_version": 1} | settings


def upgrade_notes(notes: dict[str, Any], layout: UpdateLayout, weights: Weights) -> dict[str, Any]:
    """Add the model's checksum to the note "unmasked" of an old checkpoint, if it is missing.

    That note records which clients' updates were summed and revealed by secure aggregation.
    Checkpoint format 1 did not say which global model those clients trained from. It was always the
    checkpoint's own model, whose `weights` are given.
    """
    unmasked = notes.get("unmasked")
    if not unmasked or "model" in unmasked:
        return notes
    return notes | {"unmasked": unmasked | {"model": checksum(layout.trainable(weights))}}


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON fields of a checkpoint from format 1 to format 2."""
    round_number = fields["state"]["round"]
    settings = fields["settings"]
    # Format 1 stored each shard's last exchange without its round. It did so in every run, although
    # only methods whose clients keep state need it.
    keeps_state = settings["strategy"] in ("scaffold", "own") or settings.get("compress") == "topk"
    last_exchanges = fields["state"]["counted"] if keeps_state else {}
    counted = {shard: [exchange, round_number] for shard, exchange in last_exchanges.items()}
    return fields | {
        "state": {"round": round_number, "counted": counted},
        "history": {"size": 0},
        "frozen": {"names": [], "sha256": ""},
        "notes": _notes_from_format_1(fields.get("notes", {}), fields["metrics"]),
    }


def _notes_from_format_1(notes: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Convert the notes of a checkpoint from the old format 1 to format 2.

    Only the note "unmasked" changes. It records the round and the shards of the last sum that
    secure aggregation revealed. It matters only while the global model is unchanged, so it is
    dropped if a round with participants has been completed since.
    """
    notes = dict(notes)
    if unmasked := notes.pop("unmasked", None):
        round_number, *shards = unmasked
        if not any(row["participants"] for row in rows[round_number:]):
            notes["unmasked"] = {"round": round_number, "sums": [[[shard] for shard in shards]]}
    return notes
