"""The report's table of the hyperparameter values that tuning has chosen for each experiment."""

from ...common.strategies import hyperparameters
from ...common.text import format_list
from ...server.monitoring.view import RunView, TunedSetting
from .effective_settings import OPTION_PREFIX, display_name, effective_settings
from .labels import format_value
from .runs import RunGroups


def tuning_table(groups: RunGroups) -> list[list[str]]:
    """Return a table of each experiment's tuned hyperparameters, and its strategy's fixed ones.

    The header comes first. If nothing was tuned, there are no rows.
    """
    if not any(runs[0].tuned for runs in groups.values()):
        return []
    chosen = {label: row for label, runs in groups.items() if (row := _format_values(runs[0]))}
    names = list(dict.fromkeys(name for values in chosen.values() for name in values))
    rows = [[label, *(values.get(n, "-") for n in names)] for label, values in chosen.items()]
    return [["settings", *map(display_name, names)], *rows]


def describe_tuning(groups: RunGroups) -> str:
    """Describe which hyperparameter values were tried and how one was chosen, or return ""."""
    tuned = [(label, setting) for label, runs in groups.items() for setting in runs[0].tuned]
    if not tuned:
        return ""
    users: dict[tuple[str, str], list[str]] = {}  # The groups that tried each range.
    for label, setting in tuned:
        tried = ", ".join(map(format_value, setting.tried))
        users.setdefault((display_name(setting.name), tried), []).append(label)
    names = [name for name, _ in users]
    ranges = [
        f"{name} {tried}" + (f" (for {format_list(labels, 3)})" if names.count(name) > 1 else "")
        for (name, tried), labels in users.items()
    ]
    text = f"Chosen on validation data with the first seed, from: {'; '.join(ranges)}."
    if any(setting.edge for _, setting in tuned):
        text += (
            " A value marked lowest or highest is at the edge of its range, so a better one may "
            "lie beyond it."
        )
    return text


def _format_values(run: RunView) -> dict[str, str]:
    """Return the cells of a run's row in the table, by the name of the hyperparameter."""
    cells = {setting.name: _format_choice(setting) for setting in run.tuned}
    for name, value in effective_settings(run.experiment).items():
        if name.startswith(OPTION_PREFIX) or name in hyperparameters():
            cells.setdefault(name, f"{format_value(value)} (fixed)")
    return cells


def _format_choice(setting: TunedSetting) -> str:
    text = format_value(setting.value)
    return f"{text} ({setting.edge})" if setting.edge else text
