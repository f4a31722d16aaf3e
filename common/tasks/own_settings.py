"""The settings that follow from a user's own code, and those that it leaves no room for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ..compose import in_compose
from ..errors import InputError
from ..files import user_path
from ..pretrained.finding import find_base
from ..settings import (
    DATASET_NAMES,
    OWN,
    PRIVATE,
    DataSettings,
    Experiment,
    TrainingSettings,
    implied,
)
from ..settings.combinations import OF_IMAGES, refuse_combinations
from ..settings.experiment import compares_alone
from ..settings.table import names_in
from ..tables.schema import Schema, category_key
from ..tables.sites import sites_of
from ..tables.table import fold
from ..text import count
from .origin import origin_of
from .own_code import OwnCode, own_optimizer
from .task_file import read_task, servers_code
from .tuning import refuse_other_kind

OF_SGD = ("lr", "momentum", "weight_decay", "optimizer")


def refuse_beside_built_in(code: OwnCode) -> None:
    if replace(code, on_round=None, own_strategy=None, optimizer=None).is_given:
        raise InputError(
            "A run with target or pretrained reads its data itself, and builds its own model. Of "
            "your own code it takes only on_round, strategy and optimizer."
        )


def refuse_unused(given: Mapping[str, Any], code: OwnCode) -> None:
    if (code.train or code.data or code.fit) and given.get("augment"):
        raise InputError("augment is for fedloom's own images. Transform them in your Dataset.")
    has_items = code.train or code.data or (code.build_model and _brings_items(given))
    if (has_items or code.fit) and (name := next(filter(given.get, OF_IMAGES), None)):
        raise InputError(f"{name} is for fedloom's own images and loop. Leave it out.")
    if (code.loss or code.training_step) and (implied(given) | dict(given)).get("adjust_logits"):
        raise InputError("adjust_logits is part of fedloom's own loss. Give --no-adjust-logits.")
    if code.fit and given.get("precision", "fp32") != "fp32":
        raise InputError("precision is for fedloom's own loop. Use torch.autocast in your fit.")
    if code.data and given.get("classes"):
        raise InputError("classes is for folders of images, and the task reads its own data.")
    if code.optimizer and (clash := [name for name in OF_SGD if name in given]):
        raise InputError(f"{clash[0]} is for the default optimiser. Set it in your own.")
    if given.get("centralised"):
        if code.optimizer or code.fit:
            raise InputError("centralised trains only with the default optimiser, and not by fit.")
        if code.train and any(site.loader is not None for site in code.train.sites):
            raise InputError("centralised makes its own batches. Give the DataLoader's .dataset.")


def _brings_items(given: Mapping[str, Any]) -> bool:
    """Whether a server's clients have data sets of their own, and no folders of images."""
    return given.get("dataset") == PRIVATE and not (given.get("test_data") or given.get("classes"))


def with_sites(given: Mapping[str, Any], code: OwnCode) -> dict[str, Any]:
    """A data set for each client says how many there are."""
    if not (code.train and code.train.is_split):
        return dict(given)
    if given.get("clients", sites := len(code.train.sites)) != sites:
        raise InputError(f"clients is {given['clients']}, but train has {sites}.")
    return {**given, "clients": sites}


def with_own_rate(values: Mapping[str, Any], code: OwnCode) -> dict[str, Any]:
    """`lr` becomes that of the user's optimiser, as it is built for the real model."""
    if not code.optimizer:
        return dict(values)
    experiment = Experiment.pick(values)
    model: nn.Module = nn.Linear(1, 1)  # A table's own must wait for the schema.
    if not (experiment.is_table or experiment.model.pretrained):
        dataset = origin_of(experiment).server_dataset(code)
        task = code.task(experiment, dataset, dataset.classes if dataset else ())
        model = task.initial_model(experiment.schedule.seed)
    try:
        parameters = [each for each in model.parameters() if each.requires_grad]
        rate = (
            own_optimizer(code.optimizer, parameters, experiment.training).param_groups[0].get("lr")
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"optimizer fails on the list of the model's parameters: {type(error).__name__}: "
            f"{error}. For one that needs their names, give fit."
        ) from error
    return {**values, "lr": float(rate)} if rate else dict(values)


def with_table(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that follow from a table's schema and from its sites."""
    given = dict(values)
    if path := given.get("schema"):
        schema = Schema.read(path)
        given.setdefault("target", schema.target.name)
        if schema.is_text:
            given.setdefault("text", schema.columns[0].name)
        _refuse_against(schema, given)
    experiment = Experiment.pick(given)
    if (dataset := experiment.data.dataset) == PRIVATE:
        given.setdefault("fraction", 1.0)
    elif sites := len(sites_of(user_path(dataset), experiment.table).names):
        if given.setdefault("clients", sites) != sites:
            raise InputError(
                f"clients is {given['clients']}, but {dataset} has {count(sites, 'site')}."
            )
        given.setdefault("fraction", 1.0)
        usual = DataSettings()
        for name in "partition", "alpha", "noniid_ratio":
            if getattr(experiment.data, name) != getattr(usual, name):
                raise InputError(f"{name} splits one file, and {dataset} has its sites already.")
    refuse_combinations(given, given)
    return {"start_method": "spawn"} | given  # The readers' threads would not survive a fork.


def with_pretrained(values: Mapping[str, Any]) -> dict[str, Any]:
    """It is fetched now, and a folder's images are read at its size."""
    if not (name := values.get("pretrained")):
        return dict(values)
    base, experiment = find_base(name), Experiment.pick(values)
    refuse_other_kind(name, base, experiment.is_table)
    is_folder = not (experiment.is_table or experiment.data.dataset in DATASET_NAMES)
    return (
        {"start_method": "spawn"} | ({"image_size": base.side} if is_folder else {}) | dict(values)
    )


def _refuse_against(schema: Schema, given: Mapping[str, Any]) -> None:
    kinds = {field.key: field.kind for field in schema.fields}
    classes = [*map(category_key, given.get("classes", "").split(","))]
    clashes = {
        "target": fold(given["target"]) != schema.target.key,
        "text": "text" in given and kinds.get(fold(given["text"])) != "text",
        "pretrained": "pretrained" in given and not schema.is_text,
        "ignore": any(fold(name) in kinds for name in names_in(given.get("ignore"))),
        "site_column": fold(given.get("site_column", "")) in kinds,
        "categorical": any(
            kinds.get(fold(n)) == "number" for n in names_in(given.get("categorical"))
        ),
        "classes": "classes" in given and classes != [*map(category_key, schema.classes)],
    }
    if name := next((name for name, clash in clashes.items() if clash), None):
        raise InputError(
            f"{name} is {given[name]}, and {given['schema']} says otherwise. Change one of them."
        )


def with_task(values: Mapping[str, Any], *, deals: bool) -> dict[str, Any]:
    """The settings of a run with `--task` or a table. A command that `deals` has all the data."""
    if values.get("target") or values.get("schema"):
        return with_pretrained(with_table(values))
    if values.get("pretrained"):
        return with_pretrained(values)
    if not (file := values.get("task")):
        return dict(values)
    # A process that has run a user's code may have threads, which do not survive a fork.
    given, code = {"start_method": "spawn", **values}, read_task(file)
    if code.build_model and given.setdefault("model", OWN) != OWN:
        raise InputError(f"model is {given['model']}, and {file} defines one. Leave one out.")
    if code.data:  # Compose's clients are all alike, so none of them has data of its own.
        given.setdefault("dataset", OWN if deals or in_compose() else PRIVATE)
    code = servers_code(Experiment.pick(given))
    if code.train and not (code.test or given.get("centralised")):
        given.setdefault("holdout", implied(given | {"dataset": PRIVATE})["holdout"])
    elif code.test and not compares_alone(given):
        given.setdefault("holdout", 0)
    settled = with_own_rate(with_sites(given, code), code)
    # A run's config.toml has these too, and must repeat the run.
    unchanged = TrainingSettings(**{"lr": settled["lr"]} if "lr" in settled else {}).model_dump()
    refuse_unused({n: v for n, v in given.items() if unchanged.get(n) != v}, code)
    refuse_combinations(settled, settled)
    return settled
