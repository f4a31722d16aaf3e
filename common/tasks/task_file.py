"""`--task FILE.py`: the functions that a Python program would pass, and `model()` and `data(path)`.

Each process imports the file for itself, and calls `data` for itself. Both happen under one fixed
seed, so that even a split at random is the same in all of them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..data.containers import columns_of, sites_in
from ..device import CPU, generators_kept, seed_device, seeded
from ..errors import FedloomError, InputError
from ..files import user_path
from ..importing import cause_in, import_own
from ..settings import DATASET_NAMES, OWN, PRIVATE, Belongings, Experiment
from .own_code import OwnCode

NAMES = (
    *("model", "data", "collate", "training_step", "fit", "evaluate", "on_round"),
    *("loss", "optimizer", "metrics"),
)


def names_in(file: Path) -> dict[str, Any]:
    """What the file has under the names that count. An imported module is none of them."""
    with _blaming(file, "Cannot import"), seeded(0):
        module = import_own(str(file), "task")
    found = {name: getattr(module, name, None) for name in NAMES}
    return {n: v for n, v in found.items() if not (v is None or isinstance(v, ModuleType))}


def read_task(file: Path) -> OwnCode:
    if not (found := names_in(file)):
        raise InputError(f"{file} defines none of {', '.join(NAMES)}.")
    if callable(model := found.get("model")) and not isinstance(model, nn.Module):
        found["model"] = partial(_build, file, model)
    try:
        return OwnCode.of(**found)
    except InputError as error:
        raise InputError(f"In {file}, {error}") from error


def servers_code(experiment: Experiment) -> OwnCode:
    """With the data that the server reads: the test set, and all the rest if it deals that."""
    if not (file := experiment.files.task):
        return OwnCode()
    return _servers_code(_stamped(file), experiment.data.dataset, experiment.files.test_data)


@lru_cache(maxsize=4)
def _servers_code(file: tuple[Path, object], dataset: str, test_data: Path | None) -> OwnCode:
    code = read_task(file[0])
    if not code.data or dataset in DATASET_NAMES:
        return replace(code, data=None)
    train, test = (None, None) if dataset == PRIVATE else _read(code, file[0], _path(dataset))
    return _loaded(code, train, _test_in(code, file[0], test_data) if test_data else test, "train")


def clients_code(own: Belongings, experiment: Experiment, test_data: Path | None) -> OwnCode:
    """With this client's own data, or its copy of the data that the server deals."""
    assert own.task
    code, dataset = read_task(own.task), experiment.data.dataset
    if not code.data or dataset in DATASET_NAMES:
        return replace(code, data=None)
    if dataset == PRIVATE:
        train, test = _read(code, own.task, own.local_data)
        if sites_in(train, "data") and not columns_of(train):
            raise InputError("data gives several data sets, and a client is one site. Give one.")
    else:
        train, test = _read(code, own.task, _path(own.dataset or OWN))[0], None
    test = _test_in(code, own.task, test_data) if test_data else test
    return _loaded(code, train, test, "data" if dataset == PRIVATE else "train")


def _loaded(code: OwnCode, train: Any, test: Any, name: str) -> OwnCode:
    with seeded(0):
        code = code.with_data(train, test, name)
        _ = code.train and code.train.survey
    return code


def _path(dataset: str) -> Path | None:
    return None if dataset == OWN else user_path(dataset)


def _stamped(file: Path) -> tuple[Path, object]:
    """A program may change the file, or its own folder, between two runs."""
    return file, (Path.cwd(), file.is_file() and file.stat().st_mtime_ns)


def _read(code: OwnCode, file: Path, path: Path | None) -> tuple[Any, Any]:
    """What to train on, and the test set if that comes with it."""
    assert code.data
    unnamed = " Name the data with --dataset, or on a client with --local-data." * (path is None)
    with _blaming(file, f"data({path}) fails in", unnamed), seeded(0):
        found = code.data(path)
    if isinstance(found, Mapping) and "train" in found:
        if unknown := found.keys() - {"train", "test"}:
            raise InputError(f"data returns train and {min(map(str, unknown))}. Call it test.")
        return found["train"], found.get("test")
    if found is None or (isinstance(found, tuple) and sites_in(found, "data")):
        raise InputError(
            f"In {file}, data should return a data set, a list or dict with one for each site, "
            'or {"train": ..., "test": ...}.'
        )
    return found, None


def _test_in(code: OwnCode, file: Path, path: Path) -> Any:
    whole, test = _read(code, file, path)
    return whole if test is None else test


def _build(file: Path, model: Callable[[], nn.Module]) -> nn.Module:
    seed = torch.initial_seed()
    with _blaming(file, "model() fails in"):
        with generators_kept():
            seed_device(CPU, seed)  # NumPy's and Python's too
            built, after = model(), torch.get_rng_state()
        torch.set_rng_state(after)
    return built


@contextmanager
def _blaming(file: Path, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except FedloomError:
        raise
    except (Exception, SystemExit) as error:
        cause = cause_in(str(file), error).rstrip(".")
        raise InputError(f"{what} {file}: {cause}.{advice}") from error
