"""Who took part in a run: the rounds in which each client's update was used, and who left."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...common.privacy.small_counts import WITHHELD_CLASS
from ...common.settings import PRIVATE
from ...common.text import format_list, join_words, pluralize
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.monitoring.view import RunView
from .attack import ATTACKER_MARK, attackers, mark_attacker

MAX_DEPARTURES = 100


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
        row["number of rounds"] = f"{len(entry.rounds):,}"
        # The counts of a shard that has changed hands may be those of another client's own data.
        if run.counts and (not run.has_sites or name == events.client_name(shard)):
            samples = sum(counts[shard] for counts in run.counts.values())
        else:
            samples = 0
        if any(map(any, run.counts.values())):
            row["samples"] = _format_samples(run, shard, samples)
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _format_samples(run: RunView, shard: int, samples: int) -> str:
    """Format a client's number of samples, and say so if it excludes the evaluation data.

    A site that reports its samples per class counts all of them. Any other site reports only the
    size of its training set, without its holdout and validation sets.
    """
    if not samples:
        return "-"
    data = run.experiment.data
    is_withheld = WITHHELD_CLASS in run.counts and run.counts[WITHHELD_CLASS][shard]
    lacks_class_counts = is_withheld or (data.dataset == PRIVATE and len(run.counts) == 1)
    if lacks_class_counts and (data.holdout or data.validation):
        return f"{samples:,}, without those kept for scoring"
    return f"{samples:,}"


def describe_interruptions(run: RunView) -> list[str]:
    """Return sentences on the clients that joined late, those that left, and any restarts."""
    absences = [] if run.withheld else run.events.absences
    # A client that has stayed away matters more than one that returned, so it is left out last.
    by_importance = sorted(range(len(absences)), key=lambda i: absences[i].returned_after is None)
    sentences = _describe_late_joins(run)
    for index in sorted(by_importance[-MAX_DEPARTURES:]):
        absence = absences[index]
        name = mark_attacker(run, absence.departure.client)
        sentence = replace(absence.departure, client=name).describe()
        if absence.returned_after is not None:
            when = f"after round {absence.returned_after:,}"
            if absence.returned_after == absence.departure.round:
                when = "before any further round was complete"
            sentence += f" It joined again {when}."
        sentences.append(sentence)
    if (omitted := len(absences) - MAX_DEPARTURES) > 0:
        sentences.append(f"events.jsonl has {pluralize(omitted, 'more departure')}.")
    if restarts := sorted(set(run.events.restarts)):
        what = "The run was resumed" if run.is_simulated else "The server was restarted"
        rounds = "round" if len(restarts) == 1 else "rounds"
        sentences.append(f"{what} after {rounds} {format_list(restarts)}.")
    return sentences


def _describe_late_joins(run: RunView) -> list[str]:
    """Return sentences such as "dee joined after round 4.", one for each such round."""
    names: dict[int, list[str]] = {}
    for name, number in () if run.withheld or run.is_simulated else run.events.first_joins.items():
        if number:
            names.setdefault(number, []).append(mark_attacker(run, name))
    return [
        f"{format_list(joined)} joined after round {number:,}." for number, joined in names.items()
    ][:MAX_DEPARTURES]


def vacant_rounds(run: RunView) -> dict[int, list[int]]:
    """Map each shard that had no ready client in some complete rounds to those rounds."""
    rounds: dict[int, list[int]] = {}
    for number in () if run.is_simulated else run.counted_by_round:
        for shard in run.events.vacant_by_round.get(number, ()):
            rounds.setdefault(shard, []).append(number)
    return dict(sorted(rounds.items()))


def describe_vacancies(run: RunView) -> str:
    """Return a phrase such as "shard 3 (dee) had no ready client in 9 of 50 rounds", or ""."""
    sizes = [sum(by_class) for by_class in zip(*run.counts.values(), strict=True)]
    phrases = []
    for shard, rounds in vacant_rounds(run).items():
        details = [mark_attacker(run, name) for name in run.events.client_names.get(shard, [])[-3:]]
        if sizes and all(sizes):
            details.append(f"{sizes[shard] / sum(sizes):.0%} of the data")
        label = f"shard {shard} ({', '.join(details)})" if details else f"shard {shard}"
        total = pluralize(run.outcome.round, "round")
        phrases.append(f"{label} had no ready client in {len(rounds):,} of {total}")
    return join_words(phrases) if len(phrases) <= 3 else format_list(phrases, 3)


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
