"""Plain validation of one setting's value against another's, such as min_clients against clients.

Whether two features, such as a strategy and an aggregator, can work together is decided in
`common/combination_checks.py`, which also calls the functions here.
"""

from collections.abc import Container, Mapping
from typing import Any

from ..errors import InputError
from .data import DATASET_NAMES
from .defaults import RECIPES, default_min_clients, has_first_defaults
from .experiment import Experiment
from .fit import USE_SGD
from .group import split_names
from .methods import ROBUST_AGGREGATORS, min_robust_updates
from .model import PRETRAINED, TABLE_MODELS
from .privacy import MAX_MASKED_CLIENTS, MIN_MASKED_CLIENTS, PrivacyTerms


def validate_runtime(values: Mapping[str, Any], accepted: Container[str]) -> None:
    """Refuse contradictory settings of the network, the workers and a client's privacy demands.

    Args:
        values: The settings that the user gave, by name.
        accepted: The names of all settings that the command takes.
    """
    invite_file = values.get("invite_file")
    if values.get("invite") and invite_file:
        raise InputError(f"Both a server and invite_file ({invite_file}) are given. Leave one out.")
    if values.get("insecure") and values.get("new_invite"):
        raise InputError(
            "new_invite has no effect with insecure, which uses no invite. Leave one out."
        )
    if values.get("named_only"):
        if values.get("insecure"):
            raise InputError(
                "named_only admits by invite, and insecure admits anyone. Leave one out."
            )
        starts_own_clients = "start_method" in accepted
        if invite_file or starts_own_clients:
            raise InputError(
                "named_only turns off the shared invite, which invite_file, Compose and run hand "
                "to their clients. Use `fedloom server` without invite_file."
            )

    ray_address = values.get("ray_address")
    if ray_address is not None and ":" not in ray_address:
        raise InputError(
            f"ray_address is {ray_address!r}. Give the HOST:PORT of a running cluster: fedloom "
            "never starts one."
        )

    terms = PrivacyTerms.from_values(values)
    if not terms.dp_budget:
        if terms.dp_budget_delta != PrivacyTerms().dp_budget_delta:
            raise InputError("dp_budget_delta has no effect without dp_budget.")
        if terms.requires("dp"):
            raise InputError(
                "require dp needs dp_budget, or a server could ask for next to no noise. Add the "
                "epsilon that this client may spend over all runs, as in --dp-budget 8."
            )


def validate_experiment(experiment: Experiment, *, knows_clients: bool = True) -> None:
    """Refuse an experiment whose values contradict each other, or that lacks a needed value.

    Without `knows_clients`, the data has yet to show how many clients there are.
    """
    if experiment.model.model == "trees":
        _validate_trees(experiment)
    if experiment.fit.is_exact:
        _validate_exact(experiment)
    _validate_privacy(experiment)
    if knows_clients:
        _validate_client_counts(experiment)
    _validate_training(experiment)
    _validate_recipe(experiment)
    _validate_pretrained(experiment)
    if experiment.model.chat:
        _validate_chat(experiment)
    elif experiment.is_table:
        _validate_table(experiment)


def _validate_trees(experiment: Experiment) -> None:
    """Refuse boosted trees without a table, with SGD, or with settings that cannot work."""
    if not experiment.is_table:
        raise InputError("model trees is for a table. Name the column to predict with --target.")
    if not experiment.fit.is_exact:
        raise InputError(
            "model trees is grown from sums, and cannot be trained by SGD. Leave out --solver, or "
            "choose the model linear or mlp."
        )
    if experiment.schedule.patience and not experiment.data.validation:
        raise InputError(
            "patience stops trees by their loss on the validation rows, and validation is 0. Leave "
            "out one of them."
        )
    if (lr := experiment.training.lr) > 1:
        raise InputError(
            f"lr is {lr:g}. For trees it is the share of each tree's correction that is applied, "
            "so give at most 1."
        )


def _validate_exact(experiment: Experiment) -> None:
    """Refuse --solver exact with an unsupported model, with DP noise, or with only some sites."""
    if not experiment.is_table:
        raise InputError("solver exact is for a table. Name the column to predict with --target.")
    if experiment.model.model not in ("linear", "trees"):
        raise InputError(
            f"solver exact fits the models linear and trees, and not {experiment.model.model}. "
            "Use --solver sgd."
        )
    if experiment.privacy.dp != "none":
        raise InputError(
            f"dp {experiment.privacy.dp} is not possible with an exact fit, whose sums have no "
            "noise. Use --solver sgd, with the model linear or mlp."
        )
    every_site = f"In an exact fit every site takes part in every step. {USE_SGD}"
    if experiment.schedule.fraction < 1:
        raise InputError(f"fraction is {experiment.schedule.fraction:g}. {every_site}")
    if experiment.min_clients != default_min_clients(experiment.to_dict()):
        raise InputError(f"min_clients is {experiment.min_clients}. {every_site}")
    if experiment.fit.leave_site_out and experiment.data.clients < 2:
        raise InputError("leave_site_out needs two sites or more, and this run has one.")


def _validate_privacy(experiment: Experiment) -> None:
    privacy = experiment.privacy
    if privacy.dp != "none" and bool(privacy.dp_noise_multiplier) == bool(privacy.dp_epsilon):
        raise InputError(
            "dp needs either dp_epsilon or dp_noise_multiplier: each decides the other."
        )
    if not privacy.secure_aggregation:
        return

    clients = experiment.data.clients
    if min(experiment.min_clients, clients) < MIN_MASKED_CLIENTS:
        raise InputError(
            f"secure_aggregation needs clients and min_clients of {MIN_MASKED_CLIENTS} or more: in "
            "a sum of two, each can subtract its own update."
        )
    schedule = experiment.schedule
    fractions = [schedule.fraction, *(fraction for _, fraction in schedule.fraction_changes)]
    wanted = schedule.clients_per_round or int(max(fractions) * clients)
    sampled = max(experiment.min_clients, wanted)
    if sampled > MAX_MASKED_CLIENTS:
        raise InputError(
            f"secure_aggregation takes at most {MAX_MASKED_CLIENTS} clients in a round, and this "
            f"run samples {sampled:,}. Set clients_per_round."
        )


def _validate_client_counts(experiment: Experiment) -> None:
    clients = experiment.data.clients
    min_clients = experiment.min_clients
    schedule = experiment.schedule

    aggregator = experiment.aggregation.aggregator
    if aggregator in ROBUST_AGGREGATORS:
        hostile = experiment.aggregation.tolerate or 1
        needed = min_robust_updates(aggregator, hostile)
        if min(min_clients, clients, schedule.buffer or needed) < needed:
            raise InputError(
                f"To withstand {hostile} hostile, {aggregator} needs {needed} updates in a round. "
                "Raise clients, min_clients and any buffer to that, or lower tolerate."
            )

    attack = experiment.attack
    if attack.attack != "none" and attack.attackers >= clients:
        raise InputError(
            f"attackers is {attack.attackers}, which leaves no honest one of {clients} clients. "
            "Lower it."
        )

    round_sizes = {"buffer": schedule.buffer, "clients_per_round": schedule.clients_per_round}
    for name, size in round_sizes.items():
        if size and not min_clients <= size <= clients:
            raise InputError(
                f"{name} is {size}, but must lie between min_clients ({min_clients}) and clients "
                f"({clients})."
            )
    if min_clients > clients:
        raise InputError(
            f"min_clients is {min_clients}, but there are only {clients} clients. Lower it."
        )


def _validate_training(experiment: Experiment) -> None:
    schedule = experiment.schedule
    if schedule.lr_horizon and schedule.rounds > schedule.lr_horizon:
        raise InputError(
            f"The cosine schedule ends with round {schedule.lr_horizon}, so a run cannot be "
            f"extended to {schedule.rounds}. For a new and longer run, raise lr_horizon too."
        )
    if schedule.compare_alone and not experiment.data.holdout:
        raise InputError(
            "compare_alone scores both models on each site's holdout, and holdout is 0. Try 0.2."
        )
    if experiment.data.recalibration_samples == 1:
        raise InputError("recalibration_samples is 1, and one image has no variance. Try 1000.")


def _validate_recipe(experiment: Experiment) -> None:
    """Refuse a --recipe, a preset of settings, if the user's other settings override all of it."""
    recipe = experiment.schedule.recipe
    values = experiment.to_dict()
    is_for_images = not (experiment.is_table or "pretrained" in values)
    if not (recipe and is_for_images) or has_first_defaults(values):
        return  # Other kinds of data refuse a recipe with their own reason.
    preset = RECIPES[recipe]
    if all(values[name] != value for name, value in preset.items() if name in values):
        raise InputError(
            f"recipe {recipe} has no effect, since your own settings override it: "
            f"{', '.join(name for name in preset if name in values)}. Remove them from the config "
            f"file, or give the recipe as a flag: --recipe {recipe}."
        )


def _validate_pretrained(experiment: Experiment) -> None:
    model = experiment.model
    if not model.pretrained:
        if model.model == PRETRAINED:
            raise InputError("model is pretrained, but none is named. Name one with --pretrained.")
        return
    if model.model != PRETRAINED:
        raise InputError(f"Both model ({model.model}) and pretrained are given. Leave one out.")
    if experiment.files.task:
        raise InputError("A task builds its own model. Load the pretrained one in its model().")
    if experiment.training.normalize and not experiment.is_table:
        raise InputError("A pretrained model has its own normalisation. Leave out normalize.")


def _validate_chat(experiment: Experiment) -> None:
    if not experiment.model.pretrained:
        raise InputError(
            "chat tunes a language model. Name one, as in --pretrained "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if experiment.model.tune == "head":
        raise InputError("tune is head, and a language model gets no new head. Use lora or all.")
    if experiment.data.dataset in DATASET_NAMES:
        raise InputError(f"chat reads JSON Lines, and {experiment.data.dataset} has images.")


def _validate_survival(experiment: Experiment) -> None:
    """Refuse --time with a model other than Cox regression, or as a column with another role."""
    table, fit = experiment.table, experiment.fit
    if not experiment.is_regression:
        raise InputError(
            "time needs a Cox regression, which is the model linear with --solver exact. Leave out "
            "--model and --solver, or --time."
        )
    if fit.family:
        raise InputError("With time the model is a Cox regression. Leave out --family.")
    if fit.site_effect:
        raise InputError(
            "With time each site has its own baseline hazard already. Leave out --site-effect."
        )
    time = str(table.time).casefold()
    for name in "target", "site_column", "group", "ignore", "categorical":
        if time in map(str.casefold, split_names(getattr(table, name))):
            raise InputError(f"Both time and {name} name {table.time}. Change one of them.")
    if str(table.target).casefold() in map(str.casefold, split_names(table.numeric)):
        raise InputError(f"With time, {table.target} marks the events. Leave it out of --numeric.")


def _validate_table(experiment: Experiment) -> None:
    files = experiment.files
    text = experiment.table.text
    model = experiment.model
    if files.task:
        raise InputError(
            "target and schema are for fedloom's own tables, and a task reads its own."
        )
    if experiment.data.dataset in DATASET_NAMES:
        raise InputError(f"target is for a table, and {experiment.data.dataset} has images.")

    table = experiment.table
    categorical = split_names(table.categorical)
    if table.positive or files.classes:
        categorical.append(table.target or "")
    for name in split_names(table.numeric):
        if name.casefold() in map(str.casefold, categorical):
            raise InputError(
                f"numeric names {name}, and categorical, positive or classes gives it categories. "
                "Leave one out."
            )
    if table.time:
        _validate_survival(experiment)
    if table.positive and files.classes:
        names = split_names(files.classes.casefold())
        if len(names) != 2 or names[0] in split_names(table.positive.casefold()):
            raise InputError("With positive there are two classes. Name the negative one first.")

    if model.pretrained:
        if not (text or files.schema):
            raise InputError("A pretrained model reads one column of a table. Name it with --text.")
    elif model.model not in TABLE_MODELS:
        raise InputError(f"model is {model.model}, and a table takes linear, mlp or trees.")
    elif text:
        raise InputError(
            "text needs a model that knows the language. Add --pretrained "
            "sentence-transformers/all-MiniLM-L6-v2."
        )

    # A text column and the classes are all that a text model's schema holds.
    has_schema = files.schema or (text and files.classes)
    if experiment.privacy.dp != "none" and not (has_schema or files.test_data):
        raise InputError(
            "Under dp, sites tell nothing of their columns. Give --schema, or a table of public "
            "rows as --test-data."
        )
    if files.init and not has_schema:
        raise InputError(
            "A table's weights fit only their own schema. Give init's schema.toml as --schema."
        )
