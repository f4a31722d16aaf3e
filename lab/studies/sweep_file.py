"""Reading and checking a sweep's TOML file, which lists the experiments to run.

A *cell* is one combination of settings. Each cell is run once for each seed. The file has:

    seeds = [1, 2, 3]
    report_target = 0.7   # The accuracy to which the report counts the rounds and bytes.
    [settings]   # Settings for every cell.
    [grid]       # Lists of values. Each combination is a cell. A value may be a table of settings.
    [[cell]]     # One further cell. There may be any number of these.
    [tune]       # Lists of values, of which each cell takes the best. See `tuning.py`.

A cell, and a table on the grid, may also have a `label` and a `tune` table of its own. In this
module, each of a strategy's options is a setting of its own, with a name such as "option.beta".
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...common.combination_checks import check_settings, unused_settings
from ...common.errors import InputError
from ...common.settings import BaselineSettings, Experiment, config, setting_names
from ...common.strategies import find_strategy, hyperparameters
from ...common.strategies.options import option_names
from ...common.tasks.inferred_settings import resolve_settings
from ...common.text import did_you_mean
from ..reports.effective_settings import OPTION_PREFIX, PROBLEM_SETTINGS, separate_options

MAX_RUNS = 10_000
MAX_LABEL_LENGTH = 200
TUNING_VALIDATION = 0.1  # The default of `validation` in a sweep that tunes.
SWEEPABLE_SETTINGS = frozenset(setting_names([*Experiment.groups(), BaselineSettings]))
# With different values of these, validation scores could not be compared.
UNTUNABLE_SETTINGS = frozenset([*PROBLEM_SETTINGS, "seed", "metric", "target_accuracy"])
SECTION_TYPES: dict[str, Any] = {
    "seeds": list,
    "report_target": int | float,
    "settings": dict,
    "grid": dict,
    "cell": list,
    "tune": dict,
}

Values = Mapping[str, Any]  # Settings by name.


@dataclass(frozen=True)
class Cell:
    """One combination of settings in a sweep, which is run once for each seed.

    Some of its hyperparameters may have a list of values, from which tuning picks the best.
    """

    label: str  # The user's name for it, or "".
    values_by_seed: Sequence[Values]  # The fixed settings of each of its runs.
    ranges: Mapping[str, Sequence[Any]]  # The values to try for each tuned setting.

    def choices(self) -> list[Values]:
        """Return every combination of the hyperparameter values that tuning is to try."""
        combinations = itertools.product(*self.ranges.values())
        return [dict(zip(self.ranges, values, strict=True)) for values in combinations]

    def experiments(self, choice: Values) -> list[Experiment]:
        """Return the settings of one run for each seed, given the tuned hyperparameters' values."""
        return [_experiment({**values, **choice}) for values in self.values_by_seed]

    def trial(self, choice: Values) -> Experiment:
        """Return the settings of the run that tries these hyperparameters, with the first seed."""
        values = {**self.values_by_seed[0], **choice}
        values.pop("target_accuracy", None)  # It would let the test set end the trial.
        return _experiment(values)


@dataclass(frozen=True)
class SweepFile:
    """The content of a sweep's TOML file: the combinations of settings to run, and their seeds."""

    cells: Sequence[Cell]
    report_target: float | None

    @classmethod
    def read(cls, path: Path, overrides: Values) -> "SweepFile":
        """Read a sweep's file. `overrides` holds the settings from flags and variables."""
        file = config.read_toml(path)
        _check_sections(file, path)
        seeds = [_checked({"seed": seed}, path) for seed in _list(file, "seeds", path)] or [{}]
        grid = _lists(file.get("grid", {}), path)
        listed = [[cell] for cell in file.get("cell", [])]
        _check_size((math.prod(map(len, grid.values())) + len(listed)) * len(seeds), path)
        axes = [
            [value if isinstance(value, dict) else {name: value} for value in values]
            for name, values in grid.items()
        ]
        # An empty grid has one cell, the plain [settings]. It is not wanted beside listed cells.
        combinations = listed if listed and not grid else [*itertools.product(*axes), *listed]

        shared = _checked(file.get("settings", {}), path)
        shared_ranges = _ranges(file.get("tune", {}), path)
        overrides = separate_options(overrides)
        cells = []
        for tables in combinations:
            label, own, ranges = _merge(tables, path)
            by_seed = [shared | seed | own | overrides for seed in seeds]
            ranges = {
                name: values
                for name, values in shared_ranges.items()
                if name not in own and _reads(by_seed[0], name, values[0])
            } | ranges
            cells.append(Cell(label, by_seed, {n: ranges[n] for n in ranges if n not in overrides}))

        tuned = {name for cell in cells for name in cell.ranges}
        if unread := sorted(shared_ranges.keys() - tuned - overrides.keys()):
            raise InputError(
                f"{unread[0]} under [tune] in {path} has no effect: every cell either fixes it or "
                "does not read it. Leave it out."
            )
        trials = sum(math.prod(map(len, cell.ranges.values())) - 1 for cell in cells)
        _check_size(trials + len(cells) * len(seeds), path)
        if tuned:
            cells = [_with_validation(cell, path) for cell in cells]
        return cls(cells, file.get("report_target"))

    def first_experiments(self) -> list[Experiment]:
        """Check and return the settings of the runs that can start before tuning has finished.

        These are the runs that try hyperparameter values, and those that need no tuning.
        """
        experiments: list[Experiment] = []
        for cell in self.cells:
            experiments += map(cell.trial, cell.choices()) if cell.ranges else cell.experiments({})
        return list(dict.fromkeys(experiments))


def _check_sections(file: Values, path: Path) -> None:
    """Refuse a sweep's file that has an unknown section, or a section of the wrong type."""
    for key, value in file.items():
        if key not in SECTION_TYPES or (key == "tune" and isinstance(value, str)):
            if key in SWEEPABLE_SETTINGS:
                advice = " Put it under [settings]."
            else:
                advice = did_you_mean(key, SECTION_TYPES)
            sections = ", ".join(SECTION_TYPES)
            raise InputError(f"{path} has {key}, and a sweep has only {sections}.{advice}")
        has_right_type = isinstance(value, SECTION_TYPES[key])
        if key == "report_target" and not (has_right_type and 0 < value <= 1):
            raise InputError(f"report_target in {path} should be a share of 1, such as 0.6.")
        if not has_right_type or (key == "cell" and {*map(type, value)} != {dict}):
            raise InputError(
                f"In {path}, write seeds = [1, 2], [settings], [grid], [[cell]] and [tune]."
            )


def _check_size(runs: int, path: Path) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"{path} asks for {runs:,} runs, and a sweep takes {MAX_RUNS:,}.")


def _list(table: Values, name: str, path: Path) -> list[Any]:
    """Return the list under `name` in a TOML table, or an empty list if there is none."""
    if name in table and not (isinstance(table[name], list) and table[name]):
        raise InputError(f"{name} in {path} should be a list of values, like [1, 2].")
    return list(table.get(name, ()))


def _lists(table: Values, path: Path) -> dict[str, list[Any]]:
    """Return the values to try for each setting in a sweep file's [grid] or [tune] section.

    Each of a strategy's options counts as a setting of its own.
    """
    table = dict(table)
    if isinstance(table.get("option"), dict):
        table |= {OPTION_PREFIX + name: values for name, values in table.pop("option").items()}
    return {name: _list(table, name, path) for name in table}


def _checked(table: Values, path: Path) -> dict[str, Any]:
    """Validate each setting in a TOML table on its own, and convert it to its type."""
    values = {}
    for name, value in table.items():
        if name.startswith(OPTION_PREFIX):  # Its type is checked with the cell's strategy.
            values[name] = value
            continue
        values[name] = config.check(name, value, f"{name} in {path}")
        if name not in SWEEPABLE_SETTINGS:
            raise InputError(f"{name} in {path} is no experiment setting. Use {config.flag(name)}.")
    return separate_options(values)


def _ranges(table: Values, path: Path) -> dict[str, list[Any]]:
    """Return the checked values to try for each setting in a `tune` table."""
    ranges = _lists(table, path)
    for name, values in ranges.items():
        if name == "option":
            raise InputError(f"To tune an option in {path}, write option.NAME = [1, 2].")
        if name in UNTUNABLE_SETTINGS:
            raise InputError(
                f"{name} in {path} cannot be tuned, because it changes what is measured. Put it "
                "under [grid]."
            )
        ranges[name] = [_checked({name: value}, path)[name] for value in values]
    return ranges


def _merge(
    tables: Sequence[Values], path: Path
) -> tuple[str, dict[str, Any], dict[str, list[Any]]]:
    """Merge TOML tables into one combination of settings in a sweep.

    Returns its label, its settings, and the values to try for the hyperparameters that it tunes.
    """
    labels = []
    values: dict[str, Any] = {}
    ranges: dict[str, list[Any]] = {}
    for table in map(dict, tables):
        label = table.pop("label", "")
        if not (isinstance(label, str) and len(label) <= MAX_LABEL_LENGTH):
            raise InputError(f"label in {path} should be up to {MAX_LABEL_LENGTH} letters of text.")
        labels.append(" ".join(label.split()))
        if isinstance(table.get("tune"), dict):  # As text, it is the setting for --pretrained.
            ranges |= _ranges(table.pop("tune"), path)
        values |= _checked(table, path)
    return ", ".join(filter(None, labels)), values, ranges


def _reads(values: Values, name: str, value: Any) -> bool:
    """Return whether setting `name` to `value` would affect a run with the settings `values`.

    For example, a strategy's hyperparameter has no effect on a run that uses another strategy.
    """
    is_option = name.startswith(OPTION_PREFIX)
    experiment = Experiment.from_values(_with_joined_options({**values, name: value}))
    if ("option" if is_option else name) in unused_settings(experiment):
        return False
    strategy = find_strategy(experiment.strategy.strategy)
    if is_option:
        return name.removeprefix(OPTION_PREFIX) in option_names(strategy)
    return name in strategy.settings_read or name not in hyperparameters()


def _with_validation(cell: Cell, path: Path) -> Cell:
    """Return `cell`, one combination of a sweep's settings, with validation data by default.

    Tuning needs validation data to compare hyperparameter values. A cell that is not tuned sets the
    same share aside, so that all cells train on the same amount, unless it uses differential
    privacy. Raises InputError if a tuned cell cannot get validation scores.
    """
    by_seed = [{"validation": TUNING_VALIDATION, **values} for values in cell.values_by_seed]
    if not cell.ranges:
        has_dp = by_seed[0].get("dp", "none") != "none"
        return cell if has_dp else replace(cell, values_by_seed=by_seed)
    experiment = Experiment.from_values(_with_joined_options({**by_seed[0], **cell.choices()[0]}))
    if not experiment.data.validation:
        cause = "validation is 0. Try 0.1"
    elif experiment.privacy.dp != "none":
        cause = "a run with dp has none. Tune without dp, on public data"
    elif experiment.is_regression:
        cause = "an exact regression is fitted on those rows too. Use [grid], or solver = 'sgd'"
    else:
        return replace(cell, values_by_seed=by_seed)
    raise InputError(f"Tuning in {path} needs scores on validation data, and {cause}.")


def _with_joined_options(values: Values) -> dict[str, Any]:
    """Join a strategy's hyperparameters, such as "option.beta", into the one setting `option`."""
    values = dict(values)
    names = [name for name in values if name.startswith(OPTION_PREFIX)]
    if options := {name.removeprefix(OPTION_PREFIX): values.pop(name) for name in names}:
        values["option"] = config.check("option", options, "option")
    return values


def _experiment(values: Values) -> Experiment:
    values = _with_joined_options(values)
    check_settings(values, SWEEPABLE_SETTINGS)
    return Experiment.from_values(resolve_settings(values, has_all_data=True))
