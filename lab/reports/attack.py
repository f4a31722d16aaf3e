"""What a report says about a simulated attack, and about how far each update was from the rest."""

import statistics
from collections.abc import Iterable, Sequence

from ...common.text import format_list, pluralize
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.monitoring.view import OUTLIER_DISTANCE, RunView

ATTACKER_MARK = " (attacker)"
WHAT_AN_ATTACKER_DOES = {
    "sign-flip": "reverses the direction of its update",
    "label-flip": "trains on wrong labels",
    "noise": "sends random noise as its update",
    "alie": "sends a harmful update that is made to look like the honest ones",
    "ipm": "sends the opposite of the honest clients' mean update",
}
FAR = f"more than {OUTLIER_DISTANCE} times the typical distance from the others"


def attackers(run: RunView) -> range:
    """Return the shards whose clients attack. They are the ones with the lowest numbers."""
    attack = run.experiment.attack
    if attack.attack == "none" or run.is_centralized:
        return range(0)
    return range(min(attack.attackers, run.experiment.data.clients))


def client_title(run: RunView, shard: int) -> str:
    """Return the name of a shard's site, or else a name such as "client 2"."""
    return (run.site_names[shard] if run.site_names else "") or f"client {shard}"


def is_attacker(run: RunView, name: str) -> bool:
    """Return whether the name of a site, client or shard belongs to an attacker."""
    for shard in attackers(run):
        names = client_title(run, shard), f"shard {shard}", run.events.shard_label(shard)
        if name in names or name in run.events.client_names.get(shard, ()):
            return True
    return False


def mark_attacker(run: RunView, name: str) -> str:
    """Add "(attacker)" to the name of a site, client or shard if it belongs to an attacker."""
    return name + ATTACKER_MARK if is_attacker(run, name) else name


def describe_attack(runs: Sequence[RunView]) -> str:
    """Return the notice that opens the report of runs with an attack, or "" if none has one."""
    if not (attacked := [run for run in runs if attackers(run)]):
        return ""
    if len(runs) == 1:
        return _describe_one_attack(runs[0])
    kinds = dict.fromkeys(
        f"{run.experiment.attack.attack} by {len(attackers(run)):,} of "
        + pluralize(run.experiment.data.clients, "client")
        for run in attacked
    )
    return (
        f"An attack is simulated in {len(attacked):,} of the {len(runs):,} runs: "
        f"{format_list(kinds)}. To see a run's attackers, run fedloom report on its folder."
    )


def _describe_one_attack(run: RunView) -> str:
    experiment = run.experiment
    shards = attackers(run)
    kind = experiment.attack.attack
    rule: str = experiment.aggregation.aggregator
    if experiment.aggregation.mixing:
        rule += " with mixing"
    sentences = [
        f"This run simulates an attack ({kind}) by {len(shards):,} of "
        f"{pluralize(experiment.data.clients, 'client')}: {_list_clients(run, shards)}.",
        f"An attacker {WHAT_AN_ATTACKER_DOES[kind]}.",
        f"The server's aggregation rule is {rule}.",
    ]
    if run.counted_by_round and len(run.counted_by_round) == run.outcome.round:
        counted = run.events.counted_shards()
        absent = [shard for shard in shards if shard not in counted]
        if len(absent) == len(shards):
            sentences.append("No attacker's update went into the model: the attack had no effect.")
        elif absent:
            sentences.append(f"No update of {_list_clients(run, absent)} was ever used.")
    return " ".join(sentences)


def describe_distances(run: RunView) -> list[str]:
    """Say whose updates were far from the others, and whether that exposed the attackers."""
    distances = run.update_distances
    hostile = [shard for shard in distances if shard in attackers(run)]
    honest = [shard for shard in distances if shard not in attackers(run)]
    far = [shard for shard in run.outlier_counts if shard in honest]
    if not attackers(run):
        if not far:
            return [f"No update was {FAR}. That does not rule out an attack that stays close."]
        return [
            f"Some updates of {_list_clients(run, far)} were {FAR}. That does not prove an attack: "
            "a client with much data or unusual data can be as far."
        ]

    def values(shards: Iterable[int]) -> list[float]:
        return [distance for shard in shards for distance in distances[shard].values()]

    def count_far(shards: Iterable[int]) -> str:
        found = values(shards)
        number = sum(distance > OUTLIER_DISTANCE for distance in found)
        return f"{number:,} of {len(found):,}"

    sentences = ["No attacker took part in a round in which distances were measured."]
    if hostile:
        exposed = sum(shard in run.outlier_counts for shard in hostile)
        verdict = f"The distances expose {exposed:,} of the {len(hostile):,} attackers measured."
        if not exposed:
            verdict = (
                "The distances do not expose the attackers, so they cannot detect this attack."
            )
        elif exposed == len(hostile):
            verdict = "The distances expose every attacker that took part."
        sentences = [
            f"Of the attackers' updates, {count_far(hostile)} were {FAR}. Their median distance "
            f"was {statistics.median(values(hostile)):.3g}. {verdict}"
        ]
    if honest:
        sentences.append(
            f"Of the honest clients' updates, {count_far(honest)} were "
            f"{'that far' if hostile else FAR}. Their median distance was "
            f"{statistics.median(values(honest)):.3g}."
        )
    return sentences


def distance_table(run: RunView) -> list[list[str]]:
    """Return a table of the attackers and of the clients with a far update, header first."""
    table = [["client", "rounds with a far update", "median distance", "largest distance"]]
    for shard in sorted({*attackers(run), *run.outlier_counts})[:MAX_SHARDS_SHOWN]:
        name = client_title(run, shard)
        if attackers(run):
            name += ATTACKER_MARK if shard in attackers(run) else " (honest)"
        if distances := list(run.update_distances.get(shard, {}).values()):
            far = f"{run.outlier_counts.get(shard, 0):,} of {len(distances):,}"
            table.append(
                [name, far, f"{statistics.median(distances):.3g}", f"{max(distances):.3g}"]
            )
        else:
            table.append([name, "never measured", "-", "-"])
    return table


def _list_clients(run: RunView, shards: Iterable[int]) -> str:
    return format_list(client_title(run, shard) for shard in shards)
