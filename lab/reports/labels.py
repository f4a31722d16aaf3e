"""Name runs by the settings in which they differ, and group them by those names.

Runs that differ only in their seed get the same name, and a report averages over them.
"""

import json
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from ...common.combination_checks import ignored_settings
from ...common.settings import Experiment, StrategySettings, implied_defaults
from ...common.strategies import hyperparameters
from ...common.text import pluralize
from ...server.monitoring.view import RunView
from .effective_settings import (
    OPTION_PREFIX,
    PROBLEM_SETTINGS,
    display_name,
    effective_settings,
    separate_options,
)
from .runs import RunGroups, used_settings

# The value of these settings is clear without the name: "fedprox", not "strategy fedprox".
SELF_EXPLANATORY = ("strategy", "partition", "model", "dataset", "activation", "aggregator")
ATTACK_SETTINGS = ("attack", "attackers", "attack_scale")


def experiment_labels(
    experiments: Sequence[Experiment],
    *,
    with_seed: bool = False,
    given: str = "",
    hidden: Container[str] = (),
) -> dict[Experiment, str]:
    """Label each experiment with the settings in which it differs from the others.

    A centralized baseline is compared only with other baselines, and a federated experiment only
    with other federated ones.

    Args:
        experiments: The experiments to tell apart.
        with_seed: Whether each label ends with the seed.
        given: The user's own label, with which all labels begin.
        hidden: Settings that are named only if the others do not tell the experiments apart.
    """
    settings = {experiment: separate_options(experiment.to_dict()) for experiment in experiments}
    varied = {side: varied_settings(list(settings.values()), side) for side in (False, True)}

    def label(experiment: Experiment, used: Container[str]) -> str:
        values = settings[experiment]
        names = varied[values["centralised"]]
        ignored = ignored_settings(experiment)
        parts = [given] if given else ["centralised"] if values["centralised"] else []
        parts += [
            format_setting(name, values[name])
            for name in names
            if name in used and name not in ignored
        ]
        if "buffer" in names and "buffer" not in values:
            parts.append("no buffer")
        return ", ".join(parts) or "federated"

    effective = {experiment: set(effective_settings(experiment)) for experiment in settings}
    # A user's strategy that is given `mu` in one run also reads its default in the others.
    read: dict[str, set[str]] = {}
    for experiment, names in effective.items():
        read.setdefault(experiment.strategy.strategy, set()).update(names & hyperparameters())
    short = {}
    for experiment, names in effective.items():
        used = names | read[experiment.strategy.strategy]
        short[experiment] = label(experiment, {name for name in used if name not in hidden})
    full = {experiment: label(experiment, values) for experiment, values in settings.items()}
    # Runs that differ only in an unused setting are copies, and must not be averaged like seeds.
    # They would share a short label, so they get the full one.
    distinct = {(short[experiment], full[experiment]) for experiment in settings}
    uses = Counter(short_label for short_label, _ in distinct)
    labels = {}
    for experiment in settings:
        text = short[experiment] if uses[short[experiment]] == 1 else full[experiment]
        labels[experiment] = f"{text}, seed {experiment.schedule.seed}" if with_seed else text
    return labels


def varied_settings(settings: Sequence[dict[str, Any]], centralized: bool) -> list[str]:
    """Return the names of the settings whose values differ between the runs.

    Centralized runs are compared only with each other, and so are federated ones.
    """
    ignored = {"seed", "centralised"}
    if centralized:
        ignored |= StrategySettings.model_fields.keys()
        ignored |= {name for values in settings for name in values if OPTION_PREFIX in name}
    # compare_alone changes no score, so it labels only runs that nothing else tells apart.
    if len({json.dumps(values | {"compare_alone": False}) for values in settings}) == len(settings):
        ignored.add("compare_alone")
    if all(values["min_clients"] == implied_defaults(values)["min_clients"] for values in settings):
        ignored.add("min_clients")  # It only follows from other settings.

    def differs(name: str) -> bool:
        these = {values.get(name) for values in settings if values["centralised"] == centralized}
        others = {values.get(name) for values in settings if values["centralised"] != centralized}
        return len(these) > 1 or bool(others and not these & others)

    names = dict.fromkeys(name for values in settings for name in values)
    return [name for name in names if name not in ignored and differs(name)]


def format_value(value: Any) -> str:
    """Format a setting's value for a label or a table."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_setting(name: str, value: Any) -> str:
    """Format a setting for a label, as in "alpha 0.1", "fedprox" or "no augment"."""
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if name in SELF_EXPLANATORY:
        return str(value)
    return f"{display_name(name)} {format_value(value)}"


def run_labels(runs: Sequence[RunView], *, with_seed: bool = False) -> list[str]:
    """Label each run by the user's label and its settings, or by its folder if that is ambiguous.

    Runs with equal settings and seed may differ in the user's code, so they are not averaged.
    """
    if len(runs) == 1:
        return [runs[0].label or runs[0].name]
    labels = {}
    for given in {run.label for run in runs}:
        # The user's label needs to be told apart only from other cells that have it too.
        peers = [run for run in runs if run.label == given or not given]
        labels[given] = experiment_labels(
            [run.experiment for run in peers],
            given=given,
            hidden={setting.name for run in peers for setting in run.tuned} if given else (),
        )
    keys = [(labels[run.label][run.experiment], run.experiment.schedule.seed) for run in runs]
    copies = Counter(keys)
    return [
        str(run.folder) if copies[text, seed] > 1 else f"{text}, seed {seed}" if with_seed else text
        for run, (text, seed) in zip(runs, keys, strict=True)
    ]


def group_by_label(runs: Sequence[RunView]) -> dict[str, list[RunView]]:
    """Group the runs that differ only in their seed, by their common label."""
    groups: dict[str, list[RunView]] = {}
    for label, run in zip(run_labels(runs), runs, strict=True):
        groups.setdefault(label, []).append(run)
    return groups


def labels_by_condition(groups: RunGroups) -> dict[str, list[str]]:
    """Return the labels of the runs in each experimental condition, such as "alpha 0.1".

    A condition is how the data is split, or which attack the runs face. Only runs in the same
    condition are ranked, because a higher score in another may come from an easier problem.
    """
    problems = {
        label: {n: v for n, v in used_settings(runs[0]).items() if n in PROBLEM_SETTINGS}
        for label, runs in groups.items()
    }
    labels: dict[str, list[str]] = {}
    for label, values in problems.items():
        varied = [n for n in values if any(values[n] != each.get(n) for each in problems.values())]
        labels.setdefault(_describe_condition(values, varied), []).append(label)
    return labels


def _describe_condition(values: dict[str, Any], varied: Sequence[str]) -> str:
    """Describe the `varied` settings in words, as in "alpha 0.1, noise attack (2 attackers)"."""
    others = [name for name in varied if name not in ATTACK_SETTINGS]
    parts = [format_setting(n, values[n]).replace(n, n.replace("_", " "), 1) for n in others]
    if len(others) < len(varied):
        attack = "no attack" if values["attack"] == "none" else f"{values['attack']} attack"
        details = [pluralize(values["attackers"], "attacker")] if "attackers" in varied else []
        if "attack_scale" in varied:
            details.append(f"scale {format_value(values['attack_scale'])}")
        parts.append(f"{attack} ({', '.join(details)})" if details else attack)
    return ", ".join(parts)


def group_by_problem(groups: RunGroups) -> dict[str, RunGroups]:
    """Divide labeled runs by experimental condition, such as the data split "alpha 0.1".

    The result maps a heading for each condition to that condition's runs by label. Runs with the
    same label differ only in their seed.

    Grouping by condition is useless if there is only one condition, or if each condition has only
    one label. All runs are then returned under the heading "".
    """
    baselines = [label for label, runs in groups.items() if runs[0].is_centralized]
    federated = {label: runs for label, runs in groups.items() if label not in baselines}
    labels_by_heading = labels_by_condition(federated)
    if len(labels_by_heading) in (0, 1, len(federated)):
        return {"": groups}
    if baselines:
        labels_by_heading["centralised"] = baselines

    blocks: dict[str, RunGroups] = {}
    for heading, labels in labels_by_heading.items():
        blocks[heading] = {label: groups[label] for label in labels}
        if len(labels) > 1:
            blocks[heading] = group_by_label([run for label in labels for run in groups[label]])
    return blocks


def runs_ended_early(runs: Sequence[RunView]) -> list[tuple[str, str]]:
    """Return the label of each run with fewer rounds than planned, and what happened to it."""
    labeled = zip(run_labels(runs, with_seed=True), runs, strict=True)
    return [
        (label, run.describe_outcome()) for label, run in labeled if run.outcome.kind != "finished"
    ]
