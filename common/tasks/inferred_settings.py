"""Completing a run's settings from its kind of data and from the user's code.

Some settings follow from the data or the code, such as the number of sites or the learning rate of
the user's optimizer. The commands and the Python functions all get them from `resolve_settings`.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..combination_checks import check_settings
from ..docker_compose import in_compose
from ..errors import InputError
from ..settings import CUSTOM, PRIVATE, Experiment, TrainingSettings, implied_defaults
from ..settings.defaults import compares_alone, has_first_defaults
from ..strategies import complete_options
from .optimizers import build_custom_optimizer
from .registry import choose_task, create_task
from .task_file import load_server_code, read_task_file
from .user_code import UserCode

OPTIMIZER_SETTINGS = ("lr", "momentum", "weight_decay", "optimizer")


def resolve_settings(
    values: Mapping[str, Any], code: UserCode | None = None, *, has_all_data: bool
) -> dict[str, Any]:
    """Return the user's settings, completed with those that the data and the user's code decide.

    For example, one data set for each site sets `clients`, and the user's optimizer sets `lr`.

    Args:
        values: The settings that the user has given, already validated.
        code: The code that a Python program has passed. A task file is found through `values`.
        has_all_data: Whether this machine holds all training data, as in a simulation.
    """
    has_task_file = bool(values.get("task"))
    if has_task_file:
        values, code = _apply_task_file(values, has_all_data=has_all_data)
    code = code or UserCode()
    task_class = choose_task(Experiment.from_values(values), code)
    settings = _with_all_sites(task_class.complete_settings(values), code)
    check_settings(settings, parts=task_class.parts(code))
    if options := complete_options(Experiment.from_values(settings).strategy, code.strategy):
        settings["option"] = options
    resolved = _with_optimizer_lr(settings, code)
    if code.optimizer:
        _refuse_optimizer_settings(values, resolved, may_repeat_run=has_task_file)
    has_loader = code.train and any(site.loader is not None for site in code.train.sites)
    if has_loader and values.get("centralised"):
        raise InputError("centralised makes its own batches. Give the DataLoader's .dataset.")
    return resolved


def apply_program_code(
    values: Mapping[str, Any], code: UserCode, *, has_all_data: bool
) -> dict[str, Any]:
    """Add the settings implied by data sets passed from Python, such as the number of clients."""
    settings = dict(values)
    if not choose_task(Experiment.from_values(settings), code).accepts_user_code:
        code.refuse_with_built_in_task()
    if code.train or not (has_all_data or "dataset" in settings):
        if settings.setdefault("dataset", PRIVATE) != PRIVATE:
            raise InputError("Both train and dataset are given. Leave one out.")
        if code.test and not compares_alone(settings):
            settings.setdefault("holdout", 0)
    return _with_site_count(settings, code)


def _apply_task_file(
    values: Mapping[str, Any], *, has_all_data: bool
) -> tuple[dict[str, Any], UserCode]:
    """Load the user's --task file, and return its code and the settings that it implies."""
    file = values["task"]
    code = read_task_file(file)
    # A process that has run the user's code may have threads, which do not survive a fork.
    given = {"start_method": "spawn", **values}
    if code.build_model and given.setdefault("model", CUSTOM) != CUSTOM:
        raise InputError(f"model is {given['model']}, and {file} defines one. Leave one out.")
    if code.read_data:
        # The clients of Docker Compose are identical, so none of them has private data.
        given.setdefault("dataset", CUSTOM if has_all_data or in_compose() else PRIVATE)
    code = load_server_code(Experiment.from_values(given))
    if code.train and not (code.test or given.get("centralised")):
        given.setdefault("holdout", implied_defaults(given | {"dataset": PRIVATE})["holdout"])
    elif code.test and not compares_alone(given):
        given.setdefault("holdout", 0)
    return _with_site_count(given, code), code


def _with_site_count(values: Mapping[str, Any], code: UserCode) -> dict[str, Any]:
    """Set `clients` to the number of data sets, if the user has supplied one for each site."""
    if not (code.train and code.train.has_sites):
        return dict(values)
    sites = len(code.train.sites)
    if values.get("clients", sites) != sites:
        raise InputError(f"clients is {values['clients']}, but train has {sites}.")
    return {**values, "clients": sites}


def _with_all_sites(values: Mapping[str, Any], code: UserCode) -> dict[str, Any]:
    """Let every client train in every round by default, if each is a site with its own data."""
    if code.train:
        has_sites = code.train.has_sites
    else:
        has_sites = Experiment.from_values(values).data.dataset == PRIVATE
    if has_sites and not has_first_defaults(values):
        return {"fraction": 1.0, **values}
    return dict(values)


def _with_optimizer_lr(values: Mapping[str, Any], code: UserCode) -> dict[str, Any]:
    """Set `lr` to the learning rate of the user's own optimizer, if there is one."""
    if not code.optimizer:
        return dict(values)
    experiment = Experiment.from_values(values)
    if choose_task(experiment, code).accepts_user_code:
        model = create_task(experiment, code).initial_model(experiment.schedule.seed)
        parameters = [each for each in model.parameters() if each.requires_grad]
    else:
        # A table's model may have to wait for the schema, and a pretrained one is slow to build.
        # The user does not know their parameters either, so any parameters give the same rate.
        parameters = list(nn.Linear(1, 1).parameters())
    try:
        lr = build_custom_optimizer(code.optimizer, parameters).param_groups[0].get("lr")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"optimizer fails on the list of the model's parameters: {type(error).__name__}: "
            f"{error}. For one that needs their names, give fit."
        ) from error
    return {**values, "lr": float(lr)} if lr else dict(values)


def _refuse_optimizer_settings(
    given: Mapping[str, Any], resolved: Mapping[str, Any], *, may_repeat_run: bool
) -> None:
    """Raise InputError if the user has given a setting that their own optimizer would ignore.

    A run's config.toml lists every setting, and must still be accepted. So with `may_repeat_run`, a
    setting may be given if it has the value that it would have anyway.
    """
    unchanged = TrainingSettings().model_dump()
    unchanged["lr"] = resolved.get("lr", unchanged["lr"])
    for name in OPTIMIZER_SETTINGS:
        if name in given and not (may_repeat_run and given[name] == unchanged[name]):
            raise InputError(f"{name} is for the default optimizer. Set it in your own.")
