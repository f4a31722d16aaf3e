"""Who took part in a run: the rounds in which each client's update was used, and who left."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from ...common.text import format_list
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.monitoring.view import RunView
from .attack import ATTACKER_MARK, attackers


@dataclass(frozen=True)
class Attendance:
    """The rounds in which one client's updates for one shard went into the model."""

    shard: int
    client: str  # Empty if no name was logged.
    rounds: list[int]


def attendance(run: RunView) -> list[Attendance]:
    """Return an entry for each client that has held one of the shards that a page shows."""
    entries = []
    for shard in range(min(run.experiment.data.clients, MAX_SHARDS_SHOWN)):
        rounds: dict[str, list[int]] = {name: [] for name in run.events.client_names.get(shard, ())}
        for number, counted in run.counted_by_round.items():
            if shard in counted:
                rounds.setdefault(run.events.client_in_round(number, shard), []).append(number)
        entries += [Attendance(shard, *pair) for pair in (rounds or {"": []}).items()]
    return entries


def participant_table(run: RunView) -> list[list[str]]:
    """Return the table of who took part, header first."""
    events = run.events
    rows = []
    for entry in attendance(run):
        shard, name = entry.shard, entry.client
        site = run.site_names[shard] if run.site_names else ""
        # The site is named too if its data was held by a client of another name.
        is_named = not site or site in events.client_names.get(shard, ())
        row = {"shard": str(shard) if is_named else f"{shard}: {site}"}
        if shard in attackers(run):
            row["shard"] += ATTACKER_MARK
        if events.client_names:
            cause = events.rejections.get((shard, name))
            row["client"] = f"{name} (rejected: {cause})" if cause else name or "-"
        if any(events.vouched.values()):
            row["name confirmed by an invite"] = (
                "yes" if events.vouched.get((shard, name)) else "no"
            )
        row["rounds in which its update was used"] = format_ranges(entry.rounds) or "none"
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def unlogged_rounds(run: RunView) -> list[int]:
    """Return the complete rounds for which the event log does not say who took part."""
    return [n for n in range(1, run.outcome.round + 1) if n not in run.counted_by_round]


def describe_contributors(run: RunView) -> tuple[int, str]:
    """Return how many sites or clients contributed to the model, and their names if they have any.

    If the event log does not say who took part in every round, all of them are counted.
    """
    shards = sorted(run.events.counted_shards())
    if not run.counted_by_round or unlogged_rounds(run):
        shards = list(range(run.experiment.data.clients))
    names = []
    if run.events.has_real_clients and run.counted_by_round:
        names = [entry.client for entry in attendance(run) if entry.rounds]
    if run.site_names and len(names) <= len(shards):  # Otherwise a shard has changed hands.
        names = [run.site_names[shard] for shard in shards]
    names = list(dict.fromkeys(filter(None, names)))
    return max(len(shards), len(names)), format_list(names)


def format_ranges(numbers: Iterable[int]) -> str:
    """Format ascending numbers as ranges: 1, 2, 3 and 7 become "1-3, 7"."""
    # Within a range, the difference between a number and its index is constant.
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in ranges)
