"""Checking the arguments of the Python functions, and turning them into settings and code."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import ConcatDataset

from .common.data.pairs import PairSource
from .common.data.partition import Partition
from .common.errors import InputError
from .common.settings import OWN, PRIVATE, Experiment, Group, config
from .common.settings.combinations import refuse_combinations
from .common.strategies.fedavg import FedAvg
from .common.tasks.own_code import Loss, Metric, OptimizerBuilder, OwnCode
from .common.text import nearest

Model = nn.Module | Callable[[], nn.Module] | str


def check_settings(groups: Iterable[type[Group]], given: Mapping[str, Any]) -> dict[str, Any]:
    """A program says what it means: variables and config files are for the commands."""
    known = [name for group in groups for name in group.model_fields]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{unknown[0]} is not a setting here.{nearest(unknown[0], known)}")
    values = {n: config.check(n, value, n) for n, value in given.items() if value is not None}
    refuse_combinations(values, known)
    return values


def describe(
    groups: Iterable[type[Group]],
    settings: Mapping[str, Any],
    model: Model | None,
    strategy: FedAvg | str | None,
    code: OwnCode,
    *,
    private: bool,
) -> dict[str, Any]:
    """The settings of a run that has this code."""
    given = dict(settings)
    given["model"] = OWN if code.build_model else model
    given["strategy"] = OWN if code.own_strategy else strategy
    if private:
        if given.setdefault("dataset", PRIVATE) != PRIVATE:
            raise InputError("Both train and dataset are given. Leave one out.")
        if code.test:
            given.setdefault("holdout", 0)
    if code.train and given.get("augment"):
        raise InputError("augment is for fedloom's own images. Transform them in your Dataset.")
    if code.optimizer:
        if clash := [name for name in ("lr", "momentum", "weight_decay") if name in given]:
            raise InputError(f"{clash[0]} is for the default optimiser. Set it in your own.")
        if given.get("centralised"):
            raise InputError("centralised trains only with the default optimiser.")
        given["lr"] = code.optimizer([nn.Parameter(nn.Linear(1, 1).weight)]).param_groups[0]["lr"]
    values = check_settings(groups, given)
    # A setting cannot tell that a model or data set has changed, so each call starts afresh.
    name = Experiment.pick(values).folder_name()
    return values if "out" in values else values | {"out": _new_folder(name)}


def _new_folder(name: str) -> Path:
    candidates = (Path("runs", f"{name}_{number}") for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def own_code(
    model: Model | None,
    loss: Loss | None,
    optimizer: OptimizerBuilder | None,
    metrics: Mapping[str, Metric] | None,
    strategy: FedAvg | str | None,
    train: PairSource | None,
    test: Any,
) -> OwnCode:
    build: Callable[[], nn.Module] | None = None
    if isinstance(model, nn.Module):
        build = partial(copy.deepcopy, copy.deepcopy(model).cpu())
    elif callable(model):
        build = model
    if optimizer is not None and not callable(optimizer):
        raise InputError(
            "optimizer should be a function, since each client builds its own in each round: "
            "lambda parameters: torch.optim.Adam(parameters, lr=1e-3)."
        )
    if not isinstance(strategy, FedAvg | str | None):
        raise InputError("strategy should be a name, or an instance of a subclass of FedAvg.")
    for name in metrics or ():
        if not re.fullmatch(r"\w{1,40}", name) or name in ("loss", "clients"):
            raise InputError(f"A metric cannot be called {name!r}. Use letters, digits and _.")
    own = strategy if isinstance(strategy, FedAvg) else None
    tested = None if test is None else PairSource(test, "test")
    return OwnCode(build, loss, optimizer, metrics, own, train, tested)


def join_shards(train: Any) -> tuple[PairSource | None, Partition | None]:
    """One source for all the data and, if it came as one data set for each client, its split."""
    if train is None:
        return None, None
    # A list of pairs is one data set, and a list of anything else is several.
    if not (isinstance(train, list | tuple) and train and not isinstance(train[0], tuple)):
        return PairSource(train, "train"), None
    shards = [PairSource(data, f"train[{index}]") for index, data in enumerate(train)]
    source = PairSource(ConcatDataset([shard.data for shard in shards]), "train")
    owner = np.repeat(np.arange(len(shards)), [len(shard) for shard in shards])
    counts = np.zeros((len(source.classes) or 1, len(shards)), np.int64)
    np.add.at(counts, (source.labels, owner), 1)
    return source, Partition(owner, counts)
